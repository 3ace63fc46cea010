"""Scores a policy in training on held-back rollouts, and remembers its best weights."""

import copy
import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .devices import CPU
from .methods.bounds import Bounds, Effort
from .policy import Policy
from .process import fresh_seed, seeded
from .strategy import Strategy, play
from .tracing.trial import Trial

_GROUP = 32
_TIGHT_CHECKS = 16  # the tight bound takes over only while the time left would pay for this many checks with it
_COMPILING = 8.0  # seconds, for the kernels of a check


class CheckTime(NamedTuple):
    """In predicted seconds. A check takes whole groups of rollouts, unless one group would last over `longest`."""

    usual: float
    longest: float


class Monitor:
    """Every check uses the same latents and random stream, so that differences between checks have little noise.

    The score is a lower bound on the information: sPCE at first, and the tight bound once that nears its ceiling.
    """

    def __init__(self, trial: Trial, policy: Policy, allowed: CheckTime, device: torch.device = CPU) -> None:
        self.trial, self.policy, self._allowed = trial, policy, allowed
        self.seconds_taken = 0.0  # by the last scoring, less any compilation
        self._judge, self._seed = Bounds(trial, device), fresh_seed()
        self._effort = Effort(16 if trial.looped else 2048 if trial.cost < 30 else 256)
        self._rollouts = 0  # fixed by the first check with this effort
        self.best_scores = torch.zeros(0)
        self._best_weights: dict[str, Tensor] = {}

    def score(self, strategy: Strategy, joint_only: bool = False) -> Tensor:
        """The bound's value for each held-back rollout."""
        trial, start = self.trial, time.monotonic() - self.trial.switch.waited
        first, self._rollouts = not self._rollouts, self._rollouts or self._size(self._effort)[0]
        with seeded(self._seed), trial.switch.promptly(first and self._effort.particles > 0 and self._compiled):
            truth = trial.prior.sample(self._rollouts)
            trials = play(trial, strategy, truth)
            groups = torch.arange(len(truth)).split(self._judge.breadth * _GROUP)
            scores = torch.cat([self._judge(truth[g], trials.rows(g), self._effort, joint_only)[0] for g in groups])
        self.seconds_taken = time.monotonic() - trial.switch.waited - start
        return scores

    def check(self, seconds_left: float = math.inf) -> tuple[float, float]:
        """The policy's score and its standard error. Its weights are kept unless earlier ones were clearly better."""
        scores = self.score(self.policy)
        weights = copy.deepcopy(self.policy.state_dict())
        tight = Effort(128, 256 if self._compiled else 96, moves=max(8, self.trial.prior.size))
        possible = not self.trial.looped and self.trial.prior.has_density
        if possible and _TIGHT_CHECKS * self._size(tight)[1] < seconds_left and self.near_ceiling(self.policy, scores):
            self._effort, self._rollouts = tight, 0
            scores = self.score(self.policy)
            if self._best_weights:
                self.restore_best()
                self.best_scores = self.score(self.policy)
                self.policy.load_state_dict(weights)
        if len(scores) != len(self.best_scores) or not clearly_above(self.best_scores, scores):
            self.best_scores, self._best_weights = scores, weights
        return summarise(scores)

    def restore_best(self) -> None:
        if self._best_weights:
            self.policy.load_state_dict(self._best_weights)

    def near_ceiling(self, strategy: Strategy, scores: Tensor) -> bool:
        """Whether these scores of `strategy` are sPCE's, and so high that a better policy could hardly pass them."""
        if self._effort.particles:
            return False
        joint = self.score(strategy, joint_only=True) if self.trial.targeted else scores
        return bool((joint > math.log(self._effort.L + 1) - 0.5).float().mean() > 0.25)

    @property
    def _compiled(self) -> bool:
        """Whether a new kind of check can count on compiled code."""
        return self.trial.switch.compiling and self.trial.switch.affords(_COMPILING)

    def _size(self, effort: Effort) -> tuple[int, float]:
        """The rollouts of one check, and their predicted seconds."""
        each = effort.seconds(self.trial, compiled=self._compiled) / self._judge.breadth
        affordable = int(self._allowed.usual / each)
        slow = self.trial.looped or _GROUP * each > self._allowed.longest
        count = max(8, affordable) if slow else _GROUP * min(128, 1 + affordable // _GROUP)
        return count, count * each

    def get_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return {"scores": self.best_scores, **self._best_weights}, {"seed": self._seed, "effort": list(self._effort)}

    def set_state(self, tensors: dict[str, Tensor], settings: dict[str, Any]) -> None:
        self.best_scores, self._best_weights = tensors.pop("scores"), tensors
        self._seed, self._effort = settings["seed"], Effort(*settings["effort"])
        self._rollouts = len(self.best_scores)


def summarise(scores: Tensor) -> tuple[float, float]:
    return float(scores.mean()), float(scores.std() / len(scores) ** 0.5)


def clearly_above(first: Tensor, second: Tensor) -> bool:
    """Whether paired scores differ by more than one and a half standard errors."""
    mean, error = summarise(first - second)
    return mean > 1.5 * error + 1e-6

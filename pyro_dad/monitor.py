"""Scores a policy in training on held-back rollouts, and remembers its best weights."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from .devices import CPU
from .methods.bounds import Bounds, Effort
from .policy import Policy
from .process import fresh_seed, seeded
from .strategy import Strategy, play
from .tracing.trial import Trial

_GROUP = 32
_SLOW_GROUP = 6.0  # predicted seconds, past which a check takes less than one group


class Monitor:
    """Every check uses the same latents and random stream, so that differences between checks have little noise.

    The score is a lower bound on the information: sPCE at first, and the tight bound once that nears its ceiling.
    `seconds` is about how long one check may take.
    """

    def __init__(self, trial: Trial, policy: Policy, seconds: float, device: torch.device = CPU) -> None:
        self.trial, self.policy, self._seconds = trial, policy, seconds
        self._judge, self._seed = Bounds(trial, device), fresh_seed()
        self._effort = Effort(16 if trial.looped else 2048 if trial.cost < 30 else 256)
        self.best_scores = torch.zeros(0)
        self._best_weights: dict[str, Tensor] = {}

    def score(self, strategy: Strategy, joint_only: bool = False) -> Tensor:
        """The bound's value for each held-back rollout."""
        trial, breadth = self.trial, self._judge.breadth
        each = self._effort.seconds(trial, compiled=trial.switch.on) / breadth
        count = self._seconds / each
        slow = trial.looped or _GROUP * each > _SLOW_GROUP
        with seeded(self._seed):
            truth = trial.prior.sample(max(8, int(count)) if slow else _GROUP * min(128, 1 + int(count / _GROUP)))
            trials = play(trial, strategy, truth)
            groups = torch.arange(len(truth)).split(breadth * _GROUP)
            return torch.cat([self._judge(truth[g], trials.rows(g), self._effort, joint_only)[0] for g in groups])

    def check(self) -> tuple[float, float]:
        """The policy's score and its standard error. Its weights are kept unless earlier ones were clearly better."""
        scores = self.score(self.policy)
        weights = copy.deepcopy(self.policy.state_dict())
        if self._near_ceiling(scores):
            self._effort = Effort(128, 256 if self.trial.switch.on else 96, moves=max(8, self.trial.prior.size))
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

    def _near_ceiling(self, scores: Tensor) -> bool:
        if self._effort.particles or self.trial.looped or not self.trial.prior.has_density:
            return False
        joint = self.score(self.policy, joint_only=True) if self.trial.targeted else scores
        return bool((joint > math.log(self._effort.L + 1) - 0.5).float().mean() > 0.25)

    def get_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return {"scores": self.best_scores, **self._best_weights}, {"seed": self._seed, "effort": list(self._effort)}

    def set_state(self, tensors: dict[str, Tensor], settings: dict[str, Any]) -> None:
        self.best_scores, self._best_weights = tensors.pop("scores"), tensors
        self._seed, self._effort = settings["seed"], Effort(*settings["effort"])


def summarise(scores: Tensor) -> tuple[float, float]:
    return float(scores.mean()), float(scores.std() / len(scores) ** 0.5)


def clearly_above(first: Tensor, second: Tensor) -> bool:
    """Whether paired scores differ by more than one and a half standard errors."""
    mean, error = summarise(first - second)
    return mean > 1.5 * error + 1e-6

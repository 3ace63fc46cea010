"""Scores a policy in training on held-back rollouts, and remembers its best weights."""

import copy
import math

import torch
from torch import Tensor

from .errors import warn
from .methods.bounds import Bounds, Effort
from .policy import Policy
from .process import fresh_seed, seeded
from .strategy import RandomDesigns, Strategy, play
from .tracing.space import REACH
from .tracing.trial import Trial

_GROUP = 64


class Monitor:
    """Every check uses the same latents and random stream, so that differences between checks have little noise."""

    def __init__(self, trial: Trial, policy: Policy, seconds: float) -> None:
        """`seconds` is about how long one check may take."""
        self.trial, self.policy, self._seconds = trial, policy, seconds
        self._judge, self._seed = Bounds(trial), fresh_seed()
        self._effort = Effort(16 if trial.looped else 2048 if trial.cost < 30 else 256)
        self._best: tuple[Tensor, dict[str, Tensor]] | None = None

    def score(self, strategy: Strategy) -> Tensor:
        """A lower bound's value for each held-back rollout."""
        trial, effort = self.trial, self._effort
        each = (effort.terms(trial.T) * (3 if trial.targeted else 1) + 5e3 * trial.T * (not trial.looped)) * trial.cost
        groups = min(64, max(1, int(1e9 * self._seconds / each / _GROUP)))
        with seeded(self._seed):
            truth = trial.prior.sample(max(8, int(1e9 * self._seconds / each)) if trial.looped else groups * _GROUP)
            trials = play(trial, strategy, truth)
            rows = torch.arange(len(truth)).split(_GROUP)
            return torch.cat([self._judge(truth[part], trials.rows(part), effort)[0] for part in rows])

    def check(self) -> tuple[float, float]:
        """The policy's score and its standard error. Its weights are kept unless earlier ones were clearly better."""
        if not (self._effort.particles or self.trial.looped) and self.trial.prior.has_density and self._near_ceiling():
            self._effort = Effort(256, particles=256, moves=max(4, self.trial.prior.size))
            self._rescore_best()
        scores = self.score(self.policy)
        if self._best is None or not clearly_above(self._best[0], scores):
            self._best = scores, copy.deepcopy(self.policy.state_dict())
        return float(scores.mean()), float(scores.std() / len(scores) ** 0.5)

    def restore_best(self) -> None:
        if self._best:
            self.policy.load_state_dict(self._best[1])

    def _near_ceiling(self) -> bool:
        truth = self.trial.prior.sample(_GROUP)
        joint = self._judge(truth, play(self.trial, self.policy, truth), self._effort, joint_only=True)[0]
        return bool((joint > math.log(self._effort.L + 1) - 0.5).float().mean() > 0.25)

    def _rescore_best(self) -> None:
        if self._best:
            current = copy.deepcopy(self.policy.state_dict())
            self.restore_best()
            self._best = self.score(self.policy), self._best[1]
            self.policy.load_state_dict(current)

    @torch.no_grad()
    def advise(self, adaptive: bool) -> None:
        """Warns if the best policy ignores outcomes, sticks at a bound, or does no better than random designs."""
        assert self._best is not None
        trial, space = self.trial, self.policy.space
        trials = play(trial, self.policy, trial.prior.sample(8 if trial.looped else 128))
        x = space.encode(trials.designs, trials.contexts)
        edges = [
            space.decode(torch.full_like(x, side * REACH), space.index(trials.designs), trials.contexts)
            for side in (-1, 1)
        ]
        middle = space.decode(torch.zeros_like(x), space.index(trials.designs), trials.contexts)
        near = [(trials.designs - edge).abs() < 0.02 * (middle - edge).abs() for edge in edges]
        stuck = (near[0] | near[1]).float().mean((0, 1)) > 0.9
        if stuck.any():
            warn(
                f"The policy sticks at a bound of design {space.designs.first_flagged(stuck)!r} on nearly every "
                "trial. If the experiment allows more, widen that range. If it has no bound, give it the one that "
                "your apparatus has."
            )
        varies = (x.std(0) > 0.02).any() or (space.index(trials.designs) != space.index(trials.designs[:1])).any()
        if adaptive and trial.T > 1 and not varies:
            warn(
                "The policy ignores outcomes: it asks the same designs whatever the answers. That is best for some "
                "models, such as linear ones. Otherwise, train for longer."
            )
        random = self.score(RandomDesigns(space, trial.T))
        if not clearly_above(self._best[0], random):
            warn(
                f"The policy does no better than random designs on held-back rollouts ({self._best[0].mean():.2f} "
                f"against {random.mean():.2f} nats). Train for longer, and check that the design affects the outcome "
                "and that the prior leaves something to learn."
            )


def clearly_above(first: Tensor, second: Tensor) -> bool:
    """Whether paired scores differ by more than one and a half standard errors."""
    difference = first - second
    return bool(difference.mean() > 1.5 * difference.std() / len(difference) ** 0.5 + 1e-6)

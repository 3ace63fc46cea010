"""Estimators of the sPCE gradient that score whole histories: the paper's three, and the default pathwise one."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError
from ..tracing.sites import Trials
from ..tracing.trial import Trial
from .particles import Particles, log_mean_exp, resample, shaped_jumps, take
from .rollout import Roller

MOST_HISTORIES = 4096
_NUMBERS_AT_ONCE = 2**25
# Draws need moving once θ₀ makes up this share of them, as the pool is then too small for the posterior.
CROWDED = 0.15
_EXPLOSION = 300.0  # times the usual norm of the gradient
_REMEMBERED = 50  # steps


class Objective(NamedTuple):
    """`surrogate` has the gradient of the information; `information` is this batch's estimate of it, in nats."""

    surrogate: Tensor
    information: Tensor


class Estimator:
    """Gives an `Objective` for one batch of fresh rollouts, each scored against L prior draws.

    Subclasses measure the information about all latents. With targets, they subtract that about the nuisance latents
    given the targets, by running the same code on each of `sources`.
    """

    def __init__(self, trial: Trial, roller: Roller, batch: int, L: int) -> None:
        self.trial, self.roller, self.batch, self.L = trial, roller, batch, L
        self.sources = [Particles(trial), *([Particles(trial, given_targets=True)] if trial.targeted else [])]
        self.sharp = False  # whether posteriors too sharp for the pool have changed how it works, for good
        self._log_norms: list[float] = []
        self._choices: dict[object, bool] = {}
        self._repeating = False

    def __call__(self) -> Objective:
        raise NotImplementedError

    def sharpen(self) -> None:
        self.sharp = True

    def note_gradient(self, norm: float) -> None:
        """Tames the rollouts for good once the gradient explodes.

        A recurrent network can turn chaotic, so that the gradient of a few rollouts grows with each trial that it
        passes back through. Clipping the batch's sum is no cure, as its direction is then theirs alone.
        """
        if norm > 0:
            recent = self._log_norms = [*self._log_norms[-_REMEMBERED:], math.log(min(norm, 1e30))]
            if len(recent) > 10 and recent[-1] > statistics.median(recent) + math.log(_EXPLOSION):
                self.roller.tamed = True

    def get_state(self) -> dict[str, Any]:
        return {"sharp": self.sharp, "tamed": self.roller.tamed, "log_norms": self._log_norms}

    def set_state(self, state: dict[str, Any]) -> None:
        """Checkpoints from before version 0.2.1 hold only `sharp`."""
        if state["sharp"]:
            self.sharpen()
        self.roller.tamed, self._log_norms = state.get("tamed", False), state.get("log_norms", [])

    def choose(self, question: object, answer: Tensor) -> bool:
        """The only way in which a tensor's value may steer a step."""
        if not self._repeating:
            self._choices[question] = bool(answer)
        return self._choices[question]

    @contextmanager
    def repeating_choices(self) -> Iterator[None]:
        """Makes the last step's choices again, without reading any tensor, as the capture of a CUDA graph needs."""
        self._repeating = True
        try:
            yield
        finally:
            self._repeating = False

    def regime(self) -> tuple[bool, ...]:
        """The settings that decide which parts of a step run."""
        return self.trial.switch.on, bool(self.roller.leash), self.roller.tamed

    def pool(self, source: Particles, truth: Tensor) -> Tensor:
        return source.draw(self.L, truth)

    def net(self, measure: Callable[[Particles], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        joint, *conditional = map(measure, self.sources)
        return tuple(a - b for a, b in zip(joint, conditional[0])) if conditional else joint


def centred(values: Tensor, axis: int = 0) -> Tensor:
    """Each value less the mean of the others: a baseline that adds no bias."""
    count = values.shape[axis]
    values = values.detach()
    return values if count == 1 else (values - values.mean(axis, keepdim=True)) * (count / (count - 1))


def gradient_only(value: Tensor) -> Tensor:
    return value - value.detach()


class Pathwise(Estimator):
    """Differentiates through the outcomes.

    The gradient of sPCE is that of log p(h | θ₀), less its mean over the contrastives and θ₀, weighted by likelihood.
    So the pool is scored without gradients, and only a few `draws` resampled from it are differentiated, which is still
    unbiased. Past log(L + 1) nats every draw is θ₀ and that gradient vanishes. Metropolis `moves` then spread the draws
    over the posterior, which gives the gradient of the information itself, with a bias that falls as the moves grow.
    """

    def __init__(self, trial: Trial, roller: Roller, batch: int, L: int, draws: int, moves: int) -> None:
        super().__init__(trial, roller, batch, L)
        self.draws, self.moves = draws, moves
        trial.switch.narrow = draws < 16
        self._contrast = trial.kernel(self._contrast_eagerly)

    def __call__(self) -> Objective:
        truth = self.trial.prior.sample(self.batch)
        trials = self.roller(truth).trials
        with torch.no_grad():
            found = [self._posterior(source, truth, trials.detach()) for source in self.sources]
        (draws, information), *conditional = found
        near, known = conditional[0] if conditional else (truth[..., None], 0)
        return Objective(self._contrast(near, draws, trials), information - known)

    def _contrast_eagerly(self, near: Tensor, draws: Tensor, trials: Trials) -> Tensor:
        each = self.sources[0].each_eagerly
        return (each(near, trials).sum(1).mean(1) - each(draws, trials).sum(1).mean(1)).mean()

    def _posterior(self, source: Particles, truth: Tensor, trials: Trials) -> tuple[Tensor, Tensor]:
        pool, truth = self.pool(source, truth), truth[..., None]
        at_once = max(1, _NUMBERS_AT_ONCE // (self.trial.T * self.L * self.trial.width))
        blocks = [slice(start, start + at_once) for start in range(0, self.batch, at_once)]
        scores = torch.cat([source.total(pool[rows] if len(pool) > 1 else pool, trials.rows(rows)) for rows in blocks])
        scores = torch.cat([scores, source.total_eagerly(truth, trials)], 1)
        index = resample(scores, self.draws)
        draws = torch.where(index[:, None] == self.L, truth, take(pool, index.clamp(max=self.L - 1)))
        if self.moves and self.choose(source, (index == self.L).float().mean() > CROWDED):
            draws = source.move(
                draws, trials, shaped_jumps(draws, self.moves, source.sensitivities(truth[..., 0], trials))
            )
        return draws, (scores[:, -1] - log_mean_exp(scores)).mean()


class Score(Estimator):
    """Holds the outcomes fixed: E[(g - b) ∇log p(h | θ₀) + ∇g], for the sPCE integrand g and a leave-one-out b."""

    def __call__(self) -> Objective:
        truth = self.trial.prior.sample(self.batch)
        rollout = self.roller(truth)
        own = self.sources[0].total_eagerly(truth[..., None], rollout.trials)

        def integrand(source: Particles) -> tuple[Tensor]:
            scores = torch.cat([source.total(self.pool(source, truth), rollout.trials), own], 1)
            return (own[:, 0] - log_mean_exp(scores),)

        (gain,) = self.net(integrand)
        chosen = self.roller.log_choice(rollout, rollout.x[:, :, None], rollout.candidate[..., None]).sum((1, 2))
        return Objective((gain + centred(gain) * gradient_only(own[:, 0] + chosen)).mean(), gain.detach().mean())


class Enumerate(Estimator):
    """Sums over every possible history: E Σ_h p(h | θ₀) g(h, θ₀…θ_L). Only the latents are sampled."""

    def __init__(self, trial: Trial, roller: Roller, batch: int, L: int) -> None:
        super().__init__(trial, roller, batch, L)
        for name in trial.outcomes.names:
            if not trial.is_finite(name):
                raise ModelError(f"Outcome {name!r} has no finite list of values to enumerate. Use gradient='auto'.")
        values = trial.outcome_values()
        if len(values) ** trial.T > MOST_HISTORIES:
            raise ModelError(
                f"Outcome {trial.outcomes.names[0]!r} gives {len(values) ** trial.T:,} histories over {trial.T} "
                f"trials, and gradient='enumerate' sums over at most {MOST_HISTORIES:,}. Use gradient='auto'."
            )
        self._histories = values[torch.cartesian_prod(*[torch.arange(len(values))] * trial.T).reshape(-1, trial.T)]

    def __call__(self) -> Objective:
        # Each of the L + 1 latents takes its turn as θ₀, with the others as its contrastives.
        latents = self.trial.prior.sample(self.L + 1)
        trials = self.roller(latents[:1].expand(len(self._histories), -1), self._histories).trials
        total = self.sources[0].total
        scores = total(latents.T[None], trials).clamp(min=-1e30)
        known = scores
        if self.trial.targeted:
            few = min(self.L + 1, 16)
            others = self.sources[1].draw(self.L, latents[:few]).transpose(0, 1).flatten(1)
            given = total(others[None], trials).clamp(min=-1e30).unflatten(1, (few, self.L))
            known = log_mean_exp(torch.cat([given, scores[:, :few, None]], 2))
        chances = scores[:, : known.shape[1]].exp()
        gain = (chances * (known - log_mean_exp(scores)[:, None])).sum(0).mean()
        return Objective(gain, gain.detach())

"""The information that one more trial would give, under particles of the current posterior."""

import math

import torch
from torch import Tensor

from ..tracing.trial import Trial
from .particles import log_mean_exp
from .whole_history import centred, gradient_only

_MOST_SUMMED_OUTCOMES = 64


def count_outcomes(trial: Trial) -> float:
    """At most how many outcomes a trial has. It is infinite unless every site is discrete, with fixed bounds."""
    elements = [s.upper - s.lower + 1 if s.discrete else math.inf for s in trial.outcomes for _ in range(s.size)]
    return math.prod(elements)


class OneStep:
    """For each particle θ and design ξ, the divergence of p(y | θ, ξ) from the particles' mean prediction.

    Its mean over the particles is the expected information gain. The outcomes are summed where they are few. Otherwise
    the first `sampled` particles draw one each, and the result carries a gradient that is right in expectation:
    pathwise where that is allowed, and by the score function for the other sites.
    """

    def __init__(self, trial: Trial, sampled: int, reparameterised: bool = False) -> None:
        self.trial, self.sampled, self.reparameterised = trial, sampled, reparameterised
        few = count_outcomes(trial) <= (4 if trial.looped else _MOST_SUMMED_OUTCOMES)
        self.values = trial.outcome_values() if few else None
        self._summed, self._scores = trial.kernel(self._summed_eagerly), trial.kernel(self._scores_eagerly)

    @property
    def outcomes(self) -> int:
        """How many outcomes each particle and design is scored on."""
        return self.sampled if self.values is None else len(self.values)

    def __call__(self, particles: Tensor, designs: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """The gain, and the divergence of the first particle alone: both (n, J).

        `particles` are (n, D, K), `designs` (n, J, size) and `contexts` (n, size).
        """
        if self.values is not None:
            return self._summed(particles, designs, contexts)
        count = particles.shape[2]
        chosen = torch.linspace(0, count - 1, min(self.sampled, count)).round().long()
        source = particles[:, None, :, chosen].mT
        at = designs[:, :, None], contexts[:, None, None]
        outcomes = self.trial.draw_outcome(source, *at)
        outcomes = outcomes if self.reparameterised else outcomes.detach()
        own, predicted = self._scores(particles, source, designs, outcomes, contexts)
        gains = own - predicted
        if gains.requires_grad and (self.trial.scored or not self.reparameterised):
            scored = self.trial.log_scored(source, at[0], outcomes, at[1]) if self.reparameterised else own
            gains = gains + centred(gains, 2) * gradient_only(scored)
        return gains.mean(2), gains[..., 0]

    def _summed_eagerly(self, particles: Tensor, designs: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor]:
        assert self.values is not None
        scores = self.trial.log_likelihood(
            particles.mT[:, None, None],
            designs[:, :, None, None],
            self.values[None, None, :, None],
            contexts[:, None, None, None],
        ).clamp(min=-1e30)
        chances = scores.exp()
        predicted = chances.mean(3)
        log_predicted = predicted.clamp(min=1e-30).log()
        gain = ((chances * scores).mean(3) - predicted * log_predicted).sum(2)
        return gain, (chances[..., 0] * (scores[..., 0] - log_predicted)).sum(2)

    def _scores_eagerly(
        self, particles: Tensor, source: Tensor, designs: Tensor, outcomes: Tensor, contexts: Tensor
    ) -> tuple[Tensor, Tensor]:
        own = self.trial.log_likelihood(source, designs[:, :, None], outcomes, contexts[:, None, None])
        scores = self.trial.log_likelihood(
            particles.mT[:, None, None],
            designs[:, :, None, None],
            outcomes[:, :, :, None],
            contexts[:, None, None, None],
        )
        return own, log_mean_exp(scores)

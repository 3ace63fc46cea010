"""The information that one more trial would give about the targets alone."""

import math

import torch
from torch import Tensor

from ..methods.one_step import OneStep
from ..methods.particles import log_mean_exp


class TargetGain:
    """Takes particles in `groups` equal runs, each of which shares its targets θ. A run's mean likelihood is p(y | θ).

    It sums or draws outcomes as `joint` does.
    """

    def __init__(self, joint: OneStep, groups: int) -> None:
        self.trial, self.values, self.groups = joint.trial, joint.values, groups
        self._each = max(1, joint.sampled // groups)
        self._gain = self.trial.kernel(self._gain_eagerly)

    def __call__(self, particles: Tensor, designs: Tensor, contexts: Tensor) -> Tensor:
        """(n, J) gains, for `particles` (n, D, K), `designs` (n, J, size) and `contexts` (n, size)."""
        if self.values is not None:
            return self._gain(particles, designs, self.values[None, None], contexts)
        source = particles[:, None, :, self._sources(particles.shape[2])].mT
        outcomes = self.trial.draw_outcome(source, designs[:, :, None], contexts[:, None, None])
        return self._gain(particles, designs, outcomes, contexts)

    def _sources(self, count: int) -> Tensor:
        """The particles that draw an outcome."""
        drawn = self.groups * self._each
        return torch.arange(drawn) * count // drawn

    def _gain_eagerly(self, particles: Tensor, designs: Tensor, outcomes: Tensor, contexts: Tensor) -> Tensor:
        at = designs[:, :, None, None], outcomes[:, :, :, None], contexts[:, None, None, None]
        scores = self.trial.log_likelihood(particles.mT[:, None, None], *at).clamp(min=-1e30)

        def ratios(scores: Tensor) -> tuple[Tensor, Tensor]:
            given = log_mean_exp(scores.unflatten(3, (self.groups, -1)))
            return given, given - log_mean_exp(given)[..., None]

        if self.values is not None:
            given, ratio = ratios(scores)
            return (given.exp() * ratio).mean(3).sum(2)
        # An outcome's own particle flatters its run, and leaving it out errs as far the other way.
        count = particles.shape[2]
        sources = self._sources(count)[:, None]
        own_run = sources // (count // self.groups) == torch.arange(self.groups)
        without = ratios(scores.masked_fill(sources == torch.arange(count), -1e30))[1].clamp(min=-math.log(self.groups))
        return torch.where(own_run, (ratios(scores)[1] + without) / 2, 0).sum(3).mean(2)

"""A particle posterior for each of n experiments, kept up to date one trial at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..methods.particles import Particles, population_jumps, resample, take
from ..tracing.sites import Trials
from ..tracing.trial import Trial
from .given import no_trials


class Belief(NamedTuple):
    """Particles of the posterior after the trials that `seen` marks, with log weights for those made since."""

    particles: Tensor  # (n, D, K)
    log_weights: Tensor  # (n, K)
    seen: Tensor  # (n, t)
    trials: Trials

    def rows(self, index: Tensor) -> "Belief":
        return Belief(self.particles[index], self.log_weights[index], self.seen[index], self.trials.rows(index))

    def draw(self, count: int) -> Tensor:
        """(n, D, count): equally weighted particles."""
        return take(self.particles, resample(self.log_weights, count))


class Tracker:
    """Reweights after each trial, and runs tempered SMC only for the experiments whose weights have grown uneven."""

    def __init__(self, trial: Trial, count: int, moves: int) -> None:
        self.trial, self.count, self.moves = trial, count, moves
        self._joint, self._conditional = Particles(trial), Particles(trial, given_targets=True)
        held = count * max(trial.T * trial.width, 4 * moves * trial.prior.size)
        self.block = 2 ** int(math.log2(min(64, max(1, 2**24 // held))))  # experiments worked on at once

    def start(self, n: int) -> Belief:
        particles, trials = self._joint.draw(self.count).expand(n, -1, -1), no_trials(self.trial.space, n)
        return Belief(particles, particles.new_zeros(1, self.count).expand(n, -1), trials.weights, trials)

    def advance(self, belief: Belief, trials: Trials) -> Belief:
        """The belief after `trials`, which are its own and one more."""
        everyone, last = torch.arange(len(trials.weights)), Trials(*(field[:, -1:] for field in trials))
        scores = self.in_blocks(lambda i: self._joint.total_eagerly(belief.particles[i], last.rows(i)), everyone)
        log_weights = belief.log_weights + scores.nan_to_num(-math.inf, -math.inf, -math.inf)
        particles, seen = belief.particles, torch.cat([belief.seen, torch.zeros_like(last.weights)], 1)
        stale = everyone[~(log_weights.softmax(1).square().sum(1) * self.count < 2)]  # NaN, if no particle fits
        if len(stale):

            def refresh(rows: Tensor) -> Tensor:
                before = self._padded(trials._replace(weights=seen).rows(rows)).weights
                cloud = self._joint.absorb(belief.particles[rows], self._padded(trials.rows(rows)), before, self.moves)
                return cloud.particles

            particles = particles.index_copy(0, stale, self.in_blocks(refresh, stale))
            log_weights[stale], seen[stale] = 0, trials.weights[stale]
        return Belief(particles, log_weights, seen, trials)

    def grouped(self, belief: Belief, groups: int, size: int) -> Tensor:
        """(n, D, groups * size): posterior draws in runs of `size` that share their targets.

        Each run starts from one particle. Resampling among it and fresh nuisance draws leaves the conditional posterior
        as it is, and so do the Metropolis steps that then spread the run out.
        """
        source, trials = belief.draw(groups).repeat_interleave(size, 2), self._padded(belief.trials)
        fresh = self.trial.prior.resample_nuisance(source.mT).mT.contiguous()
        if not trials.weights.any():
            return fresh
        fresh[..., ::size] = source[..., ::size]
        scores = self._conditional.total(fresh, trials).nan_to_num(-math.inf, -math.inf, -math.inf)
        index = resample(scores.unflatten(1, (groups, size)), size) + size * torch.arange(groups)[:, None]
        drawn = take(fresh, index.flatten(1))
        return self._conditional.move(drawn, trials, population_jumps(drawn, 2 * self.moves))

    def in_blocks(self, fn: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Calls `fn` on a block of row numbers at a time. Compiled kernels want one shape, so their blocks are full."""
        results = []
        for part in rows.split(self.block):
            filled = part[torch.arange(self.block) % len(part)] if self.trial.switch.on else part
            results.append(fn(filled)[: len(part)])
        return torch.cat(results)

    def _padded(self, trials: Trials) -> Trials:
        """For compiled kernels, repeats trials with no weight up to a multiple of T."""
        t, T = trials.weights.shape[1], self.trial.T
        if not (self.trial.switch.on and t % T):
            return trials
        places = torch.arange(t + -t % T)
        padded = Trials(*(field[:, places % t] for field in trials))
        return padded._replace(weights=padded.weights * (places < t))

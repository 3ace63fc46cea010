"""Draws from one history's posterior, with an estimate of how many independent draws they are worth.

Resampled particles look independent even when they descend from a few, and one population can lose a mode or
misjudge its weight. So several populations run apart. A mixture fitted to all of them then serves as an importance
proposal, which gives each mode that any of them found its proper weight. Where that works badly, as in many
dimensions, the populations are the answer, and their disagreement measures the error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .methods.modes import misfits, search_again
from .methods.particles import Particles, log_mean_exp, population_jumps, resample, take
from .methods.proposal import Mixture
from .tracing.sites import Trials
from .tracing.trial import Trial

_TERMS_AT_ONCE = 2**18
_FROM_PRIOR = 0.05
_ROUNDS = 4


class Draws(NamedTuple):
    particles: Tensor  # (1, D, K), equally weighted
    log_evidence: float
    ess: float


class _Source(Particles):
    """Scores a few trials at a time, which bounds memory and stays in the cache however long the history is."""

    def total_eagerly(self, particles: Tensor, trials: Trials) -> Tensor:
        size = max(1, _TERMS_AT_ONCE // (particles[:, 0].numel() * self.trial.width))
        total = particles.new_zeros((), dtype=torch.float64)
        for part in zip(*(field.split(size, 1) for field in trials)):
            total = total + super().total_eagerly(particles, Trials(*part))
        return total.to(particles.dtype)


def sample_posterior(trial: Trial, trials: Trials, count: int) -> Draws:
    """`count` draws given one history. If no latents explain it, they are the prior's, and the ESS is 0."""
    source, trials = _Source(trial), _distinct(trial, trials)
    if not trials.weights.numel():
        return Draws(source.draw(count), 0.0, float(count))
    if not trial.prior.has_density:
        return _weigh(source, trials, None, count, count * (1 if trial.looped else 32))
    best, found = _anneal(source, trials, count)
    if not best.ess:
        return best
    size, guide = 1000 if trial.looped else 2 * max(count, 2000), found
    for _ in range(1 if trial.looped else _ROUNDS):
        draws = _weigh(source, trials, Mixture(guide), count, size)
        best = max(best, draws, key=lambda candidate: candidate.ess)
        if draws.ess > 0.3 * count or draws.ess < 4:
            break
        fresh = draws.particles[:, :, : found.shape[2]]
        guide = torch.cat([source.move(fresh, trials, population_jumps(fresh, 4)), found[:, :, ::4]], 2)
    return best


def undefined_share(trial: Trial, trials: Trials) -> float:
    """How much of the prior gives this history a likelihood of NaN."""
    source, trials = _Source(trial), _distinct(trial, trials)
    if not trials.weights.numel():
        return 0.0
    return float(source.total(source.draw(16 if trial.looped else 256), trials).isnan().float().mean())


def _distinct(trial: Trial, trials: Trials) -> Trials:
    """Leaves out missed trials, and turns repeats into a weight."""
    trials = Trials(*(field[:, trials.weights[0] > 0] for field in trials))
    if trial.model.takes_past or not trials.weights.numel():
        return trials
    rows, counts = torch.cat(trials[:2], 2).unique(dim=1, return_counts=True)
    designs, outcomes = rows.split([trial.designs.size, trial.outcomes.size], 2)
    return Trials(designs, outcomes, trials.contexts[:, : len(counts)], counts[None].to(rows.dtype))


def _anneal(source: Particles, trials: Trials, count: int) -> tuple[Draws, Tensor]:
    """Independent SMC populations, weighted by their evidence; and all their particles, whatever their weight."""
    size = source.trial.prior.size
    n, each = (4, 32) if source.trial.looped else (8, 128 if size <= 2 else max(256, 8 * size))
    moves = max(2, min(size, 20))
    copies = Trials(*(field.expand(n, *field.shape[1:]) for field in trials))
    cloud = source.absorb(source.draw(each, n=n), copies, moves=moves)
    evidence = cloud.log_evidence.double().nan_to_num(-math.inf, -math.inf, -math.inf)
    alive = evidence > -math.inf
    if not alive.any():
        return Draws(source.draw(count), -math.inf, 0.0), cloud.particles
    particles, share = cloud.particles[alive], evidence[alive].softmax(0)
    pooled = _pooled(particles)
    chosen = _choose(pooled, share.log().repeat_interleave(each)[None], count)
    ess = min(_agreement(particles, share), pooled.shape[2], count)
    if not source.trial.looped and (lost := misfits(source, cloud.particles, copies)).all():
        again = search_again(source, cloud.particles, copies, lost, lambda rows: source.draw(each, n=n), moves)
        if not again.equal(cloud.particles):  # the populations agreed only on the wrong mode
            best = again[source.total(again, copies).mean(1).nan_to_num(-math.inf).argmax(), None]
            chosen, ess, pooled = _choose(best, best.new_zeros(1, each), count), 1.0, _pooled(again)
    return Draws(chosen, float(log_mean_exp(evidence)), ess), pooled


def _pooled(populations: Tensor) -> Tensor:
    return populations.transpose(0, 1).flatten(1)[None]


def _agreement(particles: Tensor, share: Tensor) -> float:
    """The ESS that the spread between populations implies, for the location and scale of the worst coordinate."""
    weights = share[:, None]
    populations = 1 / float(share.square().sum())
    if populations < 2:
        return populations
    points = particles.double()
    offsets = points - (weights * points.mean(2)).sum(0)[:, None]
    features = torch.cat([offsets, offsets.abs()], 1)
    means = features.mean(2)
    gaps = means - (weights * means).sum(0)
    variance = (weights * (features.var(2) + gaps.square())).sum(0)
    error = (weights * gaps).square().sum(0) * populations / (populations - 1)
    return max(1.0, float((variance / error).nan_to_num(1.0).min()))


def _weigh(source: Particles, trials: Trials, proposal: Mixture | None, count: int, size: int) -> Draws:
    """Importance sampling with `size` points, from the prior alone or mostly from `proposal`."""
    particles = source.draw(size)
    correction = torch.zeros(1, size, dtype=torch.float64)
    if proposal:
        particles = proposal.sample(size).to(particles.dtype).where(torch.rand(size) >= _FROM_PRIOR, particles)
        prior = source.log_prior(particles).double()
        fitted = proposal.log_density(particles) + math.log1p(-_FROM_PRIOR)
        correction = prior - fitted.logaddexp(prior + math.log(_FROM_PRIOR))
    log_weights = (source.total(particles, trials) + correction).nan_to_num(-math.inf, -math.inf, -math.inf)
    if not (log_weights > -math.inf).any():
        return Draws(source.draw(count), -math.inf, 0.0)
    ess = 1 / (float(log_weights.softmax(1).square().sum()) + 1 / count)  # resampling adds its own error
    return Draws(_choose(particles, log_weights, count), float(log_mean_exp(log_weights)), ess)


def _choose(particles: Tensor, log_weights: Tensor, count: int) -> Tensor:
    return take(particles, resample(log_weights, count)[:, torch.randperm(count)])

"""The particle posterior: score, resample and move.

Particles are `(n, D, K)`: K latent vectors for each of n histories, or `(1, D, K)` if the histories share them. The
long axis is last so that compiled kernels vectorise along it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..tracing.sites import Trials
from ..tracing.trial import Trial

_NUDGE = 1e-3
_BLIND_EVERY = 6
_MOST_STAGES = 500
_KEPT = 0.8  # the share of the effective sample size that one stage of tempering keeps


class Cloud(NamedTuple):
    """Equally weighted particles. `log_evidence` is -inf for a history that none of them could explain."""

    particles: Tensor
    log_evidence: Tensor


class Particles:
    """Operations on the latents of one model. With `given_targets`, on the nuisance latents alone."""

    def __init__(self, trial: Trial, given_targets: bool = False) -> None:
        self.trial, self.given_targets = trial, given_targets
        self.free = trial.prior.nuisance if given_targets else torch.ones(trial.prior.size, dtype=torch.bool)
        self.each = trial.kernel(self.each_eagerly)
        self.total = trial.kernel(self.total_eagerly)
        self._metropolis = trial.kernel(self._metropolis_eagerly, *trial.prior.parts)

    def draw(self, count: int, truth: Tensor | None = None, n: int = 1) -> Tensor:
        """Draws from the prior. Given targets, they come from each row of `truth` and cannot be shared."""
        prior = self.trial.prior
        if not self.given_targets:
            return prior.sample(n, count).mT.contiguous()
        assert truth is not None
        return prior.resample_nuisance(truth[:, None].expand(-1, count, -1)).mT.contiguous()

    def each_eagerly(self, particles: Tensor, trials: Trials) -> Tensor:
        """(n, t, K): the log likelihood of each trial."""
        return self.trial.log_likelihood(particles.mT[:, None], *(field[:, :, None] for field in trials[:3]))

    def total_eagerly(self, particles: Tensor, trials: Trials) -> Tensor:
        """(n, K): the log likelihood of each history, with each trial raised to its weight."""
        weights = trials.weights[..., None]
        return torch.where(weights > 0, weights * self.each_eagerly(particles, trials), 0).sum(1)

    def log_prior(self, particles: Tensor) -> Tensor:
        return self.trial.prior.log_density(particles.mT, self.given_targets)

    def sensitivities(self, truth: Tensor, trials: Trials) -> Tensor:
        """(n, t, R, D): scores at the latents `truth`, whose outer products sum to each trial's Fisher information.

        They come from central differences, which suit any model. An outcome of several numbers informs several
        directions, so it takes several simulated outcomes to find them all.
        """
        (n, size), t = truth.shape, trials.weights.shape[1]
        repeats = 1 if self.trial.outcomes.size == 1 else 2 * min(size, self.trial.outcomes.size)
        if repeats > 1:
            trials = Trials(*(field.repeat_interleave(repeats, 1) for field in trials))
            trials = trials._replace(outcomes=self.trial.draw_outcome(truth[:, None], trials.designs, trials.contexts))
        offsets = _NUDGE * torch.eye(size, dtype=truth.dtype) * self.free
        scores = self.each(truth[..., None] + torch.cat([offsets, -offsets], 1), trials)
        slopes = (scores[..., :size] - scores[..., size:]) / (2 * _NUDGE * math.sqrt(repeats))
        return slopes.nan_to_num(0.0, 0.0, 0.0).reshape(n, t, repeats, size)

    def move(self, particles: Tensor, trials: Trials, jumps: Tensor) -> Tensor:
        """Metropolis steps on the posterior, one for each of the symmetric `jumps`, which are `(steps, n, D, K)`."""
        if not self.trial.prior.has_density:
            return particles
        if self.given_targets:
            jumps = jumps * self.free[:, None]
        coins = torch.rand(len(jumps), *particles[:, 0].shape, dtype=particles.dtype)
        density = torch.full_like(coins[0], -math.inf)
        particles, density = self._metropolis(particles, density, trials, torch.zeros_like(particles), coins[0])
        for jump, coin in zip(jumps, coins):
            particles, density = self._metropolis(particles, density, trials, jump, coin)
        return particles

    def _metropolis_eagerly(
        self, particles: Tensor, density: Tensor, trials: Trials, jump: Tensor, coin: Tensor
    ) -> tuple[Tensor, Tensor]:
        proposed = particles + jump
        candidate = self.total_eagerly(proposed, trials) + self.log_prior(proposed)
        accept = (coin.log() < candidate - density) & (candidate < math.inf)
        return torch.where(accept[:, None], proposed, particles), torch.where(accept, candidate, density)

    @torch.no_grad()
    def absorb(self, particles: Tensor, trials: Trials, seen: Tensor | None = None, moves: int = 8) -> Cloud:
        """Tempered SMC, from the posterior that weighs the trials by `seen` (the prior, by default) to the full one.

        Each stage raises the new trials' likelihood to a power that costs a little of the effective sample size,
        resamples, and makes `moves` Metropolis steps.
        """
        seen = torch.zeros_like(trials.weights) if seen is None else seen
        new = trials._replace(weights=trials.weights - seen)
        power = particles.new_zeros(len(particles), 1)
        log_evidence = particles.new_zeros(len(particles))
        for stage in range(_MOST_STAGES):
            scores = self.total(particles, new).nan_to_num(-math.inf, -math.inf, -math.inf)
            if stage == 0 and (scores == -math.inf).float().mean(1).max() > 0.9 and new.weights.any(0).sum() > 1:
                return self._absorb_in_turn(particles, trials, seen, moves)
            left = 1 - power
            step = _next_power(scores, left) if stage + 1 < _MOST_STAGES else left
            log_weights = torch.where(step > 0, step * scores, 0)
            log_evidence = log_evidence + log_weights.logsumexp(1) - math.log(scores.shape[1])
            power = torch.where(step < left, power + step, 1)
            particles = take(particles, resample(log_weights, scores.shape[1]))
            tempered = trials._replace(weights=seen + power * new.weights)
            particles = self.move(particles, tempered, population_jumps(particles, moves))
            if (power == 1).all():
                break
        return Cloud(particles, log_evidence)

    def _absorb_in_turn(self, particles: Tensor, trials: Trials, seen: Tensor, moves: int) -> Cloud:
        """One trial at a time, for outcomes that rule latents out altogether: no power softens a zero."""
        log_evidence = particles.new_zeros(len(particles))
        for t in (trials.weights != seen).any(0).nonzero()[:, 0].tolist():
            more = torch.cat([trials.weights[:, : t + 1], seen[:, t + 1 :]], 1)
            particles, gain = self.absorb(particles, trials._replace(weights=more), seen, moves)
            seen, log_evidence = more, log_evidence + gain
        return Cloud(particles, log_evidence)


def _next_power(scores: Tensor, most: Tensor) -> Tensor:
    """The power, up to `most`, at which weights exp(power * scores) keep enough of the possible particles effective."""
    scores = (scores - scores.amax(1, keepdim=True)).nan_to_num(0.0, neginf=-math.inf)
    wanted = _KEPT * (scores > -math.inf).sum(1, keepdim=True)

    def enough(power: Tensor) -> Tensor:
        weights = (power * scores).exp()
        return weights.sum(1, keepdim=True).square() >= wanted * weights.square().sum(1, keepdim=True)

    log_share = torch.full_like(most, -64.0)
    for halving in range(9):
        further = log_share + 32 / 2**halving
        log_share = torch.where(enough(most * further.exp()), further, log_share)
    return torch.where(enough(most), most, most * log_share.exp())


def resample(log_weights: Tensor, count: int) -> Tensor:
    """Systematic resampling along the last axis. Rows with no weight at all are resampled evenly."""
    size = log_weights.shape[-1]
    levels = (torch.arange(count) + torch.rand(*log_weights.shape[:-1], 1, dtype=log_weights.dtype)) / count
    mass = log_weights.clamp(min=-1e30).softmax(-1).cumsum_(-1)
    return torch.searchsorted(mass, levels * (mass[..., -1:] * (1 - 1e-6)), right=True).clamp_(max=size - 1)


def take(particles: Tensor, index: Tensor) -> Tensor:
    """For each history, the particles numbered `index`, which is (n, count)."""
    return particles.expand(len(index), -1, -1).gather(2, index[:, None].expand(-1, particles.shape[1], -1))


def log_mean_exp(values: Tensor) -> Tensor:
    return values.logsumexp(-1) - math.log(values.shape[-1])


def blind_jumps(particles: Tensor, steps: int) -> Tensor:
    """Jumps that assume nothing of the posterior: their size is log-uniform over three decades.

    Each moves a random half of the coordinates. Moving all at once would freeze the loose ones behind the tight ones.
    """
    n, size, count = particles.shape
    scale = 2 * (-7 * torch.rand(steps, n, 1, count, dtype=particles.dtype)).exp()
    shape = (steps, 1, size, count)  # histories are independent, so they can share directions
    return scale * (torch.randn(shape, dtype=particles.dtype) * ((torch.rand(shape) < 0.5) | (size == 1)))


def shaped_jumps(particles: Tensor, steps: int, sensitivities: Tensor) -> Tensor:
    """Jumps for particles that all start at one point, and so say nothing of the posterior's shape.

    Most follow the Gauss-Newton covariance there, (I + Σ score scoreᵀ)⁻¹, which finds thin ridges. The rest are blind.
    """
    n, size, count = particles.shape
    rows = sensitivities.flatten(1, 2).double()
    root = torch.linalg.cholesky_ex(torch.eye(size) + rows.mT @ rows).L
    root = torch.linalg.solve_triangular(root.mT, torch.eye(size, dtype=root.dtype), upper=True).nan_to_num(
        0.0, 0.0, 0.0
    )
    noise = torch.randn(size, steps, count) * (1.2 - 3.2 * torch.rand(steps, count)).exp() * (2 / math.sqrt(size))
    jumps = (root.to(particles.dtype) @ noise.flatten(1).to(particles.dtype)).view(n, size, steps, count)
    jumps = jumps.permute(2, 0, 1, 3).contiguous()
    jumps[::_BLIND_EVERY] = blind_jumps(particles, len(jumps[::_BLIND_EVERY]))
    return jumps


def population_jumps(particles: Tensor, steps: int) -> Tensor:
    """Differential evolution: differences between particles have the posterior's own scales and correlations.

    A few jumps take a whole difference, which hops between modes, and the rest shrink it by up to 50 times. Most move
    only a run of neighbouring coordinates, which tend to belong together. Blind jumps revive a collapsed population.
    """
    n, size, count = particles.shape
    shape = (steps, 1, 1, count)
    shrunk = 2.4 / math.sqrt(2 * size) * (-4 * torch.rand(shape) ** 1.5).exp()
    scales = torch.where(torch.rand(shape) < 0.1, 1.0, shrunk)
    ends, place = torch.randint(size, (2, *shape)), torch.arange(size)[:, None]
    moved = (place >= ends.amin(0)) & (place <= ends.amax(0)) | (torch.rand(shape) < 0.35)
    shuffled = particles[:, :, torch.randperm(count)].repeat(1, 1, 2)
    jumps = particles.new_empty(steps, n, size, count)
    for jump, (first, second) in zip(jumps, torch.randint(count, (steps, 2)).tolist()):
        torch.sub(shuffled[..., first : first + count], shuffled[..., second : second + count], out=jump)
    jumps *= scales * moved
    jumps[:1] = blind_jumps(particles, 1)
    return jumps

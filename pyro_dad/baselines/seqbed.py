"""SeqBED (Kleinegesse, Drovandi and Gutmann, 2020): myopic design that only simulates the model."""

import importlib.util
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError, require_count
from ..methods.particles import resample
from ..process import fresh_seed, seeded
from ..strategy import Strategy
from ..tracing.space import Position
from .lfire import Ratios
from .plain import supplied_trial

_POOL = 512  # the designs among which the Gaussian process chooses
_JITTER = 0.01  # the least gain, in nats, that counts as an improvement
_KEPT = 0.98  # how much of its offset from the mean a resampled particle keeps


class Memory(NamedTuple):
    particles: tuple[Tensor, ...]  # (K, D) for each experiment, equally weighted
    seed: int  # with it, one state always gives one design


class SeqBED(Strategy):
    """Rates designs by density ratios (LFIRE), finds the best by Bayesian optimisation, and reweights by the ratios.

    It needs the model while it runs, and scikit-learn.

    Args:
        particles: The size of each experiment's posterior: 1,000 by default, and fewer for a costly model.
        evaluations: How many designs are rated for each trial. The first third are random.
    """

    def __init__(self, model: Any, T: int, *, particles: int | None = None, evaluations: int = 15) -> None:
        if importlib.util.find_spec("sklearn") is None:
            raise ImportError("SeqBED needs scikit-learn. Install it with: pip install scikit-learn")
        particles = None if particles is None else require_count("particles", particles, least=8)
        self.evaluations = require_count("evaluations", evaluations, least=2)
        self.trial = trial = supplied_trial(model, T)
        if trial.targeted:
            raise ModelError(
                f"SeqBED measures all latents, not the target {trial.model.targets[0]!r} alone. Remove targets=, or "
                "use the greedy or variational baseline."
            )
        self.space, self.T = trial.space, trial.T
        self.particles = particles or int(min(1000, max(48, 2e5 / trial.cost)))
        self._ratios = Ratios(trial, repeats=3 if trial.looped else 16)

    def begin(self, n: int) -> Memory:
        return Memory(tuple(self.trial.prior.sample(self.particles) for _ in range(n)), fresh_seed())

    def choose(self, memory: Memory, position: Position) -> Tensor:
        designs = position.context.new_zeros(len(memory.particles), self.space.designs.size)
        with seeded(memory.seed):
            for row, particles in enumerate(memory.particles):
                designs[row] = self._optimise(particles, Position(*(field[row : row + 1] for field in position)))
        return designs

    def absorb(
        self, memory: Memory, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None
    ) -> Memory:
        trials = zip(*(part.to(self.trial.dtype) for part in (design, outcome, position.context)))
        with seeded(memory.seed + 1):
            clouds = tuple(
                self._reweight(particles, *trial) if answered is None or answered[row] else particles
                for row, (particles, trial) in enumerate(zip(memory.particles, trials))
            )
            return Memory(clouds, fresh_seed())

    def _reweight(self, particles: Tensor, design: Tensor, outcome: Tensor, context: Tensor) -> Tensor:
        """Resamples, with a jitter that keeps the cloud's mean and variance."""
        log_ratios = self._ratios.fit(particles, design, context, care=8)(outcome[None, None])[0]
        chosen = particles[resample(log_ratios, len(particles))]
        spread = chosen.std(0).maximum(particles.std(0) / len(particles))
        return chosen.mean(0).lerp(chosen, _KEPT) + math.sqrt(1 - _KEPT**2) * spread * torch.randn_like(chosen)

    def _pool(self, position: Position) -> tuple[Tensor, Tensor]:
        """Allowed designs in random order, and standardised coordinates for them."""
        space = self.space
        allowed = (space.log_weights(position)[0] > -math.inf).nonzero()[:, 0]
        index = allowed[torch.randperm(len(allowed))[:_POOL]]
        if space.free and len(index):
            index = index[torch.arange(_POOL) % len(index)]
        x = 6 * torch.rand(len(index), space.free, dtype=self.trial.dtype) - 3
        if not len(index):
            return space.candidates[:0], x
        values = space.candidates[index]
        places = torch.cat([x, (values - values.mean(0)) / values.std(0, correction=0).clamp(min=1e-12)], 1)
        designs = space.decode(x, index, position.context)
        usable = designs.isfinite().all(1)
        return designs[usable], places[usable].double()

    def _optimise(self, particles: Tensor, position: Position) -> Tensor:
        """Expected improvement chooses the designs to rate, and the process's highest mean is the one to ask."""
        designs, places = self._pool(position)
        if not len(designs):
            return designs.new_full(designs.shape[1:], math.nan)  # `propose` explains what ran out

        def rate(number: int) -> float:
            return self._ratios.information(particles, designs[number], position.context[0])

        few = len(designs) <= self.evaluations
        tried = list(range(len(designs) if few else math.ceil(self.evaluations / 3)))
        values = [rate(number) for number in tried]
        if few:
            return designs[values.index(max(values))]
        while len(tried) < self.evaluations:
            mean, deviation = _regress(places, tried, values)
            z = (mean - mean[tried].max() - _JITTER) / deviation
            improvement = deviation * (z * torch.special.ndtr(z) + (-0.5 * z**2).exp() / math.sqrt(2 * math.pi))
            improvement[tried] = -1
            tried.append(int(improvement.argmax()))
            values.append(rate(tried[-1]))
        return designs[_regress(places, tried, values)[0].argmax()]


def _regress(places: Tensor, tried: list[int], values: list[float]) -> tuple[Tensor, Tensor]:
    """A Gaussian process's mean and standard deviation at every place. So few points cannot fit its length scale."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern

    kernel = Matern(length_scale=2.0, nu=2.5)
    process = GaussianProcessRegressor(kernel, alpha=0.03, optimizer=None, normalize_y=True)
    mean, deviation = process.fit(places[tried].numpy(), values).predict(places.numpy(), return_std=True)
    return torch.from_numpy(mean), torch.from_numpy(deviation).clamp(min=1e-12)

"""A second search for histories whose posterior SMC has lost.

Tempering follows whichever region is best while the likelihood is still weak. A narrow mode that only wins later has no
particles left by then, and no number of Metropolis steps finds it again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..tracing.sites import Trials
from .particles import Particles, blind_jumps

_PROBES = 16
_DESCENT = 200  # Metropolis steps
_AT_ONCE = 25
_TRIES = 4
_CLEARLY = 3.0  # nats


def misfits(source: Particles, particles: Tensor, trials: Trials) -> Tensor:
    """(n,): whether each history is far less likely under its particles than histories that they would make."""
    few = _few(particles)
    u, (designs, _, contexts) = few.mT[:, None], (field[:, :, None] for field in trials[:3])
    scores = source.trial.log_likelihood(u, designs, source.trial.draw_outcome(u, designs, contexts), contexts)
    typical = (scores * trials.weights[..., None]).sum(1)
    return typical.mean(1) - source.total_eagerly(few, trials).mean(1) > 3 * typical.std(1) + _CLEARLY


def search_again(
    source: Particles, particles: Tensor, trials: Trials, lost: Tensor, start: Callable[[Tensor], Tensor], moves: int
) -> Tensor:
    """Replaces the particles of the `lost` histories where a better mode turns up. `start(rows)` draws from the prior.

    Each particle first descends on its own, so every basin keeps some. The result is fit to guide an importance
    proposal, but is not itself a posterior sample.
    """
    n, wanted = len(particles), lost.nonzero()[:, 0]
    tries = n if source.trial.switch.compiling else min(n, _TRIES * len(wanted))  # compiled kernels want one shape
    rows = wanted[torch.arange(tries) % len(wanted)]
    again, found = trials.rows(rows), start(rows)
    for _ in range(_DESCENT // _AT_ONCE):
        found = source.move(found, again, blind_jumps(found, _AT_ONCE))
    found = source.absorb(found, again, moves=moves).particles
    gains = (_height(source, found, again) - _height(source, particles, trials)[rows]).nan_to_num(0.0)
    gain, best = gains.where(rows == torch.arange(n)[:, None], 0).max(1)
    return found[best].where(gain[:, None, None] > _CLEARLY, particles)


def _few(particles: Tensor) -> Tensor:
    return particles[:, :, :: max(1, particles.shape[2] // _PROBES)]


def _height(source: Particles, particles: Tensor, trials: Trials) -> Tensor:
    few = _few(particles)
    return (source.total_eagerly(few, trials) + source.log_prior(few)).mean(1)

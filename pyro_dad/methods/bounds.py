"""Lower and upper bounds on the information in each history.

With θ₀ the latents that made the history h, contrastives θ₁…θ_L drawn from any q that has not seen θ₀, and weights
w = p(θ) p(h | θ) / q(θ):

    lower = log p(h | θ₀) - log mean(w₀, w₁, …, w_L)        upper = log p(h | θ₀) - log mean(w₁, …, w_L)

Their expectations lie either side of the information. With q the prior they are the sPCE and sNMC of Foster et al.
(2021), and the lower one cannot pass log(L + 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices import CPU, working_on
from ..errors import ModelError
from ..tracing.relocation import relocated
from ..tracing.sites import Trials
from ..tracing.trial import Trial
from .modes import misfits, search_again
from .particles import Particles
from .proposal import Mixture

_TERMS_AT_ONCE = 2**22
_FROM_PRIOR = 0.05


class Effort(NamedTuple):
    """L contrastives: from the prior if `particles` is 0, else from a proposal fitted to that many by SMC."""

    L: int
    particles: int = 0
    moves: int = 8

    def terms(self, T: int) -> float:
        """Roughly how many likelihood terms one history costs, counting SMC's overheads as terms too."""
        return T * self.L if not self.particles else (T + 15) * (10 * self.L + 60 * self.particles * self.moves)

    def seconds(self, trial: Trial, compiled: bool = True) -> float:
        """Roughly the time to play and score one history. It is a prediction, so that sizes never depend on a clock."""
        terms = self.terms(trial.T) * (4 if trial.targeted else 1)
        if trial.looped:
            return 1e-9 * trial.cost * (terms + 3 * trial.T)
        return 1e-9 * (trial.cost * terms * (1.5 if compiled else 12) + 6e3 * trial.T)


class Bounds:
    """Bounds for one model. With targets θ and nuisance ψ, they use I(θ; h) = I(θ, ψ; h) - I(ψ; h | θ)."""

    def __init__(self, trial: Trial, device: torch.device = CPU) -> None:
        self.trial, self.device, twin = trial, device, relocated(trial, device)
        self._joint = Particles(twin)
        self._conditional = Particles(twin, given_targets=True) if trial.targeted else None
        self.breadth = 1 if device == CPU else 16  # how many times more work it takes at once

    @torch.no_grad()
    def __call__(self, truth: Tensor, trials: Trials, effort: Effort, joint_only: bool = False) -> Tensor:
        """(2, n) lower and upper values, for a group of histories that may share their contrastives.

        The histories and the result are on the CPU, wherever the work is done.
        """
        there = truth.to(self.device), Trials(*(field.to(self.device) for field in trials)), effort
        with working_on(self.device):
            found = self._bounds(self._joint, *there)
            if self._conditional and not joint_only:
                found = found - self._bounds(self._conditional, *there).flip(0)
        return found.cpu()

    def _bounds(self, source: Particles, truth: Tensor, trials: Trials, effort: Effort) -> Tensor:
        n, t = trials.weights.shape
        own = source.total_eagerly(truth[..., None], trials)
        proposal = None
        if effort.particles:
            proposal = Mixture(self._posterior(source, truth, trials, effort)[:, source.free])
        # Compiled kernels fuse the trial axis away, so they can take far more contrastives at a time.
        held = max(
            self.trial.prior.size, 16 if proposal else t * self.trial.width // (8 if self.trial.switch.compiling else 1)
        )
        most = effort.particles or max(1, self.breadth * _TERMS_AT_ONCE // (n * held))
        chunk = most if proposal else math.ceil(effort.L / math.ceil(effort.L / most))
        total = torch.full((n,), -math.inf, dtype=torch.float64)
        for done in range(0, effort.L, chunk):
            particles = self._contrastives(source, proposal, truth, chunk)
            weights = self._log_weights(source, proposal, particles, source.total(particles, trials))
            total = total.logaddexp(weights[:, : effort.L - done].logsumexp(1).double())
        if total.isnan().any() or not own.isfinite().all():
            with CPU:
                self._explain(particles.cpu(), Trials(*(field.cpu() for field in trials)))
        with_truth = total.logaddexp(self._log_weights(source, proposal, truth[..., None], own)[:, 0].double())
        return own[:, 0] - torch.stack([with_truth - math.log(effort.L + 1), total - math.log(effort.L)])

    @staticmethod
    def _posterior(source: Particles, truth: Tensor, trials: Trials, effort: Effort) -> Tensor:
        def start(rows: Tensor) -> Tensor:
            return source.draw(effort.particles, truth[rows], len(rows))

        particles = source.absorb(start(torch.arange(len(truth))), trials, moves=effort.moves).particles
        lost = misfits(source, particles, trials)
        return search_again(source, particles, trials, lost, start, effort.moves) if lost.any() else particles

    @staticmethod
    def _contrastives(source: Particles, proposal: Mixture | None, truth: Tensor, count: int) -> Tensor:
        if proposal is None:
            return source.draw(count, truth)
        particles = source.draw(count, truth).expand(len(truth), -1, -1).clone()
        fitted = torch.rand(len(truth), 1, count) >= _FROM_PRIOR
        particles[:, source.free] = proposal.sample(count).to(truth.dtype).where(fitted, particles[:, source.free])
        return particles

    @staticmethod
    def _log_weights(source: Particles, proposal: Mixture | None, particles: Tensor, scores: Tensor) -> Tensor:
        if proposal is None:
            return scores
        prior = source.log_prior(particles).double()
        fitted = proposal.log_density(particles[:, source.free]) + math.log1p(-_FROM_PRIOR)
        weights = scores + prior - fitted.logaddexp(prior + math.log(_FROM_PRIOR))
        # Heavy tails reach latents that overflow the model, where the prior has no mass to speak of.
        return weights.nan_to_num(-math.inf, -math.inf, -math.inf)

    def _explain(self, particles: Tensor, trials: Trials) -> None:
        few = particles[:1, :, : 2**16 // trials.weights.numel() + 1].mT[:, None]
        self.trial.require_valid(few, trials.designs[:, :, None], trials.contexts[:, :, None])
        raise ModelError(
            f"The density of {' and '.join(map(repr, self.trial.outcomes.names))} is not finite for some draws of "
            "the prior. Keep its parameters finite and in range everywhere, or write the model in float64."
        )

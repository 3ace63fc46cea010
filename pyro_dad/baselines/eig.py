"""Estimates of the next trial's information under a variational posterior, by `pyro.contrib.oed` or by PCE."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro.contrib.oed import eig as oed
from torch import Tensor

from ..encoding import OutcomeEncoder
from ..errors import ModelError
from ..methods.one_step import OneStep
from ..process import seeded
from ..tracing.densities import core
from ..tracing.trial import Trial
from .elbo import Ascent, Normals, targets_first
from .guides import OUTCOME, TARGETS, LikelihoodMixture, MarginalGuide, NextTrial, NormalMixture, PosteriorGuide, Table

NAMES = ("marginal", "posterior", "vnmc", "nmc", "pce")
_GUIDE_RATE = 0.05


class Estimator:
    """Maps n beliefs, `(n, J, size)` designs and n contexts to `(n, J)` estimates in nats.

    `samples` is the number of outcomes that the marginal estimator draws for a design. The others cost more for each
    outcome, and draw fewer.
    """

    def __init__(self, trial: Trial, name: str | None, samples: int) -> None:
        name = _best_suited(trial) if name is None else name
        if name not in NAMES:
            raise ValueError(f"estimator must be one of {', '.join(map(repr, NAMES))}, not {name!r}.")
        if trial.targeted and name not in ("nmc", "posterior"):
            raise ModelError(
                f"The {name!r} estimator measures all latents, not the target {trial.model.targets[0]!r} alone. "
                "Use estimator='posterior' or 'nmc'."
            )
        if trial.looped and name in ("vnmc", "pce"):
            raise ModelError(
                f"The {name!r} estimator needs the gradient of {trial.outcomes.names[0]!r}, but the model runs in a "
                f"plain loop because of {trial.density.obstacle}. Mend that, or use estimator='marginal' or 'nmc'."
            )
        self.trial, self.name, self.samples = trial, name, samples
        self._steps = min(4, int(math.log2(samples)) // 2)
        self._side = round(4 * math.sqrt(samples))  # of the nested estimators' square of terms
        self._one_step = OneStep(trial, sampled=self._side // 2, reparameterised=True)
        if name in ("posterior", "vnmc"):
            self._encoder = OutcomeEncoder(trial.outcomes)
            with seeded(0):
                self._encoder.calibrate(trial.survey.part(trial.outcomes, trial.survey.draws.values))

    def footprint(self, components: int) -> int:
        """Roughly the most numbers that one belief and one design hold in a single tensor."""
        terms, size = self._side**2, self.trial.prior.size
        if self.name in ("posterior", "vnmc"):
            return components * (2 * self.samples + size) * (size + self._encoder.size + self.trial.width)
        if self.name == "marginal" and (self._one_step.values is not None or not self.trial.scored):
            terms = 4 * self.samples
        return terms * (self.trial.width + (components * size if self.trial.targeted else 0))

    def __call__(self, belief: Normals, designs: Tensor, context: Tensor) -> Tensor:
        if self.name == "pce":
            count = self._side if self._one_step.values is None or len(self._one_step.values) > 4 else self.samples
            particles = belief.sample((count, len(context)))[..., targets_first(self.trial)].permute(1, 2, 0)
            return self._one_step(particles.contiguous(), designs, context)[0]
        model, side = NextTrial(self.trial, belief, designs, context), self._side
        if self.name == "nmc":
            side = side // 2 if self.trial.targeted else side
            return oed.nmc_eig(model, designs, OUTCOME, TARGETS, side, side, side if self.trial.targeted else None)
        few = max(2, self.samples // 8)
        if self.name == "marginal":
            marginal = self._marginal_guide(model)
            count = side if isinstance(marginal, LikelihoodMixture) else self.samples
            return self._trained(oed.marginal_eig, model, marginal, max(2, count // 8), count)
        guide = PosteriorGuide(model, 2 * few, self._encoder)
        if self.name == "vnmc":
            return self._trained(oed.vnmc_eig, model, guide, (few // 2, 2), (2 * few, 8))
        # With eig=True, Pyro would need the mixture's entropy in closed form.
        entropy = -model.targets.log_prob(model.targets.sample((self.samples, len(context), 1))).mean(0)
        return entropy - self._trained(partial(oed.posterior_eig, eig=False), model, guide, few, self.samples)

    def _marginal_guide(self, model: NextTrial) -> MarginalGuide:
        values = self._one_step.values
        if values is not None:
            return Table(model, max(2, min(self.samples, 8 * self.samples // len(values))), values)
        return LikelihoodMixture(model, self._side) if self.trial.scored else NormalMixture(model, self.samples)

    def _trained(self, estimate: Callable[..., Tensor], model: NextTrial, guide: Any, each: Any, final: Any) -> Tensor:
        """Lets an estimator train its guide on `each` samples a step, and then judge with `final` ones."""
        optim = Ascent(guide.weights, _GUIDE_RATE, self._steps)
        with torch.enable_grad():
            found = estimate(
                model, model.designs, OUTCOME, TARGETS, each, self._steps, guide, optim, final_num_samples=final
            )
        return found.detach()


def _best_suited(trial: Trial) -> str:
    """The marginal estimator is the cheaper, but it is an upper bound: it favours designs that its guide fits badly."""
    fn = core(trial.survey.distributions[trial.outcomes.names[0]])
    normal = trial.outcomes.size == 1 and isinstance(fn, torch.distributions.Normal) and not trial.scored
    fits = normal or OneStep(trial, sampled=1).values is not None
    return "marginal" if fits and not trial.targeted else "posterior"

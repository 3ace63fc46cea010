"""A model as pure, batched functions of one trial."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError, require_count, warn
from ..process import seeded, unvalidated
from .charts import combine, list_values
from .cost import term_cost
from .declaration import as_experiment
from .densities import draw, log_density
from .design_tracing import trace_space
from .graphs import Batched, Function, trace
from .kernels import Kernel, Result
from .prior import Prior
from .recording import stop_gradient
from .sites import Layout
from .space import DesignSpace
from .supports import core, has_valid_parameters, is_generic_transform
from .survey import Survey
from .switch import Switch

_MOST_PER_TRIAL_VALUES = 512


class Trial:
    """One trial of an experiment of T trials, for one job: each function holds the constants of its first use.

    Methods take latents u (see `Prior`) and flat designs, outcomes and contexts (see `Trials`). Each is
    `(*batch, size)`, with the same number of batch axes, and those broadcast.
    """

    def __init__(self, model: Any, T: int) -> None:
        self.model, self.T = as_experiment(model), require_count("T", T)
        with seeded(0), torch.no_grad(), unvalidated():
            self.survey = survey = Survey(self.model, self.T)
            self.designs, self.outcomes, self.dtype = survey.designs, survey.outcomes, survey.dtype
            self.prior = Prior(survey)
            values, context = survey.examples
            self._example = (
                self.prior.coordinates(self.prior.sample(len(values))),
                *(survey.part(layout, values) for layout in (survey.per_trial, self.designs, self.outcomes)),
                context,
            )
            self.per_trial_values = self._list(survey.per_trial)
            if len(self.per_trial_values) > _MOST_PER_TRIAL_VALUES:
                raise ModelError(
                    f"Summing out {survey.per_trial.names[0]!r} takes {len(self.per_trial_values):,} terms, and the "
                    f"limit is {_MOST_PER_TRIAL_VALUES}. Write the outcome as a mixture distribution instead."
                )
            self.density = self._trace_density((*survey.per_trial.names, *self.outcomes.names))
        self.switch = Switch()
        self._obstacle = self.density.obstacle or survey.sampling_obstacle
        if self._obstacle:
            warn(
                f"The model runs in a plain loop, thousands of times slower, because this cannot be batched: "
                f"{self._obstacle}. To make it fast, keep values as tensors: use torch.where for `if`, "
                "torch functions for `math` and .item(), and torch.stack for filling or building a tensor."
            )

    @classmethod
    def of(cls, model: Any, T: int) -> "Trial":
        """Traces a model. The library's own callers pass a `Trial` instead, to share one between jobs."""
        if not isinstance(model, Trial):
            return cls(model, T)
        return model if model.T == T else cls(model.model, T)

    @cached_property
    def space(self) -> DesignSpace:
        with seeded(0), torch.no_grad(), unvalidated():
            return trace_space(self.survey)

    @property
    def looped(self) -> bool:
        return self._obstacle is not None

    @cached_property
    def targeted(self) -> bool:
        return bool(self.prior.nuisance.any())

    @cached_property
    def cost(self) -> float:
        """Roughly the nanoseconds that one compiled likelihood term takes. Default sizes scale with it."""
        return len(self.per_trial_values) * (4e5 if self.looped else term_cost(self.density))

    @cached_property
    def width(self) -> int:
        """The most numbers that one likelihood term holds in a single tensor."""
        return len(self.per_trial_values) * max(self.density.sizes())

    def trace_for_methods(self) -> None:
        """Traces now all that training and the bounds would otherwise trace on first use."""
        _ = self.space, self.sampler, self.cost, self.width, self.scored and self._scored_density
        _ = self.targeted and self.prior.draw_nuisance

    def kernel(self, fn: Callable[..., Result], *uses: Batched | None) -> Callable[..., Result]:
        """`fn`, compiled whenever `switch` is on, if the traced functions that it `uses` allow that."""
        return Kernel(fn, self.switch) if all(part.fusable for part in (self.density, *uses) if part) else fn

    def log_likelihood(self, u: Tensor, design: Tensor, outcome: Tensor, context: Tensor) -> Tensor:
        return self._summed(self.density, u, design, outcome, context)

    def log_scored(self, u: Tensor, design: Tensor, outcome: Tensor, context: Tensor) -> Tensor:
        """The part of the log likelihood that is due to outcomes with no reparameterised sampler."""
        return self._summed(self._scored_density, u, design, outcome, context)

    def draw_outcome(self, u: Tensor, design: Tensor, context: Tensor) -> Tensor:
        """Outcomes, through which gradients flow at the sites that are not `scored`."""
        return self.sampler(self.prior.coordinates(u), design, context)

    def require_valid(self, u: Tensor, design: Tensor, context: Tensor) -> None:
        """Raises `ModelError` if a site's distribution is invalid at any of these latents and designs."""
        names = (*self.survey.per_trial.names, *self.outcomes.names)
        bad = self._validator(self.prior.coordinates(u), design, context) == 0
        if bad.any():
            *row, site = bad.nonzero()[0].tolist()
            batch = bad.shape[:-1]
            where = {
                **self.prior.values(u.expand(*batch, -1)[tuple(row)]),
                **self.designs.unpack(design.expand(*batch, -1)[tuple(row)]),
            }
            raise ModelError(
                f"Site {names[site]!r} has invalid parameters, or a density that is not finite, at "
                + ", ".join(f"{name}={value.numpy(force=True)}" for name, value in where.items())
                + ". Keep its parameters finite and in range there, or narrow the prior or the design space."
            )

    @cached_property
    def scored(self) -> tuple[str, ...]:
        """The outcomes whose draws carry no gradient."""
        survey = self.survey
        mixed = set(survey.per_trial.names).intersection(
            survey.dependants(survey.designs.names + survey.outcomes.names, past=True)
        )
        plain = tuple(s.name for s in self.outcomes if s.discrete or not core(survey.distributions[s.name]).has_rsample)
        return self.outcomes.names if mixed or (plain and survey.per_trial.names) else plain

    def is_finite(self, name: str) -> bool:
        """Whether a site is discrete and bounded."""
        place, findings = self.survey.sites.slices[name], self.survey.findings
        listed = self.survey.sites[name].discrete and not is_generic_transform(core(self.survey.distributions[name]))
        return listed and bool((findings.upper - findings.lower)[:, place].isfinite().all())

    def outcome_values(self) -> Tensor:
        """Every outcome of a trial, if all its sites are finite. Those that a trial rules out have no likelihood."""
        with torch.device("cpu"):
            return self._list(self.outcomes).to(self.prior.nuisance.device)

    def _list(self, layout: Layout) -> Tensor:
        survey = self.survey
        tables = [
            list_values(n, survey.distributions[n], survey.span(n, margin=layout is survey.per_trial))
            for n in layout.names
        ]
        return combine(" and ".join(layout.names), tables).to(self.dtype)

    def _summed(self, density: Batched, u: Tensor, *row: Tensor) -> Tensor:
        """A density with the per-trial sites summed out."""
        values = self.per_trial_values[(slice(None), *[None] * (u.ndim - 1))]
        terms = density(self.prior.coordinates(u)[None], values, *(part[None] for part in row))[..., 0]
        return terms[0] if len(terms) == 1 else terms.logsumexp(0)

    def _run(self, coordinates: Tensor, design: Tensor, context: Tensor, decide: Callable[[str, Any], Tensor]) -> None:
        """Runs the model, with `decide` choosing the per-trial sites and the outcomes."""
        latent, designs = self.prior.chooser(coordinates), self.designs.unpack(design)

        def choose(name: str, fn: Any) -> Tensor:
            if name in designs:
                return designs[name].clone()
            return latent(name, fn) if name in self.survey.latents.names else decide(name, fn).clone()

        self.survey.run(choose, context)

    def _trace_density(self, names: Collection[str]) -> Batched:
        def density(coordinates: Tensor, per_trial: Tensor, design: Tensor, outcome: Tensor, context: Tensor) -> Tensor:
            values, terms = {**self.survey.per_trial.unpack(per_trial), **self.outcomes.unpack(outcome)}, []

            def decide(name: str, fn: Any) -> Tensor:
                if name in names:
                    terms.append(log_density(fn, values[name]).to(self.dtype))
                return values[name]

            self._run(coordinates, design, context, decide)
            return sum(terms[1:], terms[0])[None]

        return trace(density, *self._example, obstacle=self.survey.obstacle)

    def _trace_random(self, fn: Function) -> Batched:
        coordinates, _, design, _, context = self._example
        return trace(fn, coordinates, design, context, random=True, obstacle=self._obstacle)

    @cached_property
    def _scored_density(self) -> Batched:
        return self.density if self.scored == self.outcomes.names else self._trace_density(self.scored)

    @cached_property
    def sampler(self) -> Batched:
        smooth = set(self.outcomes.names).difference(self.scored)

        def sample(coordinates: Tensor, design: Tensor, context: Tensor) -> Tensor:
            values: dict[str, Tensor] = {}

            def decide(name: str, fn: Any) -> Tensor:
                values[name] = draw(fn) if name in smooth else stop_gradient(draw(fn))
                return values[name]

            self._run(coordinates, design, context, decide)
            return self.outcomes.pack(values)

        return self._trace_random(sample)

    @cached_property
    def _validator(self) -> Batched:
        def validate(coordinates: Tensor, design: Tensor, context: Tensor) -> Tensor:
            flags = {}

            def decide(name: str, fn: Any) -> Tensor:
                value = draw(fn)
                density = log_density(fn, value)
                flags[name] = has_valid_parameters(fn) & (density == density) & value.isfinite().all()
                return value

            self._run(coordinates, design, context, decide)
            return torch.stack([flags[n] for n in (*self.survey.per_trial.names, *self.outcomes.names)]).to(self.dtype)

        return self._trace_random(validate)

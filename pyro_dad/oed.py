"""A decorated model in the form that `pyro.contrib.oed` expects.

Its estimators add samples by expanding the design leftwards, and rely on the model to broadcast. A model of one trial
need not, so each site is presented through traced functions that are mapped over the batch.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyro
import torch
from pyro.distributions.torch_distribution import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .errors import ModelError
from .flattening import require_designs
from .process import seeded, unvalidated
from .tracing.densities import core, draw, log_density, pick
from .tracing.graphs import Batched, trace
from .tracing.sites import first_context
from .tracing.trial import Trial


class Assembled(TorchDistribution):
    """A distribution made of a density and, if it is ever drawn from, a sampler that takes the batch shape."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.dependent

    def __init__(
        self,
        batch: Sequence[int],
        event: Sequence[int],
        density: Callable[[Tensor], Tensor],
        sampler: Callable[[torch.Size], Tensor] | None = None,
        has_rsample: bool = False,
        entropy: Callable[[], Tensor] | None = None,
    ) -> None:
        super().__init__(torch.Size(batch), torch.Size(event), validate_args=False)
        self._density, self._sampler, self._entropy, self.has_rsample = density, sampler, entropy, has_rsample

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if self._sampler is None:
            raise NotImplementedError("This distribution only scores values.")
        return self._sampler(torch.Size(sample_shape) + self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        axes = value.ndim - len(self.event_shape)
        shape = torch.broadcast_shapes(value.shape[:axes], self.batch_shape)
        return self._density(compact(value, axes)).expand(shape)

    def entropy(self) -> Tensor:
        return super().entropy() if self._entropy is None else self._entropy().expand(self.batch_shape)


def compact(value: Tensor, axes: int) -> Tensor:
    """Undoes `expand` along the first `axes`, so that what is repeated is computed once."""
    if value.is_leaf and value.requires_grad:
        return value
    return value[tuple(slice(1) if stride == 0 else slice(None) for stride in value.stride()[:axes])]


def _call(fn: Batched, parts: Sequence[Tensor]) -> Tensor:
    if fn.obstacle and torch.is_grad_enabled() and any(part.requires_grad for part in parts):
        raise ModelError(
            f"This needs the model's gradient, which it lacks because this cannot be batched: {fn.obstacle}. "
            "Keep values as tensors there, or use nmc_eig, marginal_eig or posterior_eig with a detached design."
        )
    axes = max(part.ndim for part in parts)
    return fn(*(part[(None,) * (axes - part.ndim)] for part in parts))


class _Conditional:
    """One site's distribution given the sites in `known`, with any per-trial sites summed out."""

    def __init__(self, trial: Trial, name: str, known: Sequence[str]) -> None:
        survey = trial.survey
        self.trial, self.site, self.known = trial, survey.sites[name], tuple(known)
        self.latent = name in survey.latents.names
        self.hidden = trial.per_trial_values[:1] if self.latent else trial.per_trial_values
        self.context = first_context(1, trial.designs, trial.outcomes)[0]
        rows = survey.examples.values
        example = [survey.part(survey.per_trial, rows), *(rows[:, survey.sites.slices[n]] for n in (*known, name))]
        self.density = trace(self._density_one, *example, obstacle=survey.obstacle)
        self.sampler = trace(self._draw_one, *example[:-1], random=True, obstacle=self.density.obstacle)
        self.has_rsample = core(survey.distributions[name]).has_rsample and name not in trial.scored

    def __call__(self, batch: Sequence[int], values: dict[str, Tensor]) -> Assembled:
        """`values` are flat, `(*batch, size)`."""
        site, given = self.site, [values[name] for name in self.known]

        def weigh(value: Tensor) -> tuple[Tensor, Tensor]:
            """For each per-trial value, on the last axis: its log probability so far, and the site's density."""
            parts = [self.hidden, *(part[..., None, :] for part in (*given, value))]
            return _call(self.density, parts).unbind(-1)  # type: ignore[return-value]

        def density(value: Tensor) -> Tensor:
            earlier, own = weigh(self.flat(value))
            return own[..., 0] if len(self.hidden) == 1 else (earlier.log_softmax(-1) + own).logsumexp(-1)

        def sampler(shape: torch.Size) -> Tensor:
            hidden = self.hidden[0].expand(*shape, -1)
            if len(self.hidden) > 1:
                earlier = weigh(self.flat(self.trial.survey.reference[site.name]))[0]
                hidden = self.hidden[pick(earlier.detach().expand(*shape, -1))]
            return _call(self.sampler, [hidden, *given]).reshape(shape + site.shape).to(site.dtype)

        return Assembled(batch, site.shape, density, sampler, self.has_rsample, self._entropy if self.latent else None)

    def flat(self, value: Tensor) -> Tensor:
        batch = value.shape[: value.ndim - len(self.site.shape)]
        return compact(value, len(batch)).to(self.trial.dtype)[..., None].flatten(len(batch))

    def _entropy(self) -> Tensor:
        """Given the earlier latents and averaged over them, so that the sites' entropies add up to the joint one."""
        survey, name = self.trial.survey, self.site.name
        if survey.is_fixed(name):
            with suppress(NotImplementedError):
                return survey.distributions[name].entropy().sum()
        return -survey.findings.log_density[:, survey.sites.names.index(name)].mean()

    def _reach(self, hidden: Tensor, given: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """Runs the model up to the site. Gives its distribution, and the density of per-trial sites and outcomes."""
        survey, name = self.trial.survey, self.site.name
        values = {**survey.reference, **survey.per_trial.unpack(hidden)}
        for other, flat in zip(self.known, given):
            values[other] = flat.reshape(survey.sites[other].shape).to(survey.sites[other].dtype)
        met = {}

        def choose(other: str, fn: Any) -> Tensor:
            met[other] = fn
            return values[other].clone()

        survey.run(choose, self.context, name)
        weighed = (*survey.per_trial.names, *survey.outcomes.names) if len(self.hidden) > 1 else ()
        terms = [log_density(met[n], values[n]) for n in weighed if n in met and n != name]
        return met[name], sum(terms, torch.zeros((), dtype=survey.dtype))

    def _density_one(self, hidden: Tensor, *parts: Tensor) -> Tensor:
        fn, earlier = self._reach(hidden, parts[:-1])
        own = log_density(fn, parts[-1].reshape(self.site.shape).to(self.site.dtype))
        return torch.stack([earlier, own.to(earlier.dtype)])

    def _draw_one(self, hidden: Tensor, *given: Tensor) -> Tensor:
        return draw(self._reach(hidden, given)[0]).reshape(-1).to(self.trial.dtype)


class Bridge:
    """A Pyro model of a batch of first trials, which takes their designs. Made by `oed_model`.

    Attributes:
        observation_labels: The outcome sites.
        target_labels: The model's `targets`, or else all its latents.
    """

    def __init__(self, trial: Trial) -> None:
        self.trial, latents = trial, trial.survey.latents.names
        self.observation_labels = list(trial.outcomes.names)
        self.target_labels = list(trial.model.targets or latents)
        order = (*latents, *trial.designs.names, *trial.outcomes.names)
        with seeded(0), torch.no_grad(), unvalidated():
            self._sites = {
                name: _Conditional(trial, name, order[:i])
                for i, name in enumerate(order)
                if name not in trial.designs.names
            }
        sites = trial.designs.sites
        self._shape = sites[0].shape if len(sites) == 1 else (trial.designs.size,)

    def pack(self, **designs: Any) -> Tensor:
        """The design tensor for values given by site name, each `(*batch, *site_shape)`. Batch axes broadcast."""
        layout = self.trial.designs
        if set(designs) != set(layout.names):
            raise ValueError(f"The designs are {sorted(designs)}, but the model's are {sorted(layout.names)}.")
        values = {name: torch.as_tensor(value, dtype=layout.dtype) for name, value in designs.items()}
        batch = torch.broadcast_shapes(*(_batch_of(values[s.name], s.shape, repr(s.name)) for s in layout))
        flat = layout.pack({s.name: values[s.name].expand(batch + s.shape) for s in layout}, batch)
        return flat.reshape(batch + self._shape)

    def __call__(self, design: Tensor) -> dict[str, Tensor]:
        """Draws the latents and the outcomes, once for each design, and returns the outcomes by name."""
        layout, design = self.trial.designs, torch.as_tensor(design)
        batch = _batch_of(design, self._shape, " and ".join(map(repr, layout.names)))
        flat = compact(design, len(batch)).to(layout.dtype)[..., None].flatten(len(batch))
        require_designs(self.trial.space, flat.detach())
        values, drawn = {name: flat[..., place] for name, place in layout.slices.items()}, {}
        for name, site in self._sites.items():
            drawn[name] = pyro.sample(name, site(batch, values))
            values[name] = site.flat(drawn[name])
        return {name: drawn[name] for name in self.observation_labels}


def _batch_of(design: Tensor, shape: tuple[int, ...], names: str) -> torch.Size:
    axes = design.ndim - len(shape)
    if axes < 0 or design.shape[axes:] != shape:
        raise ValueError(f"The design for {names} has shape {tuple(design.shape)}. It must be (*batch, *{shape}).")
    return design.shape[:axes]


def oed_model(model: Any) -> Bridge:
    """The model as a function of a batch of designs, for the estimators in `pyro.contrib.oed.eig`.

    With one design site, designs are `(*batch, *site_shape)`. With several they are `(*batch, size)`: each site
    flattened, in the order in which the model draws them, as `.pack(name=values, ...)` builds it. Latents and outcomes
    keep their names and units, and each is one event, so a guide's sites need `to_event` over their whole shape.
    Per-trial sites are summed out, and `past` is that of the first trial.
    """
    return Bridge(model if isinstance(model, Trial) else Trial(model, 1))

"""A model's latents as one standardised, unconstrained vector u."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .charts import Chart, QuantileChart, chart, require_chartable
from .graphs import Batched, trace
from .sites import Layout, Site
from .survey import Survey, centre_and_spread


class Prior:
    """Draws of u, its density, and the latent values that it stands for.

    `nuisance` marks the entries of u that are not targets. `has_density` is false where rounding piles draws on the
    edge of a support, as with Gamma(0.01, 0.01): the draws and the density then disagree, so only draws may be used.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey, latents = survey, survey.latents
        for name in latents.names:
            require_chartable(name, survey.distributions[name])
        self._spans = {site.name: survey.span(site.name, margin=True) for site in latents if site.discrete}
        sites = [Site(s.name, self._chart(s.name, survey.distributions[s.name]).shape, self._dtype(s)) for s in latents]
        self._layout = Layout(sites, survey.dtype)
        self.size, self.dtype = self._layout.size, survey.dtype
        self._targets = survey.model.targets or latents.names
        self.nuisance = torch.tensor([site.name not in self._targets for site in sites for _ in range(site.size)])

        self._centre, self._spread = torch.zeros(self.size, dtype=self.dtype), torch.ones(self.size, dtype=self.dtype)
        blank = torch.zeros(len(survey.examples.values), self.size, dtype=self.dtype)
        self._log_density = trace(self._log_density_one, blank + torch.linspace(-1, 1, len(blank))[:, None])
        self._draw = self._sampler(blank, keep=())
        raw = self._draw(blank[:1].expand(len(survey.draws.values), -1))
        self._centre, self._spread = (stat.to(self.dtype) for stat in centre_and_spread(raw))
        on_edge = ((raw == raw.amin(0)) | (raw == raw.amax(0)) | ~raw.isfinite()).sum(0)
        self.has_density = bool(on_edge.max() <= 4 + len(raw) / 1000)

    def sample(self, *batch: int) -> Tensor:
        return self._standardise(self._draw(self._centre.expand(*batch, -1)))

    def resample_nuisance(self, u: Tensor) -> Tensor:
        """Keeps the targets, and draws the other latents given them."""
        return torch.where(self.nuisance, self._standardise(self.draw_nuisance(self.coordinates(u))), u)

    def log_density(self, u: Tensor, given_targets: bool = False) -> Tensor:
        """The density of u, or of its nuisance entries given its targets."""
        target, nuisance = self._log_density(self.coordinates(u)).unbind(-1)
        if given_targets:
            return nuisance + (self._spread.log() * self.nuisance).sum()
        return target + nuisance + self._spread.log().sum()

    def values(self, u: Tensor) -> dict[str, Tensor]:
        """The latents by name, in the model's units."""
        return self._survey.latents.unpack(self._values(self.coordinates(u)))

    def coordinates(self, u: Tensor) -> Tensor:
        return self._centre + self._spread * u

    def chooser(self, coordinates: Tensor) -> Callable[[str, Any], Tensor]:
        """Gives each latent site its value, during one run of the model."""
        z = self._layout.unpack(coordinates)
        return lambda name, fn: self._chart(name, fn).value(z[name].clone())

    def _standardise(self, coordinates: Tensor) -> Tensor:
        return (coordinates - self._centre) / self._spread

    def _dtype(self, site: Site) -> torch.dtype:
        return site.dtype if site.dtype.is_floating_point else self._survey.dtype

    def _chart(self, name: str, fn: Any) -> Chart | QuantileChart:
        return chart(name, fn, self._spans.get(name, range(0)))

    def _walk(self, coordinates: Tensor, redraw: Collection[str] = ()) -> dict[str, tuple[Any, Tensor]]:
        """Each latent's chart and coordinates, in one run of the model."""
        given, found = self._layout.unpack(coordinates), {}

        def choose(name: str, fn: Any) -> Tensor:
            view = self._chart(name, fn)
            found[name] = view, view.draw().to(given[name].dtype) if name in redraw else given[name]
            return view.value(found[name][1].clone())

        self._survey.replay(choose, self._survey.examples.contexts[0], self._layout.names)
        return found

    def _log_density_one(self, coordinates: Tensor) -> Tensor:
        totals = [torch.zeros((), dtype=self.dtype)] * 2
        for name, (view, z) in self._walk(coordinates).items():
            totals[name not in self._targets] = totals[name not in self._targets] + view.log_density(z)
        return torch.stack(totals)

    def _sampler(self, example: Tensor, keep: Collection[str]) -> Batched:
        def draw(coordinates: Tensor) -> Tensor:
            found = self._walk(coordinates, set(self._layout.names).difference(keep))
            return self._layout.pack({name: z for name, (_, z) in found.items()})

        return trace(draw, example, random=True, obstacle=self._log_density.obstacle)

    @cached_property
    def draw_nuisance(self) -> Batched:
        return self._sampler(self._centre.expand(2, -1), keep=self._targets)

    @cached_property
    def _values(self) -> Batched:
        def values(coordinates: Tensor) -> Tensor:
            return self._survey.latents.pack({name: c.value(z) for name, (c, z) in self._walk(coordinates).items()})

        return trace(values, self._centre.expand(2, -1))

    @property
    def parts(self) -> tuple[Batched, ...]:
        return self._log_density, self._draw

"""Finds a model's sites, their bounds and their dependencies, by running it."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import ModelError
from ..process import other_randomness_restored
from . import checks
from .declaration import Experiment, Past
from .densities import draw, log_density
from .graphs import loop, trace
from .running import Choose, Runner
from .sites import Layout, Site, first_context, next_context, tables_checked
from .supports import bounds, core, has_valid_parameters, is_discrete

_EXAMPLES = 4
_WIDEST_SPAN = 200_000


class Draws(NamedTuple):
    """Simulated trials, one to a row. `values` holds every site, in the order of `Survey.sites`."""

    values: Tensor
    contexts: Tensor


class Findings(NamedTuple):
    """What each row of some `Draws` shows: a column for each site in the first two, for each element in the rest."""

    log_density: Tensor
    valid: Tensor
    lower: Tensor
    upper: Tensor


class Survey:
    """The sites of a model over T trials: their roles, their bounds and what each depends on."""

    def __init__(self, model: Experiment, T: int) -> None:
        self.model, self.T, self._runner = model, T, Runner(model)
        self.distributions: dict[str, Any] = {}  # these two are from one run, on the first trial
        self.reference: dict[str, Tensor] = {}
        self._wide = False
        model.require_complete()
        with other_randomness_restored() as used_others:
            self._discover()
            checks.require_roles(self)
            self.dtype = torch.float64 if self._wide else torch.float32
            self._lay_out(
                Site(name, tuple(value.shape), value.dtype, is_discrete(self.distributions[name]))
                for name, value in self.reference.items()
            )
            self.examples = self._examples()
            self._inspect = trace(self.inspect_one, *self.examples)
            checks.require_repeatable(self, self._simulate_one, self._inspect, used_others)
            self.obstacle = self._inspect.obstacle
            self._simulate = trace(self._simulate_one, self.examples.contexts, random=True, obstacle=self.obstacle)
            self.sampling_obstacle = self._simulate.obstacle
            self.draws = self._draw_many()
        self.findings = self.inspect(self.draws)
        self._lay_out(self._bounded(site) for site in self.sites)
        checks.require_independence(self)
        checks.require_precision(self)

    def run(self, choose: Choose, context: Tensor, last: str | None = None) -> None:
        """Runs one trial, in the given context, with `choose` deciding each site up to `last`."""

        def previous(name: str) -> tuple[Tensor, Tensor]:
            if name in self.designs.names:
                return context[0] > 0, self.designs.unpack(context[2 : 2 + self.designs.size])[name]
            if name in self.outcomes.names:
                return context[1] > 0, self.outcomes.unpack(context[2 + self.designs.size :])[name]
            raise ModelError(f"past.last({name!r}) names neither a design nor an outcome. Use one of those sites.")

        def checked(name: str, fn: Any) -> Tensor:
            if name not in self.reference or tuple(fn.batch_shape + fn.event_shape) != self.sites[name].shape:
                raise _unstable(name)
            return choose(name, fn).to(self.sites[name].dtype)

        seen = self._runner(checked, Past(context[0].long(), previous), last)
        expected = self.sites.names[: None if last is None else self.sites.names.index(last) + 1]
        for name in set(expected).difference(seen):
            raise _unstable(name)

    def replay(self, choose: Choose, context: Tensor, names: Collection[str], fixed: bool = False) -> None:
        """Lets `choose` decide the sites in `names`, while earlier ones keep their reference values.

        Where their distributions are `fixed`, the model need not run at all.
        """
        order = [name for name in self.sites.names if name in names]
        if fixed:
            for name in order:
                choose(name, self.distributions[name])
        else:
            self.run(lambda n, fn: choose(n, fn) if n in names else self.reference[n].clone(), context, order[-1])

    def part(self, layout: Layout, values: Tensor) -> Tensor:
        """The columns of `values` that hold one group of sites."""
        return torch.cat([values[..., :0], *(values[..., self.sites.slices[name]] for name in layout.names)], -1)

    def inspect(self, draws: tuple[Tensor, Tensor]) -> Findings:
        n, size = len(self.sites.names), self.sites.size
        return Findings(*self._inspect(*draws).split([n, n, size, size], -1))

    def dependants(self, on: Iterable[str], past: bool = False, bounds_only: bool = False) -> list[str]:
        """The other sites whose distribution changes when the sites `on`, and perhaps the past, are shuffled."""
        on, past = set(on), past and self.model.takes_past
        if not on and not past:
            return []
        values, contexts = (field[: 48 if self.obstacle else 1024] for field in self.draws)
        shuffled = values.clone()
        for name in on:
            shuffled[:, self.sites.slices[name]] = values[:, self.sites.slices[name]].roll(1, 0)
        after = self.inspect(Draws(shuffled, contexts.roll(1, 0) if past else contexts))
        changed = Findings(
            *(~torch.isclose(a, b[: len(a)], 1e-6, 0, equal_nan=True).all(0) for a, b in zip(after, self.findings))
        )
        return [
            name
            for i, (name, place) in enumerate(self.sites.slices.items())
            if name not in on
            and ((changed.lower | changed.upper)[place].any() or (not bounds_only and changed.log_density[i]))
        ]

    def is_fixed(self, name: str, bounds_only: bool = False) -> bool:
        """Whether a site's distribution is the same on every trial."""
        return name not in self.dependants(set(self.sites.names) - {name}, past=True, bounds_only=bounds_only)

    def span(self, name: str, margin: bool = False) -> range:
        """The integers that a discrete site can take. An open end stops at the farthest draw, or well past it."""
        if isinstance(core(self.distributions[name]), dist.Empirical):  # it lists its own values
            return range(0)
        place = self.sites.slices[name]
        seen = self.draws.values[:, place]
        low, high = float(self.findings.lower[:, place].min()), float(self.findings.upper[:, place].max())
        if high - low > (256 if margin else 1e15):
            room = float(seen.max() - seen.min()) + 20 if margin else 0
            low, high = max(low, float(seen.min()) - room), min(high, float(seen.max()) + room)
        if margin and high - low > _WIDEST_SPAN:
            raise ModelError(f"Site {name!r} ranges over more than {_WIDEST_SPAN:,} integers. Make it continuous.")
        return range(int(low), int(high) + 1)

    def _discover(self) -> None:
        def choose(name: str, fn: Any) -> Tensor:
            if isinstance(core(fn), dist.Delta):
                raise ModelError(f"Site {name!r} is a Delta. Give a design a range, and an outcome some noise.")
            if core(fn).support is None:
                raise NotImplementedError
            value = draw(fn).detach()
            self.distributions[name], self.reference[name] = fn, value
            self._wide |= torch.float64 in (value.dtype, log_density(fn, value).dtype)
            return value.clone()

        try:
            self._runner(choose, Past())
        except (RuntimeError, IndexError):
            if not self.model.takes_past:
                raise
            try:
                self._runner(choose, _FloatPast())
            except (RuntimeError, IndexError) as error:
                raise ModelError(
                    f"The model fails on the first trial, after sites {list(self.reference)}: {error}. If it uses "
                    "past.last(site, default), give the default that site's shape and dtype."
                ) from error

    def _lay_out(self, sites: Iterable[Site]) -> None:
        self.sites, model = Layout(list(sites), self.dtype), self.model

        def group(names: Collection[str]) -> Layout:
            return Layout([site for site in self.sites if site.name in names], self.dtype)

        self.designs, self.outcomes, self.per_trial = group(model.design), group(model.outcome), group(model.per_trial)
        self.latents = group(set(self.sites.names) - {*model.design, *model.outcome, *model.per_trial})

    def _bounded(self, site: Site) -> Site:
        place = self.sites.slices[site.name]
        lower, upper = self.findings.lower[:, place], self.findings.upper[:, place]
        return replace(
            site,
            lower=float(lower.min()) if (lower == lower[0]).all() else -math.inf,
            upper=float(upper.max()) if (upper == upper[0]).all() else math.inf,
        )

    def _simulate_one(self, context: Tensor) -> Tensor:
        values: dict[str, Tensor] = {}
        self.run(lambda name, fn: values.setdefault(name, draw(fn).detach()).clone(), context)
        return self.sites.pack(values)

    def inspect_one(self, flat: Tensor, context: Tensor) -> Tensor:
        values, found = self.sites.unpack(flat), {}

        def choose(name: str, fn: Any) -> Tensor:
            value = values[name]
            found[name] = log_density(fn, value), has_valid_parameters(fn), *bounds(fn, value)
            return value.clone()

        self.run(choose, context)
        columns = zip(*(found[name] for name in self.sites.names))
        return torch.cat([part.reshape(-1).to(self.dtype) for column in columns for part in column])

    def _following(self, draws: Draws) -> Tensor:
        design, outcome = self.part(self.designs, draws.values), self.part(self.outcomes, draws.values)
        return next_context(draws.contexts, design, outcome)

    def _examples(self) -> Draws:
        contexts = first_context(_EXAMPLES, self.designs, self.outcomes)
        if self.model.takes_past and self.T > 1:
            contexts[1:] = self._following(Draws(loop(self._simulate_one, contexts[1:]), contexts[1:]))
        with tables_checked(self.designs, int(contexts[-1, 0])):
            return Draws(loop(self._simulate_one, contexts), contexts)

    def _draw_many(self) -> Draws:
        """Trials with random designs, in shuffled order, less those in which the design space had run out."""
        steps = self.T if self.model.takes_past else 1
        width = max(self.sites.size, *self._simulate.sizes(), *self._inspect.sizes())
        rows = 256 if self.sampling_obstacle else min(8192, max(256, 2**22 // width))
        start = contexts = first_context(math.ceil(rows / steps), self.designs, self.outcomes)
        design_columns = [self.sites.names.index(name) for name in self.designs.names]
        kept: list[list[Tensor]] = []
        for t in range(steps):
            with tables_checked(self.designs, t):
                draws = Draws(self._simulate(contexts), contexts)
            valid = self.inspect(draws).valid[:, design_columns] > 0
            if not kept and not valid.any(0).all():
                name = self.designs.names[int(valid.any(0).int().argmin())]
                raise ModelError(f"Design {name!r} has an empty range or invalid parameters on the first trial.")
            kept.append([field[valid.all(1)] for field in draws])
            contexts = torch.where(valid.all(1, keepdim=True), self._following(draws), start)
        values, contexts = (torch.cat(field) for field in zip(*kept))
        order = torch.randperm(len(values))
        return Draws(values[order], contexts[order])


class _FloatPast(Past):
    """For a first run in which `past.last(site, 0)` must be a float, before any site's dtype is known."""

    def last(self, site: str, default: Any) -> Tensor:
        return super().last(site, default) * 1.0


def _unstable(name: str) -> ModelError:
    return ModelError(
        f"Site {name!r} is not drawn, with the same shape, on every run. Draw every site every time, and choose "
        "between values with torch.where."
    )


def centre_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median and a standard deviation that heavy tails do not inflate. Non-finite rows are ignored."""
    values = values.double().where(values.isfinite(), math.nan)
    if not values.numel():
        return values.new_zeros(values.shape[1]), values.new_ones(values.shape[1])
    low, centre, high = values.nanquantile(values.new_tensor([0.1, 0.5, 0.9]), dim=0).nan_to_num()
    spread = ((high - low) / 2.563).where(high > low, (values - centre).square().nanmean(0).sqrt())
    return centre, spread.where(spread > 0, 1.0)

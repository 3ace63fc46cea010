"""Builds a model's `DesignSpace`."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ModelError
from .charts import Chart, chart, combine, list_values, require_chartable
from .densities import log_density
from .graphs import Batched, trace
from .sites import Layout, Site
from .space import DesignSpace, possible
from .supports import bounds, has_valid_parameters, in_support
from .survey import Survey, centre_and_spread


def trace_space(survey: Survey) -> DesignSpace:
    designs, model = survey.designs, survey.model
    finite = [site.name for site in designs if site.discrete]
    continuous = [site.name for site in designs if not site.discrete]
    if not finite and (model.constraint or model.max_uses):
        raise ModelError(
            f"constraint and max_uses apply to finite designs, but {continuous[0]!r} is continuous. Make it a "
            "Categorical, or write the limit into its bounds, as in Uniform(0, later)."
        )
    for name in set(finite).intersection(survey.dependants(continuous)):
        raise ModelError(f"Finite design {name!r} depends on a continuous one. Draw it first, and that one given it.")
    fixed = not model.takes_past and all(survey.is_fixed(name) for name in designs.names)
    shapes = {name: chart(name, survey.distributions[name]).shape for name in continuous}
    for name in continuous:
        require_chartable(name, survey.distributions[name])
        view = Chart(survey.distributions[name])
        mixture = isinstance(view.base, torch.distributions.MixtureSameFamily)
        if mixture and not in_support(view.base, view.inner(2 * torch.randn(4096, *view.shape))):
            raise ModelError(
                f"The support of design {name!r} has gaps. Choose the range with a Categorical design, and draw this "
                "site between that range's bounds."
            )
    free = Layout([Site(name, shape, designs[name].dtype) for name, shape in shapes.items()], designs.dtype)

    def walk(candidate: Tensor, context: Tensor, place: Callable[[str, Any], Tensor]) -> dict[str, Tensor]:
        values = designs.unpack(candidate)

        def choose(name: str, fn: Any) -> Tensor:
            if name in continuous:
                values[name] = place(name, fn)
            return values[name].clone()

        survey.replay(choose, context, designs.names)
        return values

    def settle(fn: Any, z: Tensor) -> Tensor:
        value = Chart(fn).value(z)
        if fixed:
            return value
        # A range that has shrunk to a point must not creep past its end by rounding.
        return torch.where(has_valid_parameters(fn), value.minimum(bounds(fn, value)[1]), math.nan)

    def to_design(coordinates: Tensor, candidate: Tensor, context: Tensor) -> Tensor:
        z = free.unpack(coordinates)
        return designs.pack(walk(candidate, context, lambda name, fn: settle(fn, z[name])))

    def draw(candidate: Tensor, context: Tensor) -> Tensor:
        return designs.pack(walk(candidate, context, lambda name, fn: settle(fn, Chart(fn).draw().nan_to_num())))

    def to_coordinates(design: Tensor, context: Tensor) -> Tensor:
        values, z = designs.unpack(design), {}

        def place(name: str, fn: Any) -> Tensor:
            lower, upper = bounds(fn, values[name])
            z[name] = Chart(fn).coordinates(values[name].maximum(lower).minimum(upper))
            return values[name]

        walk(design, context, place)
        return free.pack(z)

    design, context = survey.part(designs, survey.examples.values), survey.examples.contexts
    encode = trace(to_coordinates, design, context)
    decode = trace(to_design, encode(design, context), design, context)
    centre, spread = centre_and_spread(encode(survey.part(designs, survey.draws.values), survey.draws.contexts))
    candidates, weights, weigh = _candidates(survey, finite)
    return DesignSpace(
        designs=designs,
        outcomes=survey.outcomes,
        centre=centre.to(designs.dtype),
        spread=spread.to(designs.dtype),
        candidates=candidates,
        base_weights=weights,
        max_uses=model.max_uses,
        to_design=decode,
        to_coordinates=encode,
        admits=_admits(survey),
        weigh=weigh,
        draw=trace(draw, design, context, random=True, obstacle=decode.obstacle),
    )


def _candidates(survey: Survey, finite: list[str]) -> tuple[Tensor, Tensor, Batched | None]:
    designs = survey.designs
    tables = [
        list_values(site.name, survey.distributions[site.name], survey.span(site.name))
        if site.discrete
        else torch.zeros(1, site.size, dtype=torch.float64)
        for site in designs
    ]
    candidates = combine(" and ".join(finite), tables).to(designs.dtype)
    weights = torch.zeros(len(candidates), dtype=torch.float32)
    if not finite:
        return candidates, weights, None

    def log_weight(candidate: Tensor, context: Tensor) -> Tensor:
        values, terms = designs.unpack(candidate), []

        def choose(name: str, fn: Any) -> Tensor:
            terms.append(log_density(fn, values[name]).float())
            return values[name].clone()

        survey.replay(choose, context, finite)
        return torch.stack(terms).sum(0, keepdim=True)

    weigh = trace(log_weight, survey.part(designs, survey.examples.values), survey.examples.contexts)
    # The graph shows a dependence on the past however rare it is, which simulated trials might not.
    moves = survey.model.takes_past and bool(weigh.obstacle or weigh.nodes()[1].users)
    if not moves:
        weights = possible(weigh(candidates, survey.examples.contexts[:1])[:, 0])
    if survey.model.constraint:
        values = {name: value for name, value in designs.unpack(candidates).items() if name in finite}
        weights = weights.masked_fill(~_satisfied(survey.model.constraint, values, survey.sites.names), -math.inf)
    if not (weights > -math.inf).any():
        raise ModelError(f"No value of design {finite[0]!r} satisfies the constraint. Relax it.")
    return candidates, weights, weigh if moves else None


def _satisfied(constraint: Callable[..., Any], values: dict[str, Tensor], sites: tuple[str, ...]) -> Tensor:
    """Applies a predicate that takes sites by name, or one dict of them, to every candidate."""
    parameters = inspect.signature(constraint).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    unknown = [name for name in required if name not in values]
    if unknown and (len(required) > 1 or unknown[0] in (*sites, "past")):
        raise ModelError(
            f"The constraint takes {unknown[0]!r}, but the finite design sites are {list(values)}. Name its "
            "parameters after those. Write other limits into the design sites' distributions."
        )
    wanted = {p.name for p in parameters}
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def holds(design: dict[str, Any]) -> Any:
        if unknown:
            return constraint(design)
        return constraint(**{name: value for name, value in design.items() if takes_all or name in wanted})

    def each(columns: Iterable[Any]) -> Tensor:
        return torch.tensor([bool(np.asarray(holds(dict(zip(values, row)))).all()) for row in zip(*columns)])

    try:  # NumPy's numbers come first: a tensor is never found in a set, so `in` would be silently wrong
        return each(column.numpy() for column in values.values())
    except (AttributeError, TypeError):  # the predicate uses torch
        return each(values.values())


def _admits(survey: Survey) -> Batched:
    designs, outcomes = survey.designs, survey.outcomes
    hidden = survey.dependants((*survey.latents.names, *survey.per_trial.names), bounds_only=True)
    fixed = all(name in hidden or survey.is_fixed(name, bounds_only=True) for name in outcomes.names)

    def admits(design: Tensor, outcome: Tensor, context: Tensor) -> Tensor:
        values, flags = {**designs.unpack(design), **outcomes.unpack(outcome)}, []

        def choose(name: str, fn: Any) -> Tensor:
            if name in outcomes.names:
                site, raw = outcomes[name], outcome[outcomes.slices[name]]
                flag = (raw >= site.lower) & (raw <= site.upper) & (raw.abs() < math.inf)
                flag = (flag & (raw == raw.floor()) if site.discrete else flag).all()
                flags.append(flag if name in hidden else flag & in_support(fn, values[name]))
            return values[name].clone()

        survey.replay(choose, context, (*designs.names, *outcomes.names), fixed)
        return torch.stack(flags).to(outcomes.dtype)

    values, context = survey.examples
    return trace(admits, survey.part(designs, values), survey.part(outcomes, values), context)

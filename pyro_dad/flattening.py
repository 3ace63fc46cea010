"""Checks histories against a design space, and converts them to and from flat trials."""

import math

import torch
from torch import Tensor

from .history import History
from .tracing.sites import Layout, Site, Trials
from .tracing.space import DesignSpace

_COMPARED_AT_ONCE = 2**22
_MOST_LISTED = 12


def flatten(history: History, space: DesignSpace) -> tuple[Trials, tuple[int, ...]]:
    """Checks a history against the model's sites. Returns it with one batch axis, and its own batch shape."""
    if not isinstance(history, History):
        raise TypeError(f"Expected a dad.History, not {type(history).__name__}.")
    if not history.designs and not history.outcomes:
        empty = [torch.zeros(1, 0, layout.size, dtype=layout.dtype) for layout in (space.designs, space.outcomes)]
        return Trials.of(*empty), ()
    designs, outcomes = (
        _pack("design", history.designs, space.designs),
        _pack("outcome", history.outcomes, space.outcomes),
    )
    shape = tuple(designs.shape[:-1])
    missed = torch.zeros(shape, dtype=torch.bool) if history.missed is None else history.missed
    if not outcomes.shape[:-1] == missed.shape == shape:
        raise ValueError(
            f"The history has {shape} designs, {tuple(outcomes.shape[:-1])} outcomes and {tuple(missed.shape)} "
            "missed flags. Give one of each for every trial."
        )
    n, t = math.prod(shape[:-1]), shape[-1]
    answered = ~missed.reshape(n, t)
    outcomes = outcomes.reshape(n, t, space.outcomes.size).where(answered[..., None], 0)
    trials = Trials.of(designs.reshape(n, t, space.designs.size), outcomes, answered)
    if n and t:
        require_designs(space, trials.designs)
        require_outcomes(space, trials.designs[answered], trials.outcomes[answered], trials.contexts[answered])
    return trials, shape[:-1]


def unflatten(trials: Trials, space: DesignSpace) -> History:
    """The inverse of `flatten`. Fields that are `(t, ...)` give a single history. Missed float outcomes are NaN."""
    missed = trials.weights == 0
    outcomes = space.outcomes.unpack(trials.outcomes.clone())
    for value in outcomes.values():
        if value.is_floating_point():
            value[missed] = math.nan
    return History(space.designs.unpack(trials.designs.clone()), outcomes, missed)


def _pack(role: str, values: dict[str, Tensor], layout: Layout) -> Tensor:
    if set(values) != set(layout.names):
        raise ValueError(f"The history's {role}s are {sorted(values)}, but the model's are {sorted(layout.names)}.")
    shaped, leads = {}, set()
    for site in layout:
        value = values[site.name]
        shaped[site.name] = value = value.reshape(0, *site.shape) if value.shape == (0,) else value
        axes = value.ndim - len(site.shape)
        leads.add(value.shape[:axes])
        if axes < 1 or value.shape[axes:] != site.shape or len(leads) > 1:
            raise ValueError(
                f"The history's {site.name!r} has shape {tuple(value.shape)}. It must be (*batch, trials, "
                f"*{site.shape}), with the same batch and trials as the other sites."
            )
    return layout.pack(shaped, leads.pop())


def bad_designs(space: DesignSpace, design: Tensor) -> Tensor:
    """Marks the entries of finite designs that are not in their list, and of continuous ones that are not numbers.

    A continuous design may lie outside the design space: what was really shown is what counts.
    """
    bad = ~design.isfinite()
    if not space.finite:
        return bad
    rows = design.nan_to_num().reshape(-1, design.shape[-1])
    parts = rows.split(max(1, _COMPARED_AT_ONCE // space.candidates.numel()))
    members = space.candidates[torch.cat([space.index(part) for part in parts])].reshape(design.shape)
    return bad | ((design != members) & space.designs.columns(discrete=True))


def require_designs(space: DesignSpace, design: Tensor) -> None:
    """Raises `ValueError` if there are `bad_designs`."""
    bad = bad_designs(space, design)
    if bad.any():
        site = space.designs[space.designs.first_flagged(bad)]
        place = space.designs.slices[site.name]
        value = design[..., place][bad[..., place].any(-1)][0].reshape(site.shape).tolist()
        raise ValueError(f"Design {site.name!r} cannot be {value}. It must be {allowed_values(space, site)}.")


def require_outcomes(space: DesignSpace, design: Tensor, outcome: Tensor, context: Tensor) -> None:
    """Raises `ValueError` if any row of outcomes is outside the model's support."""
    bad = space.admits(design, outcome, context) == 0 if len(design) else torch.zeros(0)
    if bad.any():
        row, number = bad.nonzero()[0].tolist()
        site = space.outcomes.sites[number]
        value = outcome[row, space.outcomes.slices[site.name]].reshape(site.shape).tolist()
        raise ValueError(
            f"Outcome {site.name!r} cannot be {value} on trial {int(context[row, 0]) + 1}. "
            f"It must be {describe_values(site)}, within the support that the model gives it."
        )


def allowed_values(space: DesignSpace, site: Site) -> str:
    """What a design or an outcome may be, in words."""
    if site.name not in space.designs.names:
        return describe_values(site)
    if not site.discrete:
        return "a finite number"
    values = space.candidates[:, space.designs.slices[site.name]].unique().tolist()
    if len(values) > 2 and all(value == int(values[0]) + i for i, value in enumerate(values)):
        return f"a whole number from {values[0]:.0f} up to {values[-1]:.0f}"
    more = f", … {values[-1]:g}" if len(values) > _MOST_LISTED else ""
    return "one of " + ", ".join(f"{value:g}" for value in values[:_MOST_LISTED]) + more


def describe_values(site: Site) -> str:
    if site.discrete and (site.lower, site.upper) == (0, 1):
        return "0 or 1"
    ends = [f" {word} {end:g}" for word, end in (("from", site.lower), ("up to", site.upper)) if math.isfinite(end)]
    return ("a whole number" if site.discrete else "a finite number") + "".join(ends)

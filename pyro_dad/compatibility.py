"""Whether a policy fits a model other than the one that it was made for."""

import math

import torch
from torch import Tensor

from .errors import ModelError
from .process import seeded
from .tracing.densities import pick
from .tracing.sites import Site
from .tracing.space import REACH, DesignSpace

_PROBES, _TRIALS = 32, 8


def require_compatible(ours: DesignSpace, theirs: DesignSpace) -> None:
    """Raises `ModelError` unless a policy made for `ours` can run on a model with `theirs`. Priors may differ."""
    if ours is theirs:
        return
    for role, mine, other in (("design", ours.designs, theirs.designs), ("outcome", ours.outcomes, theirs.outcomes)):
        if mine.names != other.names:
            raise ModelError(f"The policy's {role} sites are {mine.names}, but the model's are {other.names}.")
        for a, b in zip(mine, other):
            if a.shape != b.shape or a.discrete != b.discrete:
                raise ModelError(f"Site {a.name!r} is {_describe(a)} for the policy, but {_describe(b)} in the model.")
            if role == "design" and not all(map(_close, (a.lower, a.upper), (b.lower, b.upper))):
                raise ModelError(
                    f"Design {a.name!r} ranges from {a.lower:g} to {a.upper:g} for the policy, but from {b.lower:g} "
                    f"to {b.upper:g} in the model. Fit a policy for this design space."
                )
    allowed = [space.candidates[space.base_weights > -math.inf].double() for space in (ours, theirs)]
    same = ours.max_uses == theirs.max_uses and ours.free == theirs.free and allowed[0].equal(allowed[1])
    if not (same and _within(ours, theirs) and _within(theirs, ours)):
        raise ModelError(
            f"The model and the policy allow different values of {' and '.join(map(repr, ours.designs.names))}. "
            "Fit a policy for this design space."
        )


@torch.no_grad()
@seeded(0)
def _within(ours: DesignSpace, theirs: DesignSpace) -> bool:
    """Whether `theirs` allows the designs that `ours` does, going by the first trials of a few random experiments.

    Bounds may differ between elements, and move with the past or with another design.
    """
    position, dtype = ours.start(_PROBES), ours.designs.dtype
    for t in range(_TRIALS):
        other = position._replace(context=position.context.to(theirs.designs.dtype), uses=theirs.start(_PROBES).uses)
        try:
            weights = ours.log_weights(position)
            index = pick(weights.nan_to_num(neginf=-math.inf))
            x = (3 * torch.randn(_PROBES, ours.free, dtype=dtype)).clamp(-REACH, REACH)
            design = ours.decode(x, index, position.context)
            known = theirs.index(design.nan_to_num())
            banned = theirs.log_weights(other).gather(1, known[:, None])[:, 0] == -math.inf
            errors = [_round_trip(space, design, position.context) for space in (ours, theirs)]
        except (IndexError, RuntimeError):
            if t == 0:
                raise
            break  # a table that past.t indexes has ended
        reached = design.isfinite().all(1) & (weights > -math.inf).any(1)
        if not reached.any():
            break
        slack = 1e-5 * design.abs() + 1e-3 * (design - design.nanmedian(0).values).abs().nanmedian(0).values
        outside = ((errors[0] <= slack) & ~(errors[1] <= 2 * slack)).any(1)
        if (reached & (banned | outside)).any():
            return False
        outcome = torch.randint(2, (_PROBES, ours.outcomes.size), dtype=dtype)
        position = ours.advance(position, design, outcome)
    return True


def _round_trip(space: DesignSpace, design: Tensor, context: Tensor) -> Tensor:
    """How far each design moves when it is mapped into a space, which leaves those already inside where they are."""
    if not space.free:
        return torch.zeros_like(design)
    given, context = design.to(space.designs.dtype), context.to(space.designs.dtype)
    return (space.to_design(space.to_coordinates(given, context), given, context) - design).abs()


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def _describe(site: Site) -> str:
    return f"{'discrete' if site.discrete else 'continuous'} with shape {site.shape}"

"""Whether a policy fits a model other than the one that it was made for."""

import math

import torch

from .errors import ModelError
from .tracing.sites import Site
from .tracing.space import DesignSpace


def require_compatible(ours: DesignSpace, theirs: DesignSpace) -> None:
    """Raises `ModelError` unless a policy made for `ours` can run on a model with `theirs`. Priors may differ."""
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
    if ours.max_uses != theirs.max_uses or not allowed[0].equal(allowed[1]) or not _same_bounds(ours, theirs):
        raise ModelError(
            f"The model and the policy allow different values of {' and '.join(map(repr, ours.designs.names))}. "
            "Fit a policy for this design space."
        )


def _same_bounds(ours: DesignSpace, theirs: DesignSpace) -> bool:
    """Whether bounds that move with the past, or with another design, agree over the first two trials."""
    found = []
    for space in (ours, theirs):
        position, z = space.start(2), torch.tensor([[-1.0], [1.0]], dtype=space.designs.dtype).expand(2, space.free)
        for _ in range(2):
            allowed = space.log_weights(position) > -math.inf
            design = space.to_design(z, space.candidates[allowed.int().argmax(1)], position.context)
            position = space.advance(position, design, design.new_ones(2, space.outcomes.size))
            found.append(torch.cat([design, allowed], 1).double())
    moving = [not site.discrete and not math.isfinite(site.upper - site.lower) for site in ours.designs]
    return not (any(moving) or ours.weigh) or torch.allclose(
        torch.cat(found[:2]), torch.cat(found[2:]), 1e-4, equal_nan=True
    )


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def _describe(site: Site) -> str:
    return f"{'discrete' if site.discrete else 'continuous'} with shape {site.shape}"

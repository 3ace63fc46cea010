"""The designs that an experiment allows. This holds only data and traced functions, so a policy can own it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError
from .densities import LEAST_PROBABILITY, pick
from .graphs import Batched
from .sites import Layout, first_context, next_context

# How many standard deviations from its centre a continuous design may go.
REACH = 8.0


class Position(NamedTuple):
    """All that the design space needs to know of a batch of histories."""

    context: Tensor  # see `Trials`
    uses: Tensor  # (n, candidates) counts, with no columns unless there is a `max_uses`


@dataclass(frozen=True)
class DesignSpace:
    """A design is one row of `candidates`, for its finite sites, and a point x for its continuous ones.

    x is unconstrained and standardised: the sites' own coordinates are `centre + spread * x`. Without finite sites
    there is a single candidate. Designs, outcomes and contexts are flat vectors.
    """

    designs: Layout
    outcomes: Layout
    centre: Tensor
    spread: Tensor
    candidates: Tensor  # (C, designs.size), zero in the continuous columns
    base_weights: Tensor  # (C,) log weights, -inf where a candidate is never allowed
    max_uses: int | None
    to_design: Batched  # (coordinates, candidate, context) -> design, NaN where a site's range is empty
    to_coordinates: Batched  # (design, context) -> coordinates
    admits: Batched  # (design, outcome, context) -> 1 or 0 for each outcome site
    weigh: Batched | None = None  # (candidate, context) -> a further log weight, where that depends on the past
    draw: Batched | None = None  # (candidate, context) -> a random design; only random baselines need it

    @property
    def free(self) -> int:
        """The length of x."""
        return len(self.centre)

    @property
    def finite(self) -> bool:
        """Whether any design site is finite."""
        return any(site.discrete for site in self.designs)

    def start(self, n: int) -> Position:
        uses = torch.zeros(n, len(self.candidates) if self.max_uses else 0, dtype=torch.float32)
        return Position(first_context(n, self.designs, self.outcomes), uses)

    def advance(self, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None = None) -> Position:
        uses = position.uses
        if self.max_uses:
            uses = uses + (self.index(design)[:, None] == torch.arange(len(self.candidates)))
        return Position(next_context(position.context, design, outcome, answered), uses)

    def index(self, design: Tensor) -> Tensor:
        """The candidate nearest to each design."""
        places = [self.designs.slices[site.name] for site in self.designs if site.discrete]
        gaps = [(design[..., None, place] - self.candidates[:, place]).abs().sum(-1) for place in places]
        return sum(gaps[1:], gaps[0]).argmin(-1) if gaps else torch.zeros(design.shape[:-1], dtype=torch.int64)

    def log_weights(self, position: Position) -> Tensor:
        """(n, C): how a random design would weigh the candidates, with -inf for those not allowed now."""
        weights = self.base_weights.expand(len(position.context), -1)
        if self.weigh:
            weights = weights + possible(self.weigh(self.candidates[None], position.context[:, None])[..., 0])
        return weights.masked_fill(position.uses >= self.max_uses, -math.inf) if self.max_uses else weights

    def decode(self, x: Tensor, index: Tensor, context: Tensor) -> Tensor:
        """The design for points `(*batch, free)` and candidate numbers `batch`."""
        if not self.free:
            return self.candidates[index]
        return self.to_design(self.centre + self.spread * x, self.candidates[index], context)

    def encode(self, design: Tensor, context: Tensor) -> Tensor:
        """The point x of any design. One outside the space maps to its edge."""
        if not self.free:
            return design[..., :0]
        x = (self.to_coordinates(design, context) - self.centre) / self.spread
        return torch.where(x == x, x, 0).clamp(-REACH, REACH)

    def sample(self, position: Position) -> Tensor:
        """One random design for each history."""
        candidate = self.candidates[pick(self.log_weights(position))]
        assert self.draw is not None, "a loaded design space cannot draw random designs"
        return self.draw(candidate, position.context) if self.free else candidate

    def require_room(self, design: Tensor, position: Position) -> None:
        """Raises `ModelError` if no design was left for one of these proposals."""
        if self.finite and not (self.log_weights(position) > -math.inf).any(1).all():
            name = next(site.name for site in self.designs if site.discrete)
            raise ModelError(
                f"Design {name!r} has no allowed value left on trial {int(position.context[0, 0]) + 1}. Add "
                "candidates, raise max_uses, relax the constraint, or lower T. If the allowed values depend on "
                "`past`, use past.t to reserve room for later trials."
            )
        if design.isnan().any():
            raise ModelError(
                f"Design {self.designs.first_flagged(design.isnan())!r} has an empty range on trial "
                f"{int(position.context[0, 0]) + 1}, after designs that the model allows. Reserve room for later "
                "trials: for times a gap apart, use Uniform(last + gap, end - gap * (T - 1 - past.t))."
            )


def possible(log_weight: Tensor) -> Tensor:
    """Sends log weights that stand for a probability of zero, or for none, to -inf."""
    return torch.where(log_weight > math.log(LEAST_PROBABILITY) + 1, log_weight, -math.inf)

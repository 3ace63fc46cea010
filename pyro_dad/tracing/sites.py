"""Sample sites as plain data, and the flat vectors that hold their values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError


@dataclass(frozen=True)
class Site:
    """One sample site. `lower` and `upper` hold whatever the other sites are; they are infinite where none do."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    discrete: bool = False
    lower: float = -math.inf
    upper: float = math.inf

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout:
    """Several sites laid end to end in one floating-point vector."""

    def __init__(self, sites: Sequence[Site], dtype: torch.dtype) -> None:
        self.sites, self.dtype = tuple(sites), dtype
        self.names = tuple(site.name for site in sites)
        self.slices: dict[str, slice] = {}
        self.size = 0
        for site in sites:
            self.slices[site.name] = slice(self.size, self.size + site.size)
            self.size += site.size

    def __iter__(self) -> Iterator[Site]:
        return iter(self.sites)

    def __getitem__(self, name: str) -> Site:
        return self.sites[self.names.index(name)]

    def pack(self, values: Mapping[str, Tensor], batch: Sequence[int] = ()) -> Tensor:
        """`{name: (*batch, *site_shape)}` as one tensor `(*batch, size)`."""
        parts = [values[site.name].reshape(*batch, site.size).to(self.dtype) for site in self]
        return torch.cat(parts, -1) if parts else torch.zeros(*batch, 0, dtype=self.dtype)

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        """The inverse of `pack`, in each site's own dtype."""
        batch = tuple(flat.shape[:-1])
        return {s.name: flat[..., self.slices[s.name]].reshape(batch + s.shape).to(s.dtype) for s in self}

    def columns(self, discrete: bool) -> Tensor:
        """A mask of the vector's discrete, or continuous, entries."""
        return torch.tensor([s.discrete == discrete for s in self for _ in range(s.size)], dtype=torch.bool)

    def first_flagged(self, flags: Tensor) -> str:
        """The name of the first site with a true entry in `flags`, of shape `(..., size)`."""
        return next(name for name, place in self.slices.items() if flags[..., place].any())


class Trials(NamedTuple):
    """A batch of histories as flat vectors: each field is `(n, t, ...)`.

    A context is all that `past` knows: `[trials done, previous one answered, its design, its outcome]`.
    """

    designs: Tensor
    outcomes: Tensor
    contexts: Tensor
    weights: Tensor  # the power on each trial's likelihood: 1 if answered, 0 if missed

    @classmethod
    def of(cls, designs: Tensor, outcomes: Tensor, answered: Tensor | None = None) -> "Trials":
        n, t = designs.shape[:2]
        weights = designs.new_ones(n, t) if answered is None else answered.to(designs.dtype)
        previous = torch.cat([weights[..., None], designs, outcomes], -1)
        previous = torch.cat([previous.new_zeros(n, 1, previous.shape[-1]), previous], 1)[:, :t]
        clock = torch.arange(t, dtype=designs.dtype).expand(n, t)
        return cls(designs, outcomes, torch.cat([clock[..., None], previous], -1), weights)

    def rows(self, index: Tensor | slice) -> "Trials":
        return Trials(*(field[index] for field in self))

    def first(self, t: int) -> "Trials":
        return Trials(*(field[:, :t].contiguous() for field in self))

    def detach(self) -> "Trials":
        return Trials(*(field.detach() for field in self))


@contextmanager
def tables_checked(designs: Layout, done: int | Tensor) -> Iterator[None]:
    """Explains a look-up that runs off the end of one of the model's tables, `done` trials into an experiment."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if not (isinstance(error, IndexError) or "out of bounds" in str(error)) or not done:
            raise
        raise ModelError(
            f"The model has no design {designs.names[0]!r}, or no outcome, for trial {int(done) + 1}: {error}. Give "
            "each table that past.t indexes a row for every trial, or index it by past.t.clamp(max=len(table) - 1)."
        ) from error


def first_context(n: int, designs: Layout, outcomes: Layout) -> Tensor:
    return torch.zeros(n, 2 + designs.size + outcomes.size, dtype=designs.dtype)


def next_context(context: Tensor, design: Tensor, outcome: Tensor, answered: Tensor | None = None) -> Tensor:
    clock = context[:, :1]
    flag = torch.ones_like(clock) if answered is None else answered[:, None].to(clock.dtype)
    return torch.cat([clock + 1, flag, design, outcome], -1)

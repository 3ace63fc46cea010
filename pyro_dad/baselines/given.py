"""Designs that the user supplies, as a list or as a function of the history."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..flattening import require_designs, unflatten
from ..history import History
from ..strategy import Strategy
from ..tracing.sites import Layout, Trials
from ..tracing.space import DesignSpace, Position
from ..tracing.trial import Trial


class Listed(Strategy):
    """Asks a list of designs in order. Past its end, it starts again.

    Args:
        designs: At least T designs, each a dict by site name, or a bare value if the model has one design site. A dict
            of columns, such as `history.designs`, will also do.
    """

    def __init__(self, model: Any, T: int, designs: Iterable[Any] | Mapping[str, Any]) -> None:
        trial = Trial.of(model, T)
        self.space, self.T = trial.space, trial.T
        if isinstance(designs, Mapping):
            if len({len(column) for column in designs.values()}) > 1:
                raise ValueError(f"The lists of {' and '.join(map(repr, designs))} differ in length.")
            designs = [dict(zip(designs, row)) for row in zip(*designs.values())]
        rows = [pack(design, self.space.designs) for design in designs]
        if len(rows) < self.T:
            raise ValueError(f"The list has {len(rows)} designs, but the experiment has T={self.T} trials.")
        self.designs = torch.stack(rows)
        if not trial.model.takes_past:  # otherwise, what is allowed may hang on the outcomes
            position, outcome = self.space.start(1), self.designs.new_zeros(1, self.space.outcomes.size)
            for _ in range(self.T):
                position = self.space.advance(position, self.choose(None, position), outcome)

    def choose(self, memory: None, position: Position) -> Tensor:
        design = self.designs[position.context[:, 0].long() % len(self.designs)]
        require_allowed(self.space, design, position)
        return design


class Rule(Strategy):
    """Asks whatever `function(history)` returns: a dict by site name, or a bare value if there is one design site.

    The function sees one experiment at a time. If `batched`, it sees `(n, t, ...)` tensors and returns n designs,
    which is much faster to evaluate.
    """

    def __init__(self, model: Any, T: int, function: Callable[[History], Any], *, batched: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"Expected a function of the history, not {function!r}.")
        trial = Trial.of(model, T)
        self.space, self.T, self.function, self.batched = trial.space, trial.T, function, batched

    def begin(self, n: int) -> Trials:
        return no_trials(self.space, n)

    def choose(self, memory: Trials, position: Position) -> Tensor:
        space, n = self.space, len(memory.designs)
        if self.batched:
            design = pack(self.function(unflatten(memory, space)), space.designs, (n,))
        else:
            histories = (unflatten(Trials(*row), space) for row in zip(*memory))
            design = torch.stack([pack(self.function(history), space.designs) for history in histories])
        require_allowed(space, design, position)
        return design

    def absorb(
        self, memory: Trials, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None
    ) -> Trials:
        return extended(memory, position, design, outcome, answered)


def no_trials(space: DesignSpace, n: int) -> Trials:
    return Trials.of(*(torch.zeros(n, 0, part.size, dtype=part.dtype) for part in (space.designs, space.outcomes)))


def extended(trials: Trials, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None) -> Trials:
    """The histories with one more trial."""
    answered = torch.ones(len(design), dtype=torch.bool) if answered is None else answered
    last = design, outcome.where(answered[:, None], 0), position.context, answered
    return Trials(*(torch.cat([old, new[:, None].to(old.dtype)], 1) for old, new in zip(trials, last)))


def pack(design: Any, layout: Layout, batch: tuple[int, ...] = ()) -> Tensor:
    """A user's design as a flat vector. With a `batch`, it is one design for each, or one for all."""
    if not isinstance(design, Mapping) and len(layout.names) == 1:
        design = {layout.names[0]: design}
    if not isinstance(design, Mapping) or set(design) != set(layout.names):
        raise ValueError(f"A design must be a dict with the keys {list(layout.names)}, not {design!r}.")
    values = {}
    for site in layout:
        try:
            value = torch.as_tensor(design[site.name], dtype=layout.dtype)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"Design {site.name!r} must be numbers, not {design[site.name]!r}.") from None
        if value.shape not in (site.shape, batch + site.shape):
            raise ValueError(f"Design {site.name!r} must have shape {batch + site.shape}, not {tuple(value.shape)}.")
        values[site.name] = value.detach().expand(batch + site.shape)
    return layout.pack(values, batch)


def out_of_range(space: DesignSpace, design: Tensor, context: Tensor) -> Tensor:
    """Flags the entries that lie outside their site's support, which a round trip through coordinates would move."""
    lower, upper = design.new_tensor([(s.lower, s.upper) for s in space.designs for _ in range(s.size)]).T
    outside = (design < lower) | (design > upper)
    if not space.free:
        return outside
    index = space.index(design)
    back = space.to_design(space.to_coordinates(design, context), space.candidates[index], context)
    low, high = (space.decode(design.new_full((*index.shape, space.free), x), index, context) for x in (-1, 1))
    return outside | ~((back - design).abs() <= 1e-5 * (design.abs() + (high - low).abs()))


def require_allowed(space: DesignSpace, design: Tensor, position: Position) -> None:
    """Raises `ValueError` if any of these proposals leaves the design space."""
    require_designs(space, design)
    barred = space.log_weights(position).gather(1, space.index(design)[:, None]) == -math.inf
    for flags, reason in (
        (barred & space.designs.columns(discrete=True), "is ruled out by its site, the constraint or max_uses"),
        (out_of_range(space, design, position.context), "is outside the range that the model gives it"),
    ):
        if flags.any():
            row = int(flags.any(1).nonzero()[0])
            asked = {name: value.tolist() for name, value in space.designs.unpack(design[row]).items()}
            raise ValueError(
                f"Trial {int(position.context[row, 0]) + 1} asks for {asked}, but that value of "
                f"{space.designs.first_flagged(flags[row])!r} {reason}."
            )

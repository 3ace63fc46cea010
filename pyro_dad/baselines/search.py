"""Finds the best next design for a batch of experiments, by values of the objective alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..tracing.sites import Trials
from ..tracing.space import REACH, DesignSpace, Position

Objective = Callable[[Tensor], Tensor]  # designs (n, J, size) -> values (n, J)

_PARENTS = 4
_FINALISTS = 12
_NEIGHBOURS = 32


class Points(NamedTuple):
    """J designs for each of n experiments, as `DesignSpace` numbers them."""

    x: Tensor  # (n, J, free)
    candidate: Tensor  # (n, J)

    def take(self, which: Tensor) -> "Points":
        rows = torch.arange(len(which))[:, None]
        return Points(self.x[rows, which], self.candidate[rows, which])

    def join(self, other: "Points") -> "Points":
        return Points(*(torch.cat(pair, 1) for pair in zip(self, other)))


class Search:
    """Tries `first` designs, and then `rounds` of `each` more near the best so far.

    Finite designs are all tried if `first` is their number. Continuous ones start from the whole space and from the
    surroundings of earlier trials at every scale, so that the search keeps up with a posterior that shrinks by orders
    of magnitude.
    """

    def __init__(self, space: DesignSpace, first: int, rounds: int, each: int) -> None:
        self.space, self.first, self.rounds, self.each = space, first, rounds, each
        self._places = space.candidates / space.candidates.std(0, correction=0).clamp(min=1e-12)

    def __call__(
        self, objective: Objective, trials: Trials, position: Position, careful: Objective | None = None
    ) -> Tensor:
        """The best design for each experiment. If the objective is noisy, a `careful` one picks among the finalists."""
        allowed, context = self.space.log_weights(position) > -math.inf, position.context[:, None]

        def value(points: Points, objective: Objective = objective) -> Tensor:
            found = objective(self.space.decode(*points, context))
            # One that cannot be scored still beats one that is not allowed.
            return found.nan_to_num(-1e30, -1e30, -1e30).where(allowed.gather(1, points.candidate), -math.inf)

        points = self._opening(trials, allowed)
        values = value(points)
        for _ in range(self.rounds):
            more = self._near(points, values)
            points, values = points.join(more), torch.cat([values, value(more)], 1)
        if careful:
            points = points.take(values.topk(min(_FINALISTS, values.shape[1])).indices)
            values = value(points, careful)
        return self.space.decode(*points.take(values.argmax(1, keepdim=True)), context)[:, 0]

    def _opening(self, trials: Trials, allowed: Tensor) -> Points:
        space, (n, t), J = self.space, trials.weights.shape, self.first
        order = (torch.rand(allowed.shape) + allowed).topk(min(J, allowed.shape[1])).indices
        index = order.gather(1, torch.arange(J) % allowed.sum(1, keepdim=True).clamp(min=1))
        noise = torch.randn(n, J, space.free, dtype=space.designs.dtype)
        x = noise * torch.where(torch.arange(J) % 4 == 3, 3.0, 1.0)[:, None]
        if not (t and space.free):
            return Points(x.clamp(-REACH, REACH), index)
        local = torch.arange(J) >= 0.4 * J
        recent = (t * (1 - torch.rand(n, J) ** 2)).long().clamp(max=t - 1)
        earlier = Points(space.encode(trials.designs, trials.contexts), space.index(trials.designs)).take(recent)
        nearby = earlier.x + noise * _log_uniform((n, J, 1), 1e-3, 1.0)
        return Points(
            nearby.where(local[:, None], x).clamp(-REACH, REACH),
            earlier.candidate.where(local & allowed.gather(1, earlier.candidate), index),
        )

    def _near(self, points: Points, values: Tensor) -> Points:
        """Children of the best points. Steps scale with the room round a parent, so they shrink as it is hemmed in."""
        n, J, free = len(values), self.each, self.space.free
        ranked = values.topk(min(2 * _PARENTS, values.shape[1])).indices
        parents = points.take(ranked[:, (_PARENTS * (torch.arange(J) / J) ** 2).long()])
        x, index = parents
        if free:
            gaps = (x[:, :, None] - points.x[:, None]).norm(dim=-1)
            room = gaps.masked_fill(gaps == 0, REACH).topk(3, largest=False).values[..., -1:]
            moved = torch.rand(n, J, free)
            moved = (moved < 0.7) | (moved == moved.amin(2, keepdim=True))
            step = room * _log_uniform((n, J, 1), 0.2, 2.0) * torch.randn_like(x) * moved / math.sqrt(free)
            # Good points line up along a ridge, so the way to another one follows it.
            along = (points.take(ranked[:, torch.randint(ranked.shape[1], (J,))]).x - x) * torch.randn(n, J, 1)
            x = x + step.where((torch.arange(J) % 4 < 3)[:, None], along + 0.1 * step).clamp(-2, 2)
        if len(self._places) > 1:
            index = self._neighbours(index).where(torch.rand(n, J) < (0.5 if free else 1), index)
        return Points(x.clamp(-REACH, REACH), index)

    def _neighbours(self, index: Tensor) -> Tensor:
        """Candidates that are near these in the list, or in their values."""
        count = len(self._places)
        in_list = (index + _log_uniform(index.shape, 1, count).long() * torch.randn(index.shape).sign().long()) % count
        pool = torch.randint(count, (*index.shape, _NEIGHBOURS))
        gaps = (self._places[pool] - self._places[index][:, :, None]).norm(dim=-1)
        nearest = gaps.masked_fill(gaps == 0, math.inf).argmin(2, keepdim=True)
        return in_list.where(torch.rand(index.shape) < 0.5, pool.gather(2, nearest)[..., 0])


def _log_uniform(shape: tuple[int, ...], low: float, high: float) -> Tensor:
    return low * (high / low) ** torch.rand(shape, dtype=torch.float32)

"""Three ways to measure delay discounting, for models that offer an amount now against a fixed one after a delay.

The model needs two continuous designs, the amount now and the delay in days, and one outcome that is 1 if the later
amount was chosen. `now` and `delay` name the sites, and `later` is the fixed amount.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError, require_count
from ..strategy import Strategy
from ..tracing.space import DesignSpace, Position
from ..tracing.trial import Trial
from .given import Listed, out_of_range, require_allowed
from .greedy import Greedy
from .tracker import Belief

# The amount now, the amount later and the delay in days.
_KIRBY = (
    (80, 85, 157), (34, 50, 30), (25, 60, 14), (11, 30, 7), (49, 60, 89), (41, 75, 20), (34, 35, 186), (31, 85, 7),
    (19, 25, 53), (22, 25, 136), (55, 75, 61), (28, 30, 179), (47, 50, 160), (14, 25, 19), (54, 80, 30), (69, 85, 91),
    (54, 55, 117), (25, 30, 80), (27, 50, 21), (40, 55, 62), (54, 60, 111), (15, 35, 13), (33, 80, 14), (24, 35, 29),
    (78, 80, 162), (67, 75, 119), (20, 55, 7),
)  # fmt: skip
_BADAPTED_DAYS = (
    *(minutes / 1440 for minutes in (1, 2, 5, 10, 15, 30, 45)),
    *(hours / 24 for hours in (*range(1, 10), 12)),
    *(*range(1, 8), 14, 21, 28, 90, 120, 150, 180, 240, 270),
    *(365 * years for years in (*range(1, 9), 10, 15, 20, 25)),
)
_MOST_KEPT, _FEWEST_KEPT = 200, 10


class _Question(NamedTuple):
    """Where the two designs lie in a flat design."""

    now: int
    delay: int

    @classmethod
    def find(cls, space: DesignSpace, now: str, delay: str) -> "_Question":
        designs, answer = space.designs, space.outcomes.sites[0]
        if set(designs.names) != {now, delay} or designs.size != 2 or space.finite:
            raise ModelError(
                f"This baseline needs two continuous designs, {now!r} and {delay!r}, of one number each, but the "
                f"model has {list(designs.names)}. Name its sites with now= and delay=, or use the greedy baseline."
            )
        if space.outcomes.size != 1 or not answer.discrete or (answer.lower, answer.upper) != (0, 1):
            raise ModelError(f"This baseline needs {answer.name!r} to be the only outcome: 1 for later, and 0 for now.")
        return cls(designs.slices[now].start, designs.slices[delay].start)

    def pack(self, now: Tensor, delay: Tensor) -> Tensor:
        return torch.stack([now, delay] if self.now < self.delay else [delay, now], -1)


class Kirby(Listed):
    """The 27 fixed questions of Kirby (2009), each rescaled to the later amount, which keeps its indifference rate."""

    def __init__(self, model: Any, T: int, *, now: str = "now", delay: str = "delay", later: float = 100.0) -> None:
        trial = Trial.of(model, T)
        _Question.find(trial.space, now, delay)
        items = _KIRBY * math.ceil(trial.T / len(_KIRBY))
        super().__init__(trial, T, [{now: later * soon / late, delay: days} for soon, late, days in items])


class Frye(Strategy):
    """The staircase of Frye et al. (2016): at each delay in turn, bisect the amount now. A missed question is repeated.

    Args:
        delays: In days. After the last, they start again.
        each: The number of answers at each delay. By default, T is shared out among them.
    """

    def __init__(
        self,
        model: Any,
        T: int,
        *,
        delays: Sequence[float] = (7, 30, 90, 180, 365),
        each: int | None = None,
        now: str = "now",
        delay: str = "delay",
        later: float = 100.0,
    ) -> None:
        trial = Trial.of(model, T)
        self.space, self.T, self.later = trial.space, trial.T, later
        self._question = _Question.find(self.space, now, delay)
        self.delays = torch.tensor(delays, dtype=trial.dtype)
        require_count("The number of delays", len(self.delays))
        self.each = math.ceil(self.T / len(self.delays)) if each is None else require_count("each", each)

    def begin(self, n: int) -> tuple[Tensor, Tensor]:
        """The number of answers so far, and the next amount."""
        return torch.zeros(n, dtype=torch.int64), self.delays.new_full((n,), self.later / 2)

    def choose(self, memory: tuple[Tensor, Tensor], position: Position) -> Tensor:
        answers, amount = memory
        design = self._question.pack(amount, self.delays[answers // self.each % len(self.delays)])
        require_allowed(self.space, design, position)
        return design

    def absorb(
        self,
        memory: tuple[Tensor, Tensor],
        position: Position,
        design: Tensor,
        outcome: Tensor,
        answered: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        answers, amount = memory
        step = (answers + 1) % self.each
        moved = torch.where(step > 0, amount + (2 * outcome[:, 0] - 1) * self.later / 2 * 0.5**step, self.later / 2)
        if answered is None:
            return answers + 1, moved
        return answers + answered, moved.where(answered, amount)


class Badapted(Greedy):
    """The myopic method of Vincent and Rainforth (2017), with their grid, reduction and penalty on repeats.

    It keeps the grid's questions whose answer is in doubt at the posterior median, and asks the one with the most
    information, discounted by its likeness to earlier questions. The posterior comes from tempered SMC, and each kept
    question is scored on the same particles, where the original uses population Monte Carlo and a stochastic search.
    """

    def __init__(
        self,
        model: Any,
        T: int,
        *,
        particles: int | None = None,
        now: str = "now",
        delay: str = "delay",
        later: float = 100.0,
    ) -> None:
        trial = Trial.of(model, T)
        self._question = _Question.find(trial.space, now, delay)
        super().__init__(trial, T, particles=particles)
        amounts = later * torch.arange(5, 96, 15 if trial.looped else 1, dtype=trial.dtype) / 100
        days = amounts.new_tensor(_BADAPTED_DAYS[:: 3 if trial.looped else 1])
        self._axes = amounts, days
        self._grid = self._question.pack(*torch.cartesian_prod(amounts, days).T)

    def _best(self, belief: Belief, position: Position) -> Tensor:
        grid, context = self._grid[None], position.context[:, None]
        median = belief.draw(self._tracker.count).median(2).values[:, None]
        chance = self.trial.log_likelihood(median, grid, grid.new_ones(1, 1, 1), context).exp()
        barred = out_of_range(self.space, grid, context if self.trial.model.takes_past else context[:1]).any(2)
        index, kept = _reduce(torch.minimum(chance, 1 - chance).nan_to_num(0.0).masked_fill(barred, -1))
        designs = self._grid[index]
        utility = self._objective(belief, position.context)(designs).nan_to_num(0.0)
        utility = utility / (1 + 2 * self._likeness(designs, belief.trials.designs))
        design = designs[torch.arange(len(index)), utility.where(kept, -math.inf).argmax(1)]
        require_allowed(self.space, design, position)
        return design

    def _likeness(self, designs: Tensor, earlier: Tensor) -> Tensor:
        """A kernel density of the earlier questions, on the grid's ranks, that peaks at 1."""
        count, t = designs.shape[1], earlier.shape[1]
        if not t:
            return designs.new_zeros(designs.shape[:2])
        both = torch.cat([designs, earlier], 1)
        places = [
            torch.bucketize(both[..., column].contiguous(), (axis[1:] + axis[:-1]) / 2) / (len(axis) - 1)
            for column, axis in zip(self._question, self._axes)
        ]
        ranks = torch.stack(places, -1)
        density = (-0.5 * (t * torch.cdist(ranks, ranks[:, count:])).square()).exp().sum(2)
        return density[:, :count] / density.amax(1, keepdim=True)


def _reduce(doubt: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers of grid questions, and a mask of those kept. `doubt` is the chance of the less likely answer, or -1."""
    thresholds = 0.05 * 1.05 ** torch.arange(1, 34, dtype=doubt.dtype)  # the last is the first to reach 0.25
    ranked = doubt.topk(min(_MOST_KEPT + 1, doubt.shape[1])).values
    level = torch.bucketize(ranked[:, -1].contiguous(), thresholds, right=True).clamp(max=len(thresholds) - 1)
    kept = doubt >= torch.minimum(thresholds[level], ranked[:, _FEWEST_KEPT - 1]).clamp(min=0)[:, None]
    index = (torch.rand(doubt.shape) + kept).topk(min(_MOST_KEPT, int(kept.sum(1).max().clamp(min=1)))).indices
    return index, kept.gather(1, index)

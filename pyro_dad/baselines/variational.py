"""The iterative, myopic method: refit a variational posterior, then choose the best single design under it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from ..process import flushed_denormals, fresh_seed, seeded, unvalidated
from ..strategy import Strategy
from ..tracing.sites import Trials
from ..tracing.space import REACH, Position
from .eig import Estimator
from .elbo import Ascent, Normals, Refitter
from .given import extended
from .plain import supplied_trial
from .search import Search

_NUMBERS_AT_ONCE = 2**23
_MOST_ROWS = 256


class Memory(NamedTuple):
    belief: Normals
    trials: Trials
    seed: int  # with it, one state always gives one design


class Variational(Strategy):
    """Refits the posterior with SVI after each outcome, and asks the design that an estimator rates highest under it.

    It needs the model while it runs.

    Args:
        estimator: "marginal", "posterior", "vnmc" or "nmc" call that estimator of `pyro.contrib.oed`, with an automatic
            guide. "pce" follows gradients of the one-step PCE bound, as Foster et al. (2021) do. The default is
            "marginal" for one Normal outcome or one with few values, unless there are nuisance latents, and otherwise
            "posterior".
        effort: Multiplies the work done for each trial. The usual amount already shrinks for a costly model.
    """

    def __init__(self, model: Any, T: int, estimator: str | None = None, *, effort: float = 1.0) -> None:
        if isinstance(effort, bool) or not isinstance(effort, int | float) or not 0 < effort <= 1000:
            raise ValueError(f"effort must be a number above 0 and at most 1000, not {effort!r}.")
        self.trial = trial = supplied_trial(model, T)
        self.space, self.T = trial.space, trial.T
        share, size = effort * min(1.0, 8 / trial.cost), trial.prior.size

        def scaled(usual: float, power: float, least: int) -> int:
            return max(least, round(usual * share**power))

        brevity = min(4.0, max(0.5, 14 / self.T))  # a short experiment can afford more for each trial
        self._estimate = Estimator(trial, estimator, scaled(256 * brevity, 0.6, 16))
        self.estimator = self._estimate.name
        # All experiments share their first design, so its error would never average out.
        self._estimate_first = Estimator(trial, self.estimator, scaled(8192, 0.6, 32))
        components = scaled(min(8, 2 * size, 64 / size), 0.2, 1)
        self._refit = Refitter(trial, components, 2 * scaled(5 + size / 2, 0.2, 3), scaled(16, 0.3, 8))
        each = scaled(8, 0.2, 2)
        first, rounds = scaled(24, 0.4, 4), scaled(min(5, 1 + self.space.free), 0.2, 1)
        if not self.space.free and len(self.space.candidates) <= first + 3 * each:
            first, rounds = len(self.space.candidates), 0
        self._search = Search(self.space, first, rounds + (2 if rounds and self.space.finite else 0), each)
        self._ascents = scaled(30, 0.4, 4) if self.estimator == "pce" and self.space.free else 0

    def begin(self, n: int) -> Memory:
        seed, dtype = fresh_seed(), self.trial.dtype
        with _working(seed):
            prior = self._refit(self._refit.standard(1), None, patience=8)
        none = Trials.of(
            *(torch.zeros(n, 0, part.size, dtype=dtype) for part in (self.space.designs, self.space.outcomes))
        )
        return Memory(prior.rows(torch.zeros(n, dtype=torch.int64)), none, seed)

    def choose(self, memory: Memory, position: Position) -> Tensor:
        n, t = memory.trials.weights.shape
        with _working(memory.seed + 1):
            if n and not t:
                return self._best(self._estimate_first, memory, position, slice(1)).repeat(n, 1)
            held = max(self._estimate.footprint(self._refit.components), len(self.space.candidates))
            chosen = [self._best(self._estimate, memory, position, rows) for rows in _blocks(n, held)]
        return torch.cat([position.context.new_zeros(0, self.space.designs.size), *chosen])

    def absorb(
        self, memory: Memory, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None
    ) -> Memory:
        trials, n = extended(memory.trials, position, design, outcome, answered), len(design)
        belief = Normals(*(field.clone() for field in memory.belief))
        changed = torch.arange(n) if answered is None else answered.nonzero()[:, 0]
        with _working(memory.seed + 2):
            for block in _blocks(len(changed), self._refit.footprint(trials.weights.shape[1])):
                rows = changed[block]
                for field, fitted in zip(belief, self._refit(belief.rows(rows), trials.rows(rows))):
                    field[rows] = fitted
            return Memory(belief, trials, fresh_seed())

    def _best(self, estimate: Estimator, memory: Memory, position: Position, rows: slice) -> Tensor:
        belief, position = memory.belief.rows(rows), Position(*(field[rows] for field in position))
        seed, held = fresh_seed(), len(position.context) * estimate.footprint(self._refit.components)

        def objective(designs: Tensor) -> Tensor:
            found = []
            for part in designs.split(max(1, 4 * _NUMBERS_AT_ONCE // held), 1):
                with seeded(seed):  # every design meets the same draws, so that differences between them are sharp
                    found.append(estimate(belief, part, position.context))
            return torch.cat(found, 1).masked_fill(designs.isnan().any(2), -math.inf)

        design = self._search(objective, memory.trials.rows(rows), position)
        if not self._ascents:
            return design
        pair = torch.stack([design, self._ascend(estimate, belief, design, position.context)], 1)
        return pair[torch.arange(len(pair)), objective(pair).nan_to_num(-math.inf).argmax(1)]

    @torch.enable_grad()
    def _ascend(self, estimate: Estimator, belief: Normals, design: Tensor, context: Tensor) -> Tensor:
        """Stochastic gradient ascent on the continuous sites."""
        x, index = self.space.encode(design, context).requires_grad_(), self.space.index(design)
        optim = Ascent([x], 0.1, self._ascents)
        for _ in range(self._ascents):
            gain = estimate(belief, self.space.decode(x.clamp(-REACH, REACH), index, context)[:, None], context)
            if gain.requires_grad:
                (-gain.sum()).backward()
            optim()
        return self.space.decode(x.detach().clamp(-REACH, REACH), index, context)


def _blocks(n: int, held: int) -> list[slice]:
    """Runs of experiments, each of which holds `held` numbers, that fit in memory together."""
    size = min(_MOST_ROWS, max(1, _NUMBERS_AT_ONCE // held))
    return [slice(start, start + size) for start in range(0, n, size)]


@contextmanager
def _working(seed: int) -> Iterator[None]:
    """A private random stream, and sample sites that no handler of the caller's sees."""
    with seeded(seed), poutine.block(), unvalidated(), flushed_denormals():
        yield

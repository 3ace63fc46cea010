"""The one-step optimum under a particle posterior."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import require_count
from ..methods.one_step import OneStep
from ..process import flushed_denormals, fresh_seed, seeded
from ..strategy import Strategy
from ..tracing.space import Position
from .given import extended
from .plain import supplied_trial
from .search import Objective, Search
from .target_gain import TargetGain
from .tracker import Belief, Tracker

_EXHAUSTIVE = 8e6  # nanoseconds, as `Trial.cost` predicts them, that trying every finite design may take
_WORTH_COMPILING = 4e8  # likelihood terms in a batch of whole experiments
_TERMS_AT_ONCE = 2**20
_REPEATS = 8


class Memory(NamedTuple):
    belief: Belief
    seed: int  # with it, one state always gives one design


class Greedy(Strategy):
    """Asks the design with the most expected information about the targets on the next trial alone.

    This is the rule of QUEST+ and ADOpy, with particles in place of their grid. It needs the model while it runs.

    Args:
        particles: The size of each experiment's posterior. The default suits the model's cost.
        candidates: About how many designs are tried for each trial. By default, every finite design if that is
            affordable, and otherwise a number that suits the model's cost.
    """

    def __init__(self, model: Any, T: int, *, particles: int | None = None, candidates: int | None = None) -> None:
        particles = None if particles is None else require_count("particles", particles, least=8)
        candidates = None if candidates is None else require_count("candidates", candidates)
        self.trial = trial = supplied_trial(model, T)
        self.space, self.T = trial.space, trial.T
        self._gain = OneStep(trial, sampled=4 if trial.looped else 32)
        self._summed = self._gain.values is not None
        usual = 48 if trial.looped else 256 if trial.cost > 30 else 512 if trial.prior.size < 3 else 1024
        count = particles or usual
        self._tracker = Tracker(trial, count, moves=1 if trial.looped else min(16, 2 + trial.prior.size))
        self._scored = max(8, count // (2 if self._gain.outcomes <= 4 else 4))
        if trial.targeted:
            self._scored = max(32, count // 32 * 32)
            self._groups = math.gcd(self._scored // 8, 32)
            self._target_gain = TargetGain(self._gain, self._groups)
        self._search = self._plan(candidates)

    def _plan(self, candidates: int | None) -> Search:
        trial, space = self.trial, self.space
        finite, each = len(space.candidates), 16 if self._gain.outcomes <= 4 else 8
        affordable = 8 if trial.looped else max(64, _EXHAUSTIVE / (self._gain.outcomes * self._scored * trial.cost))
        if not space.free and finite <= (candidates or affordable):
            return Search(space, finite, 0, 0)
        reach = min(4, space.free + min(3, math.ceil(math.log10(finite))))
        total = candidates or (8 if trial.looped else each * (4 * reach + 2))
        rounds = int(0.6 * total) // each
        return Search(space, total - rounds * each, rounds, each)

    @property
    def terms(self) -> int:
        """About how many likelihood terms one whole experiment takes."""
        search, tracker = self._search, self._tracker
        tried = search.first + search.rounds * search.each
        return self.T * (tried * self._gain.outcomes * self._scored + tracker.count * tracker.moves * self.T)

    def begin(self, n: int) -> Memory:
        return Memory(self._tracker.start(n), fresh_seed())

    def choose(self, memory: Memory, position: Position) -> Tensor:
        def choose(rows: Tensor) -> Tensor:
            return self._best(memory.belief.rows(rows), Position(*(field[rows] for field in position)))

        if not len(position.context):
            return position.context.new_zeros(0, self.space.designs.size)
        with self._working(memory, 0):
            return self._tracker.in_blocks(choose, torch.arange(len(position.context)))

    def absorb(
        self, memory: Memory, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None
    ) -> Memory:
        trials = extended(memory.belief.trials, position, design, outcome, answered)
        with self._working(memory, 1):
            return Memory(self._tracker.advance(memory.belief, trials), fresh_seed())

    @contextmanager
    def _working(self, memory: Memory, stream: int) -> Iterator[None]:
        """Sets the random stream, and compiles only for a job that wins the time back. A live run never does."""
        switch, n = self.trial.switch, len(memory.belief.particles)
        before, switch.on = switch.on, n >= self._tracker.block > 1 and n * self.terms > _WORTH_COMPILING
        try:
            with seeded(memory.seed + stream), flushed_denormals():
                yield
        finally:
            switch.on = before

    def _best(self, belief: Belief, position: Position) -> Tensor:
        def careful(designs: Tensor) -> Tensor:
            return torch.stack([self._objective(belief, position.context)(designs) for _ in range(_REPEATS)]).mean(0)

        # Samplers of counts use the random stream unevenly, so shared draws do not cancel their noise.
        noisy = self.trial.scored and not (self._summed or self.trial.looped)
        objective = self._objective(belief, position.context)
        return self._search(objective, belief.trials, position, careful if noisy else None)

    def _objective(self, belief: Belief, context: Tensor) -> Objective:
        """The one-step information about the targets, for any designs."""
        n, targeted = len(context), self.trial.targeted
        if targeted:
            particles = self._tracker.grouped(belief, self._groups, self._scored // self._groups)
        else:
            particles = belief.draw(self._scored)
        noise = torch.Generator().manual_seed(fresh_seed()).get_state()

        def gain(designs: Tensor) -> Tensor:
            torch.set_rng_state(noise)  # every design meets the same draws, so that differences between them are sharp
            if targeted:
                return self._target_gain(particles, designs, context)
            return self._gain(particles, designs, context)[0]

        def objective(designs: Tensor) -> Tensor:
            count, size = designs.shape[1], self._designs_at_once(n)
            places = torch.arange(count + (-count % size if self.trial.switch.on else 0)) % count
            with torch.random.fork_rng(devices=[]):
                return torch.cat([gain(designs[:, part]) for part in places.split(size)], 1)[:, :count]

        return objective

    def _designs_at_once(self, n: int) -> int:
        if not self._summed:  # designs in one call would draw different noise
            return 1
        fits = max(1, _TERMS_AT_ONCE // (n * self._gain.outcomes * self._scored * self.trial.width))
        return min(self._search.each or 16, 2 ** int(math.log2(8 * fits))) if self.trial.switch.on else fits

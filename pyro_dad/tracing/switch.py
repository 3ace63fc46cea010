"""Decides which of a job's kernels to compile. Each costs seconds, which a short job does not win back."""

import math
import os
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from torch import fx

from .rewrites import aten

_WATCHED = 2.0  # seconds of work, before which a kernel's share of the time is not yet known
_WHOLE_JOB = 30.0  # seconds to compile all the kernels of a usual fit
_SAVED = 0.85  # of a kernel's time, once it is compiled
_MOST_RISKED = 0.5  # of the time left. Predictions can be out by half.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


class Switch:
    """While it is `on`, kernels use any code that is already compiled, and compile more if that ends well before
    `until`, a `time.monotonic()`. If it is `thrifty`, each must also look set to save more time than it takes.

    A job with fewer than 16 particles to a history sets `narrow`, for vectors of 8 numbers. Where a vector is longer
    than its axis, the compiler starts its threads inside the innermost loop, which is six times slower.
    """

    warm = False  # whether this process has compiled anything, and so may hold code to reuse

    def __init__(self) -> None:
        self.on = False
        self.waited = 0.0  # seconds spent so far on recording and compiling
        self.reset()

    def reset(self) -> None:
        """Undoes the settings of a fit."""
        self.until, self.thrifty, self.narrow = math.inf, False, False
        self._began = time.monotonic() - self.waited
        self._profits: dict[Hashable, float] = {}
        self._pace = 1.0  # the last compilation's time over its prediction, which is small if the disk held the code

    @property
    def compiling(self) -> bool:
        """Whether to size work for compiled code. A short and thrifty job may never start the compiler."""
        return self.on and (Switch.warm or not self.thrifty or self.affords(_WHOLE_JOB))

    def affords(self, seconds: float) -> bool:
        """Whether there is time to compile for about this long."""
        return self.on and _start_up() + max(1, self._pace) * seconds < _MOST_RISKED * (self.until - time.monotonic())

    def repays(self, kernel: Hashable, seconds: float, spent: float) -> bool:
        """Whether to compile, for about `seconds`, a kernel on which the job has so far `spent` this long.

        It must save its own cost, and all that do so must together save the compiler's start-up.
        """
        if not self.thrifty:
            return self.affords(seconds)
        now = time.monotonic()
        share = spent / max(now - self._began - self.waited, _WATCHED)
        self._profits[kernel] = profit = max(0.0, _SAVED * share * (self.until - now) - self._pace * seconds)
        return profit > 0 and sum(self._profits.values()) > _start_up() and self.affords(seconds)

    @contextmanager
    def promptly(self, wanted: bool) -> Iterator[None]:
        """If `wanted`, kernels need not first show that they repay their compilation."""
        before, self.thrifty = self.thrifty, self.thrifty and not wanted
        try:
            yield
        finally:
            self.thrifty = before

    @contextmanager
    def waiting(self, predicted: float = 0.0) -> Iterator[None]:
        """Counts time that is not the job's own work. `predicted` is given for a compilation."""
        start, start_up = time.monotonic(), _start_up()
        yield
        self.waited += (taken := time.monotonic() - start)
        if predicted:
            self._pace = max(0.1, (taken - start_up) / predicted)
            Switch.warm = True


def _start_up() -> float:
    """The extra seconds of a process's first compilation: many, if torch has yet to precompile its C++ headers."""
    if Switch.warm:
        return 0.0
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return 4.0 if os.path.isdir(os.path.join(default_cache_dir(), "precompiled_headers")) else 12.0


def compile_seconds(graph: fx.Graph, backward: bool) -> float:
    """A prediction for an empty cache. Each matrix product splits the code, and so adds a run of the C++ compiler."""
    products = sum(node.target in _PRODUCTS for node in graph.nodes)
    return (0.6 + 0.02 * len(graph.nodes) + 0.5 * products) * (2 if backward else 1)

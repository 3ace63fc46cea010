"""How far a fit has come, in steps or in seconds."""

import math
import numbers
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import team
from .errors import require_count

_CLOSING = 3  # what follows the last step costs less than this many checks
_SPACING = 9  # so that checks take at most a tenth of the time


class Budget:
    """Ends at whichever of its limits comes first. The clock runs from the moment that it is made."""

    def __init__(self, seconds: float | None, steps: int | None) -> None:
        self._start = time.monotonic()
        if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be a positive number, not {seconds!r}.")
        self.seconds = seconds
        self.steps = None if steps is None else require_count("steps", steps)
        self.step = 0
        self._timed = self._check_seconds = self._checked_at = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        """The seconds that remain, which are infinite without that limit."""
        return (self.seconds or math.inf) - self.elapsed

    @property
    def done(self) -> float:
        """The share of the budget that training has used."""
        return min(1.0, max(self._timed, self.step / self.steps if self.steps else 0.0))

    @property
    def end(self) -> float:
        """The `time.monotonic()` at which the seconds are gone."""
        return self._start + (self.seconds or math.inf)

    @contextmanager
    def stepping(self, waited: Callable[[], float]) -> Iterator[None]:
        """Advances by the step's share of the time left, so that set-up and checks do not skip part of a schedule.

        `waited` gives the seconds spent on compiling so far, which do not count either.
        """
        start = self.elapsed - waited()
        yield
        self.step += 1
        if self.seconds:
            spent = self.elapsed - waited() - start
            left = self.left - spent - _CLOSING * (self._check_seconds or min(0.7, 0.04 * self.seconds))
            self._timed = team.agree(1.0 if left <= 0 else self._timed + (1 - self._timed) * spent / (spent + left))

    def note_check(self, seconds: float) -> None:
        """A check has just ended, and the next should take about this long."""
        self._check_seconds, self._checked_at = seconds, self.elapsed

    def allows_check(self) -> bool:
        """Whether enough training has passed since the last check. Without a limit in seconds, it always has."""
        return not self.seconds or team.agree(self.elapsed - self._checked_at >= _SPACING * self._check_seconds)

    def get_state(self) -> dict[str, float]:
        return {"step": self.step, "elapsed": self.elapsed, "timed": self._timed * (self.seconds or 0)}

    def set_state(self, state: dict[str, float]) -> None:
        """Counts what an earlier call spent. A larger budget than that call's leaves more to do."""
        self.step, self._start = int(state["step"]), self._start - state["elapsed"]
        self._timed = min(1.0, state["timed"] / self.seconds) if self.seconds else 0.0

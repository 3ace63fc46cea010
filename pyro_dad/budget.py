"""How far a fit has come, in steps or in seconds."""

import math
import numbers
import time

from .errors import require_count


class Budget:
    """Ends at whichever of its limits comes first. The clock runs from the moment that it is made."""

    def __init__(self, seconds: float | None, steps: int | None) -> None:
        self._start = time.monotonic()
        if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be a positive number, not {seconds!r}.")
        self.seconds = seconds
        self.steps = None if steps is None else require_count("steps", steps)
        self.step = 0
        self.reserve = 0.0  # seconds to leave for what follows the last step
        self._timed = self._last = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def done(self) -> float:
        """The share of the budget that training has used."""
        return min(1.0, max(self._timed, self.step / self.steps if self.steps else 0.0))

    def moment(self, share: float) -> float:
        """The `time.monotonic()` at which this share of the seconds is gone."""
        return self._start + share * (self.seconds or math.inf)

    def begin_step(self) -> None:
        self._last = self.elapsed

    def end_step(self, counted: bool = True) -> None:
        """Advances by the step's share of the time left, so that set-up and checks do not skip part of a schedule."""
        self.step += 1
        if self.seconds:
            now = self.elapsed
            left = self.seconds - self.reserve - now
            spent = (now - self._last) * counted
            self._timed = 1.0 if left <= 0 else self._timed + (1 - self._timed) * spent / (spent + left)

    def resume(self, step: int, done: float) -> None:
        self.step, self._timed = step, done if self.seconds else 0.0

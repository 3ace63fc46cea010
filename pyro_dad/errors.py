"""The errors and warnings that are particular to this package."""

import numbers
import sys
import warnings
from types import FrameType

_NOT_THE_CALLER = ("pyro_dad", "pyro", "torch", "contextlib", "functools")


class ModelError(ValueError):
    """A model that cannot be treated correctly. The message names the site and the remedy."""


class DesignWarning(UserWarning):
    """The result is valid, but it is slow, loose or probably not what was wanted."""


def warn(message: str) -> None:
    """Issues a `DesignWarning` that points at the caller's own code."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_CALLER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DesignWarning, stacklevel=level)


def require_count(name: str, value: object, least: int = 1) -> int:
    """Returns `value` as an int. Floats such as 5e5 count as whole numbers."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    return int(float(value)) if isinstance(value, float) else int(value)  # type: ignore[call-overload]

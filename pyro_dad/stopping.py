"""The rule that ends a run once its posterior is narrow enough."""

import numbers
from collections.abc import Mapping
from typing import Any

from .compatibility import require_compatible
from .readout import infer, require_level
from .tracing.sites import Trials
from .tracing.space import DesignSpace
from .tracing.trial import Trial


class Precision:
    """Whether each element of each latent in `widths` has a central interval no wider than that, in its own units."""

    def __init__(self, model: Any, space: DesignSpace, T: int, widths: Mapping[str, float], level: float) -> None:
        if model is None:
            raise ValueError("A precision rule needs a posterior: pass model= too.")
        self.trial, self.level = Trial.of(model, max(1, T)), require_level(level)
        require_compatible(space, self.trial.space)
        latents = self.trial.survey.latents.names
        if not isinstance(widths, Mapping) or not widths or not set(widths) <= set(latents):
            raise ValueError(f"precision must map some of the latents {list(latents)} to widths, not {widths!r}.")
        for name, width in widths.items():
            if not isinstance(width, numbers.Real) or not float(width) >= 0:
                raise ValueError(f"The width for {name!r} must be a number, at least 0, not {width!r}.")
        self.widths = dict(widths)

    def __call__(self, trials: Trials) -> bool:
        found = infer(self.trial, trials, seed=0)  # one seed, so that a resumed run comes to the same decision
        ends = {name: found.interval(name, self.level) for name in self.widths}
        return found.reliable and all((high - low <= self.widths[name]).all() for name, (low, high) in ends.items())

"""Baselines that ignore outcomes: random designs, and the best static ones."""

from typing import Any

from ..devices import Device
from ..fitting import fit
from ..networks import Static
from ..policy import Policy
from ..process import seeded
from ..strategy import RandomDesigns, require_supply
from ..tracing.trial import Trial


def supplied_trial(model: Any, T: int) -> Trial:
    """Traces a model, and raises `ModelError` now if its designs would run out within T trials."""
    trial = Trial.of(model, T)
    with seeded(0):
        require_supply(trial)
    return trial


class Random(RandomDesigns):
    """Draws each design from its site's own distribution, within `constraint` and `max_uses`."""

    def __init__(self, model: Any, T: int) -> None:
        trial = supplied_trial(model, T)
        super().__init__(trial.space, trial.T)


class Fixed(Policy):
    """T designs, optimised jointly before the experiment (SG-BOED; Foster et al., 2020).

    This is `dad.fit` with a network that ignores outcomes, so it takes the same budget and can be saved and exported.
    """

    def __init__(
        self,
        model: Any,
        T: int,
        *,
        seconds: float | None = None,
        steps: int | None = None,
        seed: int | None = None,
        device: Device = None,
        progress: bool = True,
    ) -> None:
        fitted = fit(
            model, T, seconds=seconds, steps=steps, seed=seed, device=device, progress=progress, network=Static()
        )
        self.__setstate__(vars(fitted))

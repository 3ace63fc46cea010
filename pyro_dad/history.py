"""The designs and outcomes of an experiment so far."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class History:
    """Designs and outcomes by site name, each of shape `(*batch, t, *site_shape)`, in the model's units.

    `missed` is a boolean tensor of shape `(*batch, t)`. A missed trial keeps its design, and counts for `past` and
    `max_uses`, but its outcome is ignored and may be NaN.

    >>> history = History(designs={"dose": [1.0, 4.0]}, outcomes={"y": [0.0, 1.0]}, missed=[True, False])
    >>> history.answered().designs
    {'dose': tensor([4.])}
    """

    def __init__(self, designs: Mapping[str, Any], outcomes: Mapping[str, Any], missed: Any = None) -> None:
        self.designs = {name: torch.as_tensor(value) for name, value in designs.items()}
        self.outcomes = {name: torch.as_tensor(value) for name, value in outcomes.items()}
        self.missed: Tensor | None = None if missed is None else torch.as_tensor(missed).bool()
        if self.missed is not None:
            for name, value in {**self.designs, **self.outcomes}.items():
                if self.missed.ndim == 0 or value.shape[: self.missed.ndim] != self.missed.shape:
                    raise ValueError(
                        f"missed has shape {tuple(self.missed.shape)} but {name!r} has {tuple(value.shape)}. "
                        "Give one flag for each trial."
                    )

    def answered(self) -> "History":
        """The same history without its missed trials."""
        if self.missed is None:
            return self
        kept = ~self.missed
        counts = kept.sum(-1).unique()
        if len(counts) > 1:
            raise ValueError("The histories in this batch missed different numbers of trials. Take one at a time.")
        shape = (*kept.shape[:-1], int(counts.sum()))

        def drop(sites: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: value[kept].reshape(*shape, *value.shape[kept.ndim :]) for name, value in sites.items()}

        return History(drop(self.designs), drop(self.outcomes))

    def __repr__(self) -> str:
        return f"History(designs={self.designs}, outcomes={self.outcomes}, missed={self.missed})"

"""How large one training step is."""

import math
import os
from typing import NamedTuple

import torch

from ..tracing.trial import Trial


class StepSizes(NamedTuple):
    """See `SequentialPCE`, and `Stepwise` for `rivals`."""

    batch: int
    L: int
    draws: int
    moves: int
    rivals: int


def default_sizes(trial: Trial, stepwise: bool, scale: int) -> StepSizes:
    """At `scale` 1, a step takes a CPU about a twentieth of a second, as far as the model's cost allows."""
    if trial.looped:
        return StepSizes(max(2, 16 // trial.T), 12, 6, 0, 2)
    shrink = 2 ** max(0, round(math.log2(trial.cost * max(1, trial.T / 30) / 4) / 2))
    batch = max(16, min(128 // shrink, 2 ** int(math.log2(2**23 / (trial.T * len(trial.space.candidates)) + 1))))
    pool = 256 // shrink // (4 if trial.targeted else 1)
    if stepwise:
        return StepSizes(scale * batch, max(64, 2 * pool), 32 if shrink == 1 else 16, 16, 8)
    return StepSizes(scale * batch, max(32, pool), 8, 32 * min(scale, 4), 1)


def step_seconds(trial: Trial) -> float:
    """A prediction for a compiled step at scale 1, so that a budget in steps never depends on a clock."""
    return 0.3 if trial.looped else (0.012 + 0.002 * trial.T) * max(1.0, trial.cost / 8) ** 0.3


def require_memory(trial: Trial, sizes: StepSizes, each_trial: bool, device: torch.device) -> None:
    """Refuses a step that could not fit, going by a low estimate of the numbers that it holds at once.

    `each_trial` says whether the step keeps every contrastive's score on every trial.
    """
    batch, L = sizes.batch, sizes.L
    needed = 4 * batch * trial.T * (1000 + 2 * (L if each_trial else L / trial.T) + 3 * len(trial.space.candidates))
    if needed > (have := _memory(device)):
        raise ValueError(
            f"One step with batch={batch:,}, L={L:,} and T={trial.T:,} needs over {needed / 1e9:,.0f} GB of memory, "
            f"and the {device.type} device has {have / 1e9:.0f} GB. Lower one of them."
        )


def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf

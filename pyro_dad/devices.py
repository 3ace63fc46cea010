"""Chooses an accelerator, and makes it the place where new tensors appear."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .process import fresh_seed

CPU = torch.device("cpu")

Device = str | torch.device | None


def require_device(device: Device) -> torch.device:
    """The CPU, or one numbered GPU. Under `torchrun`, plain "cuda" gives each process its own."""
    try:
        found = torch.device(device or CPU)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:1', not {device!r}.")
    if found.type == "cpu":
        return CPU
    count = torch.cuda.device_count()
    if (found.index or 0) >= count:
        raise ValueError(
            f"device={str(device)!r} is not available: torch {torch.__version__} finds {count} CUDA devices. "
            "Leave out device, or install a CUDA build of torch."
        )
    if found.index is not None:
        return found
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % count)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """The device's random numbers follow from the CPU's stream, so one seed, or one checkpoint, covers both."""
    if device == CPU:
        yield
        return
    with device, _seeded(device, fresh_seed()):
        yield


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    with torch.cuda.device(device), torch.random.fork_rng([device]):
        torch.cuda.manual_seed(seed)
        yield

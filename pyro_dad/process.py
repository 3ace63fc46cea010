"""Process-wide settings, each changed only for the length of a call."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from pyro.distributions import util as pyro_settings
from torch.distributions import Distribution

from .errors import require_count


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Draws from a private random stream. With no seed, draws from torch's global one."""
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(require_count("seed", seed, least=0))
        yield


@contextmanager
def other_randomness_restored() -> Iterator[Callable[[], bool]]:
    """Puts Python's and NumPy's global generators back afterwards. Yields a test of whether either has been used."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield lambda: python != random.getstate() or not all(map(np.array_equal, numpy, np.random.get_state()))
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def fresh_seed() -> int:
    """A seed taken from the current random stream."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def unvalidated() -> Iterator[None]:
    """Turns off distributions' own checks, which branch on tensor values and so cannot be batched."""
    before = Distribution._validate_args, pyro_settings._VALIDATION_ENABLED
    Distribution._validate_args = pyro_settings._VALIDATION_ENABLED = False
    try:
        yield
    finally:
        Distribution._validate_args, pyro_settings._VALIDATION_ENABLED = before


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Rounds denormal floats to zero: likelihood weights are full of them, and CPUs handle them slowly."""
    before = bool(torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)

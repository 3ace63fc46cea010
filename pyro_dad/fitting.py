"""`fit`: a loop over `SVI.step`, with a budget, a schedule and held-back checks."""

import math
import os
import time
from typing import Any

import torch
from pyro.infer import SVI
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import nn
from tqdm.auto import tqdm

from .budget import Budget
from .errors import warn
from .loss import SequentialPCE, release
from .monitor import Monitor
from .networks import Static
from .optim import Soap
from .policy import Check, Policy
from .process import flushed_denormals, seeded
from .tracing.trial import Trial

_RATE = 5e-3
_CHECKS = 10


def fit(
    model: Any,
    T: int,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    network: nn.Module | None = None,
    optim: PyroOptim | None = None,
    gradient: str = "auto",
    seed: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Policy:
    """Trains a policy for T trials of `model`."""
    budget = Budget(seconds, steps)
    loss = SequentialPCE(T, gradient)
    with seeded(seed), flushed_denormals():
        trial = Trial.of(model, T)
        if not (budget.seconds or budget.steps):
            budget.steps = 600
        loss.compile = (budget.seconds or math.inf) >= 30 and (budget.steps or math.inf) >= 1000
        policy = Policy(trial, T, network)
        optim = Soap(policy.parameters(), _RATE) if optim is None else optim
        svi = SVI(trial, policy, optim, loss)
        monitor = Monitor(trial, policy, 0.05)
        with tqdm(total=1.0, disable=not progress) as bar:
            while budget.done < 1:
                done = budget.done
                optim.rate = _RATE * min(done / 0.03 + 0.01, 1 - done)
                loss.look_ahead = float(T <= 4 and done > 0.1)
                budget.begin_step()
                svi.step()
                budget.end_step(budget.step > 0)
                if budget.done * _CHECKS >= len(policy.curve) + 1:
                    policy.curve.append(Check(budget.step, budget.elapsed, *monitor.check()))
        monitor.restore_best()
        release(policy)
    policy.training_seconds = budget.elapsed
    return policy

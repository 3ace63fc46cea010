"""The sizes of a fit, chosen from the model and the budget."""

import math
from typing import NamedTuple

from torch import nn

from . import team
from .budget import Budget
from .loss import SequentialPCE
from .networks import Recurrent, Static
from .tracing.kernels import is_warm
from .tracing.trial import Trial

_WORTH_COMPILING = 35.0  # seconds. With an empty cache compilation takes about 25, and then halves each step.
_WORTH_WIDENING = 5000  # steps
_OVERRIDES = 0.03


class Plan(NamedTuple):
    network: nn.Module
    rate: float
    warm_up: float  # the share of the budget over which the rate rises
    checks: int
    check_seconds: float
    thorough: bool  # whether the budget lets the network come near its best


def make_plan(trial: Trial, budget: Budget, loss: SequentialPCE, network: nn.Module | None) -> Plan:
    """Also gives `budget` its default steps, and sets `loss` up. With a budget in steps, no clock has a say."""
    step_seconds = 0.3 if trial.looped else (0.012 + 0.002 * trial.T) * max(1.0, trial.cost / 8) ** 0.3
    if not (budget.seconds or budget.steps):
        long = trial.T > 12 and not trial.looped  # a long experiment repays compilation, and needs more steps
        budget.steps = round(min(150, trial.T**2 / 6) / step_seconds) if long else 120 if trial.looped else 320
    seconds = min(budget.seconds or math.inf, (budget.steps or math.inf) * step_seconds)

    # A short fit uses what earlier ones compiled, but waits for nothing new.
    compiles = min(budget.seconds or math.inf, 2 * (budget.steps or math.inf) * step_seconds) >= _WORTH_COMPILING
    loss.compile = compiles or (budget.steps is None and seconds >= 5 and team.agree(is_warm()))
    trial.switch.on = loss.compile
    trial.switch.until = budget.moment(0.7) if compiles else 0
    loss.overrides = _OVERRIDES if trial.T > 4 else 0.0
    checks = int(min(12, max(1, seconds**0.5)))
    steps = seconds / step_seconds
    network = Recurrent(64 if steps < _WORTH_WIDENING else 96) if network is None else network
    rate = min(0.012, 0.72 / network.width) if isinstance(network, Recurrent) else 5e-3
    rate = 0.03 if isinstance(network, Static) else rate * min(1.0, 1700 / steps) ** 0.3
    warm_up = min(0.2, max(0.03, 50 / steps))
    check_seconds = min(2.0, max(0.04 * seconds / checks, min(0.3, 0.03 * (budget.seconds or math.inf))))
    return Plan(network, rate, warm_up, checks, check_seconds, thorough=seconds >= 12)

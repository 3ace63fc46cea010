"""The sizes of a fit, chosen from the model and the budget."""

import math
from typing import NamedTuple

from torch import nn

from . import team
from .budget import Budget
from .devices import CPU
from .loss import SequentialPCE
from .methods.sizes import step_seconds
from .monitor import CheckTime
from .networks import Recurrent, Static
from .schedule import SHORT
from .tracing.jumps import is_smooth
from .tracing.switch import Switch
from .tracing.trial import Trial

_WORTH_COMPILING = 35.0  # seconds. With an empty cache, compiling every kernel takes about 30.
_WORTH_STARTING = 15.0  # seconds, below which nothing repays starting the compiler
_WORTH_REUSING = 5.0  # seconds, below which finding earlier code takes longer than it saves
_WORTH_WIDENING = 6000  # steps, past which a larger batch and network gain more than further steps do
_LONG = 12  # trials
_OVERRIDES = 0.03


class Plan(NamedTuple):
    network: nn.Module
    rate: float
    warm_up: float  # the share of the budget over which the rate rises
    checks: int
    check_time: CheckTime
    thorough: bool  # whether the budget lets the network come near its best
    may_restart: bool = False


def make_plan(trial: Trial, budget: Budget, loss: SequentialPCE, network: nn.Module | None) -> Plan:
    """Also gives `budget` its default steps, and sets `loss` up. With a budget in steps, no clock has a say."""
    each = step_seconds(trial)
    if not (budget.seconds or budget.steps):
        long = trial.T > _LONG and not trial.looped  # a long experiment repays compilation, and needs more steps
        budget.steps = round(min(150, trial.T**2 / 6) / each) if long else 120 if trial.looped else 320
    seconds = min(budget.seconds or math.inf, (budget.steps or math.inf) * each)
    steps = seconds / each

    _plan_compilation(trial.switch, budget, loss, each)
    loss.overrides = _OVERRIDES if trial.T > SHORT else 0.0
    if steps >= _WORTH_WIDENING:
        loss.scale = max(loss.scale, 2)
    if network is None:
        width = 192 if loss.device != CPU else 96 if loss.scale > 1 else 64
        network = Recurrent(width, handover=trial.T > _LONG and is_smooth(trial))

    checks = int(min(12, max(1, seconds**0.5)))
    warm_up = min(0.2, max(0.03, 50 / steps))
    usual = min(2.0, max(0.04 * seconds / checks, min(0.3, 0.03 * (budget.seconds or math.inf))))
    check_time = CheckTime(usual, longest=max(usual, min(6.0, 0.5 * seconds, 0.05 * (budget.seconds or math.inf))))
    return Plan(network, _rate(network, steps, loss.scale), warm_up, checks, check_time, thorough=seconds >= 12)


def _plan_compilation(switch: Switch, budget: Budget, loss: SequentialPCE, each: float) -> None:
    """Against the clock, each kernel must repay its compilation. Otherwise a fit compiles all of them, or none.

    A GPU's kernels cannot be timed one by one, and several processes would wait for each other's in turn.
    """
    seconds = budget.seconds or math.inf
    long = min(seconds, 2 * (budget.steps or math.inf) * each) >= _WORTH_COMPILING
    switch.reset()
    switch.thrifty = bool(budget.seconds) and loss.device == CPU and team.size() == 1
    hopeful = switch.thrifty and not budget.steps and seconds >= (_WORTH_REUSING if Switch.warm else _WORTH_STARTING)
    switch.on = loss.compile = long or hopeful
    switch.until = budget.end


def _rate(network: nn.Module, steps: float, scale: int) -> float:
    if isinstance(network, Static):
        return 0.03
    rate = 5e-3
    if isinstance(network, Recurrent):
        rate = min(0.012, 0.72 / network.width) * (0.7 * min(scale, 2) ** 0.5 if network.handover else 1)
    return rate * min(1.0, 1700 / steps) ** 0.3

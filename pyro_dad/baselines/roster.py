"""Turns the `baselines` argument of `compare` into policies."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..compatibility import require_compatible
from ..devices import Device
from ..networks import Belief
from ..strategy import Strategy
from ..tracing.trial import Trial
from .discounting import Badapted, Frye, Kirby
from .given import Listed, Rule
from .greedy import Greedy
from .plain import Fixed, Random
from .seqbed import SeqBED
from .variational import Variational

DEFAULTS = ("random", "fixed", "variational", "greedy")
_FIXED_STEPS = 300  # a few static numbers settle far sooner than a network does
_LONG_FIXED_STEPS = 800  # enough for `fit` to compile, without which a long experiment's steps are slow
_NAMED: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Random, Fixed, Variational, Greedy, SeqBED, Kirby, Frye, Badapted)
}


def roster(baselines: Iterable[str] | Mapping[str, Any] | str) -> dict[str, Any]:
    """Each baseline by its label, with all checks made that need no model."""
    if not isinstance(baselines, Mapping):
        names = list(baselines) if isinstance(baselines, Iterable) and not isinstance(baselines, str) else [baselines]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"baselines must be a list of names, not {baselines!r}. Give a policy, a list of designs or a "
                "function in a dict, as in baselines={'ours': designs}."
            )
        baselines = {name: name for name in names}
    for label, given in baselines.items():
        if not isinstance(label, str) or label == "dad":
            raise ValueError(f"A baseline's label must be a string other than 'dad', not {label!r}.")
        if isinstance(given, str) and given not in _NAMED:
            raise ValueError(f"There is no baseline called {given!r}. Choose from {', '.join(map(repr, _NAMED))}.")
        if isinstance(given, type) or not (callable(given) or isinstance(given, Iterable)):
            raise TypeError(f"Baseline {label!r} must be a name, a policy, designs or a function, not {given!r}.")
    return dict(baselines)


def build(trial: Trial, given: Any, device: Device, progress: bool) -> Strategy:
    if isinstance(given, Strategy):
        require_compatible(given.space, trial.space)
        return given
    if not isinstance(given, str):
        return Rule(trial, trial.T, given) if callable(given) else Listed(trial, trial.T, given)
    steps = _FIXED_STEPS if trial.T <= 20 else _LONG_FIXED_STEPS
    options = {"steps": steps, "device": device, "progress": progress} if given == "fixed" else {}
    return _NAMED[given](trial, trial.T, **options)


def affordable_rollouts(trial: Trial, strategy: Strategy, most: int) -> int:
    """`most` experiments, or fewer for a method that computes between trials."""
    if isinstance(strategy, SeqBED):
        return min(most, 4 if trial.looped else 16)
    if isinstance(strategy, Greedy):
        return min(most, 8 if trial.looped else 64 * min(4, max(1, round(6e9 / (64 * strategy.terms * trial.cost)))))
    if isinstance(strategy, Variational):
        return min(most, 8 if trial.looped else 256)
    if isinstance(getattr(strategy, "network", None), Belief):
        return min(most, 8192)
    return min(most, 512) if isinstance(strategy, Rule) and not strategy.batched else most

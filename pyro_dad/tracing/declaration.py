"""What the user declares about a model: which sites are designs and outcomes."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from ..errors import ModelError, require_count

Names = str | Sequence[str]


class Past:
    """What a model with a parameter called `past` may know about earlier trials.

    `t` is the number of trials done so far, as an int64 tensor.
    """

    def __init__(self, t: int | Tensor = 0, previous: Callable[[str], tuple[Tensor, Tensor]] | None = None) -> None:
        self.t = torch.as_tensor(t)
        self._previous = previous

    def last(self, site: str, default: Any) -> Tensor:
        """The previous trial's design or outcome, or `default` on the first trial and for a missed outcome."""
        if self._previous is None:
            return torch.as_tensor(default)
        known, value = self._previous(site)
        if isinstance(default, int | float):
            return torch.where(known, value, default)
        return torch.where(known, value, torch.as_tensor(default))


class Experiment:
    """A Pyro model of one trial, with the roles of its sites. Made by `experiment`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        design: Names,
        outcome: Names,
        targets: Names | None = None,
        per_trial: Names | None = None,
        constraint: Callable[..., Any] | None = None,
        max_uses: int | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"dad.experiment decorates a callable Pyro model, not {fn!r}.")
        if constraint is not None and not callable(constraint):
            raise TypeError(f"constraint must be a function of the design sites, not {constraint!r}.")
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.design = _names("design", design)
        self.outcome = _names("outcome", outcome)
        self.targets = () if targets is None else _names("targets", targets)
        self.per_trial = _names("per_trial", per_trial) if per_trial else ()
        self.constraint = constraint
        self.max_uses = None if max_uses is None else require_count("max_uses", max_uses)
        named = [*self.design, *self.outcome, *self.targets, *self.per_trial]
        for name in named:
            if named.count(name) > 1:
                raise ModelError(f"Site {name!r} is named twice in dad.experiment. Give each site one role.")
        self.takes_past = "past" in self._signature().parameters

    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.fn.forward if isinstance(self.fn, torch.nn.Module) else self.fn)

    def require_complete(self) -> None:
        """Raises `ModelError` if the model needs an argument other than `past`."""
        try:
            self._signature().bind(**({"past": None} if self.takes_past else {}))
        except TypeError as error:
            raise ModelError(
                f"The model cannot be called for one trial: {error}. Fix constants with functools.partial or a "
                f"default, and draw the design inside the model, with pyro.sample({self.design[0]!r}, ...)."
            ) from None

    def _around(self, fn: Callable[..., Any]) -> "Experiment":
        other = object.__new__(Experiment)
        vars(other).update(vars(self), fn=fn, __wrapped__=fn)
        return other

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name, as a function does, where the decorator has taken that function's name."""
        name = getattr(self, "__qualname__", "")
        return name if getattr(sys.modules.get(self.__module__), name, None) is self else super().__reduce__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.takes_past and "past" not in self._signature().bind_partial(*args, **kwargs).arguments:
            if any(getattr(handler, "runs_a_trial", False) for handler in _PYRO_STACK):
                raise ModelError(
                    f"The model of design {self.design[0]!r} takes `past`, but the function around it does not pass "
                    "that on. Give the outer function a parameter called `past`, and hand it over."
                )
            kwargs["past"] = Past()
        return self.fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Experiment":
        return self if instance is None else self._around(functools.partial(self.fn, instance))


def experiment(
    design: Names,
    outcome: Names,
    *,
    targets: Names | None = None,
    per_trial: Names | None = None,
    constraint: Callable[..., Any] | None = None,
    max_uses: int | None = None,
) -> Callable[[Callable[..., Any]], Experiment]:
    """Marks a Pyro model of one trial as an experiment. The result is still an ordinary Pyro model.

    Args:
        design: The site or sites that the experimenter chooses. Their distributions give the design space, the
            scale of the network's output, and the Random baseline.
        outcome: The site or sites that are measured.
        targets: The latents to learn about. By default, all of them.
        per_trial: Discrete latents that are redrawn on each trial. All others are drawn once per experiment.
        constraint: A predicate that takes finite design sites by name, such as `lambda sooner, later: sooner < later`.
        max_uses: How often one finite design may be asked in an experiment.
    """
    return lambda fn: Experiment(fn, design, outcome, targets, per_trial, constraint, max_uses)


def as_experiment(model: Any) -> Experiment:
    """The experiment behind a decorated model, or behind a `functools.partial` of one."""
    if isinstance(model, functools.partial):
        inner = as_experiment(model.func)
        return inner._around(functools.partial(inner.fn, *model.args, **model.keywords))
    for candidate in (model, getattr(model, "__call__", None)):  # noqa: B004
        if isinstance(candidate, Experiment):
            return candidate
    if isinstance(getattr(model, "forward", None), Experiment):
        return model.forward._around(model)  # a PyroModule draws its own sites only when it is called as a whole
    raise ModelError(
        f"{model!r} does not say which sites are its design and its outcome. Decorate it with "
        "@dad.experiment(design=..., outcome=...), or call it first if it is a factory such as dad.models.ces."
    )


def _names(role: str, names: Names) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, list | tuple) else (names,)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise ModelError(f"{role} must be a site name or a list of site names, not {names!r}.")
    return listed  # type: ignore[return-value]

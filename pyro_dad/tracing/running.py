"""Runs the user's model under one effect handler that decides every sample site."""

from collections.abc import Callable, Collection
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..errors import ModelError
from ..process import unvalidated
from .declaration import Experiment, Past
from .supports import core

Choose = Callable[[str, Any], Tensor]


class _Finished(BaseException):
    """Leaves the model once the sites of interest have been seen."""


class _Decide(Messenger):
    runs_a_trial = True

    def __init__(self, choose: Choose, initial: dict[str, Tensor], declared: Collection[str]) -> None:
        super().__init__()
        self.choose, self.initial, self.declared = choose, initial, declared
        self.seen: list[str] = []
        self.deciding: str | None = None

    def _process_message(self, msg: Any) -> None:
        msg["stop"] = True  # handlers around the call, such as SVI's trace, must not see the model
        if msg["type"] == "param":
            self._freeze(msg)
        elif msg["type"] == "sample" and not site_is_subsample(msg) and not msg["infer"].get("_deterministic"):
            self._sample(msg)

    def _freeze(self, msg: Any) -> None:
        name, store = msg["name"], pyro.get_param_store()
        if msg["value"] is None and name not in store and name not in self.initial:
            first = msg["args"][1] if len(msg["args"]) > 1 else msg["kwargs"].get("init_tensor")
            if first is None:
                raise ModelError(f"Parameter {name!r} is not in the param store. Fit or load it, or give it a value.")
            self.initial[name] = first() if callable(first) else first
        if msg["value"] is None:
            msg["value"] = store[name] if name in store else self.initial[name]
        msg["done"] = True

    def _sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        _require_plain(msg)
        if shape := msg["args"][0] if msg["args"] else msg["kwargs"].get("sample_shape"):
            fn = fn.expand(torch.Size(shape) + fn.batch_shape)
        if name in self.seen:
            raise ModelError(f"Site {name!r} is drawn twice. Write one trial, and give each site its own name.")
        self.seen.append(name)
        if isinstance(core(fn), dist.Delta) and name not in self.declared:
            msg["value"] = core(fn).v  # only a name for a computed value
            self.seen.pop()
        else:
            self.deciding = name
            msg["value"], self.deciding = self.choose(name, fn), None
        msg["done"] = True


def _require_plain(msg: Any) -> None:
    """Refuses whatever makes a site's density differ from its sampler, which would void every bound."""
    name, fn = msg["name"], core(msg["fn"])
    if isinstance(fn, dist.Unit):
        raise ModelError(
            f"Site {name!r} is a pyro.factor, which changes the density but not the draws. "
            "Remove it, and put what it says into a prior or an outcome distribution."
        )
    if msg["is_observed"] or msg["value"] is not None:
        raise ModelError(
            f"Site {name!r} is observed, but the model must describe a trial that has not happened yet. Remove obs=. "
            "For pilot data, fit its posterior first and use that as the prior."
        )
    if isinstance(msg["scale"], Tensor) or msg["scale"] != 1:
        raise ModelError(
            f"Site {name!r} is scaled, which changes its density but not its draws. "
            "Remove poutine.scale, or the plate's subsample_size."
        )
    if not (msg["mask"] is None or msg["mask"] is True) or isinstance(fn, dist.MaskedDistribution):
        raise ModelError(f"Site {name!r} is masked, which changes its density but not its draws. Remove the mask.")
    if not hasattr(fn, "log_prob") or not hasattr(fn, "batch_shape"):
        raise ModelError(f"Site {name!r} has no density. Draw it from a distribution in pyro.distributions.")


class Runner:
    """Runs one model, with its parameters frozen and the param store left as it was."""

    def __init__(self, model: Experiment) -> None:
        self.model = model
        self._initial: dict[str, Tensor] = {}

    def __call__(self, choose: Choose, past: Past, last: str | None = None) -> list[str]:
        """Gives each site the value `choose(name, distribution)`, up to the site `last`, and lists those met."""

        def choose_or_finish(name: str, fn: Any) -> Tensor:
            value = choose(name, fn)
            if name == last:
                raise _Finished
            return value

        store = pyro.get_param_store()
        stored = set(store.keys())
        handler = _Decide(choose_or_finish, self._initial, (*self.model.design, *self.model.outcome))
        try:
            with torch.no_grad(), unvalidated(), handler:
                self.model.fn(**({"past": past} if self.model.takes_past else {}))
        except _Finished:
            pass
        except NotImplementedError as error:
            if not handler.deciding:
                raise
            raise ModelError(
                f"Site {handler.deciding!r} lacks a sampler, a density or a support. Give its distribution sample, "
                "log_prob and support, or draw a simpler site and compute this value from it."
            ) from error
        finally:
            for name in store.keys() - stored:  # a PyroModule writes to the store directly
                del store[name]
        return handler.seen

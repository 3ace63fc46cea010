"""Lends a policy's weights to Pyro's param store, where `SVI` looks for them."""

import itertools
import weakref

import pyro

from .policy import Policy

_numbers = itertools.count()
_names: weakref.WeakKeyDictionary[Policy, str] = weakref.WeakKeyDictionary()


def register(policy: Policy) -> None:
    """Shows the policy's weights to SVI, under a name of their own that leaves the store when the policy does."""
    if policy not in _names:
        _names[policy] = f"pyro_dad.policy{next(_numbers)}"
        weakref.finalize(policy, _forget, _names[policy])
    for name, weight in policy.named_parameters():
        if weight.grad is not None:
            pyro.param(f"{_names[policy]}$$${name}", weight)


def release(policy: Policy) -> None:
    """Takes a policy's weights out of the param store."""
    if policy in _names:
        _forget(_names[policy])
    for weight in policy.parameters():
        weight.grad = None
        vars(weight).pop("unconstrained", None)


def _forget(prefix: str) -> None:
    store = pyro.get_param_store()
    for name in [name for name in list(store.keys()) if name.startswith(prefix + "$$$")]:
        del store[name]

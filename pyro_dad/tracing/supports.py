"""What values and parameters a Pyro distribution allows."""

import math
from collections.abc import Callable
from functools import singledispatch
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

_ROUNDING = 1e-5


def core(fn: Any) -> Any:
    """A distribution without its `to_event` wrappers, which do not matter once everything is summed."""
    return core(fn.base_dist) if isinstance(fn, td.Independent) else fn


def is_generic_transform(fn: Any) -> bool:
    """Whether `fn.support` is only the last transform's codomain, which can be far wider than the true support."""
    return isinstance(fn, td.TransformedDistribution) and type(fn).support is td.TransformedDistribution.support


def is_customised(fn: Any) -> bool:
    """Whether a user's class changes the density or the sampler, so that our versions of its parent's do not apply."""
    methods = (getattr(type(fn), name) for name in ("log_prob", "sample", "rsample"))
    return not all((method.__module__ or "").startswith(("torch.", "pyro.")) for method in methods)


def is_discrete(fn: Any) -> bool:
    fn = core(fn)
    if is_generic_transform(fn):
        return is_discrete(fn.base_dist)
    if isinstance(fn, td.MixtureSameFamily):
        return is_discrete(fn.component_distribution)
    if isinstance(fn, dist.MaskedMixture):
        return is_discrete(fn.component0) and is_discrete(fn.component1)
    return isinstance(fn, dist.Empirical) or bool(fn.support.is_discrete)


@singledispatch
def has_atoms(fn: Any) -> bool:
    """Whether a continuous distribution also puts mass on single values."""
    if isinstance(fn, dist.ZeroInflatedDistribution):
        return not is_discrete(fn)
    parts = (getattr(fn, name, None) for name in ("base_dist", "component_distribution"))
    return any(has_atoms(part) for part in parts if part is not None)


def support(fn: Any) -> constraints.Constraint:
    fn = core(fn)
    if not isinstance(fn, td.MixtureSameFamily):
        return constraints.interval(-math.pi, math.pi) if isinstance(fn, td.VonMises) else _opened(fn.support)
    part = core(fn.component_distribution)
    if is_generic_transform(part):
        raise NotImplementedError("the support of a mixture of transformed distributions")
    domain: Any = support(part)
    if not any(isinstance(getattr(domain, end, None), Tensor) for end in ("lower_bound", "upper_bound")):
        return domain
    lower, upper = bounds(fn, torch.zeros(fn.batch_shape + fn.event_shape))
    if not hasattr(domain, "lower_bound"):
        return constraints.less_than(upper)
    return constraints.interval(lower, upper) if hasattr(domain, "upper_bound") else constraints.greater_than(lower)


def _opened(domain: constraints.Constraint) -> constraints.Constraint:
    """An interval with an infinite end as the line or half-line that it is."""
    if not isinstance(domain, constraints.interval):
        return domain
    low, high = domain.lower_bound, domain.upper_bound
    no_low, no_high = (isinstance(end, float) and math.isinf(end) for end in (low, high))
    if no_low:
        return constraints.real if no_high else constraints.less_than(high)
    return constraints.greater_than(low) if no_high else domain


def bounds(fn: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and highest value of each element."""
    fn = core(fn)
    if is_generic_transform(fn) and all(t.domain.event_dim == 0 for t in fn.transforms):
        ends = bounds(fn.base_dist, like)
        for transform in fn.transforms:
            ends = transform(ends[0]), transform(ends[1])
        return torch.minimum(*ends), torch.maximum(*ends)
    if isinstance(fn, td.MixtureSameFamily):
        axis = -1 - len(fn.event_shape)
        ends = bounds(fn.component_distribution, like.unsqueeze(axis))
        return ends[0].amin(axis), ends[1].amax(axis)
    domain: Any = _elementwise(fn.support)
    lower: Any = getattr(domain, "lower_bound", 0 if isinstance(domain, constraints.multinomial) else -math.inf)
    upper: Any = getattr(domain, "upper_bound", math.inf)
    if any(domain is kind for kind in (constraints.boolean, constraints.one_hot, constraints.simplex)):
        lower, upper = 0, 1
    zero = torch.zeros_like(like, dtype=like.dtype if like.is_floating_point() else torch.float64)
    if isinstance(fn, dist.ZeroInflatedDistribution):
        lower, upper = bounds(fn.base_dist, like)
        return lower.clamp(max=0), upper.clamp(min=0)
    return zero + lower, zero + upper


def _elementwise(rule: constraints.Constraint) -> constraints.Constraint:
    return _elementwise(rule.base_constraint) if isinstance(rule, constraints.independent) else rule


def over_events(fn: Any, terms: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """From one term for each element, or for each event of a wrapped distribution, to one for each event of `fn`."""
    extra = len(fn.event_shape) - (len(fn.base_dist.event_shape) if isinstance(fn, td.Independent) else 0)
    return reduce(terms.flatten(-extra), -1) if extra else terms


def inside(fn: Any, value: Tensor) -> Tensor:
    """Whether each event of `value` is in the support."""
    if isinstance(fn, td.Independent):
        return over_events(fn, inside(fn.base_dist, value), torch.all)
    if is_generic_transform(fn):
        lower, upper = bounds(fn, value)
        return fn.support.check(value) & over_events(fn, ~((value < lower) | (value > upper)), torch.all)
    if isinstance(fn, td.MixtureSameFamily):
        return inside(fn.component_distribution, value.unsqueeze(-1 - len(fn.event_shape))).any(-1)
    if isinstance(fn, dist.ZeroInflatedDistribution):
        return (value == 0) | inside(fn.base_dist, value)
    if isinstance(fn, td.Multinomial):
        return ((value >= 0) & (value % 1 == 0)).all(-1) & (value.sum(-1) == fn.total_count)
    if isinstance(fn, dist.MaskedMixture):
        return torch.where(vars(fn)["mask"], inside(fn.component1, value), inside(fn.component0, value))
    if isinstance(fn, dist.LKJ):  # torch's check of a positive definite matrix branches
        unit = ((value.diagonal(0, -2, -1) - 1).abs() < _ROUNDING).all(-1)
        symmetric = ((value - value.mT).abs() < _ROUNDING).flatten(-2).all(-1)
        return unit & symmetric & (torch.linalg.cholesky_ex(value).info == 0)
    if fn.support is constraints.simplex:  # torch allows too little rounding error for a value typed in or converted
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < _ROUNDING)
    return fn.support.check(value)


def in_support(fn: Any, value: Tensor) -> Tensor:
    return inside(core(fn), value).all()


@singledispatch
def has_valid_parameters(fn: Any) -> Tensor:
    """What torch's argument validation checks, less the rounding error that float32 probabilities pick up."""
    valid = torch.tensor(True)
    if isinstance(fn, td.Uniform):
        return (fn.low <= fn.high + _ROUNDING / 10 * fn.high.abs()).all()
    if isinstance(fn, td.MixtureSameFamily):
        return has_valid_parameters(fn.mixture_distribution) & has_valid_parameters(fn.component_distribution)
    if isinstance(fn, td.Independent | dist.ZeroInflatedDistribution) or is_generic_transform(fn):
        valid = has_valid_parameters(fn.base_dist)
    declared = type(fn).arg_constraints is not td.Distribution.arg_constraints
    for name, rule in fn.arg_constraints.items() if declared else ():
        derived = name not in vars(fn) and isinstance(getattr(type(fn), name, None), lazy_property)
        if derived or constraints.is_dependent(rule):
            continue
        value = getattr(fn, name, None)
        if not isinstance(value, Tensor):
            continue
        if name in ("probs", "gate"):
            valid = valid & ((value >= -_ROUNDING) & (value <= 1 + _ROUNDING)).all()
        elif _elementwise(rule).event_dim == 0:
            valid = valid & rule.check(value).all()
        else:
            valid = valid & (value == value).all()
    return valid

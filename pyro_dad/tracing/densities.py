"""Densities, samplers and checks of Pyro distributions, in forms that batch and that respect the support."""

import math
from functools import singledispatch
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

# A probability of exactly zero is read as this one, so that no logarithm or gradient is infinite.
LEAST_PROBABILITY = 1e-30
_ROUNDING = 1e-5


def core(fn: Any) -> Any:
    """A distribution without its `to_event` wrappers, which do not matter once everything is summed."""
    return core(fn.base_dist) if isinstance(fn, td.Independent) else fn


def is_generic_transform(fn: Any) -> bool:
    """Whether `fn.support` is only the last transform's codomain, which can be far wider than the true support."""
    return isinstance(fn, td.TransformedDistribution) and type(fn).support is td.TransformedDistribution.support


def is_discrete(fn: Any) -> bool:
    fn = core(fn)
    if is_generic_transform(fn):
        return is_discrete(fn.base_dist)
    return isinstance(fn, dist.Empirical) or bool(fn.support.is_discrete)


def support(fn: Any) -> constraints.Constraint:
    fn = core(fn)
    return constraints.interval(-math.pi, math.pi) if isinstance(fn, td.VonMises) else fn.support


def bounds(fn: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and highest value of each element."""
    fn = core(fn)
    if is_generic_transform(fn) and all(t.domain.event_dim == 0 for t in fn.transforms):
        ends = bounds(fn.base_dist, like)
        for transform in fn.transforms:
            ends = transform(ends[0]), transform(ends[1])
        return torch.minimum(*ends), torch.maximum(*ends)
    domain: Any = fn.support
    while isinstance(domain, constraints.independent | constraints.MixtureSameFamilyConstraint):
        domain = domain.base_constraint
    if any(domain is kind for kind in (constraints.boolean, constraints.one_hot, constraints.simplex)):
        lower, upper = 0, 1
    else:
        lower = getattr(domain, "lower_bound", 0 if isinstance(domain, constraints.multinomial) else -math.inf)
        upper = getattr(domain, "upper_bound", math.inf)
    zero = torch.zeros_like(like, dtype=like.dtype if like.is_floating_point() else torch.float64)
    return zero + lower, zero + upper


def in_support(fn: Any, value: Tensor) -> Tensor:
    fn = core(fn)
    if is_generic_transform(fn):
        lower, upper = bounds(fn, value)
        return fn.support.check(value).all() & ~((value < lower) | (value > upper)).any()
    if isinstance(fn, td.Multinomial):
        return ((value >= 0) & (value % 1 == 0)).all() & (value.sum(-1) == fn.total_count).all()
    return fn.support.check(value).all()


@singledispatch
def has_valid_parameters(fn: Any) -> Tensor:
    """What torch's argument validation checks, less the rounding error that float32 probabilities pick up."""
    wraps = isinstance(fn, td.Independent) or is_generic_transform(fn)
    valid = has_valid_parameters(fn.base_dist) if wraps else torch.tensor(True)
    if isinstance(fn, td.Uniform):
        return (fn.low <= fn.high + _ROUNDING / 10 * fn.high.abs()).all()
    for name, rule in getattr(fn, "arg_constraints", {}).items():
        derived = name not in vars(fn) and isinstance(getattr(type(fn), name, None), lazy_property)
        if derived or constraints.is_dependent(rule):
            continue
        value = getattr(fn, name)
        if not isinstance(value, Tensor):
            continue
        if name == "probs":
            valid = valid & ((value >= -_ROUNDING) & (value <= 1 + _ROUNDING)).all()
        elif rule.event_dim == 0:
            valid = valid & rule.check(value).all()
        else:
            valid = valid & (value == value).all()
    return valid


def log_density(fn: Any, value: Tensor) -> Tensor:
    """The log density of the whole site, which is -inf outside the support."""
    fn = core(fn)
    total = log_prob(fn, value).sum()
    if fn.support is constraints.real and not is_generic_transform(fn):
        return total
    if isinstance(fn, td.Bernoulli | td.Categorical):  # values are checked where they enter
        return total
    return torch.where(in_support(fn, value), total, -math.inf)


def _log(probability: Tensor) -> Tensor:
    return probability.clamp(min=LEAST_PROBABILITY).log()


@singledispatch
def log_prob(fn: Any, value: Tensor) -> Tensor:
    return fn.log_prob(value)


@log_prob.register
def _bernoulli(fn: td.Bernoulli, value: Tensor) -> Tensor:
    if "logits" not in vars(fn):
        return _log(torch.where(value > 0, fn.probs, 1 - fn.probs))
    against = torch.where(value > 0, -fn.logits, fn.logits).clamp(max=1e30)
    return -torch.nn.functional.softplus(against)


@log_prob.register
def _binomial(fn: td.Binomial, value: Tensor) -> Tensor:
    n = fn.total_count
    if "logits" in vars(fn):
        logits = fn.logits.clamp(-1e30, 1e30)
        hit, miss = -torch.nn.functional.softplus(-logits), -torch.nn.functional.softplus(logits)
    else:
        hit, miss = _log(fn.probs), _log(1 - fn.probs)
    ways = (n.double() + 1).lgamma() - (value.double() + 1).lgamma() - ((n - value).double() + 1).lgamma()
    return ways.to(hit.dtype) + value * hit + (n - value) * miss


@log_prob.register
def _poisson(fn: td.Poisson, value: Tensor) -> Tensor:
    # Written about the rate's best value, `value`, so that large counts do not cancel in float32.
    wide = value.double()
    peak = (wide.xlogy(wide) - wide - (wide + 1).lgamma()).to(value.dtype)
    return peak + value * _log(fn.rate / value.clamp(min=1)) + (value - fn.rate)


def _log_shares(fn: td.Categorical) -> Tensor:
    return fn.logits.clamp(min=-1e30) if "logits" in vars(fn) else _log(fn.probs)


@log_prob.register
def _categorical(fn: td.Categorical, value: Tensor) -> Tensor:
    if fn.param_shape == (fn._num_events,) and value.ndim == 0:
        return _log_shares(fn).gather(0, value[None])[0]
    return torch.where(value[..., None] == torch.arange(fn._num_events), _log_shares(fn), 0).sum(-1)


@log_prob.register
def _multinomial(fn: td.Multinomial, value: Tensor) -> Tensor:
    ways = (value.sum(-1) + 1).lgamma() - (value + 1).lgamma().sum(-1)
    return ways + (value * _log_shares(fn._categorical)).sum(-1)


@singledispatch
def draw(fn: Any) -> Tensor:
    """One draw, reparameterised where the distribution allows it."""
    return fn.rsample() if fn.has_rsample else fn.sample()


@draw.register
def _draw_independent(fn: td.Independent) -> Tensor:
    return draw(fn.base_dist)


@draw.register
def _draw_bernoulli(fn: td.Bernoulli) -> Tensor:
    probs = fn.logits.sigmoid() if "logits" in vars(fn) else fn.probs
    return (torch.rand(probs.shape, dtype=probs.dtype) < probs).to(probs.dtype)


@draw.register
def _draw_categorical(fn: td.Categorical) -> Tensor:
    return pick(_log_shares(fn))


@draw.register
def _draw_one_hot(fn: td.OneHotCategorical) -> Tensor:
    return (draw(fn._categorical)[..., None] == torch.arange(fn.event_shape[0])).to(fn._param.dtype)


@draw.register
def _draw_binomial(fn: td.Binomial) -> Tensor:
    probs = (fn.logits.sigmoid() if "logits" in vars(fn) else fn.probs).detach()
    return torch.binomial(fn.total_count.detach(), probs.nan_to_num().clamp(0, 1))


@draw.register
def _draw_poisson(fn: td.Poisson) -> Tensor:
    return torch.poisson(fn.rate.detach().nan_to_num().clamp(0, 1e15))


@draw.register
def _draw_multinomial(fn: td.Multinomial) -> Tensor:
    return split_count(fn, lambda binomial, _: draw(binomial))


@draw.register
def _draw_von_mises(fn: td.VonMises) -> Tensor:
    """Best and Fisher's rejection sampler. Each round accepts at least 65%, so 24 rounds fail once in 1e11."""
    kappa = fn.concentration.detach().double().clamp(min=1e-6)
    tau = 1 + (1 + 4 * kappa**2).sqrt()
    rho = (tau - (2 * tau).sqrt()) / (2 * kappa)
    r = (1 + rho**2) / (2 * rho)
    turn, coin = torch.rand(2, 24, *kappa.shape, dtype=kappa.dtype)
    cosine = (2 * math.pi * turn).cos()
    f = (1 + r * cosine) / (r + cosine)
    c = kappa * (r - f)
    angles = f.clamp(-1, 1).acos() * torch.where(turn < 0.5, 1, -1)
    angle = angles.gather(0, ((c / coin).log() + 1 - c >= 0).int().argmax(0, keepdim=True))[0]
    return ((angle + fn.loc + math.pi) % (2 * math.pi) - math.pi).to(fn.loc.dtype)


def split_count(fn: td.Multinomial, take: Any) -> Tensor:
    """Builds a multinomial value one category at a time; `take(binomial, category)` gives each count."""
    shares = _log_shares(fn._categorical)
    left = torch.full(fn.batch_shape, fn.total_count, dtype=shares.dtype)
    counts = []
    for category in range(fn.event_shape[0] - 1):
        counts.append(take(td.Binomial(left, shares[..., category:].softmax(-1)[..., 0]), category))
        left = left - counts[-1]
    return torch.stack([*counts, left], -1)


def pick(logits: Tensor) -> Tensor:
    """An index along the last axis, drawn by the Gumbel trick, which never raises on bad input."""
    return (logits - (-torch.rand(logits.shape, dtype=logits.dtype).clamp(min=1e-20).log()).log()).argmax(-1)

"""Densities and samplers of Pyro distributions, in forms that batch and that respect the support."""

import math
from functools import singledispatch
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from .supports import core, has_atoms, inside, is_customised, is_generic_transform, over_events

# A probability of exactly zero is read as this one, so that no logarithm or gradient is infinite.
LEAST_PROBABILITY = 1e-30
_MOST_GUMBELS = 32


def log_density(fn: Any, value: Tensor) -> Tensor:
    """The log density of the whole site, which is -inf outside the support."""
    return _supported_log_prob(core(fn), value).sum()


def _supported_log_prob(fn: Any, value: Tensor) -> Tensor:
    if isinstance(fn, td.Independent):
        return over_events(fn, _supported_log_prob(fn.base_dist, value), torch.sum)
    everywhere = fn.support is constraints.real and not is_generic_transform(fn)
    if everywhere or isinstance(fn, td.Bernoulli | td.Categorical):  # values are checked where they enter
        return log_prob(fn, value)
    return torch.where(inside(fn, value), log_prob(fn, value), -math.inf)


def _log(probability: Tensor) -> Tensor:
    return probability.clamp(min=LEAST_PROBABILITY).log()


def log_prob(fn: Any, value: Tensor) -> Tensor:
    return fn.log_prob(value) if is_customised(fn) else _log_prob(fn, value)


@singledispatch
def _log_prob(fn: Any, value: Tensor) -> Tensor:
    return fn.log_prob(value)


@_log_prob.register
def _mixture(fn: td.MixtureSameFamily, value: Tensor) -> Tensor:
    terms = _supported_log_prob(fn.component_distribution, value.unsqueeze(-1 - len(fn.event_shape)))
    return (terms + _log_shares(fn.mixture_distribution)).logsumexp(-1)


def _gate(fn: dist.ZeroInflatedDistribution) -> td.Bernoulli:
    return td.Bernoulli(fn.gate) if "gate" in vars(fn) else td.Bernoulli(logits=fn.gate_logits)


@_log_prob.register
def _zero_inflated(fn: dist.ZeroInflatedDistribution, value: Tensor) -> Tensor:
    """Pyro's own adds the density of a continuous base at zero to a probability."""
    zero = value == 0
    inflated, passed = (log_prob(_gate(fn), torch.tensor(side)) for side in (1.0, 0.0))
    if has_atoms(fn):
        return torch.where(zero, inflated, passed + log_prob(fn.base_dist, value.masked_fill(zero, 0.5)))
    passed = passed + _supported_log_prob(fn.base_dist, value)
    return torch.where(zero, passed.logaddexp(inflated), passed)


@_log_prob.register
def _bernoulli(fn: td.Bernoulli, value: Tensor) -> Tensor:
    if "logits" not in vars(fn):
        return _log(torch.where(value > 0, fn.probs, 1 - fn.probs))
    against = torch.where(value > 0, -fn.logits, fn.logits).clamp(max=1e30)
    return -torch.nn.functional.softplus(against)


@_log_prob.register
def _binomial(fn: td.Binomial, value: Tensor) -> Tensor:
    n = fn.total_count
    if "logits" in vars(fn):
        logits = fn.logits.clamp(-1e30, 1e30)
        hit, miss = -torch.nn.functional.softplus(-logits), -torch.nn.functional.softplus(logits)
    else:
        hit, miss = _log(fn.probs), _log(1 - fn.probs)
    ways = (n.double() + 1).lgamma() - (value.double() + 1).lgamma() - ((n - value).double() + 1).lgamma()
    return ways.to(hit.dtype) + value * hit + (n - value) * miss


@_log_prob.register
def _poisson(fn: td.Poisson, value: Tensor) -> Tensor:
    # Written about the rate's best value, `value`, so that large counts do not cancel in float32.
    wide = value.double()
    peak = (wide.xlogy(wide) - wide - (wide + 1).lgamma()).to(value.dtype)
    return peak + value * _log(fn.rate / value.clamp(min=1)) + (value - fn.rate)


def _log_shares(fn: td.Categorical) -> Tensor:
    return fn.logits.clamp(min=-1e30) if "logits" in vars(fn) else _log(fn.probs)


@_log_prob.register
def _categorical(fn: td.Categorical, value: Tensor) -> Tensor:
    if fn.param_shape == (fn._num_events,) and value.ndim == 0:
        return _log_shares(fn).gather(0, value[None])[0]
    return torch.where(value[..., None] == torch.arange(fn._num_events), _log_shares(fn), 0).sum(-1)


@_log_prob.register
def _multinomial(fn: td.Multinomial, value: Tensor) -> Tensor:
    ways = (value.sum(-1) + 1).lgamma() - (value + 1).lgamma().sum(-1)
    return ways + (value * _log_shares(fn._categorical)).sum(-1)


def draw(fn: Any) -> Tensor:
    """One draw, reparameterised where the distribution allows it."""
    return _draw.dispatch(object if is_customised(fn) else type(fn))(fn)


@singledispatch
def _draw(fn: Any) -> Tensor:
    return fn.rsample() if fn.has_rsample else fn.sample()


@_draw.register
def _draw_transformed(fn: td.TransformedDistribution) -> Tensor:
    if not is_generic_transform(fn):
        return _draw.dispatch(object)(fn)
    return td.ComposeTransform(fn.transforms)(draw(fn.base_dist))


@_draw.register
def _draw_mixture(fn: td.MixtureSameFamily) -> Tensor:
    shares = _log_shares(fn.mixture_distribution).expand(fn.component_distribution.batch_shape)
    chosen = pick(shares)[..., None] == torch.arange(shares.shape[-1])
    values = draw(fn.component_distribution)
    return torch.where(chosen[(..., *[None] * len(fn.event_shape))], values, 0).sum(-1 - len(fn.event_shape))


@_draw.register
def _draw_zero_inflated(fn: dist.ZeroInflatedDistribution) -> Tensor:
    return torch.where(draw(_gate(fn)) > 0, 0, draw(fn.base_dist))


@_draw.register
def _draw_negative_binomial(fn: td.NegativeBinomial) -> Tensor:
    return draw(td.Poisson(draw(fn._gamma)))


@_draw.register
def _draw_independent(fn: td.Independent) -> Tensor:
    return draw(fn.base_dist)


@_draw.register
def _draw_bernoulli(fn: td.Bernoulli) -> Tensor:
    probs = fn.logits.sigmoid() if "logits" in vars(fn) else fn.probs
    return (torch.rand(probs.shape, dtype=probs.dtype) < probs).to(probs.dtype)


@_draw.register
def _draw_categorical(fn: td.Categorical) -> Tensor:
    shares = _log_shares(fn)
    if shares.ndim > 1 or len(shares) <= _MOST_GUMBELS:
        return pick(shares)
    mass = shares.double().softmax(0).cumsum(0)
    level = torch.rand(1, dtype=mass.dtype) * mass[-1]
    return torch.searchsorted(mass, level, right=True)[0].clamp(max=len(mass) - 1)


@_draw.register
def _draw_one_hot(fn: td.OneHotCategorical) -> Tensor:
    return (draw(fn._categorical)[..., None] == torch.arange(fn.event_shape[0])).to(fn._param.dtype)


@_draw.register
def _draw_binomial(fn: td.Binomial) -> Tensor:
    probs = (fn.logits.sigmoid() if "logits" in vars(fn) else fn.probs).detach()
    return torch.binomial(fn.total_count.detach(), probs.nan_to_num().clamp(0, 1))


@_draw.register
def _draw_poisson(fn: td.Poisson) -> Tensor:
    return torch.poisson(fn.rate.detach().nan_to_num().clamp(0, 1e15))


@_draw.register
def _draw_multinomial(fn: td.Multinomial) -> Tensor:
    return split_count(fn, lambda binomial, _: draw(binomial))


@_draw.register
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

"""Maps between a site's values and unconstrained coordinates."""

import itertools
import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from ..errors import ModelError
from .densities import draw, log_prob, split_count
from .supports import core, has_atoms, inside, is_customised, is_discrete, is_generic_transform, support

MOST_VALUES = 200_000


class Chart:
    """A continuous distribution seen in unconstrained coordinates z."""

    def __init__(self, fn: Any) -> None:
        self.base, self.outer = _peel(fn)
        self.inner = td.biject_to(support(self.base))
        self.shape = tuple(self.inner.inverse_shape(self.base.batch_shape + self.base.event_shape))

    def value(self, z: Tensor) -> Tensor:
        return _apply(self.outer, self.inner(z))

    def coordinates(self, value: Tensor) -> Tensor:
        return self.inner.inv(_apply([transform.inv for transform in reversed(self.outer)], value))

    def draw(self) -> Tensor:
        return self.inner.inv(draw(self.base))

    def log_density(self, z: Tensor) -> Tensor:
        value = self.inner(z)
        return log_prob(self.base, value).sum() + self.inner.log_abs_det_jacobian(z, value).sum()


class QuantileChart:
    """A discrete distribution seen as the quantile function of a standard normal z.

    Outcomes depend on z only through the value, so both carry the same information, and every method that moves or
    smooths continuous latents serves discrete ones too. `span` holds all but a negligible part of the mass.
    """

    def __init__(self, fn: Any, span: range) -> None:
        self.base, self.span = core(fn), span
        self.shape = tuple(self.base.batch_shape)
        if isinstance(self.base, td.Multinomial):
            self.shape += (self.base.event_shape[0] - 1,)

    def value(self, z: Tensor) -> Tensor:
        fn = self.base
        if isinstance(fn, td.Multinomial):
            span = range(fn.total_count + 1)
            value = split_count(fn, lambda binomial, category: _quantile(binomial, z[..., category], span))
        elif isinstance(fn, td.OneHotCategorical):
            index = _quantile(fn._categorical, z, range(fn.event_shape[0]))
            value = (index[..., None] == torch.arange(fn.event_shape[0])).to(z.dtype)
        elif isinstance(fn, dist.Empirical):
            index = _quantile(td.Categorical(logits=fn.log_weights), z, range(fn.sample_size))
            value = fn._samples.index_select(0, index.long().reshape(1))[0]
        else:
            value = _quantile(fn, z, self.span)
        return value

    def draw(self) -> Tensor:
        return torch.randn(self.shape)

    def log_density(self, z: Tensor) -> Tensor:
        return -0.5 * (z.square() + math.log(2 * math.pi)).sum()


def _quantile(fn: Any, z: Tensor, span: range) -> Tensor:
    values = torch.arange(span.start, span.stop).reshape(-1, *[1] * z.ndim)
    values = values if isinstance(fn, td.Categorical) else values.to(z.dtype)
    mass = torch.where(inside(fn, values), log_prob(fn, values).exp(), 0).cumsum(0)
    level = 0.5 * (1 + torch.erf(z / math.sqrt(2)))
    return (span.start + (mass[:-1] < level.clamp(min=1e-20) * mass[-1]).sum(0)).to(z.dtype)


def _peel(fn: Any) -> tuple[Any, list[td.Transform]]:
    fn, transforms = core(fn), list[td.Transform]()
    while (is_generic_transform(fn) or isinstance(fn, dist.LKJ)) and not is_customised(fn):
        fn, transforms = core(fn.base_dist), [*fn.transforms, *transforms]
    return fn, transforms


def _apply(transforms: list[td.Transform], value: Tensor) -> Tensor:
    for transform in transforms:
        value = transform(value)
    return value


def require_chartable(name: str, fn: Any) -> None:
    """Refuses a continuous site whose coordinates give no values. This reads tensors, so it is never recorded."""
    view = chart(name, fn)
    if isinstance(view, Chart) and not view.inner(torch.zeros(view.shape)).isfinite().all():
        raise ModelError(
            f"Site {name!r} has a bound that is a tensor with an infinite value. Give a finite bound, or for an open "
            "side, None or a plain float."
        )


def chart(name: str, fn: Any, span: range = range(0)) -> Chart | QuantileChart:
    if has_atoms(fn):
        raise ModelError(
            f"Site {name!r} mixes point masses with a density, which only an outcome may do. Draw its continuous part, "
            "and any Bernoulli switch, as sites of their own, and compute this value from them."
        )
    if is_discrete(fn):
        base = _untransformed(name, fn)
        known = isinstance(base, td.Multinomial | td.OneHotCategorical | dist.Empirical)
        if (known or not base.event_shape) and not (isinstance(base, dist.Empirical) and base.batch_shape):
            return QuantileChart(fn, span)
    else:
        try:
            return Chart(fn)
        except NotImplementedError:
            pass
    raise ModelError(
        f"Site {name!r} draws from {type(core(fn)).__name__}, whose support has no unconstrained coordinates. "
        "Draw simpler sites instead, such as Normal or Categorical ones, and compute this value from them."
    )


def _untransformed(name: str, fn: Any) -> Any:
    if is_generic_transform(core(fn)):
        raise ModelError(
            f"Site {name!r} is a transformed discrete distribution. Draw the discrete site itself and transform its "
            "value in the model."
        )
    return core(fn)


def list_values(name: str, fn: Any, span: range) -> Tensor:
    """Every value of a discrete site, one flattened value to a row. `span` covers each element."""
    base = _untransformed(name, fn)
    if isinstance(base, dist.Empirical):
        return base.enumerate_support().reshape(base.sample_size, -1).unique(dim=0).double()
    if isinstance(base, td.OneHotCategorical):
        one = torch.eye(base.event_shape[0])
    elif base.event_shape:
        total, kinds = int(torch.as_tensor(base.total_count).max()), base.event_shape[0]
        _require_few(name, math.comb(total + kinds - 1, kinds - 1))
        bars = torch.tensor(
            [(-1, *c, total + kinds - 1) for c in itertools.combinations(range(total + kinds - 1), kinds - 1)]
        )
        one = bars.diff(dim=1) - 1
    else:
        _require_few(name, len(span))
        one = torch.arange(span.start, span.stop)[:, None]
    return combine(name, [one.double()] * math.prod(base.batch_shape))


def combine(name: str, tables: list[Tensor]) -> Tensor:
    """Each way to take one row from every table."""
    _require_few(name, math.prod(len(table) for table in tables))
    joint = torch.zeros(1, 0, dtype=torch.float64)
    for table in tables:
        joint = torch.cat([joint.repeat_interleave(len(table), 0), table.repeat(len(joint), 1)], 1)
    return joint


def _require_few(name: str, count: int) -> None:
    if count > MOST_VALUES:
        raise ModelError(
            f"Site {name!r} has {count:,} possible values, and the limit is {MOST_VALUES:,}. "
            "Use a coarser list, or a continuous distribution."
        )

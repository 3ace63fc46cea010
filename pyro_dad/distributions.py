"""Distributions that experiments need and Pyro lacks."""

import math
from typing import Any

import torch
from pyro.distributions.torch_distribution import TorchDistribution
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all

from .tracing.densities import draw
from .tracing.supports import has_atoms, has_valid_parameters

__all__ = ["Censored", "TruncatedNormal"]


def _log_ndtr(z: Tensor) -> Tensor:
    """log Φ(z), accurate far into the lower tail, from operations that batch and compile well."""
    far = z.clamp(max=-9)
    inverse = far.square().reciprocal()
    mills_ratio = (1 + inverse * (3 * inverse - 1)) / (-far * math.sqrt(2 * math.pi))
    near = 0.5 * torch.erfc(-z.clamp(min=-9) / math.sqrt(2))
    return torch.where(z < -9, mills_ratio, near).log() - torch.where(z < -9, 0.5 * far.square(), 0)


def _inverse_log_ndtr(level: Tensor) -> Tensor:
    """Where Φ itself underflows, this solves the tail's expansion by iteration."""
    far = level.clamp(max=-600)
    square = -2 * far
    for _ in range(3):
        square = -2 * far - (2 * math.pi * square).log() - 2 / square
    return torch.where(level < -600, -square.sqrt(), torch.special.ndtri(level.clamp(-600, -1e-16).exp()))


def _clamp(value: Tensor, low: Any, high: Any) -> Tensor:
    value = value if low is None else value.clamp(min=low)
    return value if high is None else value.clamp(max=high)


def _in_order(fn: Any) -> Tensor:
    return torch.as_tensor(fn.low is None or fn.high is None or fn.low < fn.high).all()


def _require_order(fn: Any) -> None:
    if fn._validate_args and not _in_order(fn):
        raise ValueError(f"{type(fn).__name__} needs low < high, not {fn.low} and {fn.high}.")


def _between(low: Any, high: Any) -> constraints.Constraint:
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than_eq(low) if high is None else constraints.interval(low, high)


class TruncatedNormal(TorchDistribution):
    """A Normal conditioned to lie between `low` and `high`. Leave out either for an open side."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self, loc: Any, scale: Any, low: Any = None, high: Any = None, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale, *_ = broadcast_all(loc, scale, *(end for end in (low, high) if end is not None))
        self.low, self.high = low, high
        super().__init__(self.loc.shape, validate_args=validate_args)
        _require_order(self)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return _between(self.low, self.high)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "TruncatedNormal":  # type: ignore[override]
        return TruncatedNormal(self.loc.expand(batch_shape), self.scale, self.low, self.high, self._validate_args)

    def _ends(self) -> tuple[Tensor, Tensor, Tensor]:
        """The standardised ends in float64, mirrored by `sign` into the lower tail, where Φ keeps its precision."""
        loc, scale = self.loc.double(), self.scale.double()
        low, high = (
            torch.as_tensor(open_end if end is None else end, dtype=loc.dtype).clamp(-1e60, 1e60)
            for end, open_end in ((self.low, -math.inf), (self.high, math.inf))
        )
        a, b = ((low - loc) / scale).clamp(min=-1e6), ((high - loc) / scale).clamp(max=1e6)
        mirror = a + b > 0
        return torch.where(mirror, -b, a), torch.where(mirror, -a, b), torch.where(mirror, -1, 1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        a, b, sign = self._ends()
        share = torch.rand(self._extended_shape(torch.Size(sample_shape)), dtype=a.dtype).clamp(min=1e-17)
        level = _log_ndtr(b) + (share + (1 - share) * (_log_ndtr(a) - _log_ndtr(b)).exp()).log()
        z = sign * _inverse_log_ndtr(level).maximum(a).minimum(b)
        return _clamp((self.loc + self.scale * z).to(self.loc.dtype), self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        a, b, _ = self._ends()
        log_mass = _log_ndtr(b) + (-(_log_ndtr(a) - _log_ndtr(b)).exp()).log1p()
        normal = td.Normal(self.loc.double(), self.scale.double(), validate_args=False)
        return (normal.log_prob(value) - log_mass).to(self.loc.dtype)


class Censored(TorchDistribution):
    """A draw from `base` that is reported as `low` if it falls below that, and as `high` if above.

    Use it for an assay's detection limit, or the ends of a slider. `base` needs a `cdf`. `log_prob` is a log density
    between the limits, and a log probability at them. Whether a draw is censored is a discrete event, which a pathwise
    gradient would miss, so there is no `rsample`.

    >>> reading = Censored(pyro.distributions.LogNormal(0.0, 1.0), low=0.2)
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(
        self, base: td.Distribution, low: Any = None, high: Any = None, validate_args: bool | None = None
    ) -> None:
        if base.event_shape or base.support.is_discrete:  # type: ignore[union-attr]
            raise ValueError("Censored takes a continuous scalar distribution. Call to_event on the result instead.")
        self.base_dist, self.low, self.high = base, low, high
        shape = torch.broadcast_shapes(base.batch_shape, *(getattr(end, "shape", ()) for end in (low, high)))
        if shape != base.batch_shape:
            self.base_dist = base.expand(shape)
        super().__init__(shape, validate_args=validate_args)
        _require_order(self)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        inner = self.base_dist.support
        low = getattr(inner, "lower_bound", None) if self.low is None else self.low
        high = getattr(inner, "upper_bound", math.inf) if self.high is None else self.high
        if not isinstance(high, Tensor) and high == math.inf:
            return _between(low, None)
        return constraints.interval(-math.inf if low is None else low, high)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Censored":  # type: ignore[override]
        return Censored(self.base_dist.expand(batch_shape), self.low, self.high, self._validate_args)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        value = draw(self.base_dist.expand(torch.Size(sample_shape) + self.batch_shape)).detach()
        return _clamp(value, self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        above = torch.zeros_like(value, dtype=torch.bool) if self.high is None else value >= self.high
        censored = above if self.low is None else above | (value <= self.low)
        return torch.where(censored, _log_tail(self.base_dist, value, above), self.base_dist.log_prob(value))


@has_valid_parameters.register
def _valid_truncated(fn: TruncatedNormal) -> Tensor:
    return ((fn.scale > 0) & (fn.loc == fn.loc)).all() & _in_order(fn)


@has_atoms.register
def _censored_atoms(fn: Censored) -> bool:
    return True


@has_valid_parameters.register
def _valid_censored(fn: Censored) -> Tensor:
    return has_valid_parameters(fn.base_dist) & _in_order(fn)


def _log_tail(fn: Any, value: Tensor, above: Tensor) -> Tensor:
    """The log probability of a draw above `value` where `above` is true, and of one below it elsewhere."""
    if isinstance(fn, td.TransformedDistribution) and isinstance(fn.base_dist, td.Normal):
        for transform in reversed(fn.transforms):
            value, above = transform.inv(value), above ^ (torch.as_tensor(transform.sign) < 0)
        fn = fn.base_dist
    if isinstance(fn, td.Normal):
        z = (value - fn.loc) / fn.scale
        return _log_ndtr(torch.where(above, -z, z))
    below = fn.cdf(value)
    return torch.where(above, 1 - below, below).clamp(min=1e-30).log()

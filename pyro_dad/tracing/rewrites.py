"""Operations that cannot be recorded or batched, in terms of ones that can."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten


def index_by_scalars(table: Tensor, index: Any) -> Tensor:
    """`table[index]`. torch would read an integer scalar, such as a Categorical design, into Python."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for place in reversed(range(len(parts))):
        part = parts[place]
        if isinstance(part, Tensor) and part.ndim == 0 and part.dtype in (torch.int32, torch.int64):
            from_end = any(other is ... for other in parts[:place])
            axis = table.ndim - _axes(parts[place:]) if from_end else _axes(parts[:place])
            table = aten.index.Tensor(table, [*[None] * axis, parts.pop(place)])
            index = tuple(parts)
    return table[index]


def _axes(parts: list[Any]) -> int:
    """How many axes these indices use up."""
    used = [part for part in parts if part is not None and part is not ... and not isinstance(part, bool)]
    return sum(part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in used)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return (tensor[..., None] == torch.arange(int(tensor.max()) + 1 if num_classes < 0 else num_classes)).long()


def _dirichlet(concentration: Tensor, generator: None = None) -> Tensor:
    gamma = torch._standard_gamma(concentration)
    precision = torch.finfo(gamma.dtype)
    return (gamma / gamma.sum(-1, keepdim=True)).clamp(precision.tiny, 1 - precision.eps)


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(like.shape, dtype=like.dtype).clamp(min=torch.finfo(like.dtype).eps / 4)


def _binomial(count: Tensor, prob: Tensor, generator: None = None) -> Tensor:
    return binomial(count + 0 * _uniform(prob), prob)  # the added draw makes every batch element ask for its own


@torch.library.custom_op("pyro_dad::binomial", mutates_args=())
def binomial(count: Tensor, prob: Tensor) -> Tensor:
    """`torch.binomial`, which has no batching rule of its own."""
    return torch.binomial(count.contiguous(), prob.contiguous())


binomial.register_fake(lambda count, prob: count.new_empty(count.shape))


@binomial.register_vmap
def _binomial_batch(info: Any, axes: Sequence[int | None], *args: Tensor) -> tuple[Tensor, int]:
    moved = [arg[None] if axis is None else arg.movedim(axis, 0) for arg, axis in zip(args, axes)]
    return binomial(*torch.broadcast_tensors(*moved)), 0


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    same = source.dtype == target.dtype
    return (source if same else aten._to_copy.default(source, dtype=target.dtype)).expand(target.shape)


def _scatter(op: Any, base: Tensor, part: Tensor, *place: Any) -> Tensor:
    """A write to part of a tensor, as a look-up. Under vmap, torch's own can fail or give a wrong gradient."""
    with _disable_current_modes():
        kept, written = torch.arange(base.numel() + part.numel()).split([base.numel(), part.numel()])
        sources = op(kept.reshape(base.shape).clone(), written.reshape(part.shape), *place)
    return aten.index.Tensor(torch.cat([base.reshape(-1), part.reshape(-1)]), [sources])


# Samplers that fill a fresh tensor, or that lack a batching rule or a derivative, in terms of ones that do not.
REWRITES: dict[Any, Callable[..., Tensor]] = {
    aten.normal_functional.default: lambda x, mean=0.0, std=1.0: mean + std * torch.randn(x.shape, dtype=x.dtype),
    aten.normal.Tensor_Tensor: lambda mean, std: mean + std * torch.randn(mean.shape, dtype=mean.dtype),
    aten.log_normal.default: lambda x, mean=1.0, std=2.0: (mean + std * torch.randn(x.shape, dtype=x.dtype)).exp(),
    aten.uniform.default: lambda x, low=0.0, high=1.0: low + (high - low) * _uniform(x),
    aten.exponential.default: lambda x, rate=1.0: -_uniform(x).log() / rate,
    aten.cauchy.default: lambda x, median=0.0, sigma=1.0: median + sigma * (torch.pi * (_uniform(x) - 0.5)).tan(),
    aten._sample_dirichlet.default: _dirichlet,
    aten.binomial.default: _binomial,
    aten.copy.default: _copy,
    aten.fill.Tensor: _copy,
    aten.fill.Scalar: lambda x, value: torch.full(x.shape, value, dtype=x.dtype),
    **{
        op.default: functools.partial(_scatter, op.default)
        for op in (aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter)
    },
}

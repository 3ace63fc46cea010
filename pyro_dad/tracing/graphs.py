"""Turns a function of one trial into a graph of tensor operations, and maps it over batches."""

import os
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor, fx
from torch.func import vmap
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import ModelError
from ..process import seeded, unvalidated
from .recording import is_random, record, varying

Function = Callable[..., Tensor]
_functorch: Any = torch._C._functorch


class Batched:
    """A function from vectors to one vector, called on tensors `(*batch, size)` whose batch axes broadcast.

    `fn` is a recorded graph, run under vmap. Where `obstacle` says why none could be recorded, it is the original
    function, run in a plain loop and without gradients. A `random` function makes its own draws for each element.
    """

    def __init__(self, fn: Function, random: bool = False, obstacle: str | None = None, fusable: bool = True) -> None:
        self.fn, self.random, self.obstacle = fn, random, obstacle
        self.fusable = fusable and obstacle is None

    def __call__(self, *args: Tensor) -> Tensor:
        if self.obstacle:
            return loop(self.fn, *args)
        if args[0].ndim == 1:
            return self.fn(*args)
        batch = _batch_shape(args)
        if batch.numel() == 0:
            return self.fn(*(arg.new_zeros(arg.shape[-1]) for arg in args)).expand(*batch, -1)
        if batch.numel() == 1:
            result = self.fn(*(arg.reshape(arg.shape[-1]) for arg in args))
        elif self.random:
            result = vmap(self._quiet(), randomness="different")(*_flatten(args, batch))
        else:
            result = self._broadcast(args, batch)
        return result.reshape(*batch, result.shape[-1])

    def _broadcast(self, args: Sequence[Tensor], batch: torch.Size) -> Tensor:
        """One vmap for each axis, so that what depends on only some of the arguments is computed once for those."""
        fn = self._quiet()
        for axis in reversed(range(len(batch))):
            if batch[axis] > 1:
                fn = vmap(fn, tuple(0 if arg.shape[axis] > 1 else None for arg in args))
        return fn(*(arg.reshape([n for n in arg.shape[:-1] if n > 1] + [arg.shape[-1]]) for arg in args))

    def _quiet(self) -> Function:
        return self.fn if self.fusable else _unreported_fallback()(self.fn)

    def nodes(self) -> list[fx.Node]:
        return list(self.fn.graph.nodes) if isinstance(self.fn, fx.GraphModule) else []

    def sizes(self) -> list[int]:
        """How many numbers each step computes for one element of a batch."""
        return [node.meta.get("size", 1) for node in varying(self.nodes())] or [1]


def _batch_shape(args: Sequence[Tensor]) -> torch.Size:
    return torch.Size(np.broadcast_shapes(*(arg.shape[:-1] for arg in args)))  # torch's own imports sympy


def _flatten(args: Sequence[Tensor], batch: torch.Size) -> list[Tensor]:
    return [arg.expand(*batch, -1).reshape(batch.numel(), arg.shape[-1]) for arg in args]


@contextmanager
def _unreported_fallback() -> Iterator[None]:
    """vmap loops over an operation that it has no rule for, and says so on stderr at every call."""
    _functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)


def _is_fusable(batched: Batched, examples: Sequence[Tensor]) -> bool:
    """Whether vmap has a rule for every operation."""
    before = _functorch._is_vmap_fallback_enabled()
    _functorch._set_vmap_fallback_enabled(False)
    try:
        batched(*examples)
    except RuntimeError:
        return False
    finally:
        _functorch._set_vmap_fallback_enabled(before)
    return True


@torch.no_grad()
@unvalidated()
def loop(fn: Function, *args: Tensor) -> Tensor:
    batch = _batch_shape(args)
    results = torch.stack([fn(*(arg.detach().clone() for arg in row)) for row in zip(*_flatten(args, batch))])
    return results.reshape(*batch, results.shape[-1])


@contextmanager
def _apart() -> Iterator[None]:
    """Sets aside the caller's modes: a function may first be needed while a kernel is itself being recorded."""
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), seeded(0), unvalidated():
        yield


def trace(fn: Function, *examples: Tensor, random: bool = False, obstacle: str | None = None) -> Batched:
    """Batches `fn`, given a few rows of example arguments on which the graph must agree with a plain loop.

    A random function cannot be compared in this way. Pass it the `obstacle`, if any, of a deterministic function that
    runs the same lines of the model.
    """
    if obstacle:
        return Batched(fn, random, obstacle)
    with _apart(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if not random:
                _require_batchable(fn, examples)
            batched = Batched(record(fn, *(example[0] for example in examples)), random)
            for node in filter(is_random, batched.nodes()):
                _require_separate_draws(node.target)
            batched.fusable = _is_fusable(batched, examples)
            result = batched(*examples)
        except ModelError:
            raise
        except Exception as error:
            return Batched(fn, random, _blame(error))
        if not random and not _agree(batched, result, loop(fn, *examples), examples):
            return Batched(fn, random, "its batched form disagrees with a plain loop")
    return batched


def _require_batchable(fn: Function, examples: Sequence[Tensor]) -> None:
    try:
        vmap(fn, randomness="same")(*(example.clone() for example in examples))
    except RuntimeError as error:  # some distributions, such as OrderedLogistic, fill a tensor: no user can mend that
        if "inplace" not in str(error) or not _is_library(traceback.extract_tb(error.__traceback__)[-1].filename):
            raise


def _require_separate_draws(op: Any) -> None:
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "FuncTorchVmapMode"):
        raise RuntimeError(f"vmap would share one draw of {op} across the batch")


def _is_library(filename: str) -> bool:
    installed = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    ours = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__), os.path.dirname(pyro.__file__))
    return filename.startswith(("<eval_with_key>", *(folder + os.sep for folder in (*installed, *ours))))


def _agree(batched: Batched, result: Tensor, plain: Tensor, examples: Sequence[Tensor]) -> bool:
    """Batching reorders sums, so where float32 is coarse only the unbatched graph can match the loop closely."""

    def close(found: Tensor, tolerance: float) -> bool:
        return torch.allclose(found, plain, tolerance, tolerance, equal_nan=True)

    return close(result, 1e-4) or (close(result, 0.1) and close(loop(batched.fn, *examples), 1e-4))


def _blame(error: Exception) -> str:
    """The innermost line of the user's own code that led to `error`."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not _is_library(frame.filename):
            return f"{frame.filename}, line {frame.lineno}: `{frame.line}`"
    return str(error).strip().split("\n")[0]

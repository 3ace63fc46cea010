"""Turns a function of one trial into a graph of tensor operations, and maps it over batches."""

import itertools
import os
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.func import functionalize, vmap

from ..errors import ModelError
from ..process import seeded, unvalidated

aten = torch.ops.aten
Function = Callable[..., Tensor]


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
        batch = torch.broadcast_shapes(*(arg.shape[:-1] for arg in args))
        if batch.numel() == 1:
            result = self.fn(*(arg.reshape(arg.shape[-1]) for arg in args))
        elif self.random:
            result = vmap(self.fn, randomness="different")(*_flatten(args, batch))
        else:
            result = self._broadcast(args, batch)
        return result.reshape(*batch, result.shape[-1])

    def _broadcast(self, args: Sequence[Tensor], batch: torch.Size) -> Tensor:
        """One vmap for each axis, so that what depends on only some of the arguments is computed once for those."""
        fn = self.fn if self.fusable else _quietly(self.fn)
        for axis in reversed(range(len(batch))):
            if batch[axis] > 1:
                fn = vmap(fn, tuple(0 if arg.shape[axis] > 1 else None for arg in args))
        return fn(*(arg.reshape([n for n in arg.shape[:-1] if n > 1] + [arg.shape[-1]]) for arg in args))

    def nodes(self) -> list[fx.Node]:
        return list(self.fn.graph.nodes) if isinstance(self.fn, fx.GraphModule) else []


def _flatten(args: Sequence[Tensor], batch: torch.Size) -> list[Tensor]:
    return [arg.expand(*batch, -1).reshape(batch.numel(), arg.shape[-1]) for arg in args]


def _quietly(fn: Function) -> Function:
    def call(*args: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return fn(*args)

    return call


@torch.no_grad()
@unvalidated()
def loop(fn: Function, *args: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(*(arg.shape[:-1] for arg in args))
    results = torch.stack([fn(*(arg.detach().clone() for arg in row)) for row in zip(*_flatten(args, batch))])
    return results.reshape(*batch, results.shape[-1])


def trace(fn: Function, *examples: Tensor, random: bool = False, obstacle: str | None = None) -> Batched:
    """Batches `fn`, given a few rows of example arguments on which the graph must agree with a plain loop.

    A random function cannot be compared in this way. Pass it the `obstacle`, if any, of a deterministic function that
    runs the same lines of the model.
    """
    if obstacle:
        return Batched(fn, random, obstacle)
    with seeded(0), torch.no_grad(), unvalidated(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if not random:
                vmap(fn)(*(example.clone() for example in examples))
            batched = Batched(record(fn, *(example[0] for example in examples)), random)
            caught.clear()
            result = batched(*examples)
            batched.fusable = not any("performance drop" in str(warning.message) for warning in caught)
        except ModelError:
            raise
        except Exception as error:
            return Batched(fn, random, _blame(error))
        if not random and not torch.allclose(result, loop(fn, *examples), 1e-3, 1e-3, equal_nan=True):
            return Batched(fn, random, "its batched form disagrees with a plain loop")
    return batched


def _blame(error: Exception) -> str:
    """The innermost line of the user's own code that led to `error`."""
    libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<eval_with_key>", *libraries)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(ours):
            return f"{frame.filename}, line {frame.lineno}: `{frame.line}`"
    return str(error).strip().split("\n")[0]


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


# Samplers that fill a fresh tensor, or that lack a batching rule or a derivative, in terms of ones that do not.
_REWRITES: dict[Any, Callable[..., Tensor]] = {
    aten.normal_functional.default: lambda x, mean=0.0, std=1.0: mean + std * torch.randn(x.shape, dtype=x.dtype),
    aten.normal.Tensor_Tensor: lambda mean, std: mean + std * torch.randn(mean.shape, dtype=mean.dtype),
    aten.uniform.default: lambda x, low=0.0, high=1.0: low + (high - low) * _uniform(x),
    aten.exponential.default: lambda x, rate=1.0: -_uniform(x).log() / rate,
    aten.cauchy.default: lambda x, median=0.0, sigma=1.0: median + sigma * (torch.pi * (_uniform(x) - 0.5)).tan(),
    aten._sample_dirichlet.default: _dirichlet,
    aten.binomial.default: _binomial,
    aten.copy.default: lambda target, source, non_blocking=False: source.to(target.dtype).expand(target.shape),
}
_READS = (aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default, aten.allclose.default)


def record(fn: Function, *example: Tensor) -> fx.GraphModule:
    """The operations of one call, free of Pyro, of mutation, and of all that is constant."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    def inputs() -> list[Tensor]:
        return [value.clone() for value in example]

    raw = make_fx(lambda *args: fn(*args), _error_on_data_dependent_ops=False)(*inputs())
    if any(node.target in _READS for node in varying(raw.graph.nodes)):
        raise RuntimeError("a sampler branches on the value of a tensor")
    for node in raw.graph.nodes:
        if node.target is aten.detach.default:  # the true derivative ignores these
            node.target = aten.alias.default
    raw.recompile()
    graph = make_fx(functionalize(lambda *args: raw(*args)), _REWRITES, _error_on_data_dependent_ops=False)(*inputs())
    _fold_constants(graph, inputs())
    _drop_identities(graph)
    return graph


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def downstream(nodes: Iterable[fx.Node], is_source: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The sources, and every node computed from one."""
    found: set[fx.Node] = set()
    for node in nodes:
        if is_source(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def varying(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    return downstream(nodes, lambda node: node.op in ("placeholder", "output") or is_random(node))


def _describe(value: Any) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        return {"size": 0, "float": True}
    return {"size": value.numel(), "float": value.is_floating_point(), "type": (value.shape, value.dtype)}


def _fold_constants(module: fx.GraphModule, example: list[Tensor]) -> None:
    """Replaces each constant subgraph by a private copy of its value, written as a literal if it is one number."""
    graph = module.graph
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*example)
    live, numbers = varying(graph.nodes), itertools.count()
    for node in list(graph.nodes):
        value = interpreter.env[node]
        node.meta = _describe(value)
        if node in live or not isinstance(value, Tensor) or live.isdisjoint(node.users):
            continue
        with graph.inserting_before(node):
            if value.numel() and (value == value.flatten()[0]).all():
                literal = (list(value.shape), value.flatten()[0].item())
                constant = graph.call_function(aten.full.default, literal, {"dtype": value.dtype})
            else:
                module.register_buffer(name := f"constant{next(numbers)}", value.detach().clone())
                constant = graph.get_attr(name)
        constant.meta = node.meta
        node.replace_all_uses_with(constant)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    used = {node.target for node in graph.nodes if node.op == "get_attr"}
    for name in {*module._buffers, *module._parameters} - used:
        delattr(module, name)
    module.recompile()


def _drop_identities(module: fx.GraphModule) -> None:
    """With no mutation left, copies are needless, and whether a reshape is a view no longer matters."""
    neutral = {aten.mul.Tensor: 1, aten.div.Tensor: 1, aten.add.Tensor: 0, aten.sub.Tensor: 0}
    for node in list(module.graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        source = node.args[0] if node.op == "call_function" and node.args else None
        if not isinstance(source, fx.Node) or source.meta != node.meta:
            continue
        copies = (aten.alias.default, aten.clone.default, aten.expand.default, aten.reshape.default, aten.slice.Tensor)
        if node.target in copies or (node.target in neutral and node.args[1] == neutral[node.target]):
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)
    module.recompile()

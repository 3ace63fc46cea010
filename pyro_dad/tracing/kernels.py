"""Records a batched computation once for each shape, and compiles it."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from ..errors import ModelError
from ..process import seeded

Result = TypeVar("Result")

_MOST_SHAPES = 6
_MOST_COMPILED = 128
_compiled: OrderedDict[Any, Callable[..., Any]] = OrderedDict()


class Switch:
    """Whether a job's kernels compile. That costs seconds each, which short jobs do not win back.

    After the `time.monotonic()` of `until`, kernels use code that is already compiled, but wait for no more.
    """

    def __init__(self) -> None:
        self.on = False
        self.until = math.inf
        self.waited = 0.0  # seconds spent so far on recording and compiling


def is_warm() -> bool:
    """Whether this process has compiled anything, and so may hold code to reuse."""
    return bool(_compiled)


class Kernel(Generic[Result]):
    """A function of tensors, or tuples of them, that runs as fused machine code while its switch is on.

    Tensors that it closes over, such as a network's weights, become further inputs. So compiled code holds no values,
    and is shared by every later job whose graph is the same.
    """

    def __init__(self, fn: Callable[..., Result], switch: Switch) -> None:
        self.fn, self.switch = fn, switch
        self._versions: dict[Any, Callable[..., Result]] = {}

    def __call__(self, *args: Any) -> Result:
        if not self.switch.on:
            return self.fn(*args)
        leaves, structure = pytree.tree_flatten(args)
        leaves = [leaf.contiguous() for leaf in leaves]
        key = torch.is_grad_enabled(), _signature(leaves)
        if key not in self._versions:
            if len(self._versions) >= _MOST_SHAPES:  # such as a network whose state grows with each trial
                return self.fn(*args)
            start = time.monotonic()
            with seeded(0):
                self._versions[key] = _prepare(
                    lambda *flat: self.fn(*pytree.tree_unflatten(flat, structure)), leaves, self.switch.until
                )
            self.switch.waited += time.monotonic() - start
        return self._versions[key](*leaves)


def _signature(tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple((t.shape, t.dtype, t.device, t.requires_grad) for t in tensors)


def _prepare(fn: Callable[..., Result], example: list[Tensor], until: float) -> Callable[..., Result]:
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    structures = []

    def flat(*leaves: Tensor) -> tuple[Tensor, ...]:
        results, structure = pytree.tree_flatten(fn(*leaves))
        structures.append(structure)
        return tuple(results)

    inputs = [leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in example]
    try:
        with torch.no_grad():
            recorded = make_fx(flat)(*inputs)
    except ModelError:
        raise
    except RuntimeError:  # a user's network that branches on a tensor
        return fn
    graph, constants = _lift_constants(recorded)
    inputs += constants
    key = (
        graph.code,
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        _signature(inputs),
        *(t.stride() for t in inputs),
    )
    if key not in _compiled and time.monotonic() < until:
        from .compiler import compile_graph  # slow to import

        with torch.device("cpu"):  # the graph names its devices, and the compiler's own tensors belong here
            _compiled[key] = compile_graph(graph, inputs)
        if len(_compiled) > _MOST_COMPILED:
            _compiled.popitem(last=False)
    run = _compiled.get(key, graph)
    return lambda *leaves: pytree.tree_unflatten(run(*leaves, *constants), structures[0])


def _lift_constants(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    module.graph.eliminate_dead_code()
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input{i}") for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    constants: dict[int, tuple[fx.Node, Tensor]] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        if id(value) not in constants:
            constants[id(value)] = graph.placeholder(f"constant{len(constants)}"), value
        copies[node] = constants[id(value)][0]
    for node in module.graph.nodes:
        if node.op == "output":
            graph.output(tuple(copies[result] for result in pytree.tree_leaves(node.args)))
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    return fx.GraphModule(torch.nn.Module(), graph), [value for _, value in constants.values()]

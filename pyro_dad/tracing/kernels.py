"""Records a batched computation once for each shape, and compiles it."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from ..errors import ModelError
from ..process import seeded
from .switch import Switch, compile_seconds

Result = TypeVar("Result")

_MOST_SHAPES = 6
_MOST_COMPILED = 128
_WITH_BACKWARD = 2.0  # times the forward pass alone
_compiled: OrderedDict[Any, Callable[..., Any]] = OrderedDict()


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
            with self.switch.waiting(), seeded(0):
                self._versions[key] = _prepare(
                    lambda *flat: self.fn(*pytree.tree_unflatten(flat, structure)), leaves, self.switch
                )
        return self._versions[key](*leaves)


def _signature(tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple((t.shape, t.dtype, t.device, t.requires_grad) for t in tensors)


def _prepare(fn: Callable[..., Result], example: list[Tensor], switch: Switch) -> Callable[..., Result]:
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
    run = _Runner(graph, inputs + constants, switch)
    return lambda *leaves: pytree.tree_unflatten(run(*leaves, *constants), structures[0])


class _Runner:
    """Runs a graph as it is, and times it, until the switch finds it worth compiling."""

    def __init__(self, graph: fx.GraphModule, inputs: list[Tensor], switch: Switch) -> None:
        self._graph, self._inputs, self._switch, self._spent = graph, inputs, switch, 0.0
        self._backward = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        self._seconds = compile_seconds(graph.graph, self._backward)
        settings = torch.is_grad_enabled(), torch.get_num_threads(), switch.narrow
        self._key = (graph.code, settings, _signature(inputs), *(t.stride() for t in inputs))
        self._settled = _compiled.get(self._key)

    def __call__(self, *inputs: Tensor) -> Any:
        if self._settled is None:
            if self._switch.repays(id(self), self._seconds, self._spent):
                self._settled = self._compile()
            elif not self._switch.thrifty:
                self._settled = self._graph
        if self._settled is not None:
            return self._settled(*inputs)
        start = time.monotonic()
        results = self._graph(*inputs)
        self._spent += (time.monotonic() - start) * (_WITH_BACKWARD if self._backward else 1)
        return results

    def _compile(self) -> Callable[..., Any]:
        if self._key not in _compiled:
            # The graph names its devices, and the compiler's own tensors belong on the CPU.
            with self._switch.waiting(self._seconds), seeded(0), torch.device("cpu"):
                from .compiler import compile_graph  # slow to import

                _compiled[self._key] = compile_graph(self._graph, self._inputs, self._switch.narrow)
            if len(_compiled) > _MOST_COMPILED:
                _compiled.popitem(last=False)
        return _compiled[self._key]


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

"""Records the tensor operations of one call as a graph.

torch's `make_fx` does the same, but it makes a fake copy of every value, which takes ten times as long.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.func import functionalize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .rewrites import REWRITES, aten, index_by_scalars, one_hot

_READS = (aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default, aten.allclose.default)
_EXPORTS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)
_COPIES = (aten.alias.default, aten.clone.default, aten.expand.default, aten.reshape.default, aten.slice.Tensor)
_NEUTRAL = {aten.mul.Tensor: 1, aten.div.Tensor: 1, aten.add.Tensor: 0, aten.sub.Tensor: 0}
# A model's own detach is dropped, since the true derivative ignores it. Views and reshapes are alike without mutation.
_RENAMED = {
    aten.detach.default: aten.alias.default,
    aten.detach_copy.default: aten.detach.default,
    aten.lift_fresh.default: aten.alias.default,
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


def record(fn: Callable[..., Any], *example: Tensor) -> fx.GraphModule:
    """The operations of one call, free of Pyro, of mutation, and of all that is constant."""
    tape = _Tape(example)
    with _Spellings(tape):
        tape.run(fn)
    if tape.mutates:
        first, tape = tape, _Tape(example)
        tape.run(lambda *inputs: functionalize(first.replay)(*inputs, *first.constants.values()))
    return _simplify(tape)


def stop_gradient(value: Tensor) -> Tensor:
    """`detach`, in a form that survives recording."""
    return aten.detach_copy.default(value)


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


class _Tape(TorchDispatchMode):
    def __init__(self, example: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.mutates = fx.Graph(), False
        self.values: dict[fx.Node, Any] = {}  # this also keeps every tensor alive, so that no id is reused
        self.constants: dict[fx.Node, Tensor] = {}  # as they were when first used
        self.live: set[fx.Node] = set()
        self._nodes: dict[int, fx.Node] = {}
        self._inputs = [value.clone() for value in example]
        for number, value in enumerate(self._inputs):
            self._bind(self.graph.placeholder(f"input{number}"), value, live=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares a slow import

    def run(self, fn: Callable[..., Any]) -> None:
        with self:
            result = fn(*self._inputs)
        self.graph.output(self._lift(result))

    def replay(self, *inputs: Tensor) -> Any:
        """Runs the tape on copies of its inputs and then its constants."""
        sources = [*self.graph.find_nodes(op="placeholder"), *self.constants]
        values = {node: value.clone() for node, value in zip(sources, inputs)}
        *nodes, output = self.graph.nodes
        for node in nodes:
            if node not in values:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        return fx.map_arg(output.args[0], values.__getitem__)

    def refuse_to_read(self, values: Iterable[Any]) -> None:
        """Only constants may leave the tape. One that was written to through a view is found out on replay."""
        for node in (self._nodes[id(value)] for value in values if id(value) in self._nodes):
            if node in self.live:
                raise RuntimeError("a distribution or function reads the value of a tensor into Python")
            self.graph.call_function(aten.equal.default, (node, node))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in REWRITES:
            with self:
                return REWRITES[op](*args, **kwargs)
        if op in _READS:
            self.refuse_to_read(args)
            return op(*args, **kwargs)
        if op is aten.index.Tensor:
            self.refuse_to_read(part for part in args[1] if part is not None and part.dtype == torch.bool)
        elif torch.Tag.dynamic_output_shape in op.tags:
            self.refuse_to_read(args)
        self.mutates |= op._schema.is_mutable
        node = self.graph.create_node("call_function", op, self._lift(args), self._lift(kwargs), op.__name__)
        result = op(*args, **kwargs)
        self._bind(node, result, is_random(node) or not self.live.isdisjoint(node.all_input_nodes))
        return result

    def _lift(self, values: Any) -> Any:
        return fx.node.map_aggregate(values, lambda value: self._node(value) if isinstance(value, Tensor) else value)

    def _node(self, value: Tensor) -> fx.Node:
        if id(value) not in self._nodes:
            node = self.graph.create_node("get_attr", f"constant{len(self.constants)}")
            self.constants[node] = value.detach().clone()
            self._bind(node, value, live=False)
        return self._nodes[id(value)]

    def _bind(self, node: fx.Node, value: Any, live: bool) -> None:
        self.values[node] = value
        node.meta = {"size": 0, "float": True}
        if live:
            self.live.add(node)
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
            node.meta = {"size": value.numel(), "float": value.is_floating_point(), "type": (value.shape, value.dtype)}
        elif isinstance(value, tuple | list):
            for number, part in enumerate(value):
                self._bind(self.graph.call_function(operator.getitem, (node, number)), part, live)


class _Spellings(TorchFunctionMode):
    """Handles the calls that would read a tensor's value where the tape cannot follow."""

    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is Tensor.__getitem__:
            fn = index_by_scalars
        elif fn is torch.nn.functional.one_hot:
            fn = one_hot
        elif fn in _EXPORTS or (fn in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor)):
            self.tape.refuse_to_read(tree_leaves(args[0]))
        return fn(*args, **(kwargs or {}))


def _simplify(tape: _Tape) -> fx.GraphModule:
    """Keeps what the result needs, less identities and repeats, with each constant as a literal or a private copy."""
    *nodes, output = tape.graph.nodes
    needed = set(output.all_input_nodes)
    for node in reversed(nodes):
        if node in needed and node in tape.live:
            needed.update(node.all_input_nodes)

    graph, root = fx.Graph(), torch.nn.Module()
    copies: dict[fx.Node, fx.Node] = {}
    made: dict[str, fx.Node] = {}

    def call(node: fx.Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        key = repr((target, args, kwargs, is_random(node) and node))
        if key not in made:
            made[key] = graph.call_function(target, args, kwargs)
        return made[key]

    for node in nodes:
        value: Any = tape.values.get(node)
        if node.op == "placeholder":
            copy = graph.placeholder(node.name)
        elif node not in needed:
            continue
        elif node in tape.live:
            target = _RENAMED.get(node.target, node.target)
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            idle = target in _COPIES or (target in _NEUTRAL and args[1] == _NEUTRAL[target])
            copy = args[0] if idle and getattr(args[0], "meta", None) == node.meta else call(node, target, args, kwargs)
        elif value.numel() and (value == value.flatten()[0]).all():
            copy = call(node, aten.full.default, (list(value.shape), value.flatten()[0].item()), {"dtype": value.dtype})
        else:
            root.register_buffer(name := f"constant{len(root._buffers)}", value.detach().clone())
            copy = graph.create_node("get_attr", name)
        copies[node], copy.meta = copy, node.meta
    graph.output(fx.map_arg(output.args[0], copies.__getitem__))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return fx.GraphModule(root, graph)

"""Rewrites an ONNX graph with as few nodes that only move data as it can.

The tensors of one trial are tiny, so onnxruntime's time goes by the number of nodes, and a third of those only reshape,
slice or join. Here each element of each computed tensor gets a number, those nodes are run on the numbers instead, and
data is moved only where a real computation needs it in another order or shape.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

Shape = tuple[int, ...]

_MOVES = {"Concat", "Expand", "Gather", "Slice", "Split", "Transpose"}
# These keep every element, in order, whenever their output is as large as their input.
_KEEPS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"}
_ELEMENTWISE = """
    Abs Add And Cast Ceil Clip Cos Div Equal Erf Exp Floor Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Max
    Min Mod Mul Neg Not Or Pow Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Sub Tanh Where Xor
"""
_LARGEST_MOVE = 1024  # beyond this, a table of numbers would cost more than the node that it replaces
_LONG_RUN = 24  # from here on, slicing is quicker than gathering
_NO_LIMIT = {"Max": -math.inf, "Min": math.inf}


def compact(model: onnx.ModelProto) -> None:
    """Changes `model` in place, and leaves unused nodes in it. A graph with loops or unknown shapes stays as it is."""
    graph = model.graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    made = [types.get(name) for node in graph.node if node.op_type != "Constant" for name in node.output]
    static = all(t and t.HasField("shape") and all(d.dim_value > 0 for d in t.shape.dim) for t in made)
    if static and not any(field.HasField("g") for node in graph.node for field in node.attribute):
        _Compactor(model, types).run()


def _evaluate(node: onnx.NodeProto, feeds: dict[str, np.ndarray], opsets: dict[str, int]) -> list[np.ndarray]:
    return [np.asarray(result) for result in ReferenceEvaluator(node, opsets=opsets).run(None, feeds)]


def _pairing(shapes: Sequence[Shape]) -> np.ndarray:
    """Which element of each operand goes into each element of an elementwise result. Empty if they do not broadcast."""
    try:
        places = np.broadcast_arrays(*(np.arange(math.prod(shape)).reshape(shape) for shape in shapes))
    except ValueError:
        return np.zeros(0)
    return np.stack([place.ravel() for place in places])


class _Compactor:
    def __init__(self, model: onnx.ModelProto, types: dict[str, Any]) -> None:
        self.graph, self.opsets = model.graph, {opset.domain: opset.version for opset in model.opset_import}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer}
        self.constants |= {
            node.output[0]: _evaluate(node, {}, self.opsets)[0]
            for node in self.graph.node
            if node.op_type == "Constant"
        }
        self.shapes = {name: tuple(d.dim_value for d in kind.shape.dim) for name, kind in types.items()}
        self.bools = {name for name, kind in types.items() if kind.elem_type == onnx.TensorProto.BOOL}
        self.nodes: dict[bytes, onnx.NodeProto] = {}
        # The tensors of the new graph, with their shapes, and the number of the first element of each.
        self.stored: dict[str, tuple[int, Shape]] = {}
        self.starts: list[int] = [0]
        self.names: list[str] = []
        self.indices: dict[tuple[Shape, bytes], str] = {}
        self.cast_from_bool: dict[str, str] = {}
        # Each value of the old graph, as an array of element numbers.
        self.values = {value.name: self.store(value.name, self.shapes[value.name]) for value in self.graph.input}
        self.values |= {name: self.store(name, array.shape) for name, array in self.constants.items()}

    def run(self) -> None:
        for node in (node for node in self.graph.node if node.op_type != "Constant"):
            for name, numbers in zip(node.output, self.moved(node) or self.computed(node)):
                self.values[name] = numbers.reshape(self.shapes[name])
        copies, renamed = [], {}
        for output in self.graph.output:
            source = self.exact(self.values[output.name])
            if source in self.values or source in renamed:  # an input, a constant, or another output
                copies.append(helper.make_node("Identity", [source], [output.name]))
            else:
                renamed[source] = output.name
        for node in (*self.nodes.values(), *copies):
            node.input[:], node.output[:] = ([renamed.get(n, n) for n in side] for side in (node.input, node.output))
        del self.graph.node[:], self.graph.value_info[:], self.graph.initializer[:]
        self.graph.node.extend([*self.nodes.values(), *copies])
        self.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self.constants.items())

    def moved(self, node: onnx.NodeProto) -> list[np.ndarray]:
        """The outputs of a node that only moves data, and otherwise nothing."""
        size = sum(math.prod(self.shapes[name]) for name in node.output)
        if node.op_type in _KEEPS and size == self.values[node.input[0]].size:
            return [self.values[node.input[0]]]
        if node.op_type in _NO_LIMIT and len(node.input) == 2 and size == self.values[node.input[0]].size:
            unlimited = np.all(self.constants.get(node.input[1], 0) == _NO_LIMIT[node.op_type])
            return [self.values[node.input[0]]] if unlimited else []
        if node.op_type not in _MOVES or size > _LARGEST_MOVE:
            return []
        data = list(node.input) if node.op_type == "Concat" else node.input[:1]
        settings = [name for name in node.input[len(data) :] if name]
        if not all(name in self.constants for name in settings):
            return []
        feeds = {name: self.values[name] for name in data} | {name: self.constants[name] for name in settings}
        results = _evaluate(node, feeds, self.opsets)
        return results if node.op_type != "Concat" or len(self.runs(results[0])) <= 2 * len(data) else []

    def computed(self, node: onnx.NodeProto) -> list[np.ndarray]:
        inputs, shapes = [], [self.shapes[name] for name in node.output]
        if node.op_type in _ELEMENTWISE.split():
            operands = node.input[:1] if node.op_type == "Clip" else node.input
            inputs = self.broadcastable([self.values[name] for name in operands])
            shapes = [np.broadcast_shapes(*(self.stored[name][1] for name in inputs))]
        for name in node.input[len(inputs) :]:
            inputs.append(name if not name or name in self.constants else self.exact(self.values[name]))
        if node.op_type == "Cast" and node.output[0] in self.bools and inputs[0] in self.cast_from_bool:
            return [self.numbers(self.cast_from_bool[inputs[0]])]
        settings = {field.name: helper.get_attribute_value(field) for field in node.attribute}
        outputs = self.add(node.op_type, inputs, shapes, **settings)
        if node.op_type == "Cast" and node.input[0] in self.bools:
            self.cast_from_bool[outputs[0]] = inputs[0]
        return [self.numbers(name) for name in outputs]

    def broadcastable(self, operands: list[np.ndarray]) -> list[str]:
        """Tensors that pair up the same elements as `operands` do, with as few reshapes as can be."""
        wanted = _pairing([numbers.shape for numbers in operands])
        options = [(self.ordered(numbers), self.exact(numbers)) for numbers in operands]
        for choice in sorted(itertools.product((0, 1), repeat=len(operands)), key=sum):
            names = [pair[side] for pair, side in zip(options, choice)]
            if np.array_equal(_pairing([self.stored[name][1] for name in names]), wanted):
                break
        return names

    def exact(self, numbers: np.ndarray) -> str:
        """A tensor with these elements, in this shape."""
        return self.reshaped(self.ordered(numbers), numbers.shape)

    def ordered(self, numbers: np.ndarray) -> str:
        """A tensor with these elements in this order, in whatever shape comes cheapest."""
        runs = self.runs(numbers)
        if len(runs) > 1:
            rows = [self.reshaped(self.ordered(run), (1, run.size)) for run in runs]
            return self.add("Concat", rows, [(1, numbers.size)], axis=1)[0]
        source = self.names[bisect.bisect(self.starts, numbers.flat[0]) - 1]
        start, shape = self.stored[source]
        if np.array_equal(numbers.ravel(), self.numbers(source).ravel()):
            return source
        index = (numbers - start).reshape(numbers.shape[1:] if numbers.ndim > 2 and len(numbers) == 1 else -1)
        row = self.reshaped(source, (1, math.prod(shape)))
        if index.ndim == 1 and len(index) >= _LONG_RUN and (np.diff(index) == 1).all():
            ends = [self.constant([number]) for number in (index[0], index[-1] + 1, 1)]
            return self.add("Slice", [row, *ends], [(1, len(index))])[0]
        return self.add("Gather", [row, self.constant(index)], [(1, *index.shape)], axis=1)[0]

    def runs(self, numbers: np.ndarray) -> list[np.ndarray]:
        """The elements in order, cut wherever they pass from one tensor to another."""
        owners = np.searchsorted(self.starts, numbers.ravel(), "right")
        return np.split(numbers.ravel(), np.flatnonzero(np.diff(owners)) + 1)

    def reshaped(self, name: str, shape: Shape) -> str:
        if self.stored[name][1] == shape:
            return name
        return self.add("Reshape", [name, self.constant(shape)], [shape])[0]

    def constant(self, integers: Any) -> str:
        array = np.asarray(integers, np.int64)
        name = self.indices.setdefault((array.shape, array.tobytes()), f"indices{len(self.indices)}")
        self.constants[name] = array
        return name

    def add(self, op: str, inputs: Sequence[str], shapes: Sequence[Shape], **settings: Any) -> list[str]:
        """The outputs of a new node, or of an identical one that exists."""
        node = helper.make_node(op, inputs, [""] * len(shapes), **settings)
        key = node.SerializeToString()
        if key not in self.nodes:
            for place, shape in enumerate(shapes):
                node.output[place] = name = f"compact{len(self.names)}"
                self.store(name, shape)
            self.nodes[key] = node
        return list(self.nodes[key].output)

    def store(self, name: str, shape: Shape) -> np.ndarray:
        self.stored[name] = self.starts[-1], shape
        self.names.append(name)
        self.starts.append(self.starts[-1] + math.prod(shape))
        return self.numbers(name)

    def numbers(self, name: str) -> np.ndarray:
        start, shape = self.stored[name]
        return np.arange(start, start + math.prod(shape)).reshape(shape)

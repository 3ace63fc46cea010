"""Recorded graphs as plain data, over a fixed list of operations.

fx turns a graph into Python source, so no text from a file may enter one. Each string in the data is only ever a key
into a table made here, and what goes into the graph is the table's own value.
"""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from .tracing.graphs import Batched

# Pure functions of tensors. Nothing here draws, mutates, or reaches outside its arguments.
_ATEN = """
    abs add addcdiv addcmul ceil clamp clamp_max clamp_min copysign div floor floor_divide fmax fmin fmod frac hypot
    lerp maximum minimum mul nan_to_num neg pow reciprocal remainder round rsqrt rsub sgn sign sqrt square sub trunc
    exp exp2 expm1 log log10 log1p log2 logaddexp logit xlogy special_xlog1py
    acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh
    digamma erf erfc erfinv lgamma special_log_ndtr special_ndtri
    elu gelu hardtanh leaky_relu log_sigmoid_forward relu sigmoid silu softplus _log_softmax _softmax
    eq ge gt le lt ne isin isinf isnan isneginf isposinf masked_fill where
    bitwise_and bitwise_not bitwise_or bitwise_xor logical_and logical_not logical_or logical_xor
    all amax amin any argmax argmin cummax cummin cumprod cumsum logcumsumexp logsumexp max mean median min prod std
    sum var linalg_vector_norm bucketize searchsorted sort topk
    addmm addmv bmm dot mm mv linalg_cholesky_ex linalg_solve_triangular
    alias cat clone constant_pad_nd diag_embed diagonal expand flip permute repeat reshape roll select slice split
    split_with_sizes squeeze stack t transpose tril triu unbind unsqueeze _to_copy
    embedding gather index index_put index_select scatter scatter_add select_scatter slice_scatter take
    arange fill full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like
"""
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (
        *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    )
}
# Every argument that is not a node, a list, None or a finite number.
_WORDS = DTYPES | {
    str(value).removeprefix("torch."): value
    for value in (
        *(math.inf, -math.inf, math.nan),
        *(torch.device("cpu"), torch.strided, torch.contiguous_format, torch.preserve_format),
        *("floor", "trunc", "left", "right", "none", "tanh"),
    )
}


class Unlisted(ValueError):
    """A function that cannot be written as, or read from, data. The message completes "because ..."."""


@functools.cache
def operations() -> dict[str, Any]:
    """The allowed operations, by the names that they have in a file."""
    packets = [getattr(torch.ops.aten, name) for name in _ATEN.split()]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    pure = [
        op for op in overloads if not op._schema.is_mutable and any("Tensor" in str(r.type) for r in op._schema.returns)
    ]
    return {"getitem": operator.getitem} | {str(op): op for op in pure}


def to_word(value: Any) -> Any:
    """A scalar argument in a form that strict JSON can hold."""
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    word = str(value).removeprefix("torch.")
    if word not in _WORDS:
        raise Unlisted(f"it passes the argument {value!r}, which is not on the list of allowed ones")
    return word


def from_word(data: Any) -> Any:
    if data is None or type(data) in (bool, int, float):
        return data
    if data not in _WORDS:
        raise Unlisted(f"it passes the argument {data!r}, which is not on the list of allowed ones")
    return _WORDS[data]


def to_data(function: Batched) -> tuple[dict[str, Any], list[Tensor]]:
    """A graph as JSON, and its constants. Values are numbered: the inputs, then the constants, then each step."""
    if function.obstacle:
        raise Unlisted(f"this could not be traced: {function.obstacle}")
    inputs, constants, steps = (
        [node for node in function.nodes() if node.op == kind] for kind in ("placeholder", "get_attr", "call_function")
    )
    numbers = {node: number for number, node in enumerate([*inputs, *constants, *steps])}
    names = {op: name for name, op in operations().items()}

    def write(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return {"value": numbers[value]}
        return [write(item) for item in value] if isinstance(value, list | tuple) else to_word(value)

    def step(node: fx.Node) -> dict[str, Any]:
        if node.target not in names:
            raise Unlisted(f"it uses {node.target}, which is not on the list of allowed operations")
        keywords = {key: write(value) for key, value in node.kwargs.items()}
        return {"op": names[node.target], "args": write(node.args)} | ({"kwargs": keywords} if keywords else {})

    data = {
        "inputs": len(inputs),
        "constants": len(constants),
        "steps": [step(node) for node in steps],
        "result": write(function.nodes()[-1].args[0]),
        "fusable": function.fusable,
    }
    return data, [getattr(function.fn, str(node.target)) for node in constants]


def from_data(data: Mapping[str, Any], constants: list[Tensor]) -> Batched:
    """The inverse of `to_data`."""
    if data["inputs"] not in (1, 2, 3) or data["constants"] != len(constants):
        raise Unlisted("a graph has the wrong number of inputs or constants")
    graph, buffers = fx.Graph(), {f"constant{number}": value for number, value in enumerate(constants)}
    values = [graph.placeholder(f"input{number}") for number in range(data["inputs"])]
    values += [graph.get_attr(name) for name in buffers]

    def read(item: Any) -> Any:
        if isinstance(item, dict):
            return values[item["value"]]
        return [read(part) for part in item] if isinstance(item, list) else from_word(item)

    for step in data["steps"]:
        if step["op"] not in operations():
            raise Unlisted(f"it uses {step['op']!r}, which is not on the list of allowed operations")
        op = operations()[step["op"]]
        known = {} if op is operator.getitem else {argument.name: argument.name for argument in op._schema.arguments}
        keywords = {known[key]: read(value) for key, value in step.get("kwargs", {}).items()}
        values.append(graph.call_function(op, tuple(read(step["args"])), keywords))
    graph.output(read(data["result"]))
    return Batched(fx.GraphModule(buffers, graph), fusable=bool(data["fusable"]))

"""Turns a recorded graph into an ONNX model that onnxruntime can run, with nothing in it but the computation."""

import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper
from torch import Tensor, fx

from .compact import compact
from .translations import TRANSLATIONS

OPSET = 18
_IR_VERSION = 9  # newer ones add nothing that is used here, and older runtimes refuse them

# For these operations and types onnxruntime has no kernel, so they run in another type.
_NO_DOUBLE = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Elu Erf LeakyRelu Sinh Softplus Tan"
_DETOURS = {(op, TensorProto.DOUBLE): TensorProto.FLOAT for op in _NO_DOUBLE.split()}
_DETOURS["Where", TensorProto.BOOL] = TensorProto.UINT8
_TAKE_SCALARS = "add clamp clamp_max clamp_min div eq fmod ge gt le lt masked_fill mul ne pow remainder rsub sub"


def convert(
    graph: fx.GraphModule, example: tuple[Tensor, ...], inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.ModelProto:
    _pin_scalars(graph)
    with _quiet():
        program = torch.onnx.export(
            graph.eval(),
            example,
            input_names=inputs,
            output_names=outputs,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # its rewrites take a small constant for zero, and drop it
            verbose=False,
        )
        assert program is not None
        onnxscript.optimizer.inline(program.model)
        onnxscript.optimizer.fold_constants(program.model, onnx_shape_inference=True)
        onnxscript.optimizer.remove_unused_nodes(program.model)
    model = onnx.shape_inference.infer_shapes(program.model_proto)
    _detour(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    compact(model)
    onnxscript.optimizer.remove_unused_nodes(model)
    _strip(model)
    model.ir_version = _IR_VERSION
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _pin_scalars(module: fx.GraphModule) -> None:
    """Makes tensors of the Python floats that meet float64 values, which the exporter would round to float32."""
    graph, numbers = module.graph, itertools.count()

    def constant(value: float, shape: Sequence[int] = ()) -> fx.Node:
        module.register_buffer(name := f"pinned{next(numbers)}", torch.full(shape, value, dtype=torch.float64))
        return graph.get_attr(name)

    for node in list(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        wide = any(torch.float64 in source.meta.get("type", ()) for source in node.all_input_nodes)
        with graph.inserting_before(node):
            if packet is torch.ops.aten.full and node.kwargs.get("dtype") is torch.float64:
                pinned = constant(node.args[1], node.args[0])
                pinned.meta = node.meta
                node.replace_all_uses_with(pinned)
            elif wide and packet and packet.__name__ in _TAKE_SCALARS.split() and float in map(type, node.args):
                node.args = tuple(constant(arg) if isinstance(arg, int | float) else arg for arg in node.args)
                node.target = packet  # which now picks the overload for tensors
    module.recompile()


def _detour(graph: onnx.GraphProto) -> None:
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    nodes = []
    for node in graph.node:
        result = node.output[0]
        other = _DETOURS.get((node.op_type, types.get(result, 0)))
        if other is None:
            nodes.append(node)
            continue
        for place in range(node.op_type == "Where", len(node.input)):
            nodes.append(helper.make_node("Cast", [node.input[place]], [f"{result}_in{place}"], to=other))
            node.input[place] = f"{result}_in{place}"
        node.output[0] = f"{result}_out"
        nodes += [node, helper.make_node("Cast", node.output, [result], to=types[result])]
    del graph.node[:]
    graph.node.extend(nodes)


def _strip(message: object) -> None:
    """Removes the exporter's notes, at every depth: they hold stack traces and this machine's paths."""
    for field, value in message.ListFields():  # type: ignore[attr-defined]
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)  # type: ignore[attr-defined]
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip(part)

"""ONNX forms of operations that distributions use and torch's exporter lacks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18 as op

Real = Any  # the exporter reads annotations as ONNX types, and this one as any tensor


def _product(value: Real, dims: Any, output_dtype: int | None = None) -> Real:
    return op.ReduceProd(value, dims, keepdims=0)


def _lgamma(value: Real) -> Real:
    """Stirling's series at `value + 4`, stepped back down. It is good to about 1e-6, and NaN below zero."""

    def number(constant: float) -> Real:
        return op.CastLike(op.Constant(value_float=float(constant)), value)  # type: ignore[type-var]

    x = op.Add(value, number(4))
    series = op.Div(op.Sub(number(1 / 12), op.Div(number(1 / 360), op.Mul(x, x))), x)
    result = op.Sub(op.Mul(op.Sub(x, number(0.5)), op.Log(x)), x)
    result = op.Add(result, op.Add(series, number(0.5 * math.log(2 * math.pi))))
    for step in range(4):
        result = op.Sub(result, op.Log(op.Add(value, number(step))))
    return result


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.prims.prod.default: _product,
    torch.ops.aten.lgamma.default: _lgamma,
}

"""Quantised products as explicit quantise and dequantise nodes, the form that TensorRT takes."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Shape, Value

from llmc.format.graph import width
from llmc.ops.base import Spec
from llmc.ops.emitter import Lowering
from llmc.ops.linear.settings import Product
from llmc.weights.matrix import BITS
from llmc.weights.recipes import FLOAT8_MAX

# TensorRT takes signed codes only. XOR with this makes a stored byte's codes signed, around the middle of the range.
SIGN_BITS = {"int4": 0x88, "int8": 0x80}


def explicit_product(
    b: Lowering,
    op: Product,
    x: Value,
    data: Value,
    bias: Value | None,
    scale: Value,
    zero: Value | None,
    order: Value | None,
) -> Any:
    """Integer `data` is declared signed, so whoever runs the graph must apply `SIGN_BITS` to it first."""
    dtype = x.dtype
    if op.format == "fp8":
        scale = b.Reshape(scale, [-1])
        if op.round_input and dtype != DataType.FLOAT and not any(size % 16 for size in Spec.of(data).shape):
            y = b.cast(_fp8_product(b, x, data, scale), dtype)
            return y if bias is None else b.Add(y, bias)
        return b.Gemm(x, b.cast(b.DequantizeLinear(data, scale, axis=0), dtype), bias, transB=1)

    outputs, groups = Spec.of(scale).shape
    columns = width(x if order is None else order)
    data.dtype, data.shape = DataType.INT4 if op.format == "int4" else DataType.INT8, Shape([outputs, columns])
    if order is not None:
        x = b.Gather(x, order, axis=1)
    if scale.dtype != dtype:
        scale = b.cast(scale, DataType.FLOAT)
    matrix = b.DequantizeLinear(data, scale, axis=1, block_size=columns // groups)
    matrix.dtype = scale.dtype
    y = b.Gemm(x, b.cast(matrix, dtype), bias, transB=1)
    if zero is None:
        return y
    # TensorRT refuses zero points. Each moves its whole group by one amount, which meets the sum of the group's inputs.
    middle = b.constant(1 << (BITS[op.format] - 1), DataType.FLOAT)
    shifts = b.Mul(b.Sub(middle, b.cast(zero, DataType.FLOAT)), b.cast(scale, DataType.FLOAT))
    sums = b.ReduceSum(b.Reshape(b.cast(x, DataType.FLOAT), [0, groups, columns // groups]), [2], keepdims=0)
    return b.cast(b.Add(b.cast(y, DataType.FLOAT), b.Gemm(sums, shifts, transB=1)), dtype)


def _fp8_product(b: Lowering, x: Value, data: Value, scale: Value) -> Any:
    """FP8 times FP8, in float32, with a scale for each token as on the cuda target.

    Both scales are applied to the result: given a scale that is not a constant, TensorRT copies the matrix.
    """

    def number(value: float) -> Value:
        return b.constant(value, DataType.FLOAT)

    x = b.cast(x, DataType.FLOAT)
    x_scale = b.Div(b.Max(b.ReduceMax(b.Abs(x), [1]), number(1e-12)), number(FLOAT8_MAX))
    rounded = b.QuantizeLinear(b.Div(x, x_scale), number(1), b.constant(0, DataType.FLOAT8E4M3FN))
    y = b.Gemm(b.DequantizeLinear(rounded, number(1)), b.DequantizeLinear(data, number(1)), transB=1)
    return b.Mul(b.Mul(y, x_scale), scale)

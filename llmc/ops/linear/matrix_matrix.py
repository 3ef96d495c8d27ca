"""Products of a few tokens on tensor cores, and the widening of quantised weights for cuBLAS."""

from __future__ import annotations

import triton
import triton.language as tl

from llmc.ops.device import await_inputs
from llmc.ops.linear.folded import affine, finish, load_inputs, moments, scale_and_bias
from llmc.ops.linear.formats import load_matrix


@triton.jit(do_not_specialize=["tokens"])
def matrix_matrix(
    out: tl.tensor, x: tl.tensor, data: tl.tensor, bias: tl.tensor, scale: tl.tensor, zero: tl.tensor,
    order: tl.tensor, gain: tl.tensor, shift: tl.tensor, residual: tl.tensor,
    tokens: int, x_stride: int, eps: float, cap: float,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, NORM: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    dtype: tl.constexpr = x.dtype.element_ty
    token_tiles = tl.cdiv(tokens, TOKENS)
    token = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)[:, None]
    output = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(output, OUTPUTS - 1)
    x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64) * x_stride
    if NORM != "":
        mean, factor = moments(x_rows, eps, INPUTS, NORM, BLOCK)
    y = tl.zeros((TOKENS, ROWS), tl.float32)
    up = tl.zeros((TOKENS, ROWS), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        values, columns, live = load_inputs(x_rows, order, start, COLUMNS, BLOCK)
        if NORM != "":
            values = affine((values.to(tl.float32) - mean) * factor, gain, shift, columns, live).to(dtype)
        tile = load_matrix(data, scale, zero, rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
        y = tl.dot(values, tl.trans(tile.to(dtype)), y, input_precision="ieee")
        if GATED:
            tile = load_matrix(data, scale, zero, OUTPUTS + rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
            up = tl.dot(values, tl.trans(tile.to(dtype)), up, input_precision="ieee")
    finish(y, up, out, bias, scale, residual, token, tokens, output, cap, OUTPUTS, GROUP, FUNCTION, GATED)


@triton.jit
def widen(
    out: tl.tensor, data: tl.tensor, scale: tl.tensor, zero: tl.tensor, first: int, count: int,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, start = first + tl.minimum(output, count - 1), tl.program_id(1) * BLOCK
    tile = load_matrix(data, scale, zero, rows, start, COLUMNS, FORMAT, GROUP, BLOCK).to(tl.float32)
    tile = scale_and_bias(tile, rows[:, None], None, scale, GROUP)
    columns = start + tl.arange(0, BLOCK)[None, :]
    mask = (output[:, None] < count) & (columns < COLUMNS)
    tl.store(out + output[:, None] * COLUMNS + columns, tile.to(out.dtype.element_ty), mask)

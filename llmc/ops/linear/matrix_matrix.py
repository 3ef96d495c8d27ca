"""Products on tensor cores, and the widening of quantised weights for cuBLAS."""

from __future__ import annotations

import triton
import triton.language as tl

from llmc.ops.device import await_inputs
from llmc.ops.linear.folded import affine, finish, load_inputs, moments, scale_and_bias
from llmc.ops.linear.formats import load_matrix


@triton.jit
def _add_product(
    total: tl.tensor, values: tl.tensor, tile: tl.tensor,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From sm_90 on only the first operand may come from registers, which is where weights are widened."""
    if WEIGHTS_FIRST:
        total = tl.dot(tile.to(values.dtype), tl.trans(values), total, input_precision="ieee")
    else:
        total = tl.dot(values, tl.trans(tile.to(values.dtype)), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"])
def matrix_matrix(
    out: tl.tensor, x: tl.tensor, data: tl.tensor, bias: tl.tensor, scale: tl.tensor, zero: tl.tensor,
    order: tl.tensor, gain: tl.tensor, shift: tl.tensor, residual: tl.tensor, tokens: int, x_stride: int,
    residual_stride: int, eps: float, cap: float, factor: float, partials: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, NORM: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With `SPLITS` above 1, a program takes a share of the columns, and `sum_splits` does the rest."""
    await_inputs(PDL)
    token_tiles = tl.cdiv(tokens, TOKENS)
    token = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)[:, None]
    output = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(output, OUTPUTS - 1)
    x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64) * x_stride
    if NORM != "":
        mean, shrink = moments(x_rows, eps, INPUTS, NORM, BLOCK)
    y = tl.zeros((ROWS, TOKENS) if WEIGHTS_FIRST else (TOKENS, ROWS), tl.float32)
    up = y
    first = tl.program_id(1) * BLOCK if SPLITS > 1 else 0
    for start in range(first, COLUMNS, SPLITS * BLOCK):
        values, columns, live = load_inputs(x_rows, order, start, COLUMNS, BLOCK)
        if NORM != "":
            normed = affine((values.to(tl.float32) - mean) * shrink, gain, shift, columns, live)
            values = normed.to(values.dtype)
        tile = load_matrix(data, scale, zero, rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
        y = _add_product(y, values, tile, WEIGHTS_FIRST)
        if GATED:
            tile = load_matrix(data, scale, zero, OUTPUTS + rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
            up = _add_product(up, values, tile, WEIGHTS_FIRST)
    if WEIGHTS_FIRST:
        y, up = tl.trans(y), tl.trans(up)
    if SPLITS > 1:
        place, mask = _partial(partials, tl.program_id(1), token, tokens, output, OUTPUTS, GATED)
        tl.store(place, y, mask)
        if GATED:
            tl.store(place + OUTPUTS, up, mask)
    else:
        finish(
            y, up, out, bias, scale, residual, token, tokens, output, residual_stride, cap, factor,
            OUTPUTS, GROUP, FUNCTION, GATED,
        )  # fmt: skip


@triton.jit
def _partial(
    partials: tl.tensor, split: int, token: tl.tensor, tokens: int, output: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile of `[splits, tokens, matrix rows]`, and its mask."""
    place = partials + (split * tokens + token) * (2 * OUTPUTS if GATED else OUTPUTS) + output[None, :]
    return place, (token < tokens) & (output[None, :] < OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def sum_splits(
    out: tl.tensor, partials: tl.tensor, bias: tl.tensor, scale: tl.tensor, residual: tl.tensor,
    tokens: int, residual_stride: int, cap: float, factor: float,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds in a fixed order, where atomics would make the result depend on timing."""
    await_inputs(PDL)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    output = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((TOKENS, BLOCK), tl.float32)
    up = y
    for split in tl.static_range(SPLITS):
        place, mask = _partial(partials, split, token, tokens, output, OUTPUTS, GATED)
        y += tl.load(place, mask, 0.0)
        if GATED:
            up += tl.load(place + OUTPUTS, mask, 0.0)
    finish(
        y, up, out, bias, scale, residual, token, tokens, output, residual_stride, cap, factor,
        OUTPUTS, GROUP, FUNCTION, GATED,
    )  # fmt: skip


@triton.jit
def widen(
    out: tl.tensor, data: tl.tensor, scale: tl.tensor, zero: tl.tensor, first: int, count: int,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, start = first + tl.minimum(output, count - 1), tl.program_id(1) * BLOCK
    tile = load_matrix(data, scale, zero, rows, start, COLUMNS, FORMAT, GROUP, BLOCK).to(tl.float32)
    tile = scale_and_bias(tile, rows[:, None], None, scale, GROUP)
    columns = start + tl.arange(0, BLOCK)[None, :]
    mask = (output[:, None] < count) & (columns < COLUMNS)
    tl.store(out + output[:, None] * COLUMNS + columns, tile.to(out.dtype.element_ty), mask)

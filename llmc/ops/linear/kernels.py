"""Products: cuBLAS for large batches, and fused kernels where reading the weights is the whole cost."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.activation.kernels import activate
from llmc.ops.device import await_inputs
from llmc.ops.linear import WIDENED_ELEMENTS
from llmc.ops.linear.formats import group_size, load_matrix, stored_columns
from llmc.ops.linear.fused import FusedLinear

_MAX_QUANTISED_TOKENS = 64


def linear(
    format: str, out: Tensor, scratch: Tensor, x: Tensor, data: Tensor, bias: Tensor | None = None,
    scale: Tensor | None = None, zero: Tensor | None = None, order: Tensor | None = None,
) -> None:  # fmt: skip
    if format == "dense":
        _cublas(out, x, data, bias)
    elif len(x) <= _MAX_QUANTISED_TOKENS or order is not None:
        fused_linear(FusedLinear(format), out, x, data, bias, scale, zero, order)
    else:
        columns, group = x.shape[1], group_size(format, data, scale)
        step = WIDENED_ELEMENTS // columns // 16 * 16
        for start in range(0, len(data), step):
            count = min(step, len(data) - start)
            widened = device.carve(scratch, 0, x.dtype, count, columns)
            rows = device.rows_per_program(count, 256, 4096)
            device.run(
                _widen, (triton.cdiv(count, rows), triton.cdiv(columns, 256)), widened,
                _readable(format, data), scale, zero,
                start, count, COLUMNS=columns, FORMAT=format, GROUP=group, ROWS=rows, BLOCK=256,
            )  # fmt: skip
            part = slice(start, start + count)
            _cublas(out[:, part], x, widened, None if bias is None else bias[part])


def _readable(format: str, data: Tensor) -> Tensor:
    return data.view(torch.uint8) if format == "fp8" and device.current().capability < 89 else data


def _cublas(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def fused_linear(
    op: FusedLinear, out: Tensor, x: Tensor, data: Tensor, bias: Tensor | None = None,
    scale: Tensor | None = None, zero: Tensor | None = None, order: Tensor | None = None,
    gain: Tensor | None = None, shift: Tensor | None = None, residual: Tensor | None = None,
) -> None:  # fmt: skip
    tokens, outputs = out.shape
    columns = stored_columns(op.format, data)
    token_tile, rows, block = _tiles(op, tokens, outputs, columns, x.element_size())
    device.run(
        _matrix_vector if tokens == 1 else _matrix_matrix,
        (triton.cdiv(tokens, token_tile) * triton.cdiv(outputs, rows),),
        out, x, _readable(op.format, data), bias, scale, zero, order, gain, shift, residual,
        tokens, x.stride(0), op.eps, op.cap,
        OUTPUTS=outputs, INPUTS=x.shape[1], COLUMNS=columns, FORMAT=op.format,
        GROUP=group_size(op.format, data, scale), NORM=op.norm, FUNCTION=op.function, GATED=bool(op.gated),
        TOKENS=token_tile, ROWS=rows, BLOCK=block, num_warps=4, num_stages=3,
    )  # fmt: skip


def _tiles(op: FusedLinear, tokens: int, outputs: int, columns: int, element_bytes: int) -> tuple[int, int, int]:
    """Tokens, matrix rows and matrix columns per tile."""
    token_tile = 1 if tokens == 1 else 16 if tokens <= 16 else 64
    whole = max(128, triton.next_power_of_2(columns))
    if device.current().coarse:
        block = min(whole, 1024)
        return token_tile, min(max(16, triton.next_power_of_2(outputs)), (1 << 20) // block), block
    if tokens > 1:
        deep = tokens <= 16 and element_bytes == 2 and not op.gated
        return token_tile, 16 if element_bytes == 4 else 32, min(whole, 256 if deep else 128)
    # Measured on an H100 in bfloat16: 4 by 2048 for a hidden size of 4096, and 4 by 1024 for 2048.
    block = min(whole, 2048 if min(columns, outputs) > 3072 else 1024)
    return 1, 2 if op.gated else 4, block


@triton.jit
def _load_inputs(
    x: tl.tensor, order: tl.tensor, start: int, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile of the rows that `x` points to, with the index and the mask of its columns."""
    columns = start + tl.arange(0, BLOCK)[None, :]
    live = columns < COLUMNS
    if order is not None:
        columns = tl.load(order + columns, live, 0)
    return tl.load(x + columns, live, 0.0), columns, live


@triton.jit
def _moments(
    x: tl.tensor, eps: float, INPUTS: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What a norm subtracts from each row, and what it then multiplies by."""
    mean = tl.zeros((x.shape[0], 1), tl.float32)
    if NORM == "layer":
        total = tl.zeros((x.shape[0], BLOCK), tl.float32)
        for start in range(0, INPUTS, BLOCK):
            total += _load_inputs(x, None, start, INPUTS, BLOCK)[0].to(tl.float32)
        mean = tl.sum(total, 1, keep_dims=True) / INPUTS
    squares = tl.zeros((x.shape[0], BLOCK), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        values, _, live = _load_inputs(x, None, start, INPUTS, BLOCK)
        centred = tl.where(live, values.to(tl.float32) - mean, 0.0)
        squares += centred * centred
    return mean, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / INPUTS + eps)


@triton.jit
def _affine(y: tl.tensor, gain: tl.tensor, shift: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    y *= tl.load(gain + columns, live, 0.0)
    if shift is not None:
        y += tl.load(shift + columns, live, 0.0)
    return y


@triton.jit
def _scale_and_bias(
    y: tl.tensor, rows: tl.tensor, bias: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT == "fp8":
        y *= tl.load(scale + rows)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    return y


@triton.jit
def _finish(
    y: tl.tensor, up: tl.tensor, out: tl.tensor, bias: tl.tensor, scale: tl.tensor, residual: tl.tensor,
    token: tl.tensor, tokens: int, output: tl.tensor, cap: float,
    OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.minimum(output, OUTPUTS - 1)[None, :]
    y = activate(_scale_and_bias(y, rows, bias, scale, FORMAT), cap, FUNCTION)
    if GATED:
        y *= _scale_and_bias(up, OUTPUTS + rows, bias, scale, FORMAT)
    place = token.to(tl.int64) * OUTPUTS + output[None, :]
    mask = (token < tokens) & (output[None, :] < OUTPUTS)
    if residual is not None:
        y += tl.load(residual + place, mask, 0.0).to(tl.float32)
    tl.store(out + place, y.to(out.dtype.element_ty), mask)


@triton.jit
def _matrix_vector(
    out: tl.tensor, x: tl.tensor, data: tl.tensor, bias: tl.tensor, scale: tl.tensor, zero: tl.tensor,
    order: tl.tensor, gain: tl.tensor, shift: tl.tensor, residual: tl.tensor,
    tokens: int, x_stride: int, eps: float, cap: float,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, NORM: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One token, so no tensor cores: each program multiplies and sums a few rows in float32."""
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(output, OUTPUTS - 1)
    # The first tile is on its way while the kernel before this one finishes.
    tile = load_matrix(data, scale, zero, rows, 0, COLUMNS, FORMAT, GROUP, BLOCK)
    if GATED:
        up_tile = load_matrix(data, scale, zero, OUTPUTS + rows, 0, COLUMNS, FORMAT, GROUP, BLOCK)
    await_inputs(PDL)
    token = tl.zeros((1, 1), tl.int32)
    # RMSNorm's factor is one number, so its squares are summed on the way and it is applied last.
    LATE: tl.constexpr = NORM == "rms" and COLUMNS == INPUTS
    if NORM != "" and not LATE:
        mean, factor = _moments(x + token, eps, INPUTS, NORM, BLOCK)
    squares = tl.zeros((1, BLOCK), tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    up_total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in tl.static_range(0, COLUMNS, BLOCK):
        if start > 0:
            tile = load_matrix(data, scale, zero, rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
            if GATED:
                up_tile = load_matrix(data, scale, zero, OUTPUTS + rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
        values, columns, live = _load_inputs(x, order, start, COLUMNS, BLOCK)
        values = values.to(tl.float32)
        if LATE:
            squares += values * values
            values = _affine(values, gain, shift, columns, live)
        elif NORM != "":
            values = _affine((values - mean) * factor, gain, shift, columns, live)
        total += tile.to(tl.float32) * values
        if GATED:
            up_total += up_tile.to(tl.float32) * values
    y, up = tl.sum(total, 1)[None, :], tl.sum(up_total, 1)[None, :]
    if LATE:
        factor = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
        y, up = y * factor, up * factor
    _finish(y, up, out, bias, scale, residual, token, tokens, output, cap, OUTPUTS, FORMAT, FUNCTION, GATED)


@triton.jit(do_not_specialize=["tokens"])
def _matrix_matrix(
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
        mean, factor = _moments(x_rows, eps, INPUTS, NORM, BLOCK)
    y = tl.zeros((TOKENS, ROWS), tl.float32)
    up = tl.zeros((TOKENS, ROWS), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        values, columns, live = _load_inputs(x_rows, order, start, COLUMNS, BLOCK)
        if NORM != "":
            values = _affine((values.to(tl.float32) - mean) * factor, gain, shift, columns, live).to(dtype)
        tile = load_matrix(data, scale, zero, rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
        y = tl.dot(values, tl.trans(tile.to(dtype)), y, input_precision="ieee")
        if GATED:
            tile = load_matrix(data, scale, zero, OUTPUTS + rows, start, COLUMNS, FORMAT, GROUP, BLOCK)
            up = tl.dot(values, tl.trans(tile.to(dtype)), up, input_precision="ieee")
    _finish(y, up, out, bias, scale, residual, token, tokens, output, cap, OUTPUTS, FORMAT, FUNCTION, GATED)


@triton.jit
def _widen(
    out: tl.tensor, data: tl.tensor, scale: tl.tensor, zero: tl.tensor, first: int, count: int,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, start = first + tl.minimum(output, count - 1), tl.program_id(1) * BLOCK
    tile = load_matrix(data, scale, zero, rows, start, COLUMNS, FORMAT, GROUP, BLOCK).to(tl.float32)
    tile = _scale_and_bias(tile, rows[:, None], None, scale, FORMAT)
    columns = start + tl.arange(0, BLOCK)[None, :]
    mask = (output[:, None] < count) & (columns < COLUMNS)
    tl.store(out + output[:, None] * COLUMNS + columns, tile.to(out.dtype.element_ty), mask)

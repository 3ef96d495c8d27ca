"""Products: cuBLAS for large batches, and fused kernels where reading the weights is the whole cost."""

from __future__ import annotations

import torch
import triton
from torch import Tensor

from llmc.ops import device
from llmc.ops.linear.formats import group_size, stored_columns
from llmc.ops.linear.matrix_matrix import matrix_matrix, widen
from llmc.ops.linear.matrix_vector import matrix_vector
from llmc.ops.linear.settings import WIDENED_ELEMENTS, FoldedProduct

_MAX_QUANTISED_TOKENS = 64


def linear(
    format: str, out: Tensor, scratch: Tensor, x: Tensor, data: Tensor, bias: Tensor | None = None,
    scale: Tensor | None = None, zero: Tensor | None = None, order: Tensor | None = None,
) -> None:  # fmt: skip
    if format == "dense":
        _cublas(out, x, data, bias)
    elif len(x) <= _MAX_QUANTISED_TOKENS:
        fused_linear(FoldedProduct(format), out, x, data, bias, scale, zero, order)
    else:
        if order is not None:
            sorted_x = device.carve(scratch, 0, x.dtype, len(x), len(order))
            x, scratch = torch.index_select(x, 1, order, out=sorted_x), scratch[sorted_x.nbytes :]
        columns, group = x.shape[1], group_size(format, data, scale)
        step = WIDENED_ELEMENTS // columns // 16 * 16
        for start in range(0, len(data), step):
            count = min(step, len(data) - start)
            widened = device.carve(scratch, 0, x.dtype, count, columns)
            rows = device.rows_per_program(count, 256, 4096)
            device.run(
                widen, (triton.cdiv(count, rows), triton.cdiv(columns, 256)), widened,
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
    op: FoldedProduct, out: Tensor, x: Tensor, data: Tensor, bias: Tensor | None = None,
    scale: Tensor | None = None, zero: Tensor | None = None, order: Tensor | None = None,
    gain: Tensor | None = None, shift: Tensor | None = None, residual: Tensor | None = None,
) -> None:  # fmt: skip
    tokens, outputs = out.shape
    columns = stored_columns(op.format, data)
    token_tile, rows, block = _tiles(op, tokens, outputs, columns, x.element_size())
    device.run(
        matrix_vector if tokens == 1 else matrix_matrix,
        (triton.cdiv(tokens, token_tile) * triton.cdiv(outputs, rows),),
        out, x, _readable(op.format, data), bias, scale, zero, order, gain, shift, residual,
        tokens, x.stride(0), op.eps, op.cap,
        OUTPUTS=outputs, INPUTS=x.shape[1], COLUMNS=columns, FORMAT=op.format,
        GROUP=group_size(op.format, data, scale), NORM=op.norm, FUNCTION=op.function, GATED=bool(op.gated),
        TOKENS=token_tile, ROWS=rows, BLOCK=block, num_warps=4, num_stages=3,
    )  # fmt: skip


def _tiles(op: FoldedProduct, tokens: int, outputs: int, columns: int, element_bytes: int) -> tuple[int, int, int]:
    """Tokens, matrix rows and matrix columns per tile."""
    token_tile = 1 if tokens == 1 else 16 if tokens <= 16 else 64
    whole = max(128, triton.next_power_of_2(columns))
    if device.current().large_tiles:
        block = min(whole, 1024)
        return token_tile, min(max(16, triton.next_power_of_2(outputs)), (1 << 20) // block), block
    if tokens > 1:
        deep = tokens <= 16 and element_bytes == 2 and not op.gated
        return token_tile, 16 if element_bytes == 4 else 32, min(whole, 256 if deep else 128)
    if op.format != "dense":  # more rows share the work on the input, of which a norm adds some
        return 1, 16 if op.norm and not op.gated else 8, min(whole, 1024)
    # Measured on an H100 in bfloat16: 4 by 2048 for a hidden size of 4096, and 4 by 1024 for 2048.
    block = min(whole, 2048 if min(columns, outputs) > 3072 else 1024)
    return 1, 2 if op.gated else 4, block

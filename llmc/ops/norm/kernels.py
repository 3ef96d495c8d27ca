"""One kernel for both norms, with or without the residual sum."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.device import await_inputs, store_rows


def norm(
    out: Tensor, scales: Tensor | None, total: Tensor | None, x: Tensor, residual: Tensor | None,
    weight: Tensor, bias: Tensor | None, kind: str, eps: float,
) -> None:  # fmt: skip
    width = len(weight)
    heads, block = x.shape[1] // width, triton.next_power_of_2(width)
    count = len(x) * heads
    rows = device.rows_per_program(count, block, 1024)
    device.run(
        _norm, (triton.cdiv(count, rows),), out, scales, total, x, residual, weight, bias,
        count, x.stride(0), 0 if residual is None else residual.stride(0), eps,
        WIDTH=width, HEADS=heads, CENTRE=kind == "layer", ROWS=rows, BLOCK=block,
        num_warps=min(16, max(4, block // 512)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _norm(
    out: tl.tensor, scales: tl.tensor, total: tl.tensor, x: tl.tensor, residual: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, count: int, x_stride: int, residual_stride: int, eps: float,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, CENTRE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (rows < count) & (columns < WIDTH)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0)
    await_inputs(PDL)
    y = tl.load(x + rows // HEADS * x_stride + rows % HEADS * WIDTH + columns, mask, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + rows * residual_stride + columns, mask, 0.0).to(tl.float32)
        stored = y.to(total.dtype.element_ty)
        tl.store(total + rows * WIDTH + columns, stored, mask)
        y = stored.to(tl.float32)  # so that an overflow of the stream shows at once
    if CENTRE:
        y = tl.where(mask, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH, 0.0)
    store_rows(out + rows * WIDTH + columns, scales, rows, rows < count, mask, y)

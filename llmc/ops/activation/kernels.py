"""Activations as a kernel of their own, and as a function for other kernels to end with."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.device import await_inputs, store_rows, tanh


def activation(
    out: Tensor, scales: Tensor | None, x: Tensor, up: Tensor | None, function: str, cap: float,
) -> None:  # fmt: skip
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    # An FP8 scale needs the whole row in one program.
    if scales is None and not device.current().large_tiles:
        block = min(block, 2048)
    rows = device.rows_per_program(tokens, block, 2048)
    device.run(
        _activation, (triton.cdiv(tokens, rows), triton.cdiv(width, block)), out, scales, x, up,
        tokens, x.stride(0), 0 if up is None else up.stride(0), cap,
        WIDTH=width, FUNCTION=function, ROWS=rows, BLOCK=block, num_warps=min(32, max(4, block // 1024)),
    )  # fmt: skip


@triton.jit
def activate(x: tl.tensor, cap: float, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh z) / 2 = sigmoid 2z
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "tanh":
        x = tanh(x)
    elif FUNCTION == "softcap":
        x = cap * tanh(x / cap)
    return x


@triton.jit(do_not_specialize=["tokens"])
def _activation(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, up: tl.tensor,
    tokens: int, x_stride: int, up_stride: int, cap: float,
    WIDTH: tl.constexpr, FUNCTION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < tokens) & (columns < WIDTH)
    y = activate(tl.load(x + rows * x_stride + columns, mask, 0.0).to(tl.float32), cap, FUNCTION)
    if up is not None:
        y *= tl.load(up + rows * up_stride + columns, mask, 0.0).to(tl.float32)
    store_rows(out + rows * WIDTH + columns, scales, rows, rows < tokens, mask, y)

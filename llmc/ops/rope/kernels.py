"""Rotary angles, and the load that applies them inside the attention kernels."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.device import await_inputs


def rope(out: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> None:
    tokens, half = len(positions), len(frequencies)
    block = triton.next_power_of_2(half)
    rows = device.rows_per_program(tokens, block, 128)
    grid = (triton.cdiv(tokens, rows),)
    device.run(_angles, grid, out, positions, frequencies, tokens, scale, HALF=half, ROWS=rows, BLOCK=block)


@triton.jit(do_not_specialize=["tokens"])
def _angles(
    out: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, tokens: int, scale: float,
    HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pairs = tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + rows, rows < tokens, 0).to(tl.float32)
    angle = position * tl.load(frequencies + pairs, pairs < HALF, 0.0)
    mask = (rows < tokens) & (pairs < HALF)
    tl.store(out + rows * 2 * HALF + pairs, tl.cos(angle) * scale, mask)
    tl.store(out + rows * 2 * HALF + HALF + pairs, tl.sin(angle) * scale, mask)


def rotary_width(angles: Tensor | None) -> int:
    return 0 if angles is None else int(angles.shape[1])


@triton.jit
def load_rotated(
    heads: tl.tensor, angles: tl.tensor, token: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Float32 `[rows, BLOCK]` from a column of pointers to heads, with the first ROTARY elements rotated."""
    d = tl.arange(0, BLOCK)[None, :]
    x = tl.load(heads + d, live & (d < DIM), 0.0).to(tl.float32)
    if angles is not None:
        HALF: tl.constexpr = ROTARY // 2
        turned = live & (d < ROTARY)
        partner = tl.load(heads + (d + HALF) % ROTARY, turned, 0.0).to(tl.float32)
        cos = tl.load(angles + token * ROTARY + d % HALF, turned, 1.0)
        sin = tl.load(angles + token * ROTARY + HALF + d % HALF, turned, 0.0)
        x = x * cos + tl.where(d < HALF, -partner, partner) * sin
    return x

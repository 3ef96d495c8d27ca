"""Reads a tile of a `Matrix` in any of its formats."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from llmc.weights.matrix import BITS


def stored_columns(format: str, data: Tensor) -> int:
    return int(data.shape[1] * 8 // BITS.get(format, 8))


def group_size(format: str, data: Tensor, scale: Tensor | None) -> int:
    return stored_columns(format, data) // scale.shape[1] if scale is not None and format in BITS else 0


@triton.jit
def load_matrix(
    data: tl.tensor, scale: tl.tensor, zero: tl.tensor, rows: tl.tensor, start: int,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    NARROW: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """`[len(rows), BLOCK]` from column `start`, with zeros past the end. FP8 comes without its scale."""
    rows = rows.to(tl.int64)
    if GROUP == 0:
        columns = start + tl.arange(0, BLOCK)[None, :]
        pointers = data + rows[:, None] * COLUMNS + columns
        if NARROW and COLUMNS % 8 == 0:  # eight bytes to a thread
            pointers = tl.multiple_of(pointers, [1, 8])
        if COLUMNS % BLOCK == 0:
            tile = tl.load(pointers, eviction_policy="evict_first")
        else:
            tile = tl.load(pointers, columns < COLUMNS, 0.0, eviction_policy="evict_first")
        if data.dtype.element_ty == tl.uint8:  # FP8 before sm_89: the same bits make a float16 2**8 times smaller
            bits = tile.to(tl.uint16)
            tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    else:
        BYTES: tl.constexpr = GROUP // 2 if FORMAT == "int4" else GROUP
        groups = start // GROUP + tl.arange(0, BLOCK // GROUP)[None, :, None]
        index = rows[:, None, None] * (COLUMNS // GROUP) + groups
        live = groups < COLUMNS // GROUP
        pointers = data + index * BYTES + tl.arange(0, BYTES)[None, None, :]
        codes = tl.load(pointers, live, 0, eviction_policy="evict_first").to(tl.int32)
        if FORMAT == "int4":
            codes = tl.interleave(codes & 15, codes >> 4)
        # A code in the mantissa of 2**23 is exact, and far cheaper than a conversion instruction.
        shifted = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        if zero is not None:
            centred = shifted - (8388608.0 + tl.load(zero + index, live, 0).to(tl.float32))
        else:
            centred = shifted - (8388616.0 if FORMAT == "int4" else 8388736.0)
        tile = tl.reshape(centred * tl.load(scale + index, live, 0.0).to(tl.float32), (rows.shape[0], BLOCK))
    return tile

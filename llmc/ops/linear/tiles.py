"""How a product's work is divided among programs: the usual way, and others to time against it."""

from typing import NamedTuple

import triton

from llmc.ops import device
from llmc.ops.linear.settings import FEW_TOKENS, FoldedProduct, split_bytes


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of the matrix
    columns: int
    splits: int = 1  # programs that share the columns
    weights_first: bool = False  # which operand of the tensor cores the matrix is
    warps: int = 4

    def __str__(self) -> str:
        return f"{self.tokens} tokens by {self.rows} rows by {self.columns} columns in {self.splits}"


def usual_tiles(op: FoldedProduct, tokens: int, outputs: int, columns: int, element_bytes: int) -> Tiles:
    token_tile = 1 if tokens == 1 else 16 if tokens <= 16 else 64
    whole = max(128, triton.next_power_of_2(columns))
    if device.current().large_tiles:
        block = min(whole, 1024)
        return Tiles(token_tile, min(max(16, triton.next_power_of_2(outputs)), (1 << 20) // block), block)
    if tokens > 1:
        deep = tokens <= 16 and element_bytes == 2 and not op.gated
        return Tiles(token_tile, 16 if element_bytes == 4 else 32, min(whole, 256 if deep else 128))
    if op.format != "dense":  # more rows share the work on the input, of which a norm adds some
        return Tiles(1, 16 if op.norm and not op.gated else 8, min(whole, 1024))
    # Measured on an H100 in bfloat16: 4 by 2048 for a hidden size of 4096, and 4 by 1024 for 2048.
    block = min(whole, 2048 if min(columns, outputs) > 3072 else 1024)
    return Tiles(1, 2 if op.gated else 4, block)


def other_tiles(
    op: FoldedProduct, tokens: int, outputs: int, columns: int, element_bytes: int,
) -> list[Tiles]:  # fmt: skip
    """For quantised matrices: no widened copy, and columns split where rows alone leave the GPU idle."""
    if op.format == "dense" or tokens == 1 or element_bytes != 2:
        return []
    gpu = device.current()
    usual = usual_tiles(op, tokens, outputs, columns, element_bytes) if tokens <= FEW_TOKENS else None
    if usual:
        shapes = [usual, Tiles(usual.tokens, 64, 128, weights_first=True)]
    elif gpu.capability == 90:
        shapes = [
            Tiles(128, 64, 128, weights_first=True),
            Tiles(128, 128, 128, weights_first=True, warps=8),
        ]
    else:
        shapes = [Tiles(64, 64, 128, weights_first=True)]
    matrix_rows = outputs * (1 + op.gated)
    room = split_bytes(tokens, matrix_rows) // (tokens * matrix_rows * 4)
    wanted = gpu.multiprocessors * (4 if usual else 1)

    def split(tiles: Tiles) -> Tiles:
        programs = triton.cdiv(tokens, tiles.tokens) * triton.cdiv(outputs, tiles.rows)
        most, splits = min(room, triton.cdiv(columns, tiles.columns)), 1
        while splits * programs < wanted and 2 * splits <= most:
            splits *= 2
        return tiles._replace(splits=splits)

    return [tiles for tiles in map(split, shapes) if tiles != usual]

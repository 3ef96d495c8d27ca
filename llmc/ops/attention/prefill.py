"""Attention for sequences with many new tokens, causal over the cache or bidirectional without one."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.attention.cache import POOL_SIZES, write_cache
from llmc.ops.attention.settings import CachedHeads, Heads
from llmc.ops.attention.softmax import NO_SCORE, attend, fit_tiles
from llmc.ops.device import await_inputs
from llmc.ops.rope.kernels import load_rotated, rotary_width

_SPARE_PROGRAMS = 16


def prefill(
    op: CachedHeads, out: Tensor, scratch: Tensor, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None,
    cache: Tensor, query_starts: Tensor, context_lens: Tensor, block_table: Tensor, slots: Tensor,
) -> None:  # fmt: skip
    """Sequences with one new token are left to the decode kernel."""
    rotated_q = device.carve(scratch, 0, q.dtype, *q.shape)
    _rotate_all(op, rotated_q, cache, q, k, v, angles, slots, op.k_scale, op.v_scale)
    scale = op.scale * op.k_scale
    _attend_all(
        op, out, rotated_q, cache, cache, query_starts, context_lens, block_table, scale, op.v_scale
    )


def bidirectional(
    op: Heads, out: Tensor, scratch: Tensor, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None,
    query_starts: Tensor,
) -> None:  # fmt: skip
    if angles is not None:
        rotated_q = device.carve(scratch, 0, q.dtype, *q.shape)
        rotated_k = device.carve(scratch, rotated_q.nbytes, k.dtype, *k.shape)
        _rotate_all(op, rotated_q, rotated_k, q, k, v, angles, None, 1.0, 1.0)
        q, k = rotated_q, rotated_k
    _attend_all(op, out, q, k, v, query_starts, None, None, op.scale, 1.0)


def _rotate_all(
    op: Heads, q_out: Tensor, kv_out: Tensor, q: Tensor, k: Tensor, v: Tensor,
    angles: Tensor | None, slots: Tensor | None, k_scale: float, v_scale: float,
) -> None:  # fmt: skip
    block = triton.next_power_of_2(op.head_dim)
    rows = device.rows_per_program(len(q) * op.heads, block, 2048)
    device.run(
        _rotate, (triton.cdiv(len(q) * op.heads, rows), 2), q_out, kv_out, q, k, v, angles, slots,
        len(q), len(kv_out), q.stride(0), k.stride(0), v.stride(0), k_scale, v_scale,
        HEADS=op.heads, KV_HEADS=op.kv_heads, DIM=op.head_dim, ROTARY=rotary_width(angles),
        PAGE=0 if slots is None else kv_out.shape[3], ROWS=rows, BLOCK=block,
    )  # fmt: skip


def _attend_all(
    op: Heads, out: Tensor, q: Tensor, k: Tensor, v: Tensor, query_starts: Tensor,
    context_lens: Tensor | None, block_table: Tensor | None, scale: float, v_scale: float,
) -> None:  # fmt: skip
    sequences, group = len(query_starts) - 1, op.heads // op.kv_heads
    block = max(16, triton.next_power_of_2(op.head_dim))
    # Measured on an H100 with heads of 128. Float32 has no tensor cores, and large tiles spill.
    best = (128, 128, 2) if q.element_size() == 2 or device.current().large_tiles else (32, 32, 2)
    rows, keys, stages = fit_tiles(*best, block * q.element_size())
    table = (0, 0, 0) if block_table is None else (block_table.shape[1], *block_table.stride())
    # Each sequence may end in a part of a tile, but most of a padded step's have no prefill at all.
    programs = len(q) * group // rows + min(sequences, _SPARE_PROGRAMS)
    if device.current().large_tiles:
        programs = 1
    device.run(
        _prefill, (op.kv_heads, programs), out, q, k, v, query_starts, context_lens, block_table, len(q),
        sequences, len(k), *table, q.stride(0), k.stride(0), v.stride(0), scale, v_scale,
        KV_HEADS=op.kv_heads, GROUP=group, DIM=op.head_dim, PAGE=0 if block_table is None else k.shape[3],
        WINDOW=op.window, SOFTCAP=op.softcap, ROWS=rows, KEYS=keys, BLOCK=block,
        SEQUENCES=max(1024, triton.next_power_of_2(sequences)), num_warps=8 if rows == 128 else 4,
        num_stages=stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "blocks"])
def _rotate(
    q_out: tl.tensor, kv_out: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, angles: tl.tensor,
    slots: tl.tensor, tokens: int, blocks: int, q_stride: int, k_stride: int, v_stride: int,
    k_scale: float, v_scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Rope and the cache write. A row is one head of one token."""
    await_inputs(PDL)
    first = tl.program_id(0) * ROWS
    rows, d = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    if tl.program_id(1) == 0:
        token = rows // HEADS
        heads = q + token * q_stride + rows % HEADS * DIM
        query = load_rotated(heads, angles, token, token < tokens, DIM, ROTARY, BLOCK)
        tl.store(q_out + rows * DIM + d, query.to(q_out.dtype.element_ty), (token < tokens) & (d < DIM))
    elif first < tokens * KV_HEADS:
        token, head = rows // KV_HEADS, rows % KV_HEADS
        live = token < tokens
        if slots is None:
            key = load_rotated(k + token * k_stride + head * DIM, angles, token, live, DIM, ROTARY, BLOCK)
            tl.store(kv_out + rows * DIM + d, key.to(kv_out.dtype.element_ty), live & (d < DIM))
        else:
            write_cache(
                kv_out, k, v, angles, slots, token, head, live, blocks, k_stride, v_stride, k_scale, v_scale,
                KV_HEADS, PAGE, DIM, ROTARY, BLOCK,
            )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "sequences", *POOL_SIZES])
def _prefill(
    out: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, query_starts: tl.tensor,
    context_lens: tl.tensor, block_table: tl.tensor, tokens: int, sequences: int, blocks: int,
    table_width: int, table_row_stride: int, table_stride: int, q_stride: int, k_stride: int,
    v_stride: int, scale: float, v_scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    BLOCK: tl.constexpr, SEQUENCES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one query head of one token, so the heads of a group share each tile of keys.

    The grid depends on sizes alone, as graph capture needs, so each program finds its own tiles.
    """
    await_inputs(PDL)
    index = tl.arange(0, SEQUENCES)
    begins = tl.load(query_starts + index, index < sequences, 0)
    stops = tl.load(query_starts + index + 1, index < sequences, 0)
    begins = tl.minimum(tl.maximum(begins, 0), tokens)
    counts = tl.minimum(tl.maximum(stops, 0), tokens) - begins
    tiles = tl.where(counts > (1 if PAGE > 0 else 0), (counts * GROUP + ROWS - 1) // ROWS, 0)
    ends, total = tl.cumsum(tiles, 0), tl.sum(tiles)
    for turn in range(tl.program_id(1), total, tl.num_programs(1)):
        tile = total - 1 - turn  # the longest causal rows start first
        mine = (ends - tiles <= tile) & (tile < ends)
        _attend_tile(
            out, q, k, v, context_lens, block_table, tl.sum(tl.where(mine, index, 0)),
            tl.sum(tl.where(mine, begins, 0)), tl.sum(tl.where(mine, counts, 0)),
            tl.sum(tl.where(mine, tile - ends + tiles, 0)) * ROWS, blocks, table_width, table_row_stride,
            table_stride, q_stride, k_stride, v_stride, scale, v_scale, KV_HEADS, GROUP, DIM, PAGE,
            WINDOW, SOFTCAP, ROWS, KEYS, BLOCK,
        )  # fmt: skip


@triton.jit
def _attend_tile(
    out: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, context_lens: tl.tensor,
    block_table: tl.tensor, sequence: tl.tensor, begin: tl.tensor, count: tl.tensor, first_row: tl.tensor,
    blocks: int, table_width: int, table_row_stride: int, table_stride: int, q_stride: int, k_stride: int,
    v_stride: int, scale: float, v_scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The rows from `first_row` of a sequence whose `count` new tokens start at `begin`."""
    kv_head = tl.program_id(0)
    rows, d = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, column = (begin + rows // GROUP).to(tl.int64), (kv_head * GROUP + rows % GROUP) * DIM + d
    mask = (rows < count * GROUP) & (d < DIM)
    query = tl.load(q + token * q_stride + column, mask, 0.0)
    if block_table is not None:
        length = tl.minimum(tl.maximum(tl.load(context_lens + sequence), count), table_width * PAGE)
        table = block_table + sequence * table_row_stride
        keys = k + kv_head * PAGE * DIM
        values = keys + KV_HEADS * PAGE * DIM
    else:
        length = count
        table: tl.constexpr = None  # type: ignore[no-redef]
        keys = k + begin.to(tl.int64) * k_stride + kv_head * DIM
        values = v + begin.to(tl.int64) * v_stride + kv_head * DIM
    cached = tl.maximum(length - count, 0)
    position = cached + rows // GROUP
    oldest, newest = cached + first_row // GROUP, cached + (first_row + ROWS - 1) // GROUP

    # Keys from `clear` to `edge` are visible to every row, and need no mask.
    if block_table is not None:
        stop, edge = tl.minimum(newest + 1, length), tl.minimum(oldest + 1, length)
    elif WINDOW > 0:
        stop, edge = tl.minimum(newest + WINDOW + 1, length), tl.minimum(oldest + WINDOW + 1, length)
    else:
        stop, edge = length, length
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), NO_SCORE, tl.float32)
    clear = 0
    if WINDOW > 0:
        # Not rounded down to a tile: the blocks behind a window may have been given back.
        start = tl.maximum(oldest - WINDOW + (1 if PAGE > 0 else 0), 0)
        clear = tl.minimum(tl.cdiv(tl.maximum(newest - WINDOW + 1, 0), KEYS) * KEYS, stop)
        total, weight, peak = attend(
            total, weight, peak, query, position, keys, values, k_stride, v_stride, table, table_stride,
            blocks, start, clear, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True,
        )  # fmt: skip
    edge = tl.maximum(edge // KEYS * KEYS, clear)
    total, weight, peak = attend(
        total, weight, peak, query, position, keys, values, k_stride, v_stride, table, table_stride, blocks,
        clear, edge, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, False,
    )  # fmt: skip
    total, weight, peak = attend(
        total, weight, peak, query, position, keys, values, k_stride, v_stride, table, table_stride, blocks,
        edge, stop, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True,
    )  # fmt: skip
    mixed = total * (v_scale / tl.maximum(weight, 1e-30))[:, None]
    tl.store(out + token * (KV_HEADS * GROUP * DIM) + column, mixed.to(out.dtype.element_ty), mask)

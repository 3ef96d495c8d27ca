"""Attention for sequences with a few new tokens each, as in decoding and in verifying drafts.

One program reads a piece of one sequence's cache for all of that sequence's queries. Pieces are of one
size throughout the step, so a long sequence among short ones gets its share of the programs. The grid
depends on sizes alone, as graph capture needs, so each program works out which piece is its own.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.attention.cache import POOL_SIZES, write_cache
from llmc.ops.attention.settings import MAX_SPLIT_PROGRAMS, MAX_SPLITS, CachedHeads
from llmc.ops.attention.softmax import (
    NO_SCORE,
    attend_cached,
    fit_tiles,
    hide_unseen,
    merge_partials,
    store_partial,
    to_exponent,
    weigh,
)
from llmc.ops.device import await_inputs
from llmc.ops.rope.kernels import load_rotated, rotary_width


def balanced(
    op: CachedHeads, out: Tensor, scratch: Tensor, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None,
    cache: Tensor, query_starts: Tensor, context_lens: Tensor, block_table: Tensor, slots: Tensor,
    queries: int, pairs: bool = False,
) -> None:  # fmt: skip
    """No sequence may have more than `queries` new tokens."""
    sequences, group = len(context_lens), op.heads // op.kv_heads
    block = max(16, triton.next_power_of_2(op.head_dim))
    rows = max(16, triton.next_power_of_2(queries * group))
    _, keys, stages = fit_tiles(rows, 64, 3, block * q.element_size())
    programs = min(2 * device.current().multiprocessors, MAX_SPLIT_PROGRAMS)
    shares = max(1, programs // op.kv_heads)
    # A sequence that is cut holds more than a share, so it has fewer than two pieces for each of its shares.
    partials = device.carve(scratch, 0, torch.float32, 2 * shares, queries, op.heads, op.head_dim + 1)
    cuts = device.carve(scratch, partials.nbytes, torch.int32, sequences, 2)
    device.run(
        _balanced, (op.kv_heads, sequences + shares), out, partials, cuts, q, k, v, angles, cache,
        query_starts, context_lens, block_table, slots, sequences, len(cache),
        q.stride(0), k.stride(0), v.stride(0), *block_table.stride(), op.scale, op.k_scale, op.v_scale,
        KV_HEADS=op.kv_heads, GROUP=group, DIM=op.head_dim, ROTARY=rotary_width(angles), PAGE=cache.shape[3],
        WINDOW=op.window, SOFTCAP=op.softcap, QUERIES=queries, SHARES=shares, SPLITS=MAX_SPLITS, ROWS=rows,
        NEW=max(16, triton.next_power_of_2(queries)), KEYS=keys, BLOCK=block, PAIRS=pairs,
        SEQUENCES=128 if sequences <= 128 else max(1024, triton.next_power_of_2(sequences)),
        num_warps=4, num_stages=stages,
    )  # fmt: skip
    device.run(
        _merge_pieces, (op.heads, sequences, queries), out, partials, cuts, query_starts,
        HEADS=op.heads, DIM=op.head_dim, QUERIES=queries, SPLITS=MAX_SPLITS, BLOCK=block,
    )  # fmt: skip


@triton.jit
def _extent(
    query_starts: tl.tensor, context_lens: tl.tensor, sequence: tl.tensor, live: tl.tensor,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A sequence's first new token and their count, and the range of cached positions that they see."""
    begin = tl.load(query_starts + sequence, live, 0)
    count = tl.load(query_starts + sequence + 1, live, 0) - begin
    cached = tl.where(count > 0, tl.load(context_lens + sequence, live, 0) - count, 0)
    first = tl.maximum(cached - WINDOW + 1, 0) if WINDOW > 0 else 0 * cached
    return begin, count, first, cached


@triton.jit(do_not_specialize=["sequences", *POOL_SIZES])
def _balanced(
    out: tl.tensor, partials: tl.tensor, cuts: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    angles: tl.tensor, cache: tl.tensor, query_starts: tl.tensor, context_lens: tl.tensor,
    block_table: tl.tensor, slots: tl.tensor, sequences: int, blocks: int,
    q_stride: int, k_stride: int, v_stride: int, table_row_stride: int, table_stride: int,
    scale: float, k_scale: float, v_scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, QUERIES: tl.constexpr, SHARES: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, NEW: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
    PAIRS: tl.constexpr, SEQUENCES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`cuts` gets, for each sequence, where its partial results begin and how many pieces it has."""
    await_inputs(PDL)
    kv_head, program = tl.program_id(0), tl.program_id(1)
    index = tl.arange(0, SEQUENCES)
    _, counts, firsts, lengths = _extent(query_starts, context_lens, index, index < sequences, WINDOW)
    tiles = (lengths - firsts + KEYS - 1) // KEYS
    share = tl.maximum(tl.maximum(tl.cdiv(tl.sum(tiles), SHARES), tl.cdiv(tl.max(tiles), SPLITS)), 1)
    all_pieces = tl.where(counts > 0, tl.maximum((tiles + share - 1) // share, 1), 0)
    earlier = tl.cumsum(all_pieces, 0) <= program
    sequence = tl.sum(earlier.to(tl.int32))
    if sequence >= sequences:
        return
    piece = program - tl.sum(tl.where(earlier, all_pieces, 0))
    first_partial = tl.sum(tl.where(earlier & (all_pieces > 1), all_pieces, 0))
    begin, count, first, cached = _extent(
        query_starts, context_lens, sequence, sequence < sequences, WINDOW
    )
    pieces = tl.cdiv(cached - first, share * KEYS)

    dtype: tl.constexpr = q.dtype.element_ty
    row, d = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    offset, head = row // GROUP, kv_head * GROUP + row % GROUP
    token, live = (begin + offset).to(tl.int64), offset < count
    heads = q + token * q_stride + head * DIM
    query = load_rotated(heads, angles, token, live, DIM, ROTARY, BLOCK).to(dtype)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), NO_SCORE, tl.float32)
    if piece == 0:
        # The new tokens are written here and attended from registers, so no program waits for the write.
        new = tl.arange(0, NEW)
        keys, values = write_cache(
            cache, k, v, angles, slots, (begin + new[:, None]).to(tl.int64), kv_head, new[:, None] < count,
            blocks, k_stride, v_stride, k_scale, v_scale, KV_HEADS, PAGE, DIM, ROTARY, BLOCK,
        )  # fmt: skip
        products = tl.dot(query, tl.trans(keys.to(dtype)), input_precision="ieee")
        scores = to_exponent(products, scale * k_scale, SOFTCAP)
        scores = hide_unseen(scores, offset, new, count, True, WINDOW)
        shares, _fade, weight, peak = weigh(scores, weight, peak)
        total = tl.dot(shares.to(dtype), values.to(dtype), input_precision="ieee")
        if kv_head == 0:
            tl.store(cuts + 2 * sequence, first_partial)
            tl.store(cuts + 2 * sequence + 1, pieces)

    start = first + piece * share * KEYS
    total, weight, peak = attend_cached(
        total, weight, peak, query, cached + offset, cache + kv_head * PAGE * DIM,
        block_table + sequence * table_row_stride, table_stride, blocks,
        start, tl.minimum(start + share * KEYS, cached), scale * k_scale,
        KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, PAIRS,
    )  # fmt: skip
    weight = tl.maximum(weight, 1e-30)
    mixed = total * (v_scale / weight)[:, None]
    if pieces > 1:
        rows = ((first_partial + piece) * QUERIES + offset) * (KV_HEADS * GROUP) + head
        store_partial(partials + rows * (DIM + 1), live, mixed, weight, peak, DIM)
    else:
        tl.store(out + (token * KV_HEADS * GROUP + head) * DIM + d, mixed.to(dtype), live & (d < DIM))


@triton.jit
def _merge_pieces(
    out: tl.tensor, partials: tl.tensor, cuts: tl.tensor, query_starts: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    head, sequence, offset = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token = (tl.load(query_starts + sequence) + offset).to(tl.int64)
    is_new = token < tl.load(query_starts + sequence + 1)
    pieces = tl.load(cuts + 2 * sequence + 1, is_new, 0)
    if pieces > 1:
        piece = tl.arange(0, SPLITS)[:, None]
        rows = ((tl.load(cuts + 2 * sequence) + piece) * QUERIES + offset) * HEADS + head
        target = out + (token * HEADS + head) * DIM
        merge_partials(target, partials + rows * (DIM + 1), piece < pieces, DIM, BLOCK)

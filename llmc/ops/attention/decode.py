"""Attention for sequences with one new token: rope, the cache write and split-K in one kernel."""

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
    merge_partials,
    store_partial,
    to_exponent,
)
from llmc.ops.device import await_inputs
from llmc.ops.rope.kernels import load_rotated, rotary_width


def decode(
    op: CachedHeads, out: Tensor, scratch: Tensor, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None,
    cache: Tensor, query_starts: Tensor, context_lens: Tensor, block_table: Tensor, slots: Tensor,
    pairs: bool = False,
) -> None:  # fmt: skip
    sequences, group = len(context_lens), op.heads // op.kv_heads
    block = max(16, triton.next_power_of_2(op.head_dim))
    _, keys, stages = fit_tiles(16, 64, 3, block * q.element_size())
    programs = min(2 * device.current().multiprocessors, MAX_SPLIT_PROGRAMS)
    splits = max(1, min(programs // (sequences * op.kv_heads), MAX_SPLITS))
    if device.current().large_tiles:
        splits = 1
    partials = None
    if splits > 1:
        partials = device.carve(scratch, 0, torch.float32, sequences, op.heads, splits, op.head_dim + 1)
    device.run(
        _decode, (op.kv_heads, sequences, splits), out, partials, q, k, v, angles, cache,
        query_starts, context_lens, block_table, slots, len(q), len(cache), block_table.shape[1],
        q.stride(0), k.stride(0), v.stride(0), *block_table.stride(), op.scale, op.k_scale, op.v_scale,
        KV_HEADS=op.kv_heads, GROUP=group, DIM=op.head_dim, ROTARY=rotary_width(angles), PAGE=cache.shape[3],
        WINDOW=op.window, SOFTCAP=op.softcap, ROWS=max(16, triton.next_power_of_2(group)), KEYS=keys,
        BLOCK=block, PAIRS=pairs, num_warps=4, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        device.run(
            _merge, (op.heads, sequences), out, partials, query_starts, len(q), splits,
            HEADS=op.heads, DIM=op.head_dim, SPLITS=MAX_SPLITS, BLOCK=block,
        )  # fmt: skip


@triton.jit
def _only_token(query_starts: tl.tensor, sequence: int, tokens: int) -> tl.tensor:
    """The sequence's token, or a negative number unless it has exactly one."""
    token = tl.load(query_starts + sequence)
    return tl.where((tl.load(query_starts + sequence + 1) == token + 1) & (token < tokens), token, -1)


@triton.jit(do_not_specialize=["tokens", *POOL_SIZES])
def _decode(
    out: tl.tensor, partials: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, angles: tl.tensor,
    cache: tl.tensor, query_starts: tl.tensor, context_lens: tl.tensor, block_table: tl.tensor,
    slots: tl.tensor, tokens: int, blocks: int, table_width: int, q_stride: int, k_stride: int,
    v_stride: int, table_row_stride: int, table_stride: int, scale: float, k_scale: float, v_scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
    PAIRS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    kv_head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token = _only_token(query_starts, sequence, tokens).to(tl.int64)
    if token < 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    member, d = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    head = kv_head * GROUP + member
    heads = q + token * q_stride + head * DIM
    query = load_rotated(heads, angles, token + 0 * member, member < GROUP, DIM, ROTARY, BLOCK).to(dtype)

    total = tl.zeros((ROWS, BLOCK), tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), NO_SCORE, tl.float32)
    if split == 0:
        # The new token is written here and attended from registers, so no program waits for the write.
        one = tl.zeros((1, 1), tl.int32)
        key, value = write_cache(
            cache, k, v, angles, slots, token + one, kv_head, one == 0, blocks, k_stride, v_stride,
            k_scale, v_scale, KV_HEADS, PAGE, DIM, ROTARY, BLOCK,
        )  # fmt: skip
        peak = to_exponent(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), scale * k_scale, SOFTCAP)
        weight += 1.0
        total += value.to(tl.float32)

    position = tl.minimum(tl.maximum(tl.load(context_lens + sequence), 1), table_width * PAGE) - 1
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW > 0 else 0
    share = tl.cdiv(tl.cdiv(position - first, KEYS), tl.num_programs(2)) * KEYS
    start = first + split * share
    total, weight, peak = attend_cached(
        total, weight, peak, query, position, cache + kv_head * PAGE * DIM,
        block_table + sequence * table_row_stride, table_stride, blocks,
        start, tl.minimum(start + share, position), scale * k_scale,
        KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, PAIRS,
    )  # fmt: skip
    weight = tl.maximum(weight, 1e-30)
    mixed = total * (v_scale / weight)[:, None]
    if partials is None:
        place = (token * KV_HEADS * GROUP + head) * DIM + d
        tl.store(out + place, mixed.to(dtype), (member < GROUP) & (d < DIM))
    else:
        rows = (sequence * KV_HEADS * GROUP + head) * tl.num_programs(2) + split
        store_partial(partials + rows * (DIM + 1), member < GROUP, mixed, weight, peak, DIM)


@triton.jit(do_not_specialize=["tokens", "splits"])
def _merge(
    out: tl.tensor, partials: tl.tensor, query_starts: tl.tensor, tokens: int, splits: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    head, sequence = tl.program_id(0), tl.program_id(1)
    token = _only_token(query_starts, sequence, tokens).to(tl.int64)
    if token < 0:
        return
    split = tl.arange(0, SPLITS)[:, None]
    rows = partials + ((sequence * HEADS + head) * splits + split) * (DIM + 1)
    merge_partials(out + (token * HEADS + head) * DIM, rows, split < splits, DIM, BLOCK)

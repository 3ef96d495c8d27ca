"""The loop over keys that every attention kernel shares: an online softmax, in base 2."""

from __future__ import annotations

import triton
import triton.language as tl

from llmc.ops import device
from llmc.ops.attention.cache import find_rows
from llmc.ops.device import tanh, widen_fp8_pairs

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet stays free of NaN


def fit_tiles(rows: int, keys: int, stages: int, head_bytes: int) -> tuple[int, int, int]:
    """Shrink the query rows, keys and stages that are best on an H100 until they fit shared memory."""
    room = device.current().shared_bytes
    while (rows + 2 * keys * stages) * head_bytes + 2 * rows * keys > room:
        if stages > 2:
            stages -= 1
        elif rows > max(2 * keys, 16) or (keys == 16 and rows > 16):
            rows //= 2
        elif keys > 16:
            keys //= 2
        else:
            return rows, keys, 1
    return rows, keys, stages


@triton.jit
def to_exponent(products: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    capped = tanh(products * (scale / SOFTCAP)) if SOFTCAP > 0 else products
    return capped * (LOG2_E * (SOFTCAP if SOFTCAP > 0 else scale))


@triton.jit
def hide_unseen(
    scores: tl.tensor, q_position: tl.tensor, position: tl.tensor, stop: int,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    age = q_position - position[None, :]
    visible = position[None, :] < stop
    if CAUSAL:
        visible &= age >= 0
        if WINDOW > 0:
            visible &= age < WINDOW
    elif WINDOW > 0:
        visible &= tl.abs(age) <= WINDOW
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def weigh(scores: tl.tensor, weight: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's shares, the factor for what was summed before it, and the new weight and peak."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    return shares, fade[:, None], weight * fade + tl.sum(shares, 1), new_peak


@triton.jit
def _load_heads(rows: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + d) if BLOCK == DIM else tl.load(rows + d, d < DIM, 0.0)


@triton.jit
def attend(
    total: tl.tensor, weight: tl.tensor, peak: tl.tensor, q: tl.tensor, q_position: tl.tensor,
    keys: tl.tensor, values: tl.tensor, k_stride: int, v_stride: int, table: tl.tensor, table_stride: int,
    blocks: int, start: int, stop: int, scale: float,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold positions `start` to `stop` in. With a block table attention is causal, and without it not."""
    if keys.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # FP8 widens to float16 in pairs, and to bfloat16 by a slow instruction each
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        # Reading the last key again costs less than masking the loads, and never meets a stale NaN.
        read = tl.minimum(position, stop - 1) if MASKED else position
        if table is not None:
            k_rows = find_rows(table, table_stride, blocks, read, KV_HEADS, PAGE, DIM)
            v_rows = k_rows
        else:
            k_rows, v_rows = read.to(tl.int64)[:, None] * k_stride, read.to(tl.int64)[:, None] * v_stride
        k = _load_heads(keys + k_rows, DIM, q.shape[1])
        v = _load_heads(values + v_rows, DIM, q.shape[1])
        scores = to_exponent(tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee"), scale, SOFTCAP)
        if MASKED:
            scores = hide_unseen(scores, q_position, position, stop, table is not None, WINDOW)
        shares, fade, weight, peak = weigh(scores, weight, peak)
        total = tl.dot(shares.to(q.dtype), v.to(q.dtype), total * fade, input_precision="ieee")
    return total, weight, peak


@triton.jit
def attend_in_pairs(
    total: tl.tensor, weight: tl.tensor, peak: tl.tensor, q: tl.tensor, q_position: tl.tensor,
    keys: tl.tensor, values: tl.tensor, table: tl.tensor, table_stride: int,
    blocks: int, start: int, stop: int, scale: float,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`attend` over an FP8 cache that is read two elements at a time.

    Tensor cores are fed by an instruction that moves 16-bit elements, and bytes would be fetched one by one.
    So the even and the odd elements of a head make a product each.
    """
    ROWS: tl.constexpr = q.shape[0]
    HALF: tl.constexpr = q.shape[1] // 2
    keys, values = keys.to(tl.pointer_type(tl.uint16)), values.to(tl.pointer_type(tl.uint16))
    even_q, odd_q = tl.split(tl.reshape(q.to(tl.float16), (ROWS, HALF, 2)))
    even_total, odd_total = tl.split(tl.reshape(total, (ROWS, HALF, 2)))
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        read = tl.minimum(position, stop - 1)
        rows = find_rows(table, table_stride, blocks, read, KV_HEADS, PAGE, DIM // 2)
        even_k, odd_k = widen_fp8_pairs(tl.trans(_load_heads(keys + rows, DIM // 2, HALF)))
        even_v, odd_v = widen_fp8_pairs(_load_heads(values + rows, DIM // 2, HALF))
        scores = to_exponent(tl.dot(odd_q, odd_k, tl.dot(even_q, even_k)), scale, SOFTCAP)
        scores = hide_unseen(scores, q_position, position, stop, True, WINDOW)
        shares, fade, weight, peak = weigh(scores, weight, peak)
        even_total = tl.dot(shares.to(tl.float16), even_v, even_total * fade)
        odd_total = tl.dot(shares.to(tl.float16), odd_v, odd_total * fade)
    return tl.interleave(even_total, odd_total), weight, peak


@triton.jit
def attend_cached(
    total: tl.tensor, weight: tl.tensor, peak: tl.tensor, q: tl.tensor, q_position: tl.tensor,
    keys: tl.tensor, table: tl.tensor, table_stride: int, blocks: int, start: int, stop: int, scale: float,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, KEYS: tl.constexpr, PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For the kernels of few queries, where reading the cache is the whole cost."""
    values = keys + KV_HEADS * PAGE * DIM
    if PAIRS:
        total, weight, peak = attend_in_pairs(
            total, weight, peak, q, q_position, keys, values, table, table_stride, blocks, start, stop,
            scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS,
        )  # fmt: skip
    else:
        total, weight, peak = attend(
            total, weight, peak, q, q_position, keys, values, 0, 0, table, table_stride, blocks, start, stop,
            scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True,
        )  # fmt: skip
    return total, weight, peak


@triton.jit
def store_partial(
    rows: tl.tensor,
    live: tl.tensor,
    mixed: tl.tensor,
    weight: tl.tensor,
    peak: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """The result over one piece of the keys, followed by the logarithm of its weight."""
    d = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(rows + d, mixed, live & (d < DIM))
    tl.store(rows + DIM, (peak + tl.log2(weight))[:, None], live)


@triton.jit
def merge_partials(
    out: tl.tensor, rows: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store one head's result, from a column of what `store_partial` stored."""
    d = tl.arange(0, BLOCK)[None, :]
    log_weight = tl.load(rows + DIM, live, float("-inf"))
    weight = tl.exp2(log_weight - tl.max(log_weight))
    mixed = tl.sum(tl.load(rows + d, live & (d < DIM), 0.0) * weight, 0, keep_dims=True)
    tl.store(out + d, (mixed / tl.sum(weight)).to(out.dtype.element_ty), d < DIM)

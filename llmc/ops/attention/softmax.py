"""The loop over keys that every attention kernel shares: an online softmax, in base 2."""

from __future__ import annotations

import triton
import triton.language as tl

from llmc.ops import device
from llmc.ops.device import tanh

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet stays free of NaN


def fit_tiles(rows: int, keys: int, stages: int, head_bytes: int) -> tuple[int, int, int]:
    """Shrink the query rows, keys and stages that are best on an H100 until they fit shared memory."""
    while (rows + 2 * keys * stages) * head_bytes + 2 * rows * keys > device.current().shared_bytes:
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
    return tanh(products * (scale / SOFTCAP)) * (SOFTCAP * LOG2_E) if SOFTCAP > 0 else products * (scale * LOG2_E)


@triton.jit
def cache_offsets(
    block: tl.tensor, position: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Where the first head's key lies. Later heads follow at PAGE * DIM, and the values after the keys."""
    return block.to(tl.int64) * (2 * KV_HEADS * PAGE * DIM) + position % PAGE * DIM


@triton.jit
def attend(
    total: tl.tensor, weight: tl.tensor, peak: tl.tensor, q: tl.tensor, q_position: tl.tensor,
    keys: tl.tensor, values: tl.tensor, k_stride: int, v_stride: int, table: tl.tensor, table_stride: int,
    blocks: int, start: int, stop: int, scale: float,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold positions `start` to `stop` in. With a block table attention is causal, and without it not."""
    d = tl.arange(0, q.shape[1])[None, :]
    if keys.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # FP8 widens to float16 two at a time, and to bfloat16 by a slow instruction each
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        # Reading the last key again costs less than masking the loads, and never meets a stale NaN.
        read = tl.minimum(position, stop - 1) if MASKED else position
        if table is not None:
            block = tl.minimum(tl.maximum(tl.load(table + read // PAGE * table_stride), 0), blocks - 1)
            k_rows = cache_offsets(block, read, KV_HEADS, PAGE, DIM)[:, None]
            v_rows = k_rows
        else:
            k_rows, v_rows = read.to(tl.int64)[:, None] * k_stride, read.to(tl.int64)[:, None] * v_stride
        if q.shape[1] == DIM:
            k, v = tl.load(keys + k_rows + d), tl.load(values + v_rows + d)
        else:
            k, v = tl.load(keys + k_rows + d, d < DIM, 0.0), tl.load(values + v_rows + d, d < DIM, 0.0)
        scores = to_exponent(tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee"), scale, SOFTCAP)
        if MASKED:
            age = q_position - position[None, :]
            visible = position[None, :] < stop
            if table is not None:
                visible &= age >= 0
                if WINDOW > 0:
                    visible &= age < WINDOW
            elif WINDOW > 0:
                visible &= tl.abs(age) <= WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        weight = weight * fade + tl.sum(shares, 1)
        total = tl.dot(shares.to(q.dtype), v.to(q.dtype), total * fade[:, None], input_precision="ieee")
        peak = new_peak
    return total, weight, peak

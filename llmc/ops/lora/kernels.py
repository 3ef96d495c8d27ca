"""The two halves of an adapter: one launch each, however many adapters and packed parts a step has.

In decoding both are bound by latency. So `_shrink` spreads slots and inputs over many programs, and
`_expand` fetches several slots at once, where a loop would wait for each. Neither reads an unused slot.
`adapters` is uploaded before a step and no kernel writes it, so like a weight it may be read early.
"""

from __future__ import annotations

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.device import await_inputs
from llmc.ops.lora import SHRINK_SPLITS


def lora(
    out: Tensor, scratch: Tensor, first: int, y: Tensor, x: Tensor, adapters: Tensor | None, down: Tensor, *ups: Tensor
) -> None:
    (tokens, outputs), (slots, ranks, inputs), rank = y.shape, down.shape, ups[0].shape[1]
    lookup, coarse, narrow = x.dtype == torch.int32, device.current().coarse, y.element_size() == 2
    splits = 1 if lookup or (coarse and inputs <= 256) else SHRINK_SPLITS
    low = device.carve(scratch, 0, torch.float32, splits, tokens, ranks)
    # Each tile of tokens reads the weights again, which a large batch of mixed adapters would feel.
    token_tile = 64 if tokens > 16 and (narrow or coarse) else 16
    tiles, shrink_tile = triton.cdiv(tokens, token_tile), _rank_tile(ranks) if coarse or tokens > 16 else 16
    device.run(
        _shrink, (tiles, slots * triton.cdiv(ranks, shrink_tile), splits), low, x, adapters, down, tokens,
        x.stride(0), first, RANK=ranks, INPUTS=inputs, LOOKUP=lookup, SPLITS=splits, TOKENS=token_tile,
        RANKS=shrink_tile, BLOCK=256 if coarse or (narrow and tokens <= 16) else 64, num_stages=4,
    )  # fmt: skip
    sizes = [up.shape[2] for up in ups]
    second, third = (*accumulate(sizes), outputs)[:2]
    block, rank_tile = 1024 if coarse else 128 if narrow and tokens > 16 else 64, _rank_tile(rank)
    device.run(
        _expand, (tiles, triton.cdiv(max(sizes), block), len(ups)), out, y, low, adapters, *(*ups, *ups, *ups)[:3],
        tokens, SLOTS=slots, RANK=rank, PARTS=len(ups), SECOND=second, THIRD=third, OUTPUTS=outputs, SPLITS=splits,
        TOKENS=token_tile, GROUP=min(triton.next_power_of_2(slots), (128 if narrow else 64) // rank_tile),
        RANKS=rank_tile, BLOCK=block, num_stages=1, num_warps=4 if token_tile == 16 else 8,
    )  # fmt: skip


def _rank_tile(rank: int) -> int:
    return min(64, max(16, int(triton.next_power_of_2(rank))))


@triton.jit
def _slots_of(adapters: tl.tensor, token: tl.tensor, tokens: int) -> tl.tensor:
    return tl.where(token < tokens, 0, -1) if adapters is None else tl.load(adapters + token, token < tokens, -1)


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    low: tl.tensor, x: tl.tensor, adapters: tl.tensor, down: tl.tensor, tokens: int, x_stride: int, first: int,
    RANK: tl.constexpr, INPUTS: tl.constexpr, LOOKUP: tl.constexpr, SPLITS: tl.constexpr,
    TOKENS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`low[split, token]` is one share of the inputs' product with the token's own `down`."""
    RANK_TILES: tl.constexpr = (RANK + RANKS - 1) // RANKS
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    slot, split = tl.program_id(1) // RANK_TILES, tl.program_id(2)
    mine = _slots_of(adapters, token, tokens) == slot
    await_inputs(PDL)
    if tl.max(mine.to(tl.int32)) == 0:
        return
    r = tl.program_id(1) % RANK_TILES * RANKS + tl.arange(0, RANKS)[None, :]
    rows = down + (slot * RANK + r).to(tl.int64) * INPUTS
    if LOOKUP:
        column = tl.load(x + token, mine, -1) - first
        total = tl.load(rows + column, mine & (column >= 0) & (column < INPUTS) & (r < RANK), 0.0).to(tl.float32)
    else:
        total = tl.zeros((TOKENS, RANKS), tl.float32)
        for start in range(0, INPUTS, SPLITS * BLOCK):
            k = start + split * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(x + token.to(tl.int64) * x_stride + k[None, :], mine & (k[None, :] < INPUTS), 0.0)
            weights = tl.load(rows + k[:, None], (r < RANK) & (k[:, None] < INPUTS), 0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
    tl.store(low + (split * tokens + token) * RANK + r, total, mine & (r < RANK))


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    out: tl.tensor, y: tl.tensor, low: tl.tensor, adapters: tl.tensor, up: tl.tensor, second_up: tl.tensor,
    third_up: tl.tensor, tokens: int,
    SLOTS: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, TOKENS: tl.constexpr, GROUP: tl.constexpr, RANKS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The second and third parts start at the columns `SECOND` and `THIRD`. `GROUP` slots make one product."""
    part, offset, size = tl.program_id(2), 0, SECOND
    if part == 1:
        up, offset, size = second_up, SECOND, THIRD - SECOND
    if part == 2:
        up, offset, size = third_up, THIRD, OUTPUTS - THIRD
    if tl.program_id(1) * BLOCK >= size:
        return
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slots = _slots_of(adapters, token, tokens)
    wide = tl.arange(0, GROUP * RANKS)
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for group in range(0, SLOTS, GROUP):
        slot = group + wide // RANKS
        mine = slots == slot[None, :]
        used = (tl.max(mine.to(tl.int32), 0) > 0) & (slot < SLOTS)
        if tl.max(used.to(tl.int32)) > 0:
            for start in range(0, RANK, RANKS):
                row, r = start + wide % RANKS, start + tl.arange(0, RANKS)[None, :]
                rows = up + (slot * RANK + row).to(tl.int64)[:, None] * size
                weights = tl.load(rows + columns, (used & (row < RANK))[:, None] & (columns < size), 0.0)
                await_inputs(PDL)  # so the first weights arrive while `_shrink` runs
                shrunk = tl.zeros((TOKENS, RANKS), tl.float32)
                for split in tl.static_range(SPLITS):
                    share = low + ((split * tokens + token) * PARTS + part) * RANK
                    shrunk += tl.load(share + r, (slots >= 0) & (r < RANK), 0.0)
                repeated = tl.broadcast_to(shrunk.to(weights.dtype)[:, None, :], (TOKENS, GROUP, RANKS))
                own = tl.where(mine, repeated.reshape(TOKENS, GROUP * RANKS), 0.0).to(weights.dtype)
                total = tl.dot(own, weights, total, input_precision="ieee")
    await_inputs(PDL)
    place, mask = token.to(tl.int64) * OUTPUTS + offset + columns, (token < tokens) & (columns < size)
    total += tl.load(y + place, mask, 0.0).to(tl.float32)
    tl.store(out + place, total.to(out.dtype.element_ty), mask)

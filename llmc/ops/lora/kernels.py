"""The two halves of an adapter. Each skips the slots that none of its tokens uses."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmc.ops import device
from llmc.ops.device import await_inputs
from llmc.ops.lora import SHRINK_SPLITS

_TOKENS = 16


def lora(
    out: Tensor, scratch: Tensor, first: int, y: Tensor, x: Tensor, down: Tensor, up: Tensor,
    adapters: Tensor | None = None,
) -> None:  # fmt: skip
    (tokens, outputs), (slots, rank, inputs) = y.shape, down.shape
    lookup, coarse = x.dtype == torch.int32, device.current().coarse
    # A few tokens alone would leave most of the GPU idle, so the inputs are split among programs.
    splits = 1 if lookup or coarse else SHRINK_SPLITS
    low = device.carve(scratch, 0, torch.float32, splits, tokens, rank)
    tiles, ranks = triton.cdiv(tokens, _TOKENS), min(64, max(16, triton.next_power_of_2(rank)))
    device.run(
        _shrink, (tiles, slots * triton.cdiv(rank, ranks), splits), low, x, down, adapters, tokens, x.stride(0),
        first, RANK=rank, INPUTS=inputs, LOOKUP=lookup, SPLITS=splits, TOKENS=_TOKENS, RANKS=ranks, BLOCK=64,
    )  # fmt: skip
    block = 1024 if coarse else 64
    device.run(
        _expand, (tiles, triton.cdiv(outputs, block)), out, y, low, up, adapters, tokens,
        SLOTS=slots, RANK=rank, OUTPUTS=outputs, SPLITS=splits, TOKENS=_TOKENS, RANKS=ranks, BLOCK=block,
    )  # fmt: skip


@triton.jit
def _slots_of(adapters: tl.tensor, token: tl.tensor, tokens: int) -> tl.tensor:
    return tl.where(token < tokens, 0, -1) if adapters is None else tl.load(adapters + token, token < tokens, -1)


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    low: tl.tensor, x: tl.tensor, down: tl.tensor, adapters: tl.tensor, tokens: int, x_stride: int, first: int,
    RANK: tl.constexpr, INPUTS: tl.constexpr, LOOKUP: tl.constexpr, SPLITS: tl.constexpr,
    TOKENS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    RANK_TILES: tl.constexpr = (RANK + RANKS - 1) // RANKS
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    slot, split = tl.program_id(1) // RANK_TILES, tl.program_id(2)
    mine = _slots_of(adapters, token, tokens) == slot
    if tl.max(mine.to(tl.int32)) == 0:
        return
    r = tl.program_id(1) % RANK_TILES * RANKS + tl.arange(0, RANKS)[None, :]
    rows = down + (slot * RANK + r).to(tl.int64) * INPUTS
    if LOOKUP:
        column = tl.load(x + token, mine, -1) - first
        total = tl.load(rows + column, mine & (column >= 0) & (column < INPUTS) & (r < RANK), 0.0).to(tl.float32)
    else:
        total = tl.zeros((TOKENS, RANKS), tl.float32)
        for start in range(split * BLOCK, INPUTS, SPLITS * BLOCK):
            k = start + tl.arange(0, BLOCK)
            values = tl.load(x + token.to(tl.int64) * x_stride + k[None, :], mine & (k[None, :] < INPUTS), 0.0)
            weights = tl.load(rows + k[:, None], (r < RANK) & (k[:, None] < INPUTS), 0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
    tl.store(low + (split * tokens + token) * RANK + r, total, mine & (r < RANK))


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    out: tl.tensor, y: tl.tensor, low: tl.tensor, up: tl.tensor, adapters: tl.tensor, tokens: int,
    SLOTS: tl.constexpr, RANK: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr,
    TOKENS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slots = _slots_of(adapters, token, tokens)
    place, mask = token.to(tl.int64) * OUTPUTS + columns, (token < tokens) & (columns < OUTPUTS)
    total = tl.load(y + place, mask, 0.0).to(tl.float32)
    for start in range(0, RANK, RANKS):
        r = start + tl.arange(0, RANKS)
        shrunk = tl.zeros((TOKENS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            place_low = (split * tokens + token) * RANK + r[None, :]
            shrunk += tl.load(low + place_low, (slots >= 0) & (r[None, :] < RANK), 0.0)
        for slot in range(SLOTS):
            if tl.max((slots == slot).to(tl.int32)) > 0:
                rows = up + (slot * RANK + r[:, None]).to(tl.int64) * OUTPUTS
                weights = tl.load(rows + columns, (r[:, None] < RANK) & (columns < OUTPUTS), 0.0)
                mine = tl.where(slots == slot, shrunk, 0.0).to(weights.dtype)
                total = tl.dot(mine, weights, total, input_precision="ieee")
    tl.store(out + place, total.to(out.dtype.element_ty), mask)

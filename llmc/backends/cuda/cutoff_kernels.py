"""Top-k, top-p and min-p without a sort: each row's peak, and the widest gap below it that a token may have.

Non-negative floats order as their bits do, so each pass over a row fixes four more bits of that gap.
`find_cutoffs` makes all passes in one program. The kernels after it spread a row over many, a launch a pass.
"""

from __future__ import annotations

import triton
import triton.language as tl

from llmc.backends.cuda.sampling_kernels import (
    INFINITY,
    MIN_P,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    WORDS,
    load_logits,
    read_float,
)
from llmc.ops.device import await_inputs

PASSES = tl.constexpr(7)


@triton.jit
def _tally(gap: tl.tensor, amount: tl.tensor, found: int, number: int) -> tl.tensor:
    """For each value of the digit that pass `number` fixes, the amount that lies within that gap."""
    shift = 27 - 4 * number
    bounds = (found | (tl.arange(0, 16) << shift) | ((1 << shift) - 1))[:, None]
    return tl.sum(tl.where(gap.to(tl.int32, bitcast=True) <= bounds, amount, 0.0), 1)


@triton.jit
def _with_digit(found: int, within: tl.tensor, target: float, number: int) -> tl.tensor:
    return found | tl.min(tl.where(within >= target, tl.arange(0, 16), 15)) << (27 - 4 * number)


@triton.jit
def _as_gap(found: tl.tensor) -> tl.tensor:
    return tl.minimum(found | 7, 0x7F7FFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _narrowest_gap(
    logits: tl.tensor, peak: float, temperature: float, target: float,
    BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The least distance from the peak that holds `target` tokens, or that much mass."""
    found = 0
    for number in range(PASSES):
        within = tl.zeros((16,), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            gap = peak - load_logits(logits, start, VOCAB, BLOCK)[None, :]
            within += _tally(gap, tl.exp(-gap / temperature) if BY_MASS else 1.0, found, number)
        found = _with_digit(found, within, target, number)
    return _as_gap(found)


@triton.jit
def find_cutoffs(
    cutoffs: tl.tensor, logits: tl.tensor, settings: tl.tensor, stride: int,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's peak, and how far below it top-k, then top-p, and min-p let a logit be."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits, settings = logits + row * stride, settings + row * WORDS
    temperature, top_k = read_float(settings, TEMPERATURE), tl.load(settings + TOP_K)
    top_p, min_p = read_float(settings, TOP_P), read_float(settings, MIN_P)
    peak, limit = tl.zeros((), tl.float32), tl.full((), INFINITY, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            peaks = tl.maximum(peaks, load_logits(logits, start, VOCAB, BLOCK))
        peak = tl.max(peaks)
        if top_k > 0:
            limit = _narrowest_gap(logits, peak, temperature, top_k.to(tl.float32), False, VOCAB, BLOCK)
        if top_p < 1:
            masses = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, VOCAB, BLOCK):
                gap = peak - load_logits(logits, start, VOCAB, BLOCK)
                masses += tl.where(gap <= limit, tl.exp(-gap / temperature), 0.0)
            target = top_p * tl.sum(masses)
            limit = tl.minimum(limit, _narrowest_gap(logits, peak, temperature, target, True, VOCAB, BLOCK))
        if min_p > 0:
            limit = tl.minimum(limit, -temperature * tl.log(min_p))
    tl.store(cutoffs + 2 * row, peak)
    tl.store(cutoffs + 2 * row + 1, limit)


@triton.jit
def find_peaks(
    peaks: tl.tensor, logits: tl.tensor, stride: int,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    peak = tl.max(load_logits(logits + row * stride, part * BLOCK, VOCAB, BLOCK))
    tl.store(peaks + row * tl.num_programs(1) + part, peak)


@triton.jit
def _peak(peaks: tl.tensor, row: int, PARTS: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, WIDE)
    return tl.max(tl.load(peaks + row * PARTS + part, part < PARTS, -INFINITY))


@triton.jit
def _searches(settings: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    asked = read_float(settings, TOP_P) < 1 if BY_MASS else tl.load(settings + TOP_K) > 0
    return asked & (read_float(settings, TEMPERATURE) > 0)


@triton.jit
def _found_by(
    number: int, tallies: tl.tensor, found: tl.tensor, settings: tl.tensor,
    BY_MASS: tl.constexpr, PARTS: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row's bits once pass `number` has ended, from what its parts tallied and the bits it began with."""
    part = tl.arange(0, WIDE)[:, None]
    if BY_MASS:  # the last digit of the first pass holds everything
        target = read_float(settings, TOP_P) * tl.sum(tl.load(tallies + part * 16 + 15, part < PARTS, 0.0))
    else:
        target = tl.load(settings + TOP_K).to(tl.float32)
    place = (number * PARTS + part) * 16 + tl.arange(0, 16)[None, :]
    within = tl.sum(tl.load(tallies + place, part < PARTS, 0.0), 0)
    return _with_digit(tl.load(found + number), within, target, number)


@triton.jit(do_not_specialize=["number"])
def tally_part(
    cutoffs: tl.tensor, tallies: tl.tensor, found: tl.tensor, peaks: tl.tensor, settings: tl.tensor,
    logits: tl.tensor, stride: int, number: int,
    BY_MASS: tl.constexpr, PARTS: tl.constexpr, WIDE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over a part of a row. `tallies` is `[rows, PASSES, PARTS, 16]`, `found` `[rows, PASSES]`."""
    await_inputs(PDL)
    row, part = tl.program_id(0), tl.program_id(1)
    settings += row * WORDS
    tallies += row * PASSES * PARTS * 16
    found += row * PASSES
    if _searches(settings, BY_MASS):
        bits = 0
        if number > 0:
            bits = _found_by(number - 1, tallies, found, settings, BY_MASS, PARTS, WIDE)
        tl.store(found + number, bits, part == 0)
        logit = load_logits(logits + row.to(tl.int64) * stride, part * BLOCK, VOCAB, BLOCK)
        gap = _peak(peaks, row, PARTS, WIDE) - logit[None, :]
        if BY_MASS:  # of the tokens that top-k kept
            mass = tl.exp(-gap / read_float(settings, TEMPERATURE))
            amount = tl.where(gap <= tl.load(cutoffs + 2 * row + 1), mass, 0.0)
        else:
            amount = 1.0
        own = tallies + (number * PARTS + part) * 16
        tl.store(own + tl.arange(0, 16), _tally(gap, amount, bits, number))


@triton.jit
def end_search(
    cutoffs: tl.tensor, tallies: tl.tensor, found: tl.tensor, peaks: tl.tensor, settings: tl.tensor,
    BY_MASS: tl.constexpr, PARTS: tl.constexpr, WIDE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The search by count ends first, and the one by mass narrows what it found."""
    await_inputs(PDL)
    row = tl.program_id(0)
    settings += row * WORDS
    limit = tl.full((), INFINITY, tl.float32)
    if _searches(settings, BY_MASS):
        tallies += row * PASSES * PARTS * 16
        limit = _as_gap(
            _found_by(PASSES - 1, tallies, found + row * PASSES, settings, BY_MASS, PARTS, WIDE)
        )
    temperature, min_p = read_float(settings, TEMPERATURE), read_float(settings, MIN_P)
    if BY_MASS:
        limit = tl.minimum(limit, tl.load(cutoffs + 2 * row + 1))
        if min_p > 0:
            limit = tl.minimum(limit, -temperature * tl.log(min_p))
        # As `find_cutoffs` has it, so that a row's scores round alike whichever of the two runs.
        filters = _searches(settings, False) | _searches(settings, True) | (min_p > 0)
        tl.store(cutoffs + 2 * row, tl.where(filters, _peak(peaks, row, PARTS, WIDE), 0.0))
        tl.debug_barrier()  # every thread has read the limit that is replaced
    tl.store(cutoffs + 2 * row + 1, limit)

"""Sampling on the device, without a sort: find each row's cut-off, then the best logit plus Gumbel noise.

`settings` is format.batch.SAMPLING, seen as eight int32 words a row.
"""

from __future__ import annotations

import triton
import triton.language as tl

from llmc.ops.device import await_inputs

SEED, POSITION, TOP_K, TEMPERATURE, TOP_P, MIN_P, WORDS = (tl.constexpr(word) for word in (0, 2, 3, 4, 5, 6, 8))
INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["count"])
def feed_back(
    token_ids: tl.tensor, feedback: tl.tensor, sampled: tl.tensor, count: int, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Fill in the tokens that the last step sampled and the host has not seen yet."""
    await_inputs(PDL)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(feedback + token, token < count, -1)
    tl.store(token_ids + token, tl.load(sampled + row, row >= 0, 0), row >= 0)


@triton.jit
def _number(settings: tl.tensor, word: tl.constexpr) -> tl.tensor:
    return tl.load(settings + word).to(tl.float32, bitcast=True)


@triton.jit
def _load_logits(logits: tl.tensor, start: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, BLOCK)
    return tl.load(logits + token, token < VOCAB, -INFINITY).to(tl.float32)


@triton.jit
def _narrowest_gap(
    logits: tl.tensor, peak: float, temperature: float, target: float,
    BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The least distance from the peak that holds `target` tokens, or that much mass.

    Non-negative floats order as their bits do, so each pass over the row fixes four more of them.
    """
    digits, found = tl.arange(0, 16), 0
    for step in range(7):
        shift = 27 - 4 * step
        bounds = (found | (digits << shift) | ((1 << shift) - 1))[:, None]
        within = tl.zeros((16,), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            gap = peak - _load_logits(logits, start, VOCAB, BLOCK)[None, :]
            amount = tl.exp(-gap / temperature) if BY_MASS else 1.0
            within += tl.sum(tl.where(gap.to(tl.int32, bitcast=True) <= bounds, amount, 0.0), 1)
        found |= tl.min(tl.where(within >= target, digits, 15)) << shift
    return tl.minimum(found | 7, 0x7F7FFFFF).to(tl.float32, bitcast=True)


@triton.jit
def find_cutoffs(
    cutoffs: tl.tensor, logits: tl.tensor, settings: tl.tensor, stride: int,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's peak, and how far below it top-k, then top-p, and min-p let a logit be."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits, settings = logits + row * stride, settings + row * WORDS
    temperature, top_k = _number(settings, TEMPERATURE), tl.load(settings + TOP_K)
    top_p, min_p = _number(settings, TOP_P), _number(settings, MIN_P)
    peak, limit = tl.zeros((), tl.float32), tl.full((), INFINITY, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            peaks = tl.maximum(peaks, _load_logits(logits, start, VOCAB, BLOCK))
        peak = tl.max(peaks)
        if top_k > 0:
            limit = _narrowest_gap(logits, peak, temperature, top_k.to(tl.float32), False, VOCAB, BLOCK)
        if top_p < 1:
            masses = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, VOCAB, BLOCK):
                gap = peak - _load_logits(logits, start, VOCAB, BLOCK)
                masses += tl.where(gap <= limit, tl.exp(-gap / temperature), 0.0)
            nucleus = _narrowest_gap(logits, peak, temperature, top_p * tl.sum(masses), True, VOCAB, BLOCK)
            limit = tl.minimum(limit, nucleus)
        if min_p > 0:
            limit = tl.minimum(limit, -temperature * tl.log(min_p))
    tl.store(cutoffs + 2 * row, peak)
    tl.store(cutoffs + 2 * row + 1, limit)


@triton.jit
def find_candidates(
    scores: tl.tensor, candidates: tl.tensor, logits: tl.tensor, settings: tl.tensor, cutoffs: tl.tensor,
    stride: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The best token of each part of each row. A NaN scores infinity, so that `choose` sees it."""
    await_inputs(PDL)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    settings += row * WORDS
    logit = _load_logits(logits + row * stride, part * BLOCK, VOCAB, BLOCK)
    score, temperature = logit, _number(settings, TEMPERATURE)
    if temperature > 0:
        seed = tl.load((settings + SEED).to(tl.pointer_type(tl.int64)))
        token = (part * BLOCK + tl.arange(0, BLOCK)).to(tl.uint32)
        zeros = token * 0
        bits, _, _, _ = tl.philox(seed, token, zeros + tl.load(settings + POSITION).to(tl.uint32), zeros, zeros)
        # Rare tokens win when `uniform` is tiny, which is where a float has digits to spare.
        uniform = tl.minimum((bits.to(tl.uint32).to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
        wait = tl.where(uniform < 1e-3, uniform + 0.5 * uniform * uniform, -tl.log(1.0 - uniform))
        gap = tl.load(cutoffs + 2 * row) - logit
        score = tl.where(gap <= tl.load(cutoffs + 2 * row + 1), -gap / temperature - tl.log(wait), -INFINITY)
    score = tl.where(logit < INFINITY, score, INFINITY)
    place = row * tl.num_programs(1) + part
    tl.store(scores + place, tl.max(score))
    tl.store(candidates + place, part * BLOCK + tl.argmax(score, 0))


@triton.jit
def choose(
    sampled: tl.tensor, scores: tl.tensor, candidates: tl.tensor,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row, part = tl.program_id(0), tl.arange(0, BLOCK)
    score = tl.load(scores + row * PARTS + part, part < PARTS, -INFINITY)
    token = tl.load(candidates + row * PARTS + tl.argmax(score, 0))
    tl.store(sampled + row, tl.where(tl.abs(tl.max(score)) < INFINITY, token, -1))

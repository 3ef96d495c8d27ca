"""Sampling on the host. The best of the logits plus Gumbel noise is a draw from their softmax."""

import math

import numpy as np

from llmc.format.batch import NOT_FINITE, REJECTED, Batch, StepOutput, TokenMasks
from llmc.weights.recipes import Array

# What each byte of a mask adds to the logits of its eight tokens.
_BYTE_OFFSETS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32(0), np.float32(-np.inf))


def sample(logits: Array, batch: Batch, masks: TokenMasks | None = None) -> StepOutput:
    """`logits` is float32, and starts with a row for each row of `batch.sampling`."""
    sampling, logits = batch.sampling, logits[: len(batch.sampling)]
    edited = _edited(logits, batch, masks)
    best = edited.argmax(axis=1)  # NaN wins, so one look at the winner tells whether a row is sound
    output, missed = StepOutput(), False
    columns = best, sampling["temperature"], sampling["top_logprobs"], batch.given_tokens, batch.drafts
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for row, (token, temperature, top, given, draft) in enumerate(rows):
        if missed:
            token = REJECTED
        elif not math.isfinite(edited[row, token]):
            token = NOT_FINITE
        elif given >= 0:
            token = given
        elif temperature > 0:
            token = _draw(edited[row], sampling[row])
        if top >= 0 and token >= 0:
            output.logprobs[row] = _logprobs(logits[row], token, top)
        output.tokens.append(token)
        missed = draft >= 0 and token != draft
    return output


def _edited(logits: Array, batch: Batch, masks: TokenMasks | None) -> Array:
    """In place, unless the step also reports the logits as they were."""
    edits = batch.edits
    if not len(edits) and masks is None:
        return logits
    reported = batch.keep_logits or batch.sampling["top_logprobs"].max() >= 0
    edited = logits.copy() if reported else logits
    if len(edits):
        place, repetition = (edits["row"], edits["token"]), edits["repetition"]
        values = edited[place]
        edited[place] = np.where(values > 0, values / repetition, values * repetition) + edits["offset"]
    if masks is not None:
        for row, bits in zip(masks.rows, masks.bits.view(np.uint8), strict=True):
            edited[row] += _BYTE_OFFSETS.take(bits, axis=0).ravel()[: logits.shape[1]]
    return edited


def _draw(logits: Array, settings: np.void) -> int:
    scores = (logits - logits.max()) / settings["temperature"]
    floor = np.log(settings["min_p"]) if settings["min_p"] > 0 else -np.inf
    top_k, top_p, kept = int(settings["top_k"]), settings["top_p"], scores
    if 0 < top_k < len(scores):
        floor = max(floor, kth := np.partition(scores, -top_k)[-top_k])
        kept = scores[scores >= kth]
    if top_p < 1:
        masses = np.exp(kept)
        total = masses.sum(dtype=np.float64)
        # Tokens this unlikely cannot fill what lies outside the nucleus, so only the rest are sorted.
        likely = -np.sort(-kept[masses >= (1 - top_p) * total / len(kept) / 2])
        needed = np.searchsorted(np.cumsum(np.exp(likely), dtype=np.float64), top_p * total)
        floor = max(floor, likely[min(needed, len(likely) - 1)])
    stream = np.random.Generator(np.random.PCG64([int(settings["seed"]), int(settings["position"])]))
    uniform = stream.random(len(scores))  # for every token, so that its noise is the same under any filter
    # Logarithms are slow, so they are spared the tokens that no noise here could lift above the likeliest.
    likeliest, luckiest = _noise(uniform[[scores.argmax(), uniform.argmax()]])
    rivals = np.flatnonzero(scores >= max(floor, np.float32(likeliest - luckiest - 0.01)))
    return int(rivals[np.argmax(scores[rivals] + _noise(uniform[rivals]))])


def _noise(uniform: Array) -> Array:
    noise: Array = -np.log(-np.log(np.maximum(uniform, 1e-300)))
    return noise


def _logprobs(logits: Array, chosen: int, count: int) -> dict[int, float]:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = np.argpartition(-shifted, count - 1)[:count] if count else np.zeros(0, int)
    return {token: float(shifted[token]) for token in [chosen, *best[np.argsort(-shifted[best])].tolist()]}

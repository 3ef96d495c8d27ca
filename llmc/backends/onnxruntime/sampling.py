"""Sampling on the host. The best of the logits plus Gumbel noise is a draw from their softmax."""

import math

import numpy as np

from llmc.format.batch import StepOutput
from llmc.weights.recipes import Array


def sample(logits: Array, sampling: Array, edits: Array) -> StepOutput:
    """`logits` is float32, with a row for each row of `sampling`."""
    edited = logits.copy() if len(edits) else logits
    if len(edits):
        place = edits["row"], edits["token"]
        values = edited[place]
        edited[place] = (
            np.where(values > 0, values / edits["repetition"], values * edits["repetition"]) + edits["offset"]
        )
    tokens = edited.argmax(axis=1)  # NaN wins, so one look at the winner tells whether a row is sound
    output = StepOutput(tokens.tolist())
    for row, (temperature, count) in enumerate(zip(sampling["temperature"], sampling["top_logprobs"], strict=True)):
        if not math.isfinite(edited[row, output.tokens[row]]):
            output.tokens[row] = -1
            continue
        if temperature > 0:
            output.tokens[row] = _draw(edited[row], sampling[row])
        if count >= 0:
            output.logprobs[row] = _logprobs(logits[row], output.tokens[row], int(count))
    return output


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
        # Tokens this unlikely cannot together fill what lies outside the nucleus, so only the rest are sorted.
        likely = -np.sort(-kept[masses >= (1 - top_p) * total / len(kept) / 2])
        needed = np.searchsorted(np.cumsum(np.exp(likely), dtype=np.float64), top_p * total)
        floor = max(floor, likely[min(needed, len(likely) - 1)])
    stream = np.random.Generator(np.random.PCG64([int(settings["seed"]), int(settings["position"])]))
    uniform = stream.random(len(scores))  # one for every token, so that a token's noise is the same under any filter
    allowed = np.flatnonzero(scores >= floor)
    return int(allowed[np.argmax(scores[allowed] - np.log(-np.log(np.maximum(uniform[allowed], 1e-300))))])


def _logprobs(logits: Array, chosen: int, count: int) -> dict[int, float]:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = np.argpartition(-shifted, count - 1)[:count] if count else np.zeros(0, int)
    return {token: float(shifted[token]) for token in [chosen, *best[np.argsort(-shifted[best])].tolist()]}

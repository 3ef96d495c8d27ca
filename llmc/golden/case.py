"""One prompt of a golden, with what the reference computed for it."""

from dataclasses import dataclass

import numpy as np

from llmc.format.options import POOLINGS
from llmc.golden.sketch import sketch, top_logprobs, top_tokens
from llmc.weights.recipes import Array


@dataclass(frozen=True)
class Outputs:
    """What a model computed for one prompt, in full. A head that it lacks has no rows."""

    continuation: list[int]  # its greedy tokens
    taps: Array  # [1 + layers, kept positions, hidden]
    hidden: Array  # [prompt tokens, hidden], after the final norm
    logits: Array  # [continuation, vocabulary]
    scores: Array  # [labels]

    @property
    def finite(self) -> bool:
        return all(np.isfinite(part).all() for part in (self.taps, self.hidden, self.logits, self.scores))


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    continuation: list[int]
    positions: list[int]  # in the prompt and its continuation, where `taps` are kept
    taps: Array  # sketches: [1 + layers, positions]
    hidden: Array  # sketches at the positions within the prompt
    embeddings: Array  # sketches, one for each of POOLINGS
    logits: Array  # sketches, one for each token of the continuation
    top_tokens: Array
    top_logprobs: Array
    scores: Array

    @staticmethod
    def of(prompt: list[int], positions: list[int], outputs: Outputs) -> "Case":
        hidden = outputs.hidden
        pooled = {"last": hidden[-1], "mean": hidden.mean(axis=0, dtype=np.float64), "first": hidden[0]}
        embeddings = np.stack([pooled[name] / max(float(np.linalg.norm(pooled[name])), 1e-12) for name in POOLINGS])
        best = top_tokens(outputs.logits)
        return Case(
            prompt,
            outputs.continuation,
            positions,
            taps=sketch(outputs.taps),
            hidden=sketch(hidden[[position for position in positions if position < len(prompt)]]),
            embeddings=sketch(embeddings),
            logits=sketch(outputs.logits),
            top_tokens=best,
            top_logprobs=top_logprobs(outputs.logits, best).astype(np.float32),
            scores=outputs.scores,
        )

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.continuation)

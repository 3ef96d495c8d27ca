"""The changes that a request makes to logits before a token is drawn: penalties, biases and bans."""

from collections.abc import Collection

import numpy as np

from llmc.format.batch import EDIT
from llmc.runtime.sampling import SamplingParams
from llmc.weights.recipes import Array

_NO_TOKENS = np.zeros(0, np.int64)


class LogitEdits:
    """Repetition counts the prompt too; presence and frequency do not. `ends` are banned until `min_tokens`."""

    def __init__(self, params: SamplingParams, prompt: list[int], ends: Collection[int]) -> None:
        self._params = params
        self._in_prompt = np.unique(prompt) if params.repetition_penalty != 1 else _NO_TOKENS
        self._in_prompt = self._in_prompt[self._in_prompt >= 0]  # input embeddings are negative
        self._ends = np.fromiter(ends, np.int64) if params.min_tokens else _NO_TOKENS
        self._biased = np.fromiter(params.logit_bias or (), np.int64)
        self._biases = np.fromiter((params.logit_bias or {}).values(), np.float32)

    def apply_after(self, count: int) -> bool:
        """Whether there are any, once this many tokens have been generated."""
        return self._params.penalises or count < self._params.min_tokens or len(self._biased) > 0

    def after(self, generated: list[int]) -> Array:
        params = self._params
        seen, times = np.unique(np.array(generated if params.penalises else [], np.int64), return_counts=True)
        banned = self._ends if len(generated) < params.min_tokens else _NO_TOKENS
        tokens = np.unique(np.concatenate([self._in_prompt, seen, self._biased, banned]))
        edits = np.zeros(len(tokens), EDIT)
        edits["token"], edits["repetition"] = tokens, 1
        for repeated in (self._in_prompt, seen):
            edits["repetition"][tokens.searchsorted(repeated)] = params.repetition_penalty
        penalties = params.presence_penalty + params.frequency_penalty * times.astype(np.float32)
        edits["offset"][tokens.searchsorted(seen)] = -penalties
        edits["offset"][tokens.searchsorted(self._biased)] += self._biases
        edits["offset"][tokens.searchsorted(banned)] = -np.inf
        return edits

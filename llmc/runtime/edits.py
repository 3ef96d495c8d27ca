"""The changes that a request makes to logits before a token is drawn: penalties and biases."""

import numpy as np

from llmc.format.batch import EDIT
from llmc.runtime.sampling import SamplingParams
from llmc.weights.recipes import Array

_NO_TOKENS = np.zeros(0, np.int64)


class LogitEdits:
    """Repetition counts the prompt too; presence and frequency do not."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        self._params = params
        self._in_prompt = np.unique(prompt) if params.repetition_penalty != 1 else _NO_TOKENS
        self._in_prompt = self._in_prompt[self._in_prompt >= 0]  # input embeddings are negative
        self._biased = np.fromiter(params.logit_bias or (), np.int64)
        self._biases = np.fromiter((params.logit_bias or {}).values(), np.float32)

    def after(self, generated: list[int]) -> Array:
        params = self._params
        seen, times = np.unique(
            np.array(generated if params.penalises else [], np.int64), return_counts=True
        )
        tokens = np.unique(np.concatenate([self._in_prompt, seen, self._biased]))
        edits = np.zeros(len(tokens), EDIT)
        edits["token"], edits["repetition"] = tokens, 1
        for repeated in (self._in_prompt, seen):
            edits["repetition"][tokens.searchsorted(repeated)] = params.repetition_penalty
        penalties = params.presence_penalty + params.frequency_penalty * times.astype(np.float32)
        edits["offset"][tokens.searchsorted(seen)] = -penalties
        edits["offset"][tokens.searchsorted(self._biased)] += self._biases
        return edits

"""The parameters of a generation request, checked, and what they ask of each step."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.random import SeedSequence  # now, since a lazy import in a request can swallow a Ctrl-C

from llmc.base.checks import check_count, check_number
from llmc.base.errors import LlmcError, brief
from llmc.format.batch import EDIT, SAMPLING
from llmc.weights.recipes import Array

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 100


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = 256  # None runs to the end of the context
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    adapter: str | None = None
    truncate: bool = False

    @staticmethod
    def read(given: Mapping[str, Any]) -> SamplingParams:
        known = [field.name for field in fields(SamplingParams)]
        for name in given:
            if name not in known:
                raise LlmcError(f"Unknown parameter {brief(name)}. The parameters are: {', '.join(known)}.")
        values = {name: value for name, value in given.items() if value is not None or name == "max_tokens"}
        if isinstance(values.get("stop"), str):
            values["stop"] = [values["stop"]]
        return SamplingParams(**values)

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens, 1, 1 << 31, optional=True)
        check_count("min_tokens", self.min_tokens, 0, self.max_tokens or 1 << 31)
        check_count("top_k", self.top_k, -1, (1 << 31) - 1)
        check_count("seed", self.seed, -(1 << 63), (1 << 64) - 1, optional=True)
        check_count("n", self.n, 1, 1024)
        check_count("logprobs", self.logprobs, 0, MAX_LOGPROBS, optional=True)
        check_number("temperature", self.temperature, 0, 1e6)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        for name in ("ignore_eos", "truncate"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise LlmcError(f"`{name}` must be true or false, not {brief(getattr(self, name))}.")
        if not isinstance(self.stop_token_ids, list | tuple):
            raise LlmcError(f"`stop_token_ids` must be a list of token ids, not {brief(self.stop_token_ids)}.")
        if not (
            isinstance(self.stop, list | tuple)
            and len(self.stop) <= MAX_STOP_STRINGS
            and all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop)
        ):
            raise LlmcError(
                f"`stop` must be up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters, "
                f"not {brief(self.stop)}."
            )

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    def settings_row(self, sample: int, vocabulary: int) -> bytes:
        """One sample's row of `SAMPLING`, whose position each step fills in."""
        entropy = secrets.randbits(64) if self.seed is None else int(self.seed) % (1 << 64)
        seed = int(SeedSequence(entropy, spawn_key=[sample]).generate_state(1, np.uint64)[0]) >> 1
        temperature = self.temperature if self.temperature >= 1e-5 else 0
        top_k = self.top_k if 0 < self.top_k < vocabulary else 0
        logprobs = -1 if self.logprobs is None else min(self.logprobs, vocabulary)
        row = seed, 0, top_k, temperature, max(self.top_p, 1e-30), self.min_p, logprobs
        return np.array(row, SAMPLING).tobytes()


class Penalties:
    """The logit edits of one sample. Repetition counts the prompt too; presence and frequency do not."""

    def __init__(self, params: SamplingParams, prompt: Iterable[int]) -> None:
        self._params = params
        self._counts: Counter[int] = Counter()
        if params.repetition_penalty != 1:
            self._counts.update(dict.fromkeys((token for token in prompt if token >= 0), 0))

    def count(self, token: int) -> None:
        if self._params.penalises:
            self._counts[token] += 1

    def edits(self, banned: Iterable[int]) -> Array:
        params, counts = self._params, {**self._counts, **dict.fromkeys(banned, -1)}
        times = np.fromiter(counts.values(), np.float32, len(counts))
        edits = np.zeros(len(counts), EDIT)
        edits["token"] = np.fromiter(counts, np.int32, len(counts))
        edits["repetition"] = params.repetition_penalty
        penalty = params.presence_penalty * (times > 0) + params.frequency_penalty * times
        edits["offset"] = np.where(times < 0, -np.inf, -penalty)
        return edits

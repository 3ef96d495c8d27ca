"""Requests as the step loop sees them: sequences that know what to do with their results."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError
from llmc.format.manifest import Manifest
from llmc.runtime.completion import Completion
from llmc.runtime.sampling import Penalties, SamplingParams
from llmc.runtime.scheduler import Sequence
from llmc.text.prompts import Prompt
from llmc.text.stream import TextStream
from llmc.weights.recipes import Array


@dataclass(eq=False)
class LoadedAdapter:
    name: str
    slot: int
    salt: bytes  # new at every load, so that no cached prefix outlives the weights that made it
    loaded: bool = True


@dataclass
class Rows:
    """What one step computed for positions `start` to `stop` of one job."""

    start: int
    stop: int
    logits: Array | None = None
    hidden: Array | None = None
    scores: Array | None = None
    taps: Array | None = None


class Job(Sequence):
    """Its methods run on the loop's thread. It ends with one result or one `on_error`, unless cancelled."""

    settings = b""  # its row of SAMPLING, if it samples
    has_edits = False
    reads_rows = False  # whether `on_rows` is called, and a sampled row's logits are kept for it
    hidden_span = range(0)
    sums_hidden = False
    asked = 0  # positions whose wanted rows steps have been asked for
    sampled_row = -1  # in the last step that sampled for it
    finished = False

    def __init__(self, prompt: Prompt, new_tokens: int, adapter: LoadedAdapter | None = None) -> None:
        length = len(prompt.tokens) + new_tokens
        super().__init__(list(prompt.tokens), length, reusable=length, salt=adapter.salt if adapter else b"")
        self.embeds, self.prompt_length = prompt.embeds, len(prompt.tokens)
        self.adapter, self.slot = adapter, adapter.slot if adapter else -1

    def edits(self) -> Array:
        raise NotImplementedError

    def on_token(self, token: int, logprobs: dict[int, float] | None) -> bool:
        """Append a token to `tokens`, and say whether the job is done. The token is -1 after a NaN."""
        raise NotImplementedError

    def on_rows(self, rows: Rows) -> bool:
        """Say whether the job is done. Wanted rows come once each and in order, also across a preemption."""
        raise NotImplementedError

    def on_error(self, error: Exception) -> None:
        raise NotImplementedError


def settle(futures: list[Future[Any]]) -> Callable[[Any], None]:
    """A `deliver` function that resolves one future for each sample of a request. An error fails all that wait."""

    def deliver(result: Any) -> None:
        if not isinstance(result, Exception):
            futures[result.index if isinstance(result, Completion) else 0].set_result(result)
            return
        for future in futures:
            if not future.done():
                future.set_exception(result)

    return deliver


def not_finite(manifest: Manifest) -> LlmcError:
    if manifest.dtype == "float16":
        return LlmcError("The model's output holds NaN or infinity: float16 overflowed. Build with --dtype bfloat16.")
    return LlmcError("The model's output holds NaN or infinity. `llmc golden check` can name the layer at fault.")


class Generation(Job):
    """One sample. `deliver` gets a delta for every token if it streams, and else one whole Completion."""

    def __init__(
        self,
        prompt: Prompt,
        new_tokens: int,
        adapter: LoadedAdapter | None,
        params: SamplingParams,
        index: int,
        manifest: Manifest,
        text: TextStream | None,
        streams: bool,
        deliver: Callable[[Completion | Exception], None],
    ) -> None:
        super().__init__(prompt, new_tokens, adapter)
        self._params, self._index, self._manifest = params, index, manifest
        self._text, self._streams, self._deliver = text, streams, deliver
        ends = [*params.stop_token_ids, *(() if params.ignore_eos else manifest.eos_token_ids)]
        self._ends = {int(token) for token in ends if token < manifest.vocab_size}
        self._penalties = Penalties(params, prompt.tokens)
        self._pieces: list[str] = []
        self._logprobs: list[dict[int, float]] = []
        self._delivered = self.prompt_length
        self.settings = params.settings_row(index, manifest.vocab_size)
        self.has_edits = params.penalises or params.min_tokens > 0
        self.runs_ahead = not self.has_edits

    def edits(self) -> Array:
        too_soon = len(self.tokens) - self.prompt_length < self._params.min_tokens
        return self._penalties.edits(self._ends if too_soon else ())

    def on_token(self, token: int, logprobs: dict[int, float] | None) -> bool:
        if token < 0:
            raise not_finite(self._manifest)
        self.tokens.append(token)
        count, text = len(self.tokens) - self.prompt_length, self._text
        if self.has_edits:
            self._penalties.count(token)
            self.has_edits = self._params.penalises or count < self._params.min_tokens
            self.runs_ahead = not self.has_edits
        if logprobs is not None:
            self._logprobs.append(logprobs)
        stopped = token in self._ends
        if text and not stopped:
            self._pieces.append(text.push(token, count > self._params.min_tokens))
            stopped = text.stopped
        reason = "stop" if stopped else "length" if len(self.tokens) == self.max_length else None
        if reason and text:
            self._pieces.append(text.finish())
        if reason or self._streams:
            self._flush(reason)
        return reason is not None

    def _flush(self, reason: str | None) -> None:
        logprobs = None if self._params.logprobs is None else self._logprobs
        delta = Completion("".join(self._pieces), self.tokens[self._delivered :], reason, logprobs, self._index)
        self._pieces, self._logprobs, self._delivered = [], [], len(self.tokens)
        self._deliver(delta)

    def on_error(self, error: Exception) -> None:
        self._deliver(error)


class Readout(Job):
    """One pass over a prompt for `logits`, `hidden`, `embed` or `classify`, wanting the positions in `span`."""

    reads_rows = True

    def __init__(
        self,
        prompt: Prompt,
        adapter: LoadedAdapter | None,
        head: str,
        span: range,
        manifest: Manifest,
        deliver: Callable[[Array | Exception], None],
    ) -> None:
        super().__init__(prompt, 0, adapter)
        self._head, self._span, self._manifest, self._deliver = head, span, manifest, deliver
        self._parts: list[Array] = []
        self.wants_all_logits, self.sums_hidden = head == "logits", head == "embed"
        self.hidden_span = range(0) if self.wants_all_logits else span
        self.reusable = span.start
        if not manifest.causal:
            self.salt = None

    def on_rows(self, rows: Rows) -> bool:
        part = {"logits": rows.logits, "classify": rows.scores}.get(self._head, rows.hidden)
        if part is not None:
            self._parts.append(part.copy())
        if rows.stop < self._span.stop:
            return False
        result = np.concatenate(self._parts)
        if not np.isfinite(result).all():
            raise not_finite(self._manifest)
        if self._head == "embed":
            total = result.sum(axis=0, dtype=np.float64)
            result = (total / max(float(np.linalg.norm(total)), 1e-12)).astype(np.float32)
        self._deliver(result[0] if self._head == "classify" else result)
        return True

    def on_error(self, error: Exception) -> None:
        self._deliver(error)

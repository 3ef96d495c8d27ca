"""A generation request, under the contract of Triton's vLLM backend."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError, brief
from llmc.base.files import parse_json
from llmc.runtime.completion import Completion
from llmc.runtime.runtime import Runtime
from llmc.runtime.sampling import SamplingParams
from llmc.serving.metrics import Observe, TokenClock
from llmc.serving.triton.contract import OPTIONAL_OUTPUTS
from llmc.serving.triton.inputs import prompt_input, read_parameters, read_prompt, text_of
from llmc.serving.triton.reply import Deliver, Reply, from_engine
from llmc.weights.recipes import Array


class GenerationReply(Reply):
    """Each output has an entry for each sample. A streamed response holds all that is new since the last one."""

    def __init__(self, inputs: Mapping[str, Array], parameters: Mapping[str, Any], observe: Observe) -> None:
        super().__init__()
        self._clock = TokenClock(observe)
        flags = {name: bool(tensor.item()) for name, tensor in inputs.items() if tensor.dtype == bool}
        self._streams = flags.get("stream", False)
        repeats_prompt = not flags.get("exclude_input_in_output", self._streams)
        if self._streams and repeats_prompt:
            raise LlmcError("A streamed reply never repeats the prompt, so `exclude_input_in_output` cannot be false.")
        self._wanted = {output.name for output in OPTIONAL_OUTPUTS if flags.get(f"return_{output.name}")}
        name = prompt_input(inputs, ("text_input", "messages", "input_ids", "input_embeds"))
        self._prompt = read_prompt(name, inputs[name])
        self._prefix = self._prompt if repeats_prompt and name == "text_input" else ""
        self._params = SamplingParams.read(read_parameters({**parameters, **_sampling_parameters(inputs)}))
        count = self._params.n
        self._unsent: list[list[Completion]] = [[] for _ in range(count)]
        self._reasons: list[str | None] = [None] * count
        self._logprob_sums = np.zeros(count)
        self._unfinished = count

    def start(self, runtime: Runtime, deliver: Deliver) -> None:
        params, self._tokenizer = self._params, runtime.prompts.tokenizer
        if self._tokenizer is None:
            self._wanted.add("output_ids")
        if "cumulative_logprob" in self._wanted and params.logprobs is None:
            params = replace(params, logprobs=0)
        # Jobs always stream: that times each token, and has the responder look for a cancellation after each step.
        jobs = runtime.generations(self._prompt, params, True, from_engine(deliver))
        self.jobs, self._prompt_length = jobs, jobs[0].prompt_length
        runtime.loop.submit(jobs)

    def receive(self, result: Completion, when: float) -> None:
        sample = result.index
        self._clock.record(sample, len(result.token_ids), when)
        self._reasons[sample] = result.finish_reason
        self._unsent[sample].append(result)
        if result.logprobs:
            self._logprob_sums[sample] += result.logprobs[0][result.token_ids[0]]
        self._unfinished -= result.finish_reason is not None
        self.done = not self._unfinished

    def outputs(self) -> dict[str, Array] | None:
        if not (self._streams or self.done):
            return None
        samples, self._unsent = self._unsent, [[] for _ in self._unsent]
        makers: dict[str, Callable[[], Array]] = {
            "finish_reason": lambda: np.array([str(reason) for reason in self._reasons], object),
            "cumulative_logprob": lambda: self._logprob_sums.astype(np.float32),
            "logprobs": lambda: np.array([json.dumps(self._logprobs(deltas)) for deltas in samples], object),
            "num_input_tokens": lambda: np.array([self._prompt_length], np.uint32),
            "num_output_tokens": lambda: np.array([len(deltas) for deltas in samples], np.uint32),
            "output_ids": lambda: _padded_ids(samples),
        }
        texts = [(self._prefix + "".join(delta.text for delta in deltas)).encode() for deltas in samples]
        return {"text_output": np.array(texts, object), **{name: makers[name]() for name in self._wanted}}

    def _logprobs(self, deltas: list[Completion]) -> list[dict[int, dict[str, Any]]] | None:
        if self._params.logprobs is None:
            return None
        return [self._described(entry, self._params.logprobs) for delta in deltas for entry in delta.logprobs or ()]

    def _described(self, entry: dict[int, float], top: int) -> dict[int, dict[str, Any]]:
        """A chosen token that is not among the `top` likeliest gets the next rank, since clients sort by it."""
        likeliest = sorted(entry, key=entry.__getitem__, reverse=True)[:top]
        ranks = {token: rank for rank, token in enumerate(likeliest, 1)}
        return {
            token: {
                "logprob": logprob,
                "rank": ranks.get(token, top + 1),
                "decoded_token": self._tokenizer.token_text(token) if self._tokenizer else None,
            }
            for token, logprob in entry.items()
        }


def _sampling_parameters(inputs: Mapping[str, Array]) -> dict[str, Any]:
    name = "sampling_parameters"
    given = parse_json(text_of(name, inputs[name].item()), f"`{name}`") if name in inputs else {}
    if not isinstance(given, dict):
        raise LlmcError(f"`{name}` must be a JSON object, not {brief(given)}.")
    return given


def _padded_ids(samples: list[list[Completion]]) -> Array:
    ids = np.full((len(samples), max(map(len, samples))), -1, np.int32)
    for row, deltas in zip(ids, samples, strict=True):
        row[: len(deltas)] = [delta.token_ids[0] for delta in deltas]
    return ids

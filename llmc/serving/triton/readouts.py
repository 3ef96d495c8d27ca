"""Requests for `embed`, `hidden` and `classify`: a batch that another model forwards, or one in vLLM's form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError
from llmc.base.memory import format_bytes
from llmc.runtime.handle import Handle
from llmc.runtime.requests import ReadRequest
from llmc.runtime.runtime import Runtime
from llmc.runtime.sampling import known_keywords
from llmc.serving.triton.contract import EMBEDDING_REQUEST, REPORT, VALUES
from llmc.serving.triton.inputs import (
    json_input,
    json_object,
    prompt_input,
    read_parameters,
    wanted_outputs,
)
from llmc.serving.triton.reply import Deliver, Explain, Reply, from_engine
from llmc.weights.recipes import Array

MAX_HIDDEN_BYTES = 1 << 30  # of one request's result; gRPC carries no message over 2 GiB


@dataclass(eq=False)
class _Forwarded:
    """One client's request, with a row for each prompt."""

    prompts: list[Any]
    parameters: dict[str, Any]
    lengths: list[int] = field(default_factory=list)
    rows: dict[int, Array] = field(default_factory=dict)
    error: Exception | None = None


class ReadoutReply(Reply):
    """One response: a report with each request's error or shape, and all their values end to end."""

    def __init__(self, head: str, given: list[Any], explain: Explain) -> None:
        super().__init__()
        self._head, self._explain = head, explain
        self._requests = [_read_forwarded(request) for request in given]
        self._unfinished = set(self._requests)

    def start(self, runtime: Runtime, deliver: Deliver) -> None:
        def report(request: _Forwarded, row: int, result: Array | Exception) -> None:
            deliver((request, row, result))

        prepared = {}
        for request in self._requests:
            try:
                prepared[request] = self._prepare(runtime, request, partial(report, request))
            except Exception as error:
                report(request, 0, error)
        # Started together, after all tokenising, so that they share a step.
        for request, handles in prepared.items():
            try:
                self.handles += runtime.start(handles)
            except LlmcError as error:
                report(request, 0, error)

    def _prepare(self, runtime: Runtime, request: _Forwarded, report: Any) -> list[Handle]:
        like = ReadRequest.read(self._head, None, read_parameters(request.parameters))
        prompts = runtime.prompts.read_many(request.prompts, like.head, like.truncate, like.prompt_name)
        request.lengths = [len(prompt.tokens) for prompt in prompts]
        size = 4 * len(prompts) * max(request.lengths) * runtime.manifest.hidden_size
        if self._head == "hidden" and size > MAX_HIDDEN_BYTES:
            raise LlmcError(
                f"The hidden states would take {format_bytes(size)}, over the limit of "
                f"{format_bytes(MAX_HIDDEN_BYTES)} for a request. Send fewer or shorter prompts."
            )
        return [
            runtime.prepare(replace(like, prompt=prompt), from_engine(partial(report, row)))
            for row, prompt in enumerate(prompts)
        ]

    def receive(self, result: tuple[_Forwarded, int, Array | Exception], when: float) -> None:
        request, row, value = result
        if isinstance(value, Exception):
            request.error = request.error or value
        else:
            request.rows[row] = value
        if request.error or len(request.rows) == len(request.prompts):
            self._unfinished.discard(request)
        self.done = not self._unfinished

    def outputs(self) -> dict[str, Array] | None:
        if not self.done:
            return None
        report: list[dict[str, Any]] = []
        values = [np.zeros(0, np.float32)]
        for request in self._requests:
            if request.error:
                report.append({"error": self._explain(request.error)})
            else:
                report.append({"lengths": request.lengths, "width": request.rows[0].shape[-1]})
                values += [request.rows[row].ravel() for row in range(len(request.prompts))]
        return {REPORT: np.array([json.dumps(report)], object), VALUES: np.concatenate(values)}


def _read_forwarded(request: object) -> _Forwarded:
    match request:
        case [[_, *_] as prompts, dict(parameters)]:
            return _Forwarded([*map(_restored, prompts)], parameters)
    raise LlmcError("A forwarded batch is a list of [prompts, parameters].")


def _restored(prompt: Any) -> Any:
    """JSON has made a list of each pair."""
    match prompt:
        case [str(first), str(second)]:
            return first, second
    return prompt


class EmbeddingReply(Reply):
    """As Triton's OpenAI frontend asks the vLLM backend: the vector comes back as JSON, in `text_output`."""

    def __init__(self, inputs: Mapping[str, Array], parameters: Mapping[str, Any]) -> None:
        super().__init__()
        prompt_input(inputs, (EMBEDDING_REQUEST, "text_input", "messages", "input_ids", "input_embeds"))
        body = known_keywords(json_input(inputs, EMBEDDING_REQUEST), ("input", "pooling_params"))
        pooling = json_object("pooling_params", body.get("pooling_params", {}))
        keywords = read_parameters({**parameters, **pooling})
        match keywords.get("dimensions"):
            case [dimensions]:
                keywords["dimensions"] = dimensions
        self._request = ReadRequest.read("embed", body.get("input"), keywords)
        self._wanted = wanted_outputs(inputs)

    def start(self, runtime: Runtime, deliver: Deliver) -> None:
        handle = runtime.prepare(self._request, from_engine(deliver))
        self._counts = {"num_input_tokens": len(handle.prompt_tokens), "num_output_tokens": 0}
        self.handles = [handle]
        runtime.start([handle])

    def receive(self, result: Array, when: float) -> None:
        self._vector, self.done = result, True

    def outputs(self) -> dict[str, Array]:
        counts = {
            name: np.array([n], np.uint32) for name, n in self._counts.items() if name in self._wanted
        }
        return {"text_output": np.array([json.dumps(self._vector.tolist())], object), **counts}

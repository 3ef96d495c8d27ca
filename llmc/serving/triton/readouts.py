"""A batch of `embed`, `hidden` or `classify` requests, as another model forwards it to the engine's."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError, brief, errors_about
from llmc.base.memory import format_bytes
from llmc.runtime.jobs import Job
from llmc.runtime.runtime import Runtime
from llmc.serving.triton.contract import REPORT, VALUES
from llmc.serving.triton.inputs import read_parameters
from llmc.serving.triton.reply import Deliver, Explain, Reply, from_engine
from llmc.weights.recipes import Array

MAX_HIDDEN_BYTES = 1 << 30  # of one request's result; gRPC carries no message over 2 GiB


@dataclass(eq=False)
class _Request:
    jobs: list[Job] = field(default_factory=list)
    rows: dict[int, Array] = field(default_factory=dict)
    error: Exception | None = None


class ReadoutReply(Reply):
    """One response: a report with each request's error or shape, and all their values end to end."""

    def __init__(self, head: str, given: Any, explain: Explain) -> None:
        super().__init__()
        if not (isinstance(given, list) and given and all(map(_is_request, given))):
            raise LlmcError(f"A forwarded batch is a list of [prompts, parameters], not {brief(given)}.")
        self._head, self._given, self._explain = head, given, explain
        self._requests = [_Request() for _ in given]
        self._unfinished = set(self._requests)

    def start(self, runtime: Runtime, deliver: Deliver) -> None:
        def report(request: _Request, row: int, result: Array | Exception) -> None:
            deliver((request, row, result))

        for request, (prompts, parameters) in zip(self._requests, self._given, strict=True):
            try:
                request.jobs = self._jobs(runtime, prompts, parameters, partial(report, request))
            except Exception as error:
                report(request, 0, error)
        # Submitted together, after all tokenising, so that they share a step.
        for request in self._requests:
            try:
                runtime.loop.submit(request.jobs)
                self.jobs += request.jobs
            except LlmcError as error:
                report(request, 0, error)

    def _jobs(self, runtime: Runtime, prompts: list[Any], given: dict[str, Any], report: Any) -> list[Job]:
        options = read_parameters(given)
        truncate, adapter = options.pop("truncate", False), options.pop("adapter", None)
        if options:
            raise LlmcError(f"Unknown parameter {brief(next(iter(options)))}. The parameters are: adapter, truncate.")
        if not isinstance(truncate, bool):
            raise LlmcError(f"`truncate` must be true or false, not {brief(truncate)}.")
        jobs = []
        for row, prompt in enumerate(prompts):
            with errors_about(f"Prompt {row}"):
                jobs.append(runtime.readout(self._head, prompt, from_engine(partial(report, row)), truncate, adapter))
        size = 4 * len(jobs) * max(job.prompt_length for job in jobs) * runtime.manifest.hidden_size
        if self._head == "hidden" and size > MAX_HIDDEN_BYTES:
            raise LlmcError(
                f"The hidden states would take {format_bytes(size)}, over the limit of "
                f"{format_bytes(MAX_HIDDEN_BYTES)} for a request. Send fewer or shorter prompts."
            )
        return jobs

    def receive(self, result: tuple[_Request, int, Array | Exception], when: float) -> None:
        request, row, value = result
        if isinstance(value, Exception):
            request.error = request.error or value
        else:
            request.rows[row] = value
        if request.error or len(request.rows) == len(request.jobs):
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
                report.append(
                    {"lengths": [job.prompt_length for job in request.jobs], "width": request.rows[0].shape[-1]}
                )
                values += [request.rows[row].ravel() for row in range(len(request.jobs))]
            request.jobs = []  # they refer back to it, and its arrays should not wait for the collector
        return {REPORT: np.array([json.dumps(report)], object), VALUES: np.concatenate(values, dtype=np.float32)}


def _is_request(given: Any) -> bool:
    return isinstance(given, list) and [type(part) for part in given] == [list, dict] and bool(given[0])

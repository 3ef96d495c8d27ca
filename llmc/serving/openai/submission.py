"""One HTTP request's work in the runtime, and its results' way from the step loop to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from llmc.base.errors import LlmcError, errors_about
from llmc.runtime.completion import Completion
from llmc.runtime.handle import Handle
from llmc.runtime.requests import GenerateRequest, Request
from llmc.serving.metrics import TokenClock
from llmc.serving.openai.errors import ApiError
from llmc.serving.openai.models import ServedModel

_BATCH_RESULTS = 32

Result = tuple[int, Any]  # which request, and a delta or result of it


class Doorbell:
    """Wakes any number of tasks from another thread, with one system call for all that ring in a step."""

    def __init__(self) -> None:
        self._rung: deque[asyncio.Event] = deque()
        self._is_due = False

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._rung.append(event)
        if not self._is_due and not loop.is_closed():
            self._is_due = True
            loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._is_due = False
        while self._rung:
            self._rung.popleft().set()


class Submission:
    """Results wait here for their reader, so a slow one holds nobody up."""

    def __init__(self, model: ServedModel, doorbell: Doorbell, streams: bool) -> None:
        self.model, self._streams = model, streams
        self.handles: list[Handle] = []
        self._ready = asyncio.Event()
        self._wake = partial(doorbell.ring, asyncio.get_running_loop(), self._ready)
        self._clock = TokenClock(model.observe)
        self._results: deque[Result | None] = deque()  # None follows the last
        self._unfinished, self._samples = 0, 1

    async def start(self, make_requests: Callable[[], Sequence[Request]]) -> None:
        """Reading and checking are kept off the event loop. Nothing runs if the task is cancelled."""
        handles = await asyncio.to_thread(lambda: self._prepare(make_requests()))
        self.handles = self.model.runtime.start(handles)

    def cancel(self) -> None:
        handles, self.handles = self.handles, []
        for handle in handles:
            handle.cancel()

    async def batches(self) -> AsyncIterator[list[Result]]:
        """What has come since the last batch. A backlog comes in parts, and other streams go between them."""
        while True:
            await (asyncio.sleep(0) if self._results else self._ready.wait())
            self._ready.clear()
            batch = [self._results.popleft() for _ in range(min(len(self._results), _BATCH_RESULTS))]
            results = [result for result in batch if result]
            for _, event in results:
                if isinstance(event, Exception):
                    raise self._failure(event)
            yield results
            if batch and batch[-1] is None:
                return

    async def results(self) -> list[Any]:
        """The one result of each request that reads, in order."""
        found = dict([result async for batch in self.batches() for result in batch])
        return [found[index] for index in range(len(found))]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(handle.prompt_tokens) for handle in self.handles)

    @property
    def cached_tokens(self) -> int:
        return sum(handle.cached_tokens for handle in self.handles)

    def _prepare(self, requests: Sequence[Request]) -> list[Handle]:
        self._samples = requests[0].params.n if isinstance(requests[0], GenerateRequest) else 1
        self._unfinished = self._samples * len(requests)
        handles = []
        for index, request in enumerate(requests):
            with errors_about(f"Prompt {index}") if len(requests) > 1 else nullcontext():
                handles.append(self.model.runtime.prepare(request, partial(self._hear, index)))
        return handles

    def _hear(self, index: int, event: Any) -> None:
        """On the step loop's thread."""
        self._results.append((index, event))
        if isinstance(event, Completion):
            self._clock.record(index * self._samples + event.index, len(event.token_ids), time.monotonic())
        if not isinstance(event, Completion) or event.finish_reason:
            self._unfinished -= 1
        if not self._unfinished:
            self._results.append(None)
        if self._streams or not self._unfinished or isinstance(event, Exception):
            self._wake()

    def _failure(self, error: Exception) -> Exception:
        self.model.check_health()
        if not isinstance(error, LlmcError):
            return error
        return ApiError(400 if error.parameter else 500, str(error), error.parameter)

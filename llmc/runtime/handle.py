"""What `Runtime.submit` returns: a running request's results, for threads, for asyncio or for a callback."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Any

from llmc.base.errors import LlmcError
from llmc.runtime.completion import Completion
from llmc.runtime.jobs import Job

# Gets each delta, each whole result, or the one exception that ends the request. It runs on the loop's thread,
# and must not block.
Listener = Callable[[Any], None]

_END = object()


class Handle:
    """It has one reader. Leaving a `with` block cancels whatever is left of the request.

    Iterating gives a Completion for each token of a stream, or else for each sample, or a read's one result.
    """

    def __init__(
        self, cancel_jobs: Callable[[Iterable[Job]], None], listener: Listener | None = None
    ) -> None:
        self.prompt_tokens: list[int] = []
        self.cached_tokens = 0  # of the prompt; known from the first result on
        self._cancel_jobs, self._listener = cancel_jobs, listener
        self._events: SimpleQueue[Any] = SimpleQueue()
        self._wake: Callable[[], object] | None = None
        self.jobs: list[Job] = []
        self._unfinished = 0

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Any]:
        while (event := self._read(self._events.get())) is not _END:
            yield event

    async def __aiter__(self) -> AsyncIterator[Any]:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: ready.is_set() or loop.is_closed() or loop.call_soon_threadsafe(ready.set)
        while True:
            ready.clear()
            try:
                event = self._read(self._events.get_nowait())
            except Empty:
                await ready.wait()
                continue
            if event is _END:
                return
            yield event

    def result(self) -> Any:
        """A read's result, or the Completions of a request that does not stream, in the order of their index."""
        return _whole(list(self))

    async def aresult(self) -> Any:
        return _whole([event async for event in self])

    def cancel(self) -> None:
        """From any thread, at any time. A reader that still waits gets an error; a listener hears no more."""
        if self._end() and not self._listener:
            self._post(LlmcError("The request was cancelled."))

    def attach(self, jobs: list[Job]) -> None:
        """For the runtime: the request's jobs, which call `deliver`."""
        self.jobs, self._unfinished = jobs, len(jobs)
        self.prompt_tokens = jobs[0].prompt.tokens

    def deliver(self, event: Any) -> None:
        """For its jobs. An exception ends them all."""
        if not (jobs := self.jobs):
            return
        self.cached_tokens = jobs[0].cached_tokens
        if isinstance(event, Exception):
            self._end()
        elif not isinstance(event, Completion) or event.finish_reason:
            self._unfinished -= 1
            if not self._unfinished:
                self.jobs = []  # they refer back to this handle, and a cycle would wait for the collector
        self._post(event)
        if not self._unfinished and not self._listener:
            self._post(_END)

    def _read(self, event: Any) -> Any:
        if event is _END or isinstance(event, Exception):
            self._events.put(event)  # so that reading again ends too
        if isinstance(event, Exception):
            raise event
        return event

    def _end(self) -> bool:
        jobs, self.jobs = self.jobs, []
        self._cancel_jobs(jobs)
        return bool(jobs)

    def _post(self, event: Any) -> None:
        if self._listener:
            self._listener(event)
            return
        self._events.put(event)
        if self._wake:
            self._wake()


def _whole(events: list[Any]) -> Any:
    if not events:
        raise LlmcError("This request's result has been read already.")
    return (
        sorted(events, key=lambda sample: sample.index) if isinstance(events[0], Completion) else events[0]
    )

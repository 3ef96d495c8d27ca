"""An open engine. `submit`, whole or in its two halves, is the one way in for every front end."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from llmc.base.errors import errors_about, warn
from llmc.base.threads import in_thread
from llmc.format.options import LoadOptions
from llmc.runtime.adapters import AdapterTable
from llmc.runtime.handle import Handle, Listener
from llmc.runtime.intake import Intake
from llmc.runtime.jobs import Job
from llmc.runtime.loop import CLOSED, Loop
from llmc.runtime.opening import open_folder
from llmc.runtime.requests import Request
from llmc.runtime.scheduler import Scheduler
from llmc.runtime.stepper import Stepper

T = TypeVar("T")


async def aside(function: Callable[[], T]) -> T:
    """Keeps a function off the event loop."""
    return await asyncio.wrap_future(in_thread("llmc-intake", function))


class Runtime:
    """Safe to call from any thread."""

    def __init__(self, folder: Path, options: LoadOptions) -> None:
        self.folder, self.options = folder.absolute(), options
        opened = open_folder(folder, options)
        self.manifest = manifest = opened.reader.manifest
        self.prompts, self.embedder, self.limits = opened.reader, opened.embedder, opened.executor.limits
        scheduler = Scheduler[Job](self.limits, opened.cache, chunked=manifest.causal)
        self._stepper = Stepper(opened.executor, scheduler, manifest.vocab_size, opened.speculator)
        self._loop = Loop(self._stepper, options.max_waiting)
        self.adapters = AdapterTable(manifest.adapter_slots, opened.slot_layout, self._loop)
        self._intake = Intake(self.prompts, self.embedder, self.adapters, options)
        if self.prompts.max_length < manifest.max_seq_len and not options.taps:
            warn(
                f"The cache pool holds {self.prompts.max_length} tokens, and the context is {manifest.max_seq_len}, so "
                "longer prompts are refused and longer answers end early. Raise kv_cache_tokens or memory_fraction."
            )

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Ctrl-C does not wait for a long step
        self._loop.close(wait=not isinstance(error, KeyboardInterrupt))

    def submit(self, request: Request, listener: Listener | None = None) -> Handle:
        """Check a request and start it. With a `listener`, results go there and not to the handle's reader."""
        return self.start([self.prepare(request, listener)])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[Handle]:
        """All of them, so that they share steps, or none. An error says which prompt it is about."""
        return self.start(self._prepare_all(requests))

    async def asubmit(self, request: Request) -> Handle:
        """As `submit`, with the tokenising and the compiling of grammars kept off the event loop."""
        return self.start([await aside(lambda: self.prepare(request))])[0]

    async def asubmit_all(self, requests: Sequence[Request]) -> list[Handle]:
        return self.start(await aside(lambda: self._prepare_all(requests)))

    def prepare(self, request: Request, listener: Listener | None = None) -> Handle:
        """The first half of `submit`, which does all the checking."""
        handle = Handle(self._loop.cancel, listener)
        handle.attach(self._intake.jobs(request, handle.deliver))
        return handle

    def start(self, handles: list[Handle]) -> list[Handle]:
        """The second half, for several at once. It raises QueueFull for all of them or for none."""
        self._loop.submit([job for handle in handles for job in handle.jobs])
        return handles

    def _prepare_all(self, requests: Sequence[Request]) -> list[Handle]:
        handles = []
        for index, request in enumerate(requests):
            with errors_about(f"Prompt {index}"):
                handles.append(self.prepare(request))
        return handles

    @property
    def failure(self) -> str | None:
        """Why it cannot serve, or None while it can."""
        return CLOSED if self._loop.closed else self._stepper.executor.failure or self._stepper.fault

    def stats(self, wait: bool = True) -> dict[str, int]:
        """With `wait`, as they stand between two steps, once all that was sent before has been seen."""
        return self._loop.call(self._read_stats) if wait else self._read_stats()

    def _read_stats(self) -> dict[str, int]:
        scheduler, speculator = self._stepper.scheduler, self._stepper.speculator
        return {
            "running": len(scheduler.running),
            "waiting": self._loop.waiting,
            "cache_tokens": scheduler.cache.capacity_tokens,
            "cache_tokens_used": scheduler.cache.used_tokens,
            "prefix_query_tokens": scheduler.prefix_query_tokens,
            "prefix_hit_tokens": scheduler.prefix_hit_tokens,
            "preemptions": scheduler.preemptions,
            "generated_tokens": self._stepper.generated_tokens,
            "drafted_tokens": speculator.drafted_tokens if speculator else 0,
            "accepted_tokens": speculator.accepted_tokens if speculator else 0,
        }

    def close(self) -> None:
        self._loop.close()

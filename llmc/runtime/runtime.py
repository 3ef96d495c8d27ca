"""An open engine folder: makes jobs from requests and runs them. `Engine`, the server and goldens build on it."""

import secrets
from collections.abc import Callable, Generator
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from llmc.backends import open_executor
from llmc.backends.executor import files_of_rank
from llmc.base.checks import check_count
from llmc.base.errors import LlmcError
from llmc.format.manifest import read_manifest, verify_files
from llmc.format.options import LoadOptions
from llmc.runtime.adapters import AdapterTable
from llmc.runtime.completion import Completion
from llmc.runtime.jobs import Generation, Job, Readout
from llmc.runtime.loop import Loop
from llmc.runtime.sampling import SamplingParams
from llmc.runtime.scheduler import Scheduler
from llmc.text.prompts import PromptReader
from llmc.text.stream import TextStream
from llmc.weights.recipes import Array


class Runtime:
    """Safe to call from any thread. `deliver` functions run on the loop's thread, and must not block."""

    def __init__(self, folder: Path, options: LoadOptions) -> None:
        self.manifest = manifest = read_manifest(folder)
        verify_files(folder, files_of_rank(manifest, None))
        self.folder, self.options = folder, options
        try:
            executor = open_executor(folder, manifest, options)
        except MemoryError as error:
            raise LlmcError(f"Out of memory at load ({error}). Lower memory_fraction or max_batch_tokens.") from None
        scheduler = Scheduler[Job](executor.limits, manifest.block_size, chunked=manifest.causal)
        try:
            self.prompts = PromptReader(folder, manifest, scheduler.allocator.capacity * manifest.block_size)
        except BaseException:
            executor.close()
            raise
        self.loop = Loop(executor, scheduler, options.max_waiting)
        self.adapters = AdapterTable(manifest, self.loop)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.loop.close(wait=not isinstance(error, KeyboardInterrupt))  # Ctrl-C does not wait for a long step

    def generations(
        self, given: Any, params: SamplingParams, streams: bool, deliver: Callable[[Completion | Exception], None]
    ) -> list[Job]:
        """Check a request and make its `n` jobs, for `loop.submit`."""
        self.manifest.check_head("generate")
        for token in params.stop_token_ids:
            check_count("stop_token_ids", token, 0, self.manifest.vocab_size - 1)
        tokenizer = self.prompts.need_tokenizer("`stop` strings") if params.stop else self.prompts.tokenizer
        prompt = self.prompts.read(given, "generate", params.truncate, params.max_tokens or 1)
        room, adapter = self.prompts.max_length - len(prompt.tokens), self.adapters.find(params.adapter)
        # A chat answer starts afresh; any other completion continues its prompt's text.
        context = prompt.tokens if prompt.embeds is None and not prompt.is_chat else []
        jobs: list[Job] = []
        for index in range(params.n):
            text = TextStream(tokenizer, context, params.stop) if tokenizer else None
            count = min(room, int(params.max_tokens or room))
            jobs.append(Generation(prompt, count, adapter, params, index, self.manifest, text, streams, deliver))
        return self._salted(jobs)

    def stream(self, given: Any, params: SamplingParams) -> Generator[Completion, None, None]:
        """The request is checked now, and runs while the result is iterated."""
        deltas: SimpleQueue[Completion | Exception] = SimpleQueue()
        jobs = self.generations(given, params, True, deltas.put)

        def iterate() -> Generator[Completion, None, None]:
            with self.loop.running(jobs):
                unfinished = len(jobs)
                while unfinished:
                    if isinstance(delta := deltas.get(), Exception):
                        raise delta
                    unfinished -= delta.finish_reason is not None
                    yield delta

        return iterate()

    def readout(
        self,
        head: str,
        given: Any,
        deliver: Callable[[Array | Exception], None],
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Job:
        """Check a request for `logits`, `hidden`, `embed` or `classify` and make its job."""
        self.manifest.check_head(head)
        prompt = self.prompts.read(given, head, truncate)
        span = range(len(prompt.tokens))
        if head == "classify":
            span = span[self.prompts.score_position(prompt) :][:1]
        elif head == "embed":
            span = {"last": span[-1:], "first": span[:1], "mean": span}[self.manifest.pooling]
        return self._salted([Readout(prompt, self.adapters.find(adapter), head, span, self.manifest, deliver)])[0]

    def _salted(self, jobs: list[Job]) -> list[Job]:
        """Without prefix caching, only the samples of one request share blocks."""
        if not self.options.prefix_caching:
            salt = secrets.token_bytes(16) if len(jobs) > 1 else None
            for job in jobs:
                job.salt = salt
        return jobs

    def stats(self) -> dict[str, int]:
        def read() -> dict[str, int]:
            scheduler, allocator = self.loop.scheduler, self.loop.scheduler.allocator
            return {
                "running": len(scheduler.running),
                "waiting": self.loop.waiting,
                "cache_tokens": allocator.capacity * scheduler.block_size,
                "cache_tokens_used": (allocator.capacity - allocator.free) * scheduler.block_size,
                "prefix_query_tokens": scheduler.prefix_query_tokens,
                "prefix_hit_tokens": scheduler.prefix_hit_tokens,
                "preemptions": scheduler.preemptions,
                "generated_tokens": self.loop.generated_tokens,
            }

        return self.loop.call(read)

    def close(self) -> None:
        self.loop.close()

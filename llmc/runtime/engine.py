"""The public Python API of a running engine."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError, errors_about
from llmc.format.options import LoadOptions
from llmc.runtime.completion import Completion
from llmc.runtime.jobs import Job, settle
from llmc.runtime.runtime import Runtime
from llmc.runtime.sampling import SamplingParams
from llmc.text.prompts import as_list
from llmc.weights.recipes import Array

_Calls = tuple[list[Job], list["Future[Any]"]]


def load(
    path: str | os.PathLike[str],
    device: str | int | None = None,
    memory_fraction: float = 0.9,
    kv_cache_tokens: int | None = None,
    max_batch_tokens: int | None = None,
    *,
    max_batch_size: int | None = None,
    max_waiting: int | None = None,
    prefix_caching: bool = True,
    threads: int | None = None,
) -> Engine:
    """Open an engine folder. The cache takes `memory_fraction` of the free memory, or `kv_cache_tokens`."""
    options = LoadOptions(
        device, memory_fraction, kv_cache_tokens, max_batch_tokens, max_batch_size, max_waiting, prefix_caching, threads
    )
    return Engine(Runtime(Path(path).expanduser(), options))


class Engine:
    """Made by `llmc.load`. Any number of threads and tasks may call it; their requests share each step.

    A prompt is a string, a list of token ids, a list of chat messages, or a `[tokens, hidden]` array.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._close = weakref.finalize(self, runtime.close)

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the engine's memory. Requests that are still running fail."""
        self._close()

    @property
    def heads(self) -> list[str]:
        return list(self._runtime.manifest.heads)

    @property
    def labels(self) -> list[str]:
        """The names of `classify`'s columns."""
        classifier = self._runtime.manifest.classifier
        return list(classifier.labels) if classifier else []

    def generate(self, prompts: Any, **params: Any) -> list[Completion]:
        """`n` completions for each prompt, in order. `seed` and `adapter` may be lists, with one per prompt."""
        return self._wait(self._generations(prompts, params))

    def stream(self, prompt: Any, **params: Any) -> Generator[Completion, None, None]:
        """A delta for each new token. Closing the iterator cancels the request."""
        deltas = self._runtime.stream(prompt, SamplingParams.read(params))

        def holding_engine(engine: Engine) -> Generator[Completion, None, None]:
            yield from deltas

        return holding_engine(self)  # an engine that nothing refers to closes itself

    def embed(self, prompts: Any, *, truncate: bool = False, adapter: Any = None) -> Array:
        """float32 `[prompts, hidden]`, L2-normalised."""
        return self._stack("embed", self._wait(self._readouts("embed", as_list(prompts), truncate, adapter)))

    def classify(self, prompts: Any, *, truncate: bool = False, adapter: Any = None) -> Array:
        """float32 `[prompts, labels]`, raw scores."""
        return self._stack("classify", self._wait(self._readouts("classify", as_list(prompts), truncate, adapter)))

    def logits(self, prompt: Any, *, truncate: bool = False, adapter: str | None = None) -> Array:
        """float32 `[tokens, vocabulary]`."""
        return np.asarray(self._wait(self._readouts("logits", [prompt], truncate, adapter))[0])

    def hidden(self, prompt: Any, *, truncate: bool = False, adapter: str | None = None) -> Array:
        """float32 `[tokens, hidden]`, after the final norm."""
        return np.asarray(self._wait(self._readouts("hidden", [prompt], truncate, adapter))[0])

    async def agenerate(self, prompts: Any, **params: Any) -> list[Completion]:
        return await self._await(self._generations(prompts, params))

    async def astream(self, prompt: Any, **params: Any) -> AsyncIterator[Completion]:
        deltas: asyncio.Queue[Completion | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(delta: Completion | Exception) -> None:
            loop.call_soon_threadsafe(deltas.put_nowait, delta)

        jobs = self._runtime.generations(prompt, SamplingParams.read(params), True, deliver)
        with self._runtime.loop.running(jobs):
            unfinished = len(jobs)
            while unfinished:
                if isinstance(delta := await deltas.get(), Exception):
                    raise delta
                unfinished -= delta.finish_reason is not None
                yield delta

    async def aembed(self, prompts: Any, *, truncate: bool = False, adapter: Any = None) -> Array:
        return self._stack("embed", await self._await(self._readouts("embed", as_list(prompts), truncate, adapter)))

    async def aclassify(self, prompts: Any, *, truncate: bool = False, adapter: Any = None) -> Array:
        rows = await self._await(self._readouts("classify", as_list(prompts), truncate, adapter))
        return self._stack("classify", rows)

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load a PEFT adapter's folder, which requests then name as `adapter`."""
        self._runtime.adapters.load(name, Path(path).expanduser())

    def unload_adapter(self, name: str) -> None:
        self._runtime.adapters.unload(name)

    def stats(self) -> dict[str, int]:
        """Requests and cache use now, and counts since the load."""
        return self._runtime.stats()

    def _generations(self, given: Any, keywords: dict[str, Any]) -> _Calls:
        self._runtime.manifest.check_head("generate")
        prompts = as_list(given)
        seeds = _per_prompt("seed", keywords.pop("seed", None), prompts)
        adapters = _per_prompt("adapter", keywords.pop("adapter", None), prompts)
        params = SamplingParams.read(keywords)
        jobs, futures = [], []
        for index, prompt in enumerate(prompts):
            samples: list[Future[Completion]] = [Future() for _ in range(params.n)]
            own = replace(params, seed=seeds[index], adapter=adapters[index])
            with errors_about(f"Prompt {index}"):
                jobs += self._runtime.generations(prompt, own, False, settle(samples))
            futures += samples
        return jobs, futures

    def _readouts(self, head: str, prompts: list[Any], truncate: bool, adapter: Any) -> _Calls:
        self._runtime.manifest.check_head(head)
        jobs = []
        futures: list[Future[Array]] = [Future() for _ in prompts]
        for index, name in enumerate(_per_prompt("adapter", adapter, prompts)):
            with errors_about(f"Prompt {index}"):
                jobs.append(self._runtime.readout(head, prompts[index], settle([futures[index]]), truncate, name))
        return jobs, futures

    def _wait(self, calls: _Calls) -> list[Any]:
        with self._runtime.loop.running(calls[0]):
            return [future.result() for future in calls[1]]

    async def _await(self, calls: _Calls) -> list[Any]:
        with self._runtime.loop.running(calls[0]):
            return [await asyncio.wrap_future(future) for future in calls[1]]

    def _stack(self, head: str, rows: list[Array]) -> Array:
        width = len(self.labels) if head == "classify" else self._runtime.manifest.hidden_size
        return np.array(rows, np.float32).reshape(len(rows), width)


def _per_prompt(name: str, value: Any, prompts: Sequence[Any]) -> Sequence[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise LlmcError(f"`{name}` lists {len(value)} values for {len(prompts)} prompts.")
    return value

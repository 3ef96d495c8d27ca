"""Runs prompts through an engine's own scheduler and executor, and keeps what every layer computes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.golden.prompts import Task
from llmc.runtime.handle import Handle
from llmc.runtime.jobs import NotFinite
from llmc.runtime.probe import Observation
from llmc.runtime.requests import ProbeRequest, ReadRequest
from llmc.runtime.runtime import Runtime
from llmc.weights.recipes import Array


class Probe(Observation):
    """A greedy request that goes on with the `forced` tokens. `Replay.run` fills in what it saw."""

    def __init__(self, replay: "Replay", task: Task, forced: Sequence[int] = (), hidden: bool = False) -> None:
        self.request = ProbeRequest(
            task.prompt, task.new_tokens, forced, task.positions, hidden, replay.max_chunk, replay.adapter
        )


class Replay:
    def __init__(self, runtime: Runtime, adapter: str | None) -> None:
        self.runtime, self.manifest, self.adapter = runtime, runtime.manifest, adapter
        self.max_chunk: int | None = None

    def run(self, probes: list[Probe]) -> list[Probe]:
        """All at once, so that they share steps."""
        for probe, handle in zip(probes, self.runtime.submit_all([probe.request for probe in probes]), strict=True):
            vars(probe).update(vars(handle.result()))
        return probes

    def read(self, head: str, prompts: list[list[int]]) -> list[Array]:
        """What `embed` or `classify` serves for one batch. An answer that is refused as not finite is NaN."""
        classifier = self.manifest.classifier
        width = len(classifier.labels) if classifier and head == "classify" else self.manifest.embedding_size

        def result(handle: Handle) -> Array:
            try:
                return np.asarray(handle.result())
            except NotFinite:
                return np.full(width, np.nan)

        requests = [ReadRequest(head, prompt, adapter=self.adapter) for prompt in prompts]
        return list(map(result, self.runtime.submit_all(requests)))

    @contextmanager
    def steps_of(self, tokens: int) -> Iterator[None]:
        """Probes made in the block are computed in chunks of this many tokens."""
        self.max_chunk = tokens
        yield
        self.max_chunk = None


@contextmanager
def replaying(
    folder: Path, manifest: Manifest, tasks: list[Task], load: LoadOptions, adapter: Path | None
) -> Iterator[Replay]:
    """The engine with its taps exposed, and no more cache or captured batch sizes than the tasks need."""
    tokens = sum(len(task.prompt) + task.new_tokens + manifest.block_size for task in tasks)
    load = replace(load, taps=True, prefix_caching=False, kv_cache_tokens=tokens, max_batch_size=len(tasks))
    with Runtime(folder, load) as runtime:
        if adapter:
            runtime.adapters.load("golden", adapter)
        yield Replay(runtime, "golden" if adapter else None)

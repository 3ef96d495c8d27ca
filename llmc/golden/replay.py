"""Runs prompts through an engine as any request runs, with every layer's output exposed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.runtime.jobs import NotFinite
from llmc.runtime.probe import Observation
from llmc.runtime.requests import ProbeRequest, ReadRequest
from llmc.runtime.runtime import Runtime
from llmc.weights.recipes import Array


class Replay:
    def __init__(self, runtime: Runtime, adapter: str | None) -> None:
        self.manifest = runtime.manifest
        self._runtime, self._adapter = runtime, adapter

    def run(self, requests: Sequence[ProbeRequest]) -> list[Observation]:
        """All at once, so that they share steps."""
        handles = self._runtime.submit_all(
            [replace(request, adapter=self._adapter) for request in requests]
        )
        return [handle.result() for handle in handles]

    def read(self, head: str, prompts: Sequence[Any]) -> list[Array]:
        """What `embed` or `classify` serves for one batch. An answer that is refused as not finite is NaN."""
        answers = []
        requests = [ReadRequest(head, prompt, adapter=self._adapter) for prompt in prompts]
        for handle in self._runtime.submit_all(requests):
            try:
                answers.append(handle.result())
            except NotFinite:
                classifier = self.manifest.classifier if head == "classify" else None
                answers.append(np.full(len(classifier.labels) if classifier else 1, np.nan))
        return answers


@contextmanager
def replaying(
    folder: Path, manifest: Manifest, lengths: list[int], load: LoadOptions, adapter: Path | None
) -> Iterator[Replay]:
    """The engine with no more cache or captured batch sizes than sequences of these lengths need."""
    tokens = sum(length + manifest.block_size for length in lengths)
    load = replace(load, kv_cache_tokens=tokens, max_batch_size=len(lengths))
    load = replace(load, taps=True, prefix_caching=False)
    with Runtime(folder, load) as runtime:
        if adapter:
            runtime.adapters.load("golden", adapter)
        yield Replay(runtime, "golden" if adapter else None)

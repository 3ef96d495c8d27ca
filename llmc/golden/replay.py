"""Runs prompts through an engine's own scheduler and executor, and keeps what every layer computes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.golden.prompts import Task
from llmc.runtime.jobs import Job, Rows, not_finite, settle
from llmc.runtime.runtime import Runtime
from llmc.runtime.sampling import SamplingParams
from llmc.text.prompts import Prompt
from llmc.weights.recipes import Array


class Probe(Job):
    """A greedy request that goes on with the `forced` tokens, whatever the engine chose."""

    reads_rows = True

    def __init__(self, replay: "Replay", task: Task, forced: Sequence[int] = (), hidden: bool = False) -> None:
        super().__init__(Prompt(task.prompt), task.new_tokens, replay.runtime.adapters.find(replay.adapter))
        self.salt = None  # a cached prefix would hide the path under test
        self.settings = SamplingParams().settings_row(0, replay.manifest.vocab_size)
        self.hidden_span = range(self.prompt_length if hidden else 0)
        self.done: Future[None] = Future()
        self.chosen: list[int] = []
        self.logits: list[Array] = []
        self.hidden: list[Array] = []
        self.taps: dict[int, Array] = {}  # by position
        self.not_finite: list[tuple[int, int]] = []  # the tap and first position of each step with NaN or infinity
        self._positions, self._forced = task.positions, forced

    def on_rows(self, rows: Rows) -> bool:
        assert rows.taps is not None
        for position in self._positions:
            if rows.start <= position < rows.stop:
                self.taps[position] = rows.taps[:, position - rows.start].copy()
        self.not_finite += [(tap, rows.start) for tap, state in enumerate(rows.taps) if not np.isfinite(state).all()]
        if rows.logits is not None:
            self.logits.append(rows.logits[0].copy())
        if rows.hidden is not None:
            self.hidden.append(rows.hidden.copy())
        return self._finish(rows.stop == self.max_length)

    def on_token(self, token: int, logprobs: dict[int, float] | None) -> bool:
        self.tokens.append(self._forced[len(self.chosen)] if self._forced else max(token, 0))
        self.chosen.append(token)
        return self._finish(len(self.tokens) == self.max_length)

    def on_error(self, error: Exception) -> None:
        self.done.set_exception(error)

    def _finish(self, done: bool) -> bool:
        if done:
            self.done.set_result(None)
        return done


class Replay:
    def __init__(self, runtime: Runtime, adapter: str | None) -> None:
        self.runtime, self.manifest, self.adapter = runtime, runtime.manifest, adapter

    def run(self, probes: list[Probe]) -> list[Probe]:
        """All at once, so that they share steps."""
        with self.runtime.loop.running(list(probes)):
            for probe in probes:
                probe.done.result()
        return probes

    def read(self, head: str, prompts: list[list[int]]) -> list[Array]:
        """What `embed` or `classify` serves for one batch. An answer that is refused as not finite is NaN."""
        results: list[Future[Array]] = [Future() for _ in prompts]
        jobs = [
            self.runtime.readout(head, prompt, settle([result]), adapter=self.adapter)
            for prompt, result in zip(prompts, results, strict=True)
        ]
        classifier, overflow = self.manifest.classifier, str(not_finite(self.manifest))
        width = len(classifier.labels) if classifier and head == "classify" else self.manifest.hidden_size
        with self.runtime.loop.running(jobs):
            return [np.full(width, np.nan) if str(r.exception()) == overflow else r.result() for r in results]

    @contextmanager
    def steps_of(self, tokens: int) -> Iterator[None]:
        """Lower the scheduler's budget for a step, which spares loading the engine a second time."""
        loop = self.runtime.loop
        limits = loop.scheduler.limits
        loop.call(lambda: setattr(loop.scheduler, "limits", replace(limits, tokens=min(tokens, limits.tokens))))
        yield
        loop.call(lambda: setattr(loop.scheduler, "limits", limits))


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

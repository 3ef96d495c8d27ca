"""Checks an engine against a golden, on each of the paths that serve requests."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from llmc.base.checks import check_number
from llmc.base.errors import LlmcError, brief, some
from llmc.format.manifest import Manifest, read_manifest
from llmc.format.options import POOLINGS, LoadOptions
from llmc.golden.case import Case
from llmc.golden.golden_file import Golden, Model, Source, short_name
from llmc.golden.measures import Errors
from llmc.golden.prompts import Task
from llmc.golden.replay import Probe, Replay, replaying
from llmc.golden.report import Report, judge
from llmc.golden.tolerances import roundings, tolerance_for


def check(
    folder: Path, golden: Golden, load: LoadOptions | None = None, adapter: Path | None = None, factor: float = 1.0
) -> Report:
    """`adapter` is loaded into one of the engine's slots. `factor` multiplies the default tolerances."""
    check_number("tolerance_scale", factor, 0, 1e6, above=True)
    manifest = read_manifest(folder)
    _check_same_model(folder, manifest, golden)
    cases = [case for case in golden.cases if case.length <= manifest.max_seq_len]
    if not cases:
        raise LlmcError(
            f"No prompt of the golden fits the engine's context of {manifest.max_seq_len} tokens. "
            "Build with a larger --max-seq-len, or record shorter prompts."
        )
    tasks = [Task(case.prompt, len(case.continuation), case.positions) for case in cases]
    with replaying(folder, manifest, tasks, load or LoadOptions(), adapter) as replay, np.errstate(all="ignore"):
        errors = _measure(replay, cases, tasks)
    engine = Source.of(manifest)
    if adapter:
        engine = replace(engine, adapter=short_name(str(adapter)))
    rounded = roundings(engine, golden.source)
    tolerance = tolerance_for(rounded, factor)
    changed = [name for name, crc in manifest.source_tensors.items() if golden.tensors.get(name) != crc]
    return Report(
        engine=engine,
        reference=golden.source,
        layers=manifest.layers,
        roundings=rounded,
        tolerance=tolerance,
        results=judge(errors, manifest.layers, tolerance),
        same_tokens=errors.same_tokens,
        changed_tensors=changed,
        notes=_notes(manifest, engine, golden, len(golden.cases) - len(cases), changed),
    )


def _check_same_model(folder: Path, manifest: Manifest, golden: Golden) -> None:
    ours, theirs = asdict(Model.of(manifest)), asdict(golden.model)
    if name := next((name for name in ours if ours[name] != theirs[name]), None):
        raise LlmcError(
            f"The golden is for another model: its {name} is {brief(theirs[name])}, and that of {folder} is "
            f"{brief(ours[name])}. Record one from this engine's checkpoint."
        )
    if any(bool(case.continuation) != ("generate" in manifest.heads) for case in golden.cases):
        raise LlmcError(f"The golden's heads are not those of {manifest.architecture}. Record it again.")


def _measure(replay: Replay, cases: list[Case], tasks: list[Task]) -> Errors:
    errors, manifest = Errors(), replay.manifest

    def run(pairs: list[tuple[Case, Task]], prefill: str, decode: str, hidden: bool) -> None:
        probes = replay.run([Probe(replay, task, case.continuation, hidden) for case, task in pairs])
        for (case, _), probe in zip(pairs, probes, strict=True):
            errors.add_probe(case, probe, prefill, decode)

    # A step that generates wants no hidden states when it serves, and takes other kernels if it does.
    pairs, pools = list(zip(cases, tasks, strict=True)), "generate" not in manifest.heads
    for pair in pairs:
        run([pair], "prefill", "decode", pools)
    if len(pairs) > 1:
        run(pairs, "batch prefill", "batch decode", pools)
    if manifest.causal:
        # Odd and about half the longest prompt, so that chunks start inside blocks.
        with replay.steps_of((max(len(case.prompt) for case in cases) + 1) // 2 | 1):
            prompts_only = [(case, replace(task, new_tokens=min(task.new_tokens, 1))) for case, task in pairs]
            run(prompts_only, "chunked prefill", "chunked prefill", hidden=True)
    prompts, path = [case.prompt for case in cases], "batch prefill" if len(cases) > 1 else "prefill"
    for case, embedding in zip(cases, replay.read("embed", prompts), strict=True):
        errors.add_embedding(embedding, case.embeddings[POOLINGS.index(manifest.pooling)], path)
    if manifest.classifier:
        expected = np.stack([case.scores for case in cases])
        errors.add_scores(np.stack(replay.read("classify", prompts)), expected, path)
    return errors


def _notes(manifest: Manifest, engine: Source, golden: Golden, skipped: int, changed: list[str]) -> list[str]:
    notes = []
    if changed:
        count = f"{len(changed)} of {len(manifest.source_tensors)}"
        notes.append(f"The weights differ from the recorded ones in {count} tensors: {some(changed)}.")
    if engine.adapter != golden.source.adapter:
        ours, theirs = (f"the adapter {s.adapter}" if s.adapter else "no adapter" for s in (engine, golden.source))
        notes.append(f"The engine has {ours}, and the golden was recorded with {theirs}.")
    if skipped:
        notes.append(
            f"{skipped} of {len(golden.cases)} prompts went unchecked, "
            f"being longer than the engine's context of {manifest.max_seq_len} tokens."
        )
    return notes

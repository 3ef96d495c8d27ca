"""Records a golden: from a checkpoint's reference implementation, or from an engine as a baseline."""

import platform
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from llmc.base.checks import check_count
from llmc.base.errors import LlmcError
from llmc.base.files import read_start
from llmc.base.staging import staged_file
from llmc.base.version import VERSION
from llmc.convert.checkpoint import fingerprints
from llmc.format.graph_files import load_rank_graphs
from llmc.format.manifest import Manifest, is_engine, read_manifest, verify_files
from llmc.format.options import LoadOptions
from llmc.golden.case import Case, Outputs
from llmc.golden.golden_file import FORMAT, MAX_NEW_TOKENS, Golden, Model, Source, encode, short_name
from llmc.golden.prompts import Task, attention_windows, plan_tasks
from llmc.golden.reference import ReferenceOptions, recorded_outputs, run_recorder
from llmc.golden.replay import Probe, Replay, replaying
from llmc.golden.subject import Subject
from llmc.text.prompts import PromptReader

NEW_TOKENS = 8
Prompts = Mapping[str, Any] | None  # by the names that messages call them; None for the default prompts


def record_file(model: str, out: Path, options: ReferenceOptions, prompts: Prompts, new_tokens: int) -> Golden:
    """`out` is replaced only if it is a golden, and only by a whole one."""
    out = out.expanduser()
    if out.is_file() and (start := read_start(out, 256)) and FORMAT.encode() not in start.replace(b"\0", b""):
        raise LlmcError(f"{out} exists and is not an llmc golden, so it is never replaced. Choose another -o.")
    with staged_file(out) as file:
        golden = record(model, options, prompts, new_tokens)
        file.write(encode(golden))
    return golden


def record(model: str, options: ReferenceOptions, prompts: Prompts = None, new_tokens: int = NEW_TOKENS) -> Golden:
    check_count("max_tokens", new_tokens, 2, MAX_NEW_TOKENS)
    if is_engine(folder := Path(model).expanduser()):
        return _record_engine(folder, options, prompts, new_tokens)
    return record_checkpoint(Subject(model, options), prompts, new_tokens)


def record_checkpoint(subject: Subject, prompts: Prompts = None, new_tokens: int = NEW_TOKENS) -> Golden:
    options = subject.options
    with TemporaryDirectory(prefix="llmc-golden-") as name:
        scratch = Path(name)
        manifest = replace(subject.manifest, no_text=subject.files.export_tokenizer(scratch))
        reader = PromptReader(scratch, manifest, manifest.max_seq_len)
        tasks = plan_tasks(manifest, attention_windows(subject.graphs), reader, prompts, new_tokens)
        request = subject.request() | {"tasks": [asdict(task) for task in tasks]}
        versions = run_recorder(request, scratch, options.reference_python)
        cases = _cases(tasks, recorded_outputs(scratch, len(tasks)), options.dtype)
    adapter = options.lora and short_name(options.lora)
    source = Source(subject.kind, short_name(subject.model), adapter, options.dtype, manifest.quantization)
    return Golden(Model.of(manifest), source, {"llmc": VERSION, **versions}, fingerprints(subject.files.tensors), cases)


def _record_engine(folder: Path, options: ReferenceOptions, prompts: Prompts, new_tokens: int) -> Golden:
    for name, value in asdict(options).items():
        if name != "device" and value != getattr(ReferenceOptions, name):
            raise LlmcError(f"{folder} is an engine, which runs as it was built. Leave out --{name.replace('_', '-')}.")
    manifest = read_manifest(folder)
    verify_files(folder, manifest, digests=False)
    graphs = load_rank_graphs(folder, manifest)
    reader = PromptReader(folder, manifest, manifest.max_seq_len)
    tasks = plan_tasks(manifest, attention_windows(graphs), reader, prompts, new_tokens)
    with replaying(folder, manifest, tasks, LoadOptions(device=options.device), None) as replay:
        cases = _cases(tasks, _engine_outputs(replay, manifest, tasks), manifest.dtype)
    versions = {**manifest.built_with, "llmc": VERSION, "python": platform.python_version()}
    return Golden(Model.of(manifest), Source.of(manifest), versions, manifest.source_tensors, cases)


def _engine_outputs(replay: Replay, manifest: Manifest, tasks: list[Task]) -> Iterator[Outputs]:
    for task in tasks:
        (probe,) = replay.run([Probe(replay, task, hidden=True)])
        yield Outputs(
            probe.tokens[len(task.prompt) :],
            taps=np.stack(list(probe.taps.values()), axis=1),
            hidden=np.concatenate(probe.hidden),
            logits=np.reshape(probe.logits, (task.new_tokens, manifest.vocab_size)),
            scores=replay.read("classify", [task.prompt])[0] if manifest.classifier else np.zeros(0),
        )


def _cases(tasks: list[Task], outputs: Iterable[Outputs], dtype: str) -> list[Case]:
    cases = []
    for task, output in zip(tasks, outputs, strict=True):
        if not output.finite:
            advice = "float16 overflowed: use bfloat16 or float32" if dtype == "float16" else "check the weights"
            raise LlmcError(f"The reference's own output holds NaN or infinity, so it makes no golden; {advice}.")
        cases.append(Case.of(task.prompt, task.positions, output))
    return cases

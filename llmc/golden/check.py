"""Checks an engine against a golden: its settings, each path that serves requests, and each layer alone."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from llmc.backends.targets import find_target
from llmc.base.checks import check_number
from llmc.base.errors import LlmcError, brief, some
from llmc.format.manifest import Manifest, read_manifest
from llmc.format.options import LoadOptions
from llmc.golden import isolated
from llmc.golden.case import Case
from llmc.golden.golden_file import FORMAT_1_POOLINGS, Golden, ModelOutline, Provenance, short_name
from llmc.golden.measures import Errors, Place
from llmc.golden.replay import Replay, replaying
from llmc.golden.report import Report
from llmc.golden.results import judge_alone, judge_paths
from llmc.golden.settings import Sentence, compare_settings
from llmc.golden.tolerances import Bar, roundings
from llmc.runtime.requests import ProbeRequest
from llmc.weights.recipes import Array


@np.errstate(all="ignore")
def check(
    folder: Path,
    golden: Golden,
    load: LoadOptions | None = None,
    adapter: Path | None = None,
    factor: float = 1.0,
    tolerance: str | None = None,
) -> Report:
    """`adapter` is loaded into one of the engine's slots.

    The limits are those of the rounding that `tolerance` names, or else of the engine's own, times `factor`.
    """
    check_number("tolerance_scale", factor, 0, 1e6, above=True)
    manifest, load = read_manifest(folder), load or LoadOptions()
    _check_same_model(folder, manifest, golden)
    engine = Provenance.of(manifest)
    if adapter:
        engine = replace(engine, adapter=short_name(str(adapter)))
    bar = Bar([tolerance] if tolerance else roundings(engine, golden.source), factor)

    cases = _cases_that_fit(manifest, golden)
    sentences = _sentences_that_fit(manifest, golden)
    lengths = [case.length for case in cases] + [sentence.tokens for sentence in sentences]
    errors = Errors(bar.near_tie)
    with replaying(folder, manifest, lengths, load, adapter) as replay:
        _measure_paths(replay, cases, errors)
        _measure_readouts(replay, golden, cases, sentences, errors)

    changed = [name for name, crc in manifest.source_tensors.items() if golden.tensors.get(name) != crc]
    notes = _notes(manifest, engine, golden, len(golden.cases) - len(cases), changed)
    alone = []
    # In float32 the paths show a fault far smaller, unless a tie between experts has loosened their limits.
    if bar.coarseness or (bar.coarseness is not None and any(place.after_tie for place in errors.rows)):
        if obstacle := _why_not_alone(manifest, golden):
            notes.append(f"No layer was judged alone, so a small fault may pass: {obstacle}.")
        elif golden.isolated:
            states, heads = _run_alone(folder, manifest, golden.isolated, load, adapter)
            head = "scores" if manifest.classifier else "logits"
            alone = judge_alone(golden.isolated, states, heads, head, errors, bar)
    return Report(
        engine=engine,
        reference=golden.source,
        layers=manifest.layers,
        bar=bar,
        findings=compare_settings(folder, manifest, golden.settings) if golden.settings else [],
        results=judge_paths(errors, bar),
        alone=alone,
        same_tokens=errors.same_tokens,
        same_labels=errors.same_labels,
        changed_tensors=changed,
        notes=notes,
    )


def _check_same_model(folder: Path, manifest: Manifest, golden: Golden) -> None:
    ours, theirs = asdict(ModelOutline.of(manifest)), asdict(golden.model)
    if name := next((name for name in ours if ours[name] != theirs[name]), None):
        raise LlmcError(
            f"The golden is for another model: its {name} is {brief(theirs[name])}, and that of {folder} is "
            f"{brief(ours[name])}. Record one from this engine's checkpoint."
        )
    if any(bool(case.continuation) != ("generate" in manifest.heads) for case in golden.cases):
        raise LlmcError(f"The golden's heads are not those of {manifest.architecture}. Record it again.")


def _cases_that_fit(manifest: Manifest, golden: Golden) -> list[Case]:
    cases = [case for case in golden.cases if case.length <= manifest.max_seq_len]
    if not cases:
        raise LlmcError(
            f"No prompt of the golden fits the engine's context of {manifest.max_seq_len} tokens. "
            "Build with a larger --max-seq-len, or record shorter prompts."
        )
    return cases


def _sentences_that_fit(manifest: Manifest, golden: Golden) -> list[Sentence]:
    recorded = golden.settings.sentences if golden.settings and manifest.no_text is None else []
    return [sentence for sentence in recorded if sentence.tokens <= manifest.max_seq_len]


def _measure_paths(replay: Replay, cases: list[Case], errors: Errors) -> None:
    def run(batch: list[Case], requests: list[ProbeRequest], prefill: str, decode: str) -> None:
        for case, seen in zip(batch, replay.run(requests), strict=True):
            errors.add_probe(case, seen, prefill, decode)

    # A step that generates wants no hidden states when it serves, and takes other kernels if it does.
    hidden = "generate" not in replay.manifest.heads
    requests = [
        ProbeRequest(
            case.task.as_prompt(), len(case.continuation), case.continuation, case.positions, hidden
        )
        for case in cases
    ]
    for case, request in zip(cases, requests, strict=True):
        run([case], [request], "prefill", "decode")
    if len(cases) > 1:
        run(cases, requests, "batch prefill", "batch decode")
    if replay.manifest.causal:
        # Odd and about half the longest prompt, so that chunks start inside blocks.
        chunk = (max(len(case.prompt) for case in cases) + 1) // 2 | 1
        first_steps = [replace(one, new_tokens=min(one.new_tokens, 1)) for one in requests]
        chunked = [replace(one, hidden=True, max_chunk=chunk) for one in first_steps]
        run(cases, chunked, "chunked prefill", "chunked prefill")


def _measure_readouts(
    replay: Replay, golden: Golden, cases: list[Case], sentences: list[Sentence], errors: Errors
) -> None:
    manifest = replay.manifest
    prompts = [case.task.as_prompt() for case in cases]
    path = "batch prefill" if len(cases) > 1 else "prefill"
    stage, index = ("pooling", 0) if golden.settings else ("embed", _format_1_pooling(manifest))
    if index is not None:
        for case, vector in zip(cases, replay.read("embed", prompts), strict=True):
            errors.add_vector(errors.place(case, stage, path), vector, case.embeddings[index])
    routed = any(len(case.margins) for case in cases)  # and the sentences' own ties were not recorded
    vectors = replay.read("embed", [sentence.text for sentence in sentences])
    for sentence, vector in zip(sentences, vectors, strict=True):
        errors.add_vector(Place(stage, path, after_tie=routed), vector, np.array(sentence.sketch))
    if manifest.classifier:
        errors.add_scores(cases, replay.read("classify", prompts), path)


def _format_1_pooling(manifest: Manifest) -> int | None:
    """Which of a case's embeddings the engine's is, if any."""
    kinds = {module.kind for module in manifest.embedding.modules} - {"normalize"}
    if kinds or manifest.embedding.truncate_dim or manifest.pooling not in FORMAT_1_POOLINGS:
        return None
    return FORMAT_1_POOLINGS.index(manifest.pooling)


def _why_not_alone(manifest: Manifest, golden: Golden) -> str | None:
    if golden.isolated is None:
        return "that takes a golden of format 2, recorded from a checkpoint in float32"
    if not find_target(manifest.target).rewires_at_load:
        return f"a {manifest.target} engine's layers are joined when it is built"
    if manifest.max_seq_len <= isolated.TOKENS:
        return f"that takes a context of over {isolated.TOKENS} tokens"
    return None


def _run_alone(
    folder: Path, manifest: Manifest, expected: isolated.Isolated, load: LoadOptions, adapter: Path | None
) -> tuple[Array, Array]:
    """The vectors that `expected.states` and `expected.heads` should be sketches of."""
    inputs = list(isolated.probe_inputs(expected.seed, expected.magnitudes, manifest.hidden_size))
    new_tokens, positions = int("generate" in manifest.heads), range(isolated.TOKENS)
    lengths = [isolated.TOKENS + new_tokens] * len(inputs)
    with replaying(folder, manifest, lengths, replace(load, isolate_layers=True), adapter) as replay:
        requests = [ProbeRequest(given, new_tokens, positions=positions, hidden=True) for given in inputs]
        seen = replay.run(requests)
        heads = replay.read("classify", inputs) if manifest.classifier else [one.logits for one in seen]
    # The odd taps are the layers' own outputs.
    layers = np.array([[one.taps[position][1::2] for position in positions] for one in seen])
    hidden = np.array([np.concatenate(one.hidden) for one in seen])
    return np.concatenate([layers.transpose(2, 0, 1, 3), hidden[None]]), np.reshape(
        heads, (len(inputs), -1)
    )


def _notes(
    manifest: Manifest, engine: Provenance, golden: Golden, skipped: int, changed: list[str]
) -> list[str]:
    notes = []
    if changed:
        count = f"{len(changed)} of {len(manifest.source_tensors)}"
        notes.append(f"The weights differ from the recorded ones in {count} tensors: {some(changed)}.")
    if engine.adapter != golden.source.adapter:
        adapters = (engine.adapter, golden.source.adapter)
        ours, theirs = (f"the adapter {name}" if name else "no adapter" for name in adapters)
        notes.append(f"The engine has {ours}, and the golden was recorded with {theirs}.")
    if skipped:
        notes.append(
            f"{skipped} of {len(golden.cases)} prompts went unchecked, "
            f"being longer than the engine's context of {manifest.max_seq_len} tokens."
        )
    if golden.settings is None:
        notes.append(
            "This golden has format 1, which does not cover the tokenizer, the chat template, the EOS ids, "
            "the choice of pooling or the labels. Record it again to check those."
        )
    elif manifest.no_text is None and not golden.settings.samples:
        notes.append("The golden holds no texts, so the tokenizer and the chat template went unchecked.")
    return notes

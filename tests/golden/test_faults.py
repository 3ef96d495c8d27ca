"""Planted faults fail a check, at the layer where they were planted."""

import numpy as np
import pytest

from llmc.backends.onnxruntime.executor import OrtExecutor
from llmc.golden.report import Result
from llmc.golden.tolerances import TOLERANCES
from llmc.runtime.step import Step
from tests.golden.support import FAULTS, PROJECT, altered_engine, scaled, verdict, verdict_on_fault

LLAMA = PROJECT / "llama.golden"
# The faults that stay within the limits of a 16-bit engine, as docs/golden.md lists them.
UNSEEN = {
    "float16": {("t5gemma", "weight")},
    "bfloat16": {("t5gemma", "weight"), ("decilm", "weight")} | {("persimmon", f) for f in ("weight", "rope", "bias")},
}


def fails_within(dtype, entry):
    values = {key: entry[key] for key in ("mean", "worst", "scale", "kl") if key in entry}
    return Result(entry["stage"], 0, entry["path"], entry["rows"], values, TOLERANCES[dtype], False).faults


@pytest.mark.parametrize(("name", "fault"), [(name, fault) for name in FAULTS for fault in FAULTS[name]])
def test_a_fault_is_found_at_its_layer(tmp_path, name, fault):
    result = verdict_on_fault(tmp_path, name, fault, PROJECT / f"{name}.golden")
    layer = FAULTS[name][fault][0]
    assert (result["first_bad_layer"], result["first_bad_stage"]) == (layer, f"layer {layer}")
    assert (result["first_bad_paths"] == ["decode", "batch decode"]) == (fault == "slot")
    assert bool(result["changed_tensors"]) == (fault in ("weight", "heads", "bias"))
    for dtype, unseen in UNSEEN.items():
        assert any(fails_within(dtype, entry) for entry in result["results"]) == ((name, fault) not in unseen), dtype


@pytest.mark.parametrize(
    ("name", "tensor", "stage", "layer"),
    [
        ("llama", "model.embed_tokens.weight", "embedding", 0),
        ("llama", "model.norm.weight", "final norm", 2),
        ("llama", "lm_head.weight", "logits", 2),
        ("llama-classifier", "classification_head.weight", "scores", 2),
        ("internlm2-reward", "v_head.weight", "scores", 2),
    ],
)
def test_a_lost_scale_outside_the_layers_is_named(tmp_path, name, tensor, stage, layer):
    """Every direction stays as it was, so a cosine would see none of these."""
    result = verdict(altered_engine(tmp_path, name, scaled(tensor, 1.01)), PROJECT / f"{name}.golden")
    assert (result["first_bad_stage"], result["first_bad_layer"]) == (stage, layer)
    assert result["changed_tensors"] == [tensor] and tensor in result["notes"][0]


@pytest.mark.parametrize(
    ("paths", "applies"),
    [
        ({"chunked prefill"}, lambda work, job, start: 0 < start < job.prompt_length),
        ({"chunked prefill", "batch prefill", "batch decode"}, lambda work, job, start: job is not work[0][0]),
    ],
)
def test_a_fault_of_chunks_or_batch_mates_is_found_on_those_paths(monkeypatch, tiny, built, paths, applies):
    class Faulty(Step):
        def __init__(self, work, block_size):
            super().__init__(work, block_size)
            for (job, start, _), row in zip(work, self.batch.query_starts, strict=False):
                self.batch.positions[row] += applies(work, job, start)

    monkeypatch.setattr("llmc.runtime.loop.Step", Faulty)
    result = verdict(built(tiny("llama")), LLAMA)
    assert result["first_bad_layer"] == 0 and set(result["first_bad_paths"]) == paths


def _after_each_step(monkeypatch, change):
    submit = OrtExecutor.submit

    def changed(self, batch):
        output = submit(self, batch)()
        change(output)
        return lambda: output

    monkeypatch.setattr(OrtExecutor, "submit", changed)


def test_a_wrong_sampler_fails(monkeypatch, tiny, built):
    _after_each_step(monkeypatch, lambda output: setattr(output, "tokens", [token ^ 1 for token in output.tokens]))
    result = verdict(built(tiny("llama")), LLAMA)
    assert result["first_bad_stage"] == "logits" and "greedy token" in result["summary"]


def test_nan_fails_at_a_position_that_the_golden_does_not_keep(monkeypatch, tiny, built, recorded):
    def poison(output):
        output.taps[2, 100:101] = np.nan

    _after_each_step(monkeypatch, poison)
    result = verdict(built(tiny("llama")), recorded(tiny("llama")))
    assert result["first_bad_layer"] == 1 and "NaN" in result["summary"] and "bfloat16" not in result["summary"]


@pytest.mark.parametrize("name", ["llama", "llama-classifier"])
def test_infinite_weights_fail_and_are_no_error(tmp_path, name):
    engine = altered_engine(tmp_path, name, scaled("model.layers.1.mlp.down_proj.weight", np.inf))
    result = verdict(engine, PROJECT / f"{name}.golden", "--plot", tmp_path / "nan.svg")
    assert result["first_bad_layer"] == 1 and "NaN or infinity" in result["summary"]


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_float16_overflow_suggests_bfloat16(tmp_path):
    change = scaled("encoder.layers.1.mlp.up_proj.weight", 5e4)
    engine = altered_engine(tmp_path, "t5gemma", change, target="cuda", dtype="float16")
    result = verdict(engine, PROJECT / "t5gemma.golden")
    assert result["first_bad_layer"] == 1 and "--dtype bfloat16" in result["summary"]

"""The benchmarks run, check llmc first, and write their three files. Their figures are not judged here."""

import json

import pytest

from benchmarks import cpu, gpu


def figures(stem):
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "| Work | System |" in stem.with_suffix(".md").read_text()
    found = json.loads(stem.with_suffix(".json").read_text())["figures"]
    return {figure["work"] for figure in found if figure["system"] == "llmc" and figure["value"] is not None}


def test_cpu(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(cpu, "measure_host", lambda report: None)  # seconds of fixed work, which no option shortens
    sizes = ["--input-tokens", "8", "--output-tokens", "2", "--runs", "1"]
    cpu.main(["--model", str(tiny("llama")), *sizes, "--out", str(tmp_path / "cpu")])
    assert {"float32, batch 8", "int4, 32 mixed requests"} <= figures(tmp_path / "cpu")


@pytest.mark.skipif(not gpu.INTERPRETED, reason="with a GPU this would be the real benchmark")
def test_gpu_rehearsal(tmp_path):
    gpu.main(["kernels", "pooling", "families", "--out", str(tmp_path / "gpu")])
    assert len(figures(tmp_path / "gpu")) == 7

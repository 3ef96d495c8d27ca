"""The check at a cuda engine's first load, and `llmc doctor`, on compiled kernels."""

import json

import pytest

import llmc
from llmc.backends.cuda.gpu import Gpu
from llmc.backends.self_check import kernels
from llmc.base.disk_cache import recall
from llmc.format.manifest import read_manifest
from llmc.format.options import LoadOptions
from llmc.ops import PagedAttention
from tests.support import commands

pytestmark = [pytest.mark.ptx, pytest.mark.gpu]


@pytest.fixture(autouse=True)
def unchecked(monkeypatch, tmp_path):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "recall", recall)


def check(folder):
    manifest = read_manifest(folder)
    gpu = Gpu(folder, manifest, LoadOptions())
    with gpu.active():
        kernels.require_self_check(folder, manifest, gpu)
    gpu.close()


def break_a_candidate(monkeypatch):
    """One that timing may choose, and that computes nothing."""
    monkeypatch.setattr(PagedAttention, "candidates", lambda *_: {"idle": lambda *_: None})


def test_a_pass_is_remembered_for_that_kind_of_engine(tiny, built, monkeypatch):
    check(built(tiny("llama"), "cuda", "bfloat16"))
    break_a_candidate(monkeypatch)
    check(built(tiny("qwen2"), "cuda", "bfloat16"))
    with pytest.raises(llmc.LlmcError, match="will not serve"):
        check(built(tiny("llama"), "cuda", "bfloat16", kv_dtype="fp8"))


@pytest.mark.parametrize(("quantize", "kv_dtype"), [("int4", "auto"), ("fp8", "fp8")])
def test_quantised_kernels_pass(tiny, built, quantize, kv_dtype):
    check(built(tiny("llama"), "cuda", "bfloat16", quantize=quantize, kv_dtype=kv_dtype))


def test_an_engine_does_not_load_on_wrong_kernels(tiny, built, monkeypatch, tmp_path):
    break_a_candidate(monkeypatch)
    with pytest.raises(
        llmc.LlmcError, match=r"will not serve: in bfloat16, a prefill is off by.*--target cpu"
    ):
        llmc.load(built(tiny("llama"), "cuda", "bfloat16"), max_batch_tokens=16, max_batch_size=1)
    assert not list(tmp_path.glob("cache/self-check/*"))


def test_doctor(tiny, built):
    done = commands.llmc("doctor", built(tiny("llama"), "cuda", "bfloat16"), "--json")
    report = json.loads(done.out)
    assert [(c["name"], c["status"]) for c in report["checks"]] == [
        ("cuda", "passed"),
        ("engine", "passed"),
    ], report
    assert report["devices"][1]["device"] == "cuda:0"

"""The oracles end to end, on a GPU and whichever TensorRT builds for it. `make test-tensorrt` runs these."""

import numpy as np
import pytest
import torch

import llmc
from tests.support import reference
from tests.support.adapters import write_adapter, write_merged
from tests.support.checkpoints import random_prompts
from tests.support.commands import llmc as run
from tests.support.oracles import FIVE, TOLERANCE, assert_matches, oracle

pytestmark = [pytest.mark.tensorrt, pytest.mark.filterwarnings("ignore::llmc.base.errors.LlmcWarning")]


@pytest.mark.parametrize(
    "name", [*FIVE, "llama", "qwen3", "gemma2", "llama-gptq", "llama-awq", "llama-fp8"]
)
def test_oracles(built, name):
    folder, expected = oracle(name)
    for options in ({}, {"max_batch_tokens": 7, "kv_cache_tokens": 256}):
        with llmc.load(built(folder, "tensorrt"), **options) as engine:
            assert_matches(engine, expected)


@pytest.mark.parametrize(("dtype", "upstream_error"), [("float16", 0.04), ("bfloat16", 0.25)])
@pytest.mark.parametrize("name", FIVE)
def test_oracles_in_16_bits(built, name, dtype, upstream_error):
    folder, expected = oracle(name)
    with llmc.load(built(folder, "tensorrt", dtype)) as engine:
        assert_matches(engine, expected, upstream_error, new_tokens=16 * (dtype == "float16"))


def test_a_step_too_long_to_be_captured_with_an_adapter(tiny, built, tmp_path):
    adapter, prompts = write_adapter(tmp_path / "adapter", tiny("llama")), random_prompts(*[200] * 8)
    model = reference.reference_model(write_merged(tmp_path / "merged", tiny("llama"), adapter))
    with llmc.load(built(tiny("llama"), "tensorrt", adapter_slots=2)) as engine:
        engine.load_adapter("tuned", adapter)
        completions = engine.generate(prompts, max_tokens=1, adapter="tuned")
        logits = engine.logits(prompts[0], adapter="tuned")
    assert [c.token_ids for c in completions] == [reference.greedy(model, prompt, 1) for prompt in prompts]
    np.testing.assert_allclose(logits, reference.logits(model, prompts[0]), atol=TOLERANCE)


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
def test_golden_check(tiny, built, tmp_path, quantize):
    assert run("golden", "record", tiny("llama"), "-o", tmp_path / "golden.json").status == 0
    checked = run(
        "golden",
        "check",
        built(tiny("llama"), "tensorrt", "bfloat16", quantize=quantize),
        tmp_path / "golden.json",
    )
    assert checked.status == 0, checked.out + checked.err


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}] if torch.cuda.device_count() > 1 else [{"tp": 1}])
def test_as_many_ranks_as_there_are_gpus_up_to_two(built, layout):
    folder, expected = oracle("llama")
    with llmc.load(built(folder, "tensorrt", **layout)) as engine:
        assert_matches(engine, expected)

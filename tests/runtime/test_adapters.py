"""Adapters come and go while an engine runs. Each is held to transformers on a checkpoint with it merged."""

import numpy as np
import pytest

import llmc
from tests.support import reference
from tests.support.adapters import write_adapter, write_merged
from tests.support.checkpoints import random_prompts
from tests.support.oracles import TOLERANCE

PROMPTS = random_prompts(40, 5, 19, 9)
GREEDY = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    root, base = tmp_path_factory.mktemp("adapters"), tiny("llama")
    return {
        "full": write_adapter(root / "full", base, rank=16),
        "small": write_adapter(root / "small", base, seed=1, rank=3, targets=["v_proj", "up_proj"]),
    }


@pytest.fixture(scope="module")
def models(tiny, adapters):
    folders = {
        name: write_merged(folder / "merged", tiny("llama"), folder) for name, folder in adapters.items()
    }
    return {
        name: reference.reference_model(folder) for name, folder in {None: tiny("llama"), **folders}.items()
    }


@pytest.fixture
def engine(tiny, built):
    with llmc.load(built(tiny("llama"), adapter_slots=2), max_batch_tokens=32) as engine:
        yield engine


def check_mixed_batch(engine, adapters, models, prompts, count):
    for name, folder in adapters.items():
        engine.load_adapter(name, folder)
    names = ["full", None, "small", "full"]
    completions = engine.generate(prompts, adapter=names, max_tokens=count, ignore_eos=True, logprobs=0)
    for completion, prompt, name in zip(completions, prompts, names, strict=True):
        assert completion.token_ids == reference.greedy(models[name], prompt, count)
        logits = reference.forward(models[name], prompt + completion.token_ids[:-1]).logits[0, -count:]
        chosen = [
            step[token] for step, token in zip(completion.logprobs, completion.token_ids, strict=True)
        ]
        np.testing.assert_allclose(chosen, logits.log_softmax(1).amax(1), rtol=0, atol=TOLERANCE)


def test_different_adapters_share_a_batch(engine, adapters, models):
    check_mixed_batch(engine, adapters, models, PROMPTS, 6)


@pytest.mark.kernels
def test_different_adapters_share_the_fused_decode_step(tiny, built, adapters, models):
    with llmc.load(built(tiny("llama"), "cuda", adapter_slots=2), kv_cache_tokens=512) as engine:
        check_mixed_batch(engine, adapters, models, random_prompts(4, 2, 3, 1), 3)


def test_given_embeddings_skip_the_tables_adapter(engine, adapters, models):
    engine.load_adapter("full", adapters["full"])
    embeds = np.random.RandomState(0).randn(5, 64).astype(np.float32) / 5
    expected = reference.logits(models["full"], embeds)
    np.testing.assert_allclose(engine.logits(embeds, adapter="full"), expected, rtol=0, atol=TOLERANCE)


def test_a_reused_slot_and_name_keep_neither_weights_nor_cached_prefixes(engine, adapters, models):
    for name in ("full", "small", None):
        if name:
            engine.load_adapter("tuned", adapters[name])
        (completion,) = engine.generate([PROMPTS[0]], adapter=name and "tuned", **GREEDY)
        assert completion.token_ids == reference.greedy(models[name], PROMPTS[0], 6)
        if name:
            engine.unload_adapter("tuned")


def test_a_running_request_keeps_its_adapter(engine, adapters, models):
    engine.load_adapter("tuned", adapters["full"])
    stream = engine.stream(PROMPTS[1], adapter="tuned", max_tokens=40, ignore_eos=True)
    tokens = list(next(stream).token_ids)
    engine.unload_adapter("tuned")
    engine.load_adapter("tuned", adapters["small"])
    tokens += [token for delta in stream for token in delta.token_ids]
    assert tokens == reference.greedy(models["full"], PROMPTS[1], 40)


def test_refusals_leave_the_loaded_adapters_alone(engine, adapters, models, tiny, tmp_path):
    engine.load_adapter("full", adapters["full"])
    with pytest.raises(llmc.LlmcError, match="already loaded"):
        engine.load_adapter("full", adapters["small"])
    with pytest.raises(llmc.LlmcError, match="--adapter-rank 17"):
        engine.load_adapter("wide", write_adapter(tmp_path, tiny("llama"), rank=17))
    for name in ("", 3, "x" * 5000):
        with pytest.raises(llmc.LlmcError, match="name"):
            engine.load_adapter(name, adapters["small"])
    for path in (tmp_path / "absent", tmp_path / ("x" * 300), "a\0b"):
        with pytest.raises(llmc.LlmcError, match="not a PEFT adapter's folder"):
            engine.load_adapter("small", path)
    engine.load_adapter("small", adapters["small"])
    with pytest.raises(llmc.LlmcError, match="All 2 adapter slots"):
        engine.load_adapter("third", adapters["small"])
    for name in ("wide", None, ["full"]):
        with pytest.raises(llmc.LlmcError, match="Loaded: full, small"):
            engine.unload_adapter(name)
    with pytest.raises(llmc.LlmcError, match="Loaded: full, small"):
        engine.generate([PROMPTS[1]], adapter="wide")
    (completion,) = engine.generate([PROMPTS[1]], adapter="full", **GREEDY)
    assert completion.token_ids == reference.greedy(models["full"], PROMPTS[1], 6)


def test_an_engine_without_slots_says_how_to_get_them(tiny, built, adapters):
    with llmc.load(built(tiny("llama"))) as engine, pytest.raises(llmc.LlmcError, match="--adapter-slots"):
        engine.load_adapter("full", adapters["full"])

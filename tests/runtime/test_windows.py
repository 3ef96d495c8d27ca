"""Sliding layers free the blocks behind their window."""

import pytest

import llmc
from tests.support import reference
from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint

TARGETS = ["cpu", "ort-cpu"]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    config = {**CONFIGS["mistral"], "sliding_window": 32, "max_position_embeddings": 512}
    return write_checkpoint(tmp_path_factory.mktemp("mistral"), config)


def assert_greedy(model, prompt, completion):
    """One pass of the reference over the whole answer, which is quicker than one for each token."""
    logits = reference.logits(model, prompt + completion.token_ids[:-1])
    assert completion.token_ids == logits[len(prompt) - 1 :].argmax(axis=1).tolist()


@pytest.mark.parametrize("target", TARGETS)
def test_ten_windows_from_a_pool_of_one_and_two_blocks(mistral, built, target):
    model, (short, long) = reference.reference_model(mistral), random_prompts(7, 150)
    with llmc.load(built(mistral, target), kv_cache_tokens=64) as engine:
        (completion,) = engine.generate(short, max_tokens=320, ignore_eos=True)
        assert len(completion.token_ids) == 320 and engine.stats()["preemptions"] == 0
        assert_greedy(model, short, completion)
        for hits in (0, 144):
            assert_greedy(model, long, *engine.generate(long, max_tokens=4, ignore_eos=True))
            assert engine.stats()["prefix_hit_tokens"] == hits


@pytest.mark.parametrize("target", TARGETS)
def test_full_and_sliding_layers_have_a_pool_each(tiny, built, target):
    model, prompts = reference.reference_model(tiny("gemma2")), random_prompts(150, 9, 170)
    with llmc.load(built(tiny("gemma2"), target), max_batch_size=2, max_batch_tokens=32) as engine:
        full, sliding = engine._runtime.limits.groups
        assert not full.window and sliding.blocks < 170 / 16
        for _ in range(2):
            for prompt, completion in zip(prompts, engine.generate(prompts, max_tokens=40), strict=True):
                assert_greedy(model, prompt, completion)

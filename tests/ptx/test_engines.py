"""Whole engines in bfloat16, as captured graphs of compiled kernels, against transformers in float32.

They run on a real GPU too. The families' goldens and the op cases join this suite through plugin.py.
"""

import re
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

import llmc
from llmc.backends.cuda.tuning import Tuner
from tests.golden.support import PROJECT, assert_passes
from tests.ptx import gpu
from tests.support import reference
from tests.support.adapters import write_adapter, write_merged
from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint

pytestmark = [pytest.mark.ptx, pytest.mark.gpu]
# In nats. transformers' own bfloat16 is this far from its float32: see the first test.
TOLERANCE = 0.25
SMALL = {"max_batch_tokens": 96, "max_batch_size": 20, "kv_cache_tokens": 2048}
model_of = cache(reference.reference_model)


def timing_picks(place):
    """The first candidates are the usual kernels, and the last are the furthest from them."""
    return mock.patch.object(Tuner, "fastest", lambda self, key, names, *_, **__: list(names)[place])


def load(folder, picks=0, **options):
    with timing_picks(picks):
        return llmc.load(folder, **SMALL | options)


@contextmanager
def only_replays():
    """On the stand-in, checks that requests replay graphs and wait for no compiler."""
    loaded, replays = len(gpu.loaded), len(gpu.replays)
    yield
    assert gpu.loaded[loaded:] == []
    assert len(gpu.replays) > replays or not gpu.loaded


@contextmanager
def serving(folder, picks=0, **options):
    with load(folder, picks, **options) as engine, only_replays():
        yield engine


def log_probabilities(model, tokens):
    return reference.forward(model, tokens).logits[0].float().log_softmax(1).numpy()


def error(checkpoint, prompt, completion):
    """The worst of the log-probabilities that the engine reported, given its own tokens."""
    expected = log_probabilities(model_of(checkpoint), prompt + completion.token_ids)[len(prompt) - 1 : -1]
    steps = zip(expected, completion.logprobs, strict=True)
    return max(abs(row[token] - value) for row, reported in steps for token, value in reported.items())


def assert_follows(engine, checkpoint, prompts, tokens=4, **request):
    completions = engine.generate(prompts, max_tokens=tokens, ignore_eos=True, logprobs=5, **request)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.token_ids) == tokens
        assert error(checkpoint, prompt, completion) < TOLERANCE
    return completions


def assert_greedy(completion):
    for token, reported in zip(completion.token_ids, completion.logprobs, strict=True):
        assert reported[token] == max(reported.values())


@pytest.fixture(scope="module", params=[0, -1], ids=["usual", "candidates"])
def loaded_llama(request, tiny, built):
    with load(built(tiny("llama"), "cuda", "bfloat16"), request.param) as engine:
        yield engine


@pytest.fixture
def llama(loaded_llama):
    with only_replays():
        yield loaded_llama


def test_the_tolerance_is_that_of_bfloat16(tiny):
    (prompt,) = random_prompts(200)
    exact = log_probabilities(model_of(tiny("llama")), prompt)
    rounded = log_probabilities(reference.reference_model(tiny("llama")).to(torch.bfloat16), prompt)
    assert TOLERANCE / 2 < np.abs(rounded - exact).max() < 2 * TOLERANCE


@pytest.mark.parametrize("lengths", [[70], [1, 5, 130], range(1, 21)], ids=["alone", "chunked", "twenty"])
def test_greedy(llama, tiny, lengths):
    for completion in assert_follows(llama, tiny("llama"), random_prompts(*lengths)):
        assert_greedy(completion)


def test_sampling(llama, tiny):
    settings = {"temperature": 1.5, "top_k": 3, "top_p": 0.99, "min_p": 0.01, "seed": 1}
    prompts = random_prompts(5, 9, 12)
    completions = assert_follows(llama, tiny("llama"), prompts, 8, **settings)
    ranks = [
        sum(value > reported[token] for value in reported.values())
        for completion in completions
        for token, reported in zip(completion.token_ids, completion.logprobs, strict=True)
    ]
    assert set(ranks) == {0, 1, 2}


def test_penalties(llama, tiny):
    (completion,) = assert_follows(llama, tiny("llama"), random_prompts(5), 24, frequency_penalty=2.0)
    (plain,) = llama.generate(random_prompts(5), max_tokens=24, ignore_eos=True)
    assert len(set(completion.token_ids)) > len(set(plain.token_ids))


def test_embeddings(llama, tiny):
    prompts = random_prompts(1, 9, 40)
    hidden = np.stack(
        [reference.forward(model_of(tiny("llama")), p).hidden_states[-1][0, -1] for p in prompts]
    )
    expected = hidden / np.linalg.norm(hidden, axis=1, keepdims=True)
    assert np.linalg.norm(llama.embed(prompts) - expected, axis=1).max() < 0.05


def test_adapters(tiny, built, tmp_path):
    checkpoints = {None: tiny("llama")}
    with serving(built(tiny("llama"), "cuda", "bfloat16", adapter_slots=2), max_batch_size=4) as engine:
        for seed, name in enumerate(("first", "second")):
            adapter = write_adapter(tmp_path / name, tiny("llama"), seed=seed)
            engine.load_adapter(name, adapter)
            checkpoints[name] = write_merged(tmp_path / f"{name}-merged", tiny("llama"), adapter)
        prompts, names = random_prompts(5, 40, 9), ["second", None, "first"]
        completions = engine.generate(prompts, max_tokens=4, ignore_eos=True, logprobs=5, adapter=names)
    for prompt, chosen, completion in zip(prompts, names, completions, strict=True):
        for name, checkpoint in checkpoints.items():
            assert (error(checkpoint, prompt, completion) < TOLERANCE) == (name == chosen)


@pytest.mark.parametrize(
    ("quantize", "kv_dtype", "picks"), [("int4", "fp8", -1), ("int8", "auto", 0), ("fp8", "fp8", 0)]
)
def test_quantised_weights(tiny, built, quantize, kv_dtype, picks):
    folder = built(tiny("llama"), "cuda", "bfloat16", quantize=quantize, kv_dtype=kv_dtype)
    with timing_picks(picks):
        assert_passes(folder, PROJECT / "llama.golden", "--max-batch-tokens", 96)


@pytest.mark.parametrize("picks", [0, -1], ids=["usual", "candidates"])
def test_drafts_are_verified(tiny, built, picks):
    """Random weights soon repeat themselves, which gives the draft both right and wrong guesses."""
    prompts = [list(range(3, 127)), random_prompts(6)[0] * 3]
    with serving(
        built(tiny("llama"), "cuda", "bfloat16"), picks, max_batch_size=2, draft="ngram"
    ) as engine:
        completions = assert_follows(engine, tiny("llama"), prompts, 40)
        stats = engine.stats()
    assert stats["drafted_tokens"] > stats["accepted_tokens"] > 0
    for completion in completions:
        assert_greedy(completion)


def test_token_masks(talking, built):
    with serving(built(talking("llama"), "cuda", "bfloat16"), max_batch_size=2) as engine:
        for settings in ({}, {"temperature": 1.0, "top_k": 5, "seed": 0}):
            completions = engine.generate(
                ["a", "Hello there"], regex=r"[0-9]{3}-[ab]{2}", max_tokens=12, **settings
            )
            assert all(re.fullmatch(r"[0-9]{3}-[ab]{2}", completion.text) for completion in completions)


def test_sliding_windows(tiny, built):
    """Far enough that the sliding layers give blocks back."""
    with serving(
        built(tiny("gemma2"), "cuda", "bfloat16"), max_batch_tokens=32, max_batch_size=2
    ) as engine:
        assert_follows(engine, tiny("gemma2"), random_prompts(70, 9), 20)


def test_experts(built, tmp_path):
    """Each token takes every expert, or rounding would change some choices. The op's own cases test those."""
    checkpoint = write_checkpoint(tmp_path, CONFIGS["granite-moe"] | {"num_experts_per_tok": 4})
    with serving(built(checkpoint, "cuda", "bfloat16"), max_batch_tokens=32, max_batch_size=2) as engine:
        assert_follows(engine, checkpoint, random_prompts(70, 9), 20)


def test_smollm2_passes_its_golden(smollm2, built):
    replays = len(gpu.replays)
    result = assert_passes(
        built(smollm2, "cuda", "bfloat16"), PROJECT / "smollm2.golden", "--max-batch-tokens", 64
    )
    assert result["roundings"] == ["float32", "bfloat16"]
    assert len(gpu.replays) > replays or not gpu.loaded

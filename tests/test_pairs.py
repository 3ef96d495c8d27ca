"""Features in pairs: each case is one build, and together they hold every pair of values of two features.

An adapter's base is the tiny model minus that adapter, so every case must pass the tiny model's own golden.
TensorRT, several processes and quantised checkpoints have further pairs in tests/backends and tests/graphs.
"""

import json
from contextlib import nullcontext

import numpy as np
import pytest
from allpairspy import AllPairs

import llmc
from tests.golden.support import PROJECT, assert_passes
from tests.support.adapters import write_adapter, write_merged
from tests.support.checkpoints import FIVE, random_prompts
from tests.support.ranks import ranks_in_threads

FEATURES = [
    FIVE,
    ["dense", "int8", "int4", "fp8"],
    ["plain", "merged", "slot"],
    ["auto", "fp8"],
    ["one", "tp", "pp"],
]


def base_of(tmp_path, model):
    adapter, inverse = (write_adapter(tmp_path / name, model) for name in ("adapter", "inverse"))
    settings = json.loads((inverse / "adapter_config.json").read_text())
    (inverse / "adapter_config.json").write_text(
        json.dumps(settings | {"lora_alpha": -settings["lora_alpha"]})
    )
    return write_merged(tmp_path / "base", model, inverse), adapter


@pytest.mark.filterwarnings("ignore:.*has no FP8")
@pytest.mark.parametrize(
    ("name", "weights", "lora", "cache", "layout", "target"),
    [(*case, "cpu") for case in AllPairs(FEATURES)]
    + [
        pytest.param(name, weights, lora, cache, "one", "cuda", marks=pytest.mark.kernels)
        for name, weights, lora, cache in [
            ("llama-classifier", "fp8", "slot", "fp8"),
            ("t5gemma", "int4", "merged", "auto"),
            ("internlm2", "int8", "slot", "fp8"),
        ]
    ],
)
def test_pair(tmp_path, tiny, name, weights, lora, cache, layout, target):
    model, adapter = (tiny(name), None) if lora == "plain" else base_of(tmp_path, tiny(name))
    options = {"quantize": None if weights == "dense" else weights, "kv_dtype": cache}
    options |= {"plain": {}, "merged": {"lora": adapter}, "slot": {"adapter_slots": 2}}[lora]
    out = llmc.build(
        model, tmp_path / "engine", target, "float32", **options, **({} if layout == "one" else {layout: 2})
    )
    with nullcontext() if layout == "one" else ranks_in_threads():
        assert_passes(out, PROJECT / f"{name}.golden", *(["--adapter", adapter] if lora == "slot" else []))
        with llmc.load(out, kv_cache_tokens=256, threads=1) as engine:
            if lora == "slot":
                engine.load_adapter("own", adapter)
            cold, warm = (
                engine.embed(random_prompts(33), adapter="own" if lora == "slot" else None)
                for _ in range(2)
            )
            assert engine.stats()["prefix_hit_tokens"] == (0 if name == "t5gemma" else 32)
    # Rounded activations and keys can fall to either side of a step when the sums before them are reordered.
    np.testing.assert_allclose(warm, cold, atol=2e-4 if (weights, cache) == ("dense", "auto") else 0.02)

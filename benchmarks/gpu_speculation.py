"""Decoding with an EAGLE-3 head of random weights, at an accepted length of 3.

Such a head guesses nothing right. So it does all its work, and its guesses are then replaced by two right ones
and wrong ones after them. At a very high temperature the seed alone decides which tokens are right.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

import llmc
from benchmarks.gpu_engines import Benchmark
from benchmarks.timing import decode_rate, random_prompts
from llmc.runtime.speculation.eagle import EagleHead

_RIGHT_GUESSES, _DRAFT_VOCABULARY = 2, 32_000
_SETTINGS: dict[str, Any] = {"temperature": 1000.0, "seed": 0, "ignore_eos": True}


def _write_head(folder: Path, target: Mapping[str, Any]) -> Path:
    """In the layout of the published head for Llama-3.1-8B, which has no embedding table of its own."""
    hidden, inner, layers = target["hidden_size"], target["intermediate_size"], target["num_hidden_layers"]
    kv_width = hidden // target["num_attention_heads"] * target["num_key_value_heads"]
    vocabulary = min(_DRAFT_VOCABULARY, target["vocab_size"])
    matrices = {
        "fc": (hidden, 3 * hidden),
        "midlayer.self_attn.q_proj": (hidden, 2 * hidden),
        "midlayer.self_attn.k_proj": (kv_width, 2 * hidden),
        "midlayer.self_attn.v_proj": (kv_width, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, hidden),
        "midlayer.mlp.gate_proj": (inner, hidden),
        "midlayer.mlp.up_proj": (inner, hidden),
        "midlayer.mlp.down_proj": (hidden, inner),
        "lm_head": (vocabulary, hidden),
    }
    norms = (
        "midlayer.input_layernorm",
        "midlayer.hidden_norm",
        "midlayer.post_attention_layernorm",
        "norm",
    )
    weights = {name: torch.randn(shape) / shape[1] ** 0.5 for name, shape in matrices.items()}
    weights |= {name: torch.ones(hidden) for name in norms}
    tensors = {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}
    config = {
        **target,
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": vocabulary,
        "eagle_aux_hidden_state_layer_ids": [min(2, layers), layers // 2, max(layers - 3, 0)],
    }
    folder.mkdir()
    save_file(tensors | {"d2t": torch.zeros(vocabulary, dtype=torch.int64)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def measure_speculation(bench: Benchmark, name: str, checkpoint: Path, folder: Path) -> None:
    """`folder` is an engine of `checkpoint`."""
    config = json.loads((checkpoint / "config.json").read_text())
    source = _write_head(bench.scratch / "head", config)
    head = llmc.build(source, bench.scratch / "draft", "cuda", bench.dtype, force=True)
    shutil.rmtree(source)
    (prompt,) = prompts = random_prompts(1, bench.size(128))
    tokens = 256 if bench.real else 8
    script, propose = list(prompt), EagleHead.propose

    def scripted(proposer: EagleHead, counts: Any) -> dict[Any, tuple[int, ...]]:
        guesses = {}
        for job, made in propose(proposer, counts).items():
            right = script[len(job.tokens) :][: len(made)]
            guesses[job] = (*right[:_RIGHT_GUESSES], *(token ^ 1 for token in right[_RIGHT_GUESSES:]))
        return guesses

    with llmc.load(folder, draft=head, prefix_caching=False, max_batch_size=1) as engine:
        with mock.patch.object(EagleHead, "propose", lambda *_: {}):
            script += engine.generate(prompts, max_tokens=tokens, **_SETTINGS)[0].token_ids

        def generate(prompts: list[list[int]], count: int) -> object:
            return engine.generate(prompts, max_tokens=count, **_SETTINGS)

        with mock.patch.object(EagleHead, "propose", scripted):
            generate(prompts, tokens)
            stats = engine.stats()
            rate = decode_rate(generate, prompts, tokens, bench.runs)
    steps = tokens - 1 - stats["accepted_tokens"]
    length, drafts = (tokens - 1) / steps, stats["drafted_tokens"] / steps
    note = f"scripted to an accepted length of {length:.2f}, with {drafts:.1f} drafts a step; goal 400 at 3"
    bench.report.add(f"{name} with an EAGLE-3 head, decode at batch 1", "llmc", rate, "tokens/s", note)

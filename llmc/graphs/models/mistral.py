"""Mistral (Llama with one sliding window for every layer) and Mixtral (the same with experts)."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.experts import expert_count, experts
from llmc.graphs.family import Family
from llmc.graphs.layers import windows
from llmc.graphs.models import llama
from llmc.graphs.module import Module


def one_window(config: Config) -> list[int]:
    config.unsupported("layer_types")  # as in Ministral, which transformers' Mistral would run wrongly
    return windows(config, lambda layer: config.get("sliding_window") is not None)


def _decoder(model: Module, config: Config, feed_forward: llama.FeedForward) -> Value:
    interleaved = config.flag("rope_interleaved")  # set for checkpoints in Mistral's own format
    sizes = one_window(config)
    return llama.decoder(model, config, feed_forward, interleaved=interleaved, layer_windows=sizes)


def mistral(model: Module, config: Config) -> Value:
    return _decoder(model, config, llama.mlp(config))


def mixtral(model: Module, config: Config) -> Value:
    def mixture(layer: Module, index: int, x: Value) -> Value:
        block = layer["mlp" if layer.has("mlp") else "block_sparse_moe"]
        logits = block["gate"].linear(x, expert_count(config), "router")
        return experts(block, x, logits, config, config.size("intermediate_size"), names=("w1", "w3", "w2"))

    return _decoder(model, config, mixture)


DEFAULTS = {
    **llama.DEFAULTS,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
    "default_context": 131072,
}
MIXTRAL_DEFAULTS = {
    **DEFAULTS,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
MISTRAL = Family("Mistral", ("mistral",), mistral, DEFAULTS)
MIXTRAL = Family("Mixtral", ("mixtral",), mixtral, MIXTRAL_DEFAULTS)

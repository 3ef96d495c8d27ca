"""Qwen2 (Llama with q, k and v biases), Qwen3 (with norms on the q and k heads) and Qwen3 with experts."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.experts import expert_count, experts
from llmc.graphs.family import Family
from llmc.graphs.layers import windows
from llmc.graphs.models import llama, mistral
from llmc.graphs.module import Module


def _windows(config: Config) -> list[int]:
    if not config.flag("use_sliding_window") or config.get("sliding_window") is None:
        if any(windows(config, lambda layer: False)):
            config.refuse("use_sliding_window", "true, since layer_types has sliding layers")
        return [0] * config.layers
    return windows(config, lambda layer: layer >= config.size("max_window_layers", least=0))


def qwen2(model: Module, config: Config) -> Value:
    return llama.decoder(model, config, llama.mlp(config), qkv_bias=True, layer_windows=_windows(config))


def _decoder(model: Module, config: Config, feed_forward: llama.FeedForward, sizes: list[int]) -> Value:
    bias = config.flag("attention_bias")
    return llama.decoder(
        model, config, feed_forward, qkv_bias=bias, output_bias=bias, qk_norm=True, layer_windows=sizes
    )


def qwen3(model: Module, config: Config) -> Value:
    return _decoder(model, config, llama.mlp(config), _windows(config))


def qwen3_moe(model: Module, config: Config) -> Value:
    dense_layers, step = config.indices("mlp_only_layers"), config.size("decoder_sparse_step")
    count = expert_count(config, "num_local_experts" if config.get("num_local_experts") else "num_experts")
    inner, normalize = config.size("moe_intermediate_size"), config.flag("norm_topk_prob")

    def mixture(layer: Module, index: int, x: Value) -> Value:
        if index in dense_layers or (index + 1) % step:
            return llama.mlp(config)(layer, index, x)
        logits = layer["mlp.gate"].linear(x, count, "router")
        return experts(layer["mlp"], x, logits, config, inner, normalize)

    sizes = mistral.one_window(config) if config.flag("use_sliding_window") else []
    return _decoder(model, config, mixture, sizes)


DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "eos_token_id": None,
    "default_context": 32768,
}
MOE_DEFAULTS = {
    **DEFAULTS,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
QWEN2 = Family("Qwen2", ("qwen2",), qwen2, DEFAULTS)
QWEN3 = Family("Qwen3", ("qwen3",), qwen3, {**DEFAULTS, "head_dim": 128})
QWEN3_MOE = Family("Qwen3Moe", ("qwen3_moe",), qwen3_moe, MOE_DEFAULTS)

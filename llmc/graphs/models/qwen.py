"""Qwen2 (Llama with q, k and v biases) and Qwen3 (Llama with norms on the q and k heads)."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import DECODER_FORMS, Family
from llmc.graphs.layers import windows
from llmc.graphs.models import llama
from llmc.graphs.module import Module


def _windows(config: Config) -> list[int]:
    if not config.flag("use_sliding_window") or config.get("sliding_window") is None:
        if any(windows(config, lambda layer: False)):
            config.refuse("use_sliding_window", "true, since layer_types has sliding layers")
        return [0] * config.layers
    return windows(config, lambda layer: layer >= config.size("max_window_layers", least=0))


def qwen2(model: Module, config: Config) -> Value:
    return llama.decoder(model, config, qkv_bias=True, layer_windows=_windows(config))


def qwen3(model: Module, config: Config) -> Value:
    bias = config.flag("attention_bias")
    return llama.decoder(model, config, qkv_bias=bias, output_bias=bias, qk_norm=True, layer_windows=_windows(config))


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
QWEN2 = Family("Qwen2", ("qwen2",), qwen2, DEFAULTS, DECODER_FORMS)
QWEN3 = Family("Qwen3", ("qwen3",), qwen3, {**DEFAULTS, "head_dim": 128}, DECODER_FORMS)

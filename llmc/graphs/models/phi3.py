"""Phi-3 and Phi-4: Llama with q, k and v in one matrix, gate and up in another, and partial longrope."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.layers import Heads, activation, add, attend, stacked
from llmc.graphs.models import llama, mistral
from llmc.graphs.module import Module
from llmc.graphs.rotary import rope_settings, rotary


def phi3(model: Module, config: Config) -> Value:
    heads, eps, function = Heads.read(config), config.number("rms_norm_eps"), activation(config)
    inner = config.size("intermediate_size")
    angles = rotary(model, config, heads.dim, partial=1.0)
    x = model["embed_tokens"].embed(config)
    for layer, window in zip(
        model["layers"].repeat(config.layers), mistral.one_window(config), strict=True
    ):
        attention, mlp = layer["self_attn"], layer["mlp"]
        q, k, v = stacked(attention["qkv_proj"], layer["input_layernorm"].rms_norm(x, eps), heads.widths)
        mixed = attend(attention, q, k, v, heads, angles, window=window)
        x = add(x, attention["o_proj"].linear(mixed, config.hidden, "row"))
        normed = layer["post_attention_layernorm"].rms_norm(x, eps)
        gate, up = stacked(mlp["gate_up_proj"], normed, (inner, inner))
        x = layer.output(add(x, mlp["down_proj"].linear(function(gate, up), config.hidden, "row")))
    return model["norm"].rms_norm(x, eps)


def _restate(config: Config) -> Config:
    """The first checkpoints have two other names for longrope."""
    rope = rope_settings(config)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        return config.with_values(rope_scaling={**rope.values, "rope_type": "longrope"})
    return config


DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "rms_norm_eps": 1e-5,
    "original_max_position_embeddings": 4096,
    "pad_token_id": 32000,
    "eos_token_id": 32000,
    "default_context": 4096,
}
PHI3 = Family("Phi3", ("phi3",), phi3, DEFAULTS, restate=_restate)

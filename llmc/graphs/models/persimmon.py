"""Persimmon: LayerNorm, biases everywhere, normalised q and k heads, partial rope and a plain MLP."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.layers import Heads, activation, add, attend, grouped_qkv
from llmc.graphs.module import Module
from llmc.graphs.rotary import rotary


def persimmon(model: Module, config: Config) -> Value:
    heads, eps, function = Heads.plain(config), config.number("layer_norm_eps"), activation(config)
    if str(config.get("transformers_version")).startswith("4."):  # version 5 changed this default to 10,000
        config = config.with_defaults({"rope_theta": 25000.0})
    angles = rotary(model, config, heads.dim, partial=0.5)
    x = model["embed_tokens"].embed(config)
    for layer in model["layers"].repeat(config.layers):
        attention, mlp = layer["self_attn"], layer["mlp"]
        normed = layer["input_layernorm"].layer_norm(x, eps)
        q, k, v = grouped_qkv(attention["query_key_value"], normed, heads, bias=True)
        if config.flag("qk_layernorm"):
            q = attention["q_layernorm"].layer_norm(q, eps, heads.dim)
            k = attention["k_layernorm"].layer_norm(k, eps, heads.dim)
        mixed = attend(attention, q, k, v, heads, angles)
        x = add(x, attention["dense"].linear(mixed, config.hidden, "row", True))
        normed = layer["post_attention_layernorm"].layer_norm(x, eps)
        inner = mlp["dense_h_to_4h"].linear(normed, config.size("intermediate_size"), "column", True)
        x = layer.output(add(x, mlp["dense_4h_to_h"].linear(function(inner), config.hidden, "row", True)))
    return model["final_layernorm"].layer_norm(x, eps)


DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 4096,
    "intermediate_size": 16384,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "hidden_act": "relu2",
    "layer_norm_eps": 1e-5,
    "qk_layernorm": True,
    "eos_token_id": 2,
    "default_context": 16384,
}
PERSIMMON = Family("Persimmon", ("persimmon",), persimmon, DEFAULTS)

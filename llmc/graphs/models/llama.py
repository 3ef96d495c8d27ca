"""Llama, and the decoder that Mistral and Qwen vary."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import DECODER_FORMS, Family
from llmc.graphs.layers import Heads, activation, add, attend, gated_mlp, qkv
from llmc.graphs.module import Module
from llmc.graphs.rotary import rotary


def decoder(
    model: Module,
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    interleaved: bool = False,
    layer_windows: list[int] | None = None,
) -> Value:
    heads, eps, function = Heads.read(config), config.number("rms_norm_eps"), activation(config)
    angles = rotary(model, config, heads.dim)
    x = model["embed_tokens"].embed(config)
    for layer, window in zip(model["layers"].repeat(config.layers), layer_windows or [0] * config.layers, strict=True):
        attention = layer["self_attn"]
        q, k, v = qkv(attention, layer["input_layernorm"].rms_norm(x, eps), heads, qkv_bias, interleaved)
        if qk_norm:
            q, k = attention["q_norm"].rms_norm(q, eps, heads.dim), attention["k_norm"].rms_norm(k, eps, heads.dim)
        mixed = attend(attention, q, k, v, heads, angles, window=window)
        x = add(x, attention["o_proj"].linear(mixed, config.hidden, "row", output_bias))
        normed = layer["post_attention_layernorm"].rms_norm(x, eps)
        x = layer.output(add(x, gated_mlp(layer["mlp"], normed, config.size("intermediate_size"), function, mlp_bias)))
    return model["norm"].rms_norm(x, eps)


def llama(model: Module, config: Config) -> Value:
    config.unsupported("rope_interleaved")  # transformers ignores it, and the trainer that wrote it does not
    bias = config.flag("attention_bias")
    return decoder(model, config, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))


DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "eos_token_id": 2,
    "default_context": 2048,
}
LLAMA = Family("Llama", ("llama",), llama, DEFAULTS, {**DECODER_FORMS, "ForClassification": "eos_classifier"})

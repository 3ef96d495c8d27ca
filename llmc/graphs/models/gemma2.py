"""Gemma 2: a norm on each side of every sub-block, soft caps, and a window on alternate layers."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import DECODER_FORMS, Family
from llmc.graphs.layers import Heads, activation, add, attend, gated_mlp, qkv, windows
from llmc.graphs.module import Module
from llmc.graphs.rotary import rotary


def stack(model: Module, config: Config, x: Value, attention_norms: tuple[str, str], causal: bool) -> Value:
    heads, eps, bias = Heads.read(config), config.number("rms_norm_eps"), config.flag("attention_bias")
    function = activation(config, "hidden_activation")
    scale, softcap = config.number("query_pre_attn_scalar") ** -0.5, config.optional_number("attn_logit_softcapping")
    angles = rotary(model, config, heads.dim)

    def norm(module: Module, value: Value) -> Value:
        return module.rms_norm(value, eps, plus_one=True)

    layer_windows = windows(config, lambda layer: layer % 2 == 0)
    for layer, window in zip(model["layers"].repeat(config.layers), layer_windows, strict=True):
        attention = layer["self_attn"]
        q, k, v = qkv(attention, norm(layer[attention_norms[0]], x), heads, bias)
        mixed = attend(attention, q, k, v, heads, angles, window=window, softcap=softcap, scale=scale, causal=causal)
        x = add(x, norm(layer[attention_norms[1]], attention["o_proj"].linear(mixed, config.hidden, "row", bias)))
        normed = norm(layer["pre_feedforward_layernorm"], x)
        fed = gated_mlp(layer["mlp"], normed, config.size("intermediate_size"), function)
        x = layer.output(add(x, norm(layer["post_feedforward_layernorm"], fed)))
    return norm(model["norm"], x)


def gemma2(model: Module, config: Config) -> Value:
    x = model["embed_tokens"].embed(config, scale=config.hidden**0.5)
    return stack(model, config, x, ("input_layernorm", "post_attention_layernorm"), causal=True)


DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "default_context": 8192,
}
GEMMA2 = Family("Gemma2", ("gemma2",), gemma2, DEFAULTS, DECODER_FORMS, logit_cap="final_logit_softcapping")

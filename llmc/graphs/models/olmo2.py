"""OLMo 2: norms after each sub-block instead of before it, and on q and k across all their heads."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.layers import Heads, activation, add, attend, gated_mlp, qkv
from llmc.graphs.models import llama
from llmc.graphs.module import Module
from llmc.graphs.rotary import rotary


def olmo2(model: Module, config: Config) -> Value:
    heads, eps, bias = Heads.read(config), config.number("rms_norm_eps"), config.flag("attention_bias")
    angles = rotary(model, config, heads.dim)
    x = model["embed_tokens"].embed(config)
    for layer in model["layers"].repeat(config.layers):
        attention = layer["self_attn"]
        q, k, v = qkv(attention, x, heads, bias)
        q, k = attention["q_norm"].rms_norm(q, eps), attention["k_norm"].rms_norm(k, eps)
        mixed = attend(attention, q, k, v, heads, angles)
        mixed = attention["o_proj"].linear(mixed, config.hidden, "row", bias)
        x = add(x, layer["post_attention_layernorm"].rms_norm(mixed, eps))
        fed = gated_mlp(layer["mlp"], x, config.size("intermediate_size"), activation(config))
        x = layer.output(add(x, layer["post_feedforward_layernorm"].rms_norm(fed, eps)))
    return model["norm"].rms_norm(x, eps)


DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 50304,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 1,
    "eos_token_id": 50279,
}
OLMO2 = Family("Olmo2", ("olmo2",), olmo2, DEFAULTS)

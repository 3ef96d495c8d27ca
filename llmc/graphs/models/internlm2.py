"""InternLM2: Llama under other names, with q, k and v in one matrix."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import DECODER_FORMS, Family
from llmc.graphs.layers import Heads, activation, add, attend, gated_mlp, grouped_qkv
from llmc.graphs.models import llama
from llmc.graphs.module import Module
from llmc.graphs.rotary import rotary


def internlm2(model: Module, config: Config) -> Value:
    heads, eps, bias = Heads.read(config), config.number("rms_norm_eps"), config.flag("bias")
    inner, function = config.size("intermediate_size"), activation(config)
    angles = rotary(model, config, heads.dim)
    x = model["tok_embeddings"].embed(config)
    for layer in model["layers"].repeat(config.layers):
        attention = layer["attention"]
        q, k, v = grouped_qkv(attention["wqkv"], layer["attention_norm"].rms_norm(x, eps), heads, bias)
        mixed = attend(attention, q, k, v, heads, angles)
        x = add(x, attention["wo"].linear(mixed, config.hidden, "row", bias))
        normed = layer["ffn_norm"].rms_norm(x, eps)
        fed = gated_mlp(layer["feed_forward"], normed, inner, function, names=("w1", "w3", "w2"))
        x = layer.output(add(x, fed))
    return model["norm"].rms_norm(x, eps)


INTERNLM2 = Family(
    "InternLM2",
    ("internlm2",),
    internlm2,
    {**llama.DEFAULTS, "vocab_size": 103168, "bias": True, "pad_token_id": 0},
    {**DECODER_FORMS, "ForRewardModel": "reward"},
    embedding="tok_embeddings",
    language_head="output",
)

"""DeciLM (Nemotron-NAS): Llama whose layers each have their own sizes, or lack a sub-block."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.layers import Heads, activation, add, attend, gated_mlp, qkv
from llmc.graphs.models import llama
from llmc.graphs.module import Module
from llmc.graphs.rotary import rotary


def _form(block: Config, size_key: str) -> str:
    """Whether a sub-block is absent, one matrix or whole. Any other option that is set is refused."""
    form = "absent" if block.flag("no_op") else "linear" if block.flag("replace_with_linear") else "whole"
    if form != "absent":
        known = ("no_op", "replace_with_linear", size_key)
        block.unsupported(*(key for key in block.values if key not in known))
    return form


def _attention(module: Module, x: Value, config: Config, block: Config, angles: Value) -> Value:
    heads = Heads.read(config)
    group = block.size("n_heads_in_group")
    if heads.count % group:
        block.refuse("n_heads_in_group", f"a divisor of num_attention_heads ({heads.count})")
    heads = Heads(heads.count, heads.count // group, heads.dim)
    bias = config.flag("attention_bias") or config.flag("bias")
    interleaved = not config.flag("rope_is_neox_style", True)
    q, k, v = qkv(module, x, heads, config.flag("qkv_bias", bias), interleaved)
    return module["o_proj"].linear(attend(module, q, k, v, heads, angles), config.hidden, "row", bias)


def _ffn(module: Module, x: Value, config: Config, block: Config) -> Value:
    inner = max(1, int(2 * block.number("ffn_mult", most=64) * config.hidden / 3))
    return gated_mlp(module, x, inner + -inner % 256, activation(config), config.flag("mlp_bias"))


def decilm(model: Module, config: Config) -> Value:
    eps, blocks = config.number("rms_norm_eps"), config.per_layer("block_configs")
    angles = rotary(model, config, Heads.read(config).dim)
    x = model["embed_tokens"].embed(config)
    for layer, key in zip(model["layers"].repeat(config.layers), blocks.values, strict=True):
        blocks.section(key).unsupported(*(set(blocks.section(key).values) - {"attention", "ffn"}))
        attention, ffn = blocks.section(key).section("attention"), blocks.section(key).section("ffn")
        if (form := _form(attention, "n_heads_in_group")) != "absent":
            normed = layer["input_layernorm"].rms_norm(x, eps)
            if form == "linear":
                x = add(x, layer["self_attn.linear_attn"].linear(normed, config.hidden, "whole"))
            else:
                x = add(x, _attention(layer["self_attn"], normed, config, attention, angles))
        if (form := _form(ffn, "ffn_mult")) != "absent":
            normed = layer["post_attention_layernorm"].rms_norm(x, eps)
            if form == "linear":
                x = add(x, layer["mlp.linear_mlp"].linear(normed, config.hidden, "whole"))
            else:
                x = add(x, _ffn(layer["mlp"], normed, config, ffn))
        x = layer.output(x)
    return model["norm"].rms_norm(x, eps)


DECILM = Family("DeciLM", ("nemotron-nas",), decilm, llama.DEFAULTS)

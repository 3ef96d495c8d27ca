"""T5Gemma's encoder: Gemma 2's layers, seeing both ways."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.models import gemma2
from llmc.graphs.module import Module


def encoder(model: Module, config: Config) -> Value:
    scale = config.hidden**0.5  # unlike Gemma 2, it scales given embeddings too
    spans = gemma2.alternating_spans(model, config)
    x = model["embed_tokens"].embed(config, scale=scale, embeds_scale=scale)
    norms = ("pre_self_attn_layernorm", "post_self_attn_layernorm")
    return gemma2.stack(model, config, x, spans, norms=norms, causal=False)


T5GEMMA = Family(
    "T5Gemma",
    ("t5gemma", "t5_gemma_module"),
    encoder,
    gemma2.DEFAULTS,
    forms=dict.fromkeys(("EncoderModel", "ForConditionalGeneration", "Model", "Encoder"), "none"),
    prefixes=("model.encoder", "encoder", "model", ""),
    section="encoder",
    unused=("decoder.",),
)

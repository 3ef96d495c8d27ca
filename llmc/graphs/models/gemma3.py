"""Gemma 3's text model and EmbeddingGemma: Gemma 2 with q and k norms, and a rope for each kind of layer."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.layers import Heads, windows
from llmc.graphs.models import gemma2
from llmc.graphs.module import Module
from llmc.graphs.rotary import layer_rotary


def gemma3(model: Module, config: Config) -> Value:
    size, period = Heads.read(config).dim, config.size("sliding_window_pattern")
    full = layer_rotary(model, config, size, "full_attention", "rope_theta", scaled=True)
    sliding = layer_rotary(model, config, size, "sliding_attention", "rope_local_base_freq", scaled=False)
    layer_windows = windows(config, lambda layer: (layer + 1) % period != 0)
    spans = [(window, sliding if window else full) for window in layer_windows]
    x = model["embed_tokens"].embed(config, scale=config.hidden**0.5)
    return gemma2.stack(model, config, x, spans, qk_norm=True)


def _restate(config: Config) -> Config:
    config = config.with_values(attn_logit_softcapping=None)  # upstream has the key, and never applies it
    if not config.flag("use_bidirectional_attention"):
        return config
    each_way = config.size("sliding_window", least=2) // 2
    return config.with_values(use_bidirectional_attention=False, is_causal=False, sliding_window=each_way)


DEFAULTS = {
    **gemma2.DEFAULTS,
    "vocab_size": 262208,
    "final_logit_softcapping": None,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "max_position_embeddings": 131072,
}
GEMMA3 = Family(
    "Gemma3",
    ("gemma3_text", "gemma3"),
    gemma3,
    DEFAULTS,
    forms={
        "ForCausalLM": "language",
        "TextForSequenceClassification": "score",
        "TextModel": "none",
        "ForConditionalGeneration": "language",
    },
    prefixes=("model", "language_model.model", "model.language_model", ""),
    section="text_config",
    restate=_restate,
    logits=gemma2.capped,
)

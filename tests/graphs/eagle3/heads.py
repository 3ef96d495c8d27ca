"""Tiny EAGLE-3 heads with seeded weights, in both published layouts, and the inputs that they are tested on."""

import zlib

import numpy as np

HIDDEN, VOCABULARY, DRAFT_VOCABULARY = 64, 128, 48
PROMPT, STEPS = 6, 4

_LAYER = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}


def _original(architecture, **more):
    return {"architectures": [architecture], **_LAYER, "draft_vocab_size": DRAFT_VOCABULARY, **more}


def _speculators(layer=(), **more):
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": {**_LAYER, **dict(layer)},
        "draft_vocab_size": DRAFT_VOCABULARY,
        **more,
    }


HEADS = {
    "original": _original(
        "LlamaForCausalLMEagle3", eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}
    ),
    "original-normed": _original("LlamaForCausalLM", norm_output=True),
    "speculators": _speculators(norm_before_residual=True, eagle_aux_hidden_state_layer_ids=[1, 2, 4]),
    "speculators-before-fc": _speculators({"attention_bias": True}, norm_before_fc=True),
    "speculators-qwen3": _speculators(
        {"model_type": "qwen3"}, draft_vocab_size=VOCABULARY, fc_norm=True, norm_output=True
    ),
}


def _noise(name, *shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    return noise * np.float32(1.5 / shape[1] ** 0.5) if len(shape) == 2 else 1 + np.float32(0.3) * noise


TABLE = _noise("table", VOCABULARY, HIDDEN)  # the target's
TOKENS = np.random.RandomState(0).randint(VOCABULARY, size=PROMPT + STEPS)
TAPS = 8 * _noise("taps", PROMPT + STEPS, 3 * HIDDEN)
TARGET_IDS = np.sort(np.random.RandomState(1).permutation(VOCABULARY)[:DRAFT_VOCABULARY])


def tensors(config):
    """As in published heads, only the `speculators` layout has an embedding table."""
    original = "transformer_layer_config" not in config
    settings, count = config.get("transformer_layer_config", config), config["draft_vocab_size"]
    layer = {
        f"{name}.weight": (HIDDEN,)
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    }
    layer |= {f"mlp.{name}_proj.weight": (96, HIDDEN) for name in ("gate", "up")}
    layer |= {"mlp.down_proj.weight": (HIDDEN, 96)}
    for name, shape in {"q": (64, 128), "k": (32, 128), "v": (32, 128), "o": (64, 64)}.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if settings.get("attention_bias"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    if settings["model_type"] == "qwen3":
        layer |= {f"self_attn.{name}_norm.weight": (16,) for name in "qk"}
    shapes = {("midlayer." if original else "layers.0.") + name: shape for name, shape in layer.items()}
    shapes |= {
        "fc.weight": (HIDDEN, 3 * HIDDEN),
        "norm.weight": (HIDDEN,),
        "lm_head.weight": (count, HIDDEN),
    }
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (3 * HIDDEN,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (HIDDEN,) for index in range(3)}
    result = {name: _noise(name, *shape) for name, shape in shapes.items()}
    if count != VOCABULARY:
        result |= {"d2t": TARGET_IDS - np.arange(count), "t2d": np.isin(np.arange(VOCABULARY), TARGET_IDS)}
    return result if original else {**result, "embed_tokens.weight": TABLE}

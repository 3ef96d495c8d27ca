"""Mistral's own checkpoint format, `params.json` with `consolidated.safetensors`, in transformers' terms."""

from pathlib import Path

from llmc.base.errors import LlmcError
from llmc.graphs.config import Config
from llmc.weights.recipes import Weight

_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "max_seq_len": "max_position_embeddings",
}
_MODULES = {
    "tok_embeddings": "embed_tokens",
    "attention": "self_attn",
    "feed_forward": "mlp",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


def translate_config(params: Config) -> Config:
    params.unsupported(
        "moe", "lora", "yarn", "quantization", "use_scaled_rope", "llama_4_scaling", "vision_encoder"
    )
    for key in ("dim", "n_layers", "hidden_dim", "n_heads", "n_kv_heads", "vocab_size"):
        params.size(key)
    params.number("norm_eps")
    values = {_KEYS.get(key, key): value for key, value in params.values.items()}
    return Config(
        {
            "sliding_window": None,
            **values,
            "architectures": ["MistralForCausalLM"],
            "rope_interleaved": True,
        },
        params.where,
    )


def rename(folder: Path, tensors: dict[str, Weight]) -> dict[str, Weight]:
    def translate(name: str) -> str:
        if name == "output.weight":
            return "lm_head.weight"
        return ".".join(["model", *(_MODULES.get(part, part) for part in name.split("."))])

    if not (folder / "params.json").exists():
        raise LlmcError(f"{folder} holds weights in Mistral's own format, but not their params.json.")
    return {translate(name): weight for name, weight in tensors.items()}

"""The shapes of published models, and checkpoints of those shapes with random weights."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from llmc.graphs.config import Config
from llmc.graphs.models import find_architecture
from llmc.graphs.source import ShapesOnly
from llmc.graphs.trace import trace

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def _config(architecture: str, model_type: str, *sizes: int | None, **more: Any) -> dict[str, Any]:
    named = dict(zip(_SIZES, sizes, strict=True))
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "max_position_embeddings": 8192,
        **named,
        **more,
    }


def _nemotron(*layers: tuple[int | None, float]) -> dict[str, Any]:
    blocks = [
        {"attention": {"n_heads_in_group": group, "no_op": group is None}, "ffn": {"ffn_mult": width}}
        for group, width in layers
    ]
    return _config(
        "DeciLMForCausalLM", "nemotron-nas", 128256, 8192, None, len(blocks), 64, None, block_configs=blocks
    )


_8B = ("llama", 128256, 4096, 14336, 32, 32, 8)
MODELS = {
    "Llama-3.1-8B": _config("LlamaForCausalLM", *_8B),
    "Llama-3.1-8B classifier": _config("LlamaForSequenceClassification", *_8B, pad_token_id=0),
    "Llama-3.2-1B": _config(
        "LlamaForCausalLM", "llama", 128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True
    ),
    "T5Gemma-2B encoder": _config(
        "T5GemmaEncoderModel", "t5gemma", 256000, 2304, 9216, 26, 8, 4, head_dim=256
    ),
    "Persimmon-8B": _config("PersimmonForCausalLM", "persimmon", 262144, 4096, 16384, 36, 64, 64),
    "InternLM2-1.8B": _config(
        "InternLM2ForCausalLM", "internlm2", 92544, 2048, 8192, 24, 16, 8, bias=False
    ),
    "Nemotron-49B, first 12 layers": _nemotron(
        (8, 2.625), *[(8, 5.25)] * 5, *[(None, 2.625)] * 2, *[(8, 5.25)] * 3, (None, 3.28125)
    ),
}


def first_layers(config: dict[str, Any], count: int) -> dict[str, Any]:
    blocks = {"block_configs": config["block_configs"][:count]} if "block_configs" in config else {}
    return {**config, "num_hidden_layers": count, **blocks}


def miniature(config: dict[str, Any]) -> dict[str, Any]:
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 8}
    return {
        **first_layers(config, 1),
        **sizes,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 64,
    }


def write_random(folder: Path, config: dict[str, Any], device: str) -> Path:
    """Matrices that keep activations near unit size, in bfloat16, a file for each tensor."""
    source, architecture = ShapesOnly(), find_architecture(Config(config))
    trace(architecture, source, np.dtype(np.float32), 2, 16)
    shapes = source.shapes
    if architecture.family.section:
        encoder = {**config, "model_type": "t5_gemma_module"}
        config = {key: config[key] for key in ("architectures", "model_type", "vocab_size")}
        config |= {"encoder": encoder, "is_encoder_decoder": False}
        shapes = {name.removeprefix("model."): shape for name, shape in shapes.items()}
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    files = {
        name: f"model-{index:05}-of-{len(shapes):05}.safetensors" for index, name in enumerate(shapes, 1)
    }
    for name, shape in shapes.items():
        noise = torch.randn(shape, dtype=torch.bfloat16, device=device)
        is_gain = name.endswith("weight") and "Gemma" not in architecture.name
        tensor = noise * shape[1] ** -0.5 if len(shape) == 2 else 0.02 * noise + is_gain
        save_file({name: tensor.cpu()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    return folder

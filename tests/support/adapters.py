"""Seeded LoRA adapters in PEFT's format, and the checkpoints that they are equal to."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from llmc.convert.checkpoint_files import open_weights
from tests.support.checkpoints import write_checkpoint

PREFIX = "base_model.model."
_TABLES = ("embed_tokens", "tok_embeddings")


def write_adapter(
    folder: Path, checkpoint: Path, *, seed=0, rank=4, targets=None, extra=None, **config
) -> Path:
    """An adapter that visibly changes a dense checkpoint, or a quantised one of the same shapes.

    `targets` are the last parts of modules' names; the default is every matrix, tables and heads too.
    `extra` holds further tensors, by their names in the model. `config` goes into adapter_config.json.
    """
    shapes = {
        name.removesuffix(".weight"): w.shape
        for name, w in open_weights(checkpoint).items()
        if len(w.shape) == 2
    }
    targets = targets or sorted({module.rpartition(".")[2] for module in shapes})
    tensors = {}
    for module, (outputs, inputs) in shapes.items():
        if module.rpartition(".")[2] in targets:
            rng = np.random.RandomState(zlib.crc32(f"{seed}{module}".encode()))
            left, right = (
                rng.randn(outputs, rank) * 0.3 / np.sqrt(rank),
                rng.randn(rank, inputs) / np.sqrt(inputs),
            )
            if module.endswith(_TABLES):
                tensors |= {f"{module}.lora_embedding_A": left.T, f"{module}.lora_embedding_B": right.T}
            else:
                tensors |= {f"{module}.lora_A.weight": right, f"{module}.lora_B.weight": left}
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()} | (
        extra or {}
    )
    save_file(
        {PREFIX + name: tensor for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    values = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": list(targets),
        **config,
    }
    (folder / "adapter_config.json").write_text(json.dumps(values))
    return folder


def write_merged(folder: Path, checkpoint: Path, adapter: Path) -> Path:
    """The checkpoint plus an adapter from `write_adapter`, by LoRA's formula in float64."""
    values, config = (
        json.loads(p.read_text()) for p in (checkpoint / "config.json", adapter / "adapter_config.json")
    )
    tensors = {name: weight.read().astype(np.float64) for name, weight in open_weights(checkpoint).items()}
    if values.get("tie_word_embeddings", values["model_type"] == "gemma2"):
        tensors["lm_head.weight"], values["tie_word_embeddings"] = (
            tensors["model.embed_tokens.weight"].copy(),
            False,
        )
    factors = load_file(adapter / "adapter_model.safetensors")
    for name, a in factors.items():
        if match := re.fullmatch(rf"{PREFIX}(.+)\.lora_(embedding_)?A(\.weight)?", name):
            change = (
                factors[name.replace("_A", "_B")].astype(np.float64)
                @ a
                * config["lora_alpha"]
                / config["r"]
            )
            tensors[f"{match[1]}.weight"] += change.T if match[2] else change
    return write_checkpoint(
        folder, values, {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    )

"""Reads a PEFT LoRA adapter, and checks that it is one for the model at hand."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from llmc.base.errors import LlmcError
from llmc.lora.config import AdapterConfig
from llmc.weights.recipes import BFLOAT16, DTYPES, Array, Weight
from llmc.weights.tensor_files import open_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")
_BODY = re.compile(r"^(model\.language_model|language_model\.model|model|bert|roberta|distilbert)\.")
_EXPERTS = {"experts", "input_linear", "output_linear"}
_IN_LAYER = re.compile(r"\.\d+\.")


def short(name: str) -> str:
    """A name that is the same whether the model was loaded with its head or without."""
    return _BODY.sub("", name)


@dataclass(frozen=True, eq=False)
class Factors:
    """What an adapter adds to one module's weight: `scale * b @ a`, which for a `table` is transposed."""

    module: str
    a: Weight
    b: Weight
    scale: float
    table: bool

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return (self.a.shape[1], self.b.shape[0]) if self.table else (self.b.shape[0], self.a.shape[1])

    def read(self, dtype: np.dtype = DTYPES["float32"], factor: float = 1.0) -> tuple[Array, Array]:
        """Two float32 matrices whose product is `factor` times the change, and whose values `dtype` can hold."""
        a, b = finite(self.module, self.a, dtype), finite(self.module, self.b, dtype, self.scale * factor)
        return (a.T, b.T) if self.table else (b, a)


def finite(name: str, weight: Weight, dtype: np.dtype, scale: float = 1.0) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        values: Array = weight.read().astype(np.float32) * np.float32(scale)
        if not np.isfinite(values.astype(dtype, copy=False)).all():
            raise LlmcError(f"The adapter's weights for {name} hold NaN, or values too large for {dtype}.")
    return values


@dataclass(frozen=True)
class Adapter:
    """Both dictionaries go by `short` names."""

    folder: Path
    config: AdapterConfig
    factors: dict[str, Factors]  # by module
    saved: dict[str, Weight]  # whole tensors that take the place of the base model's

    def reject(self, cause: str) -> NoReturn:
        raise LlmcError(f"The adapter {self.folder} {cause}. Was it trained on another base model?")

    def is_left_out(self, name: str, model_names: Collection[str]) -> bool:
        """Whether this belongs to a part that an engine leaves out: an unused pooler, or an encoder's decoder."""
        if name.startswith("pooler."):
            return not any(other.startswith("pooler.") for other in model_names)
        if name.startswith(("decoder.", "lm_head.")):
            return any(other.startswith("encoder.") for other in model_names)
        return False

    def fit(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Factors]:
        """The factors for a model whose modules, by `short` name, have these shapes."""
        used = {name: pair for name, pair in self.factors.items() if not self.is_left_out(name, shapes)}
        for name, pair in used.items():
            if name not in shapes and _EXPERTS & set(name.split(".")):
                raise LlmcError(
                    f"The adapter {self.folder} changes experts ({pair.module}), which llmc does not adapt. "
                    "Merge it into the checkpoint with PEFT's merge_and_unload, and build that."
                )
            if name not in shapes:
                self.reject(f"changes {pair.module}, which this model does not have")
            if pair.shape != tuple(shapes[name]):
                self.reject(
                    f"has a {pair.module} of shape {list(pair.shape)}, and this model {list(shapes[name])}"
                )
        # A shallower model of the same width shows only in what is missing.
        prefix = max((pair.module.removesuffix(name) for name, pair in used.items()), key=len, default="")
        for name in shapes:
            if name not in used and _IN_LAYER.search(name) and self.config.targets(prefix + name):
                self.reject(f"has no tensors for {prefix + name}, which its `target_modules` covers")
        return used


def read_adapter(folder: Path) -> Adapter:
    """Everything is checked but the values, which stay on disk."""
    if not os.path.exists(folder / CONFIG_FILE):  # noqa: PTH110 (Path.exists raises on some paths)
        raise LlmcError(f"{folder} is not a PEFT adapter's folder: there is no {CONFIG_FILE} in it.")
    config = AdapterConfig(folder / CONFIG_FILE)
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise LlmcError(f"{folder} holds no {' or '.join(WEIGHT_FILES)}.")
    halves: dict[tuple[str, bool], dict[str, Weight]] = {}
    saved: dict[str, Weight] = {}
    for stored, weight in open_tensors(path).items():
        name = stored.removeprefix("base_model.model.")
        if weight.dtype not in (*DTYPES.values(), np.float64) or 0 in weight.shape:
            raise LlmcError(
                f"Tensor {stored} in {path} is {weight.dtype} {list(weight.shape)}; llmc needs floats."
            )
        if match := _FACTOR.fullmatch(name):
            pair = halves.setdefault((match["module"], bool(match["table"])), {})
            pair[match["linear"] or match["table"]] = weight
        elif "lora_" in name:
            raise LlmcError(
                f"Tensor {stored} in {path} is no part of plain LoRA. Merge the adapter with PEFT."
            )
        elif ".original_module." in name:  # what a trained copy started from
            saved.setdefault(short(_WRAPPER.sub("", name)), weight)
        else:
            saved[short(_WRAPPER.sub("", name))] = weight
    factors = {}
    for (module, table), pair in halves.items():
        factors[short(module)] = _pair(path, config, module, table, pair)
    if not factors or len(factors) != len(halves):
        raise LlmcError(
            f"{path} holds {'a module under two names' if factors else 'no LoRA tensors'}. Save it again."
        )
    return Adapter(folder, config, factors, saved)


def _pair(
    path: Path, config: AdapterConfig, module: str, table: bool, halves: dict[str, Weight]
) -> Factors:
    if len(halves) < 2:
        raise LlmcError(f"{path} holds only one of lora_A and lora_B for {module}. Save it again.")
    a, b, rank = halves["A"], halves["B"], config.rank(module)
    if a.shape[:-1] != (rank,) or b.shape[1:] != (rank,):
        raise LlmcError(
            f"The tensors for {module} in {path} have the shapes {list(a.shape)} and {list(b.shape)}, "
            f"but `r` and `rank_pattern` in {CONFIG_FILE} give it rank {rank}."
        )
    follows_table = config.keeps_tied and not _IN_LAYER.search(module)  # PEFT then lists the table alone
    if not (config.targets(module) or follows_table):
        config.refuse(
            "target_modules", f"it to cover {module}, which has tensors that PEFT would leave out"
        )
    return Factors(module, a, b, config.scale(module), table)


def table_checksums(table: Weight) -> list[int]:
    """Two copies of an embedding table share one of these, whichever float types each has been through.

    Training or resetting a token changes its whole row, so the start of each row stands for it.
    """
    with np.errstate(over="ignore"):
        starts = np.concatenate([table.rows(*run)[..., :16].astype(np.float32) for run in table.runs()])
        return [zlib.crc32(starts.astype(dtype).tobytes()) for dtype in (BFLOAT16, np.float16)]

"""Which files of a checkpoint hold its config and its weights."""

import re
from fnmatch import fnmatch
from pathlib import Path

from llmc.base.errors import LlmcError, some
from llmc.base.files import inside, read_json
from llmc.convert import mistral_format
from llmc.convert.locate import locate
from llmc.convert.tokenizer import TOKENIZER_PATTERNS
from llmc.graphs.config import Config
from llmc.weights.recipes import Weight
from llmc.weights.tensor_files import open_tensors

# In order of preference; a checkpoint often ships the same weights in several forms.
_WEIGHT_FILES = ("model*.safetensors", "gptq_model*.safetensors", "pytorch_model*.bin", "consolidated*.safetensors")
_SETTINGS_FILES = [
    "config.json",
    "params.json",
    "generation_config.json",
    "modules.json",
    "*/config.json",
    "*quant*.json",
]


def locate_checkpoint(model: str, revision: str | None, weights: bool = True) -> Path:
    def patterns(files: list[str]) -> list[str]:
        form = next((form for form in _WEIGHT_FILES if any(fnmatch(file, form) for file in files)), None)
        if form is None or not weights:
            return _SETTINGS_FILES
        return [*_SETTINGS_FILES, *TOKENIZER_PATTERNS, form, f"{form}.index.json"]

    return locate(model, revision, patterns)


def read_config(path: Path) -> Config:
    """From a checkpoint's folder, or from a config file itself."""
    if path.is_dir():
        # The two configs differ in rope order, so the weights that will be read decide between them.
        own_format = next((form for form in _WEIGHT_FILES if any(path.glob(form))), None) == _WEIGHT_FILES[-1]
        names = ["params.json", "config.json"] if own_format else ["config.json", "params.json"]
        found = next((path / name for name in names if (path / name).exists()), None)
        if found is None:
            hint = " It holds an adapter: pass it as --lora." if (path / "adapter_config.json").exists() else ""
            raise LlmcError(f"{path} is not a checkpoint: it has no config.json or params.json.{hint}")
        path = found
    config = Config(read_json(path), str(path))
    return mistral_format.translate_config(config) if path.name == "params.json" else config


def open_weights(folder: Path) -> dict[str, Weight]:
    """Every tensor of the checkpoint, under the names that transformers gives them."""
    for form in _WEIGHT_FILES:
        index = folder / f"{form.replace('*', '')}.index.json"
        files = _indexed_files(index) if index.exists() else _unindexed_files(folder, form)
        if not files:
            continue
        tensors: dict[str, Weight] = {}
        for file in files:
            found = open_tensors(file)
            if repeated := sorted(found.keys() & tensors.keys()):
                raise LlmcError(f"{file} repeats tensors of another file: {some(repeated)}. Remove the stale file.")
            tensors |= found
        return mistral_format.rename(folder, tensors) if form.startswith("consolidated") else tensors
    raise LlmcError(f"{folder} holds no weights: llmc looked for {', '.join(_WEIGHT_FILES)}.")


def _indexed_files(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LlmcError(f"{index} has no `weight_map` from tensors to files.")
    return sorted({inside(index.parent, name, index) for name in weight_map.values()})


def _unindexed_files(folder: Path, form: str) -> list[Path]:
    single = folder / form.replace("*", "")
    if single.exists():
        return [single]
    files = sorted(folder.glob(form))
    if len(files) > 1 and not all(re.search(r"-\d+-of-\d+\.", file.name) for file in files):
        raise LlmcError(f"{folder} holds several sets of weights ({some([f.name for f in files])}). Keep one.")
    return files

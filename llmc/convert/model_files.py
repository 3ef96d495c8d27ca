"""A checkpoint and the adapter to merge into it, found and opened, with no weight read yet."""

from dataclasses import dataclass
from pathlib import Path

from llmc.base.errors import LlmcError, warn
from llmc.convert.adapted import apply_replacements
from llmc.convert.checkpoint_files import (
    locate_adapter,
    locate_checkpoint,
    open_weights,
    read_config,
    weight_files,
)
from llmc.convert.tokenizer import TOKENIZER_PATTERNS, export_tokenizer
from llmc.format.manifest import is_engine
from llmc.graphs.config import Config
from llmc.graphs.models import find_architecture
from llmc.lora.adapter import CONFIG_FILE, Adapter, read_adapter
from llmc.text.tokenizer import JSON_FILE, SENTENCEPIECE_FILE, WORD_PIECE_FILE
from llmc.weights.recipes import Weight


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    base_config: Config
    config: Config  # like `tensors`, with what the adapter replaces whole
    tensors: dict[str, Weight]
    weight_files: list[Path]
    adapter: Adapter | None

    @staticmethod
    def open(model: str, revision: str | None, lora: str | None) -> "ModelFiles":
        folder = locate_checkpoint(model, revision)
        if not folder.is_dir() or is_engine(folder):
            kind = "an engine" if folder.is_dir() else "a file"
            raise LlmcError(f"{folder} is {kind}. Give a checkpoint's folder.")
        config = read_config(folder)
        files = weight_files(folder, config)
        tensors = open_weights(folder, files)
        adapter = read_adapter(locate_adapter(lora)) if lora else None
        if (folder / CONFIG_FILE).exists() and not (adapter and adapter.folder.samefile(folder)):
            raise LlmcError(
                f"{folder} holds an {CONFIG_FILE} beside its weights, and transformers would add that adapter. "
                "Give the same folder as --lora to merge it, or remove the file if the weights are merged already."
            )
        if adapter is None:
            return ModelFiles(folder, config, config, tensors, files, None)
        return ModelFiles(folder, config, *apply_replacements(adapter, config, tensors), files, adapter)

    @property
    def folders(self) -> list[Path]:
        """The checkpoint's, then the adapter's."""
        return [self.folder, self.adapter.folder] if self.adapter else [self.folder]

    def export_tokenizer(self, out: Path) -> str | None:
        """Returns why there is none. An adapter's own comes first, for its added tokens and chat template."""
        if self.adapter is None:
            return export_tokenizer(self.folder, out)
        own = self.adapter.folder
        if export_tokenizer(own, out, self.folder) is None:
            return None
        no_text = export_tokenizer(self.folder, out)
        before = find_architecture(self.base_config).config.vocabulary
        after = find_architecture(self.config).config.vocabulary
        has_settings = any(any(own.glob(pattern)) for pattern in TOKENIZER_PATTERNS)
        if not no_text and (after > before or has_settings):
            warn(
                f"{own} has no usable tokenizer, so the base model's is used, without any tokens or chat template "
                "that the adapter adds. Save the whole tokenizer beside the adapter."
            )
        return no_text

    def names_read(self, engine: Path) -> list[str]:
        """The files that an engine's weights and vocabulary came from."""
        names = [file.name for file in self.weight_files]
        for name in (JSON_FILE, SENTENCEPIECE_FILE, WORD_PIECE_FILE):
            if (engine / name).exists():
                is_adapters = self.adapter is not None and (self.adapter.folder / name).exists()
                names.append(f"adapter/{name}" if is_adapters else name)
        return names

"""A checkpoint and the adapter to merge into it, found and opened, with no weight read yet."""

from dataclasses import dataclass
from pathlib import Path

from llmc.base.errors import LlmcError, warn
from llmc.convert.adapted import apply_replacements
from llmc.convert.checkpoint_files import locate_checkpoint, open_weights, read_config
from llmc.convert.locate import locate
from llmc.convert.tokenizer import TOKENIZER_PATTERNS, export_tokenizer
from llmc.format.manifest import is_engine
from llmc.graphs.config import Config
from llmc.graphs.models import find_architecture
from llmc.lora.adapter import CONFIG_FILE, WEIGHT_FILES, Adapter, read_adapter
from llmc.weights.recipes import Weight


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    base_config: Config
    config: Config  # like `tensors`, with what the adapter replaces whole
    tensors: dict[str, Weight]
    adapter: Adapter | None

    @staticmethod
    def open(model: str, revision: str | None, lora: str | None) -> "ModelFiles":
        folder = locate_checkpoint(model, revision)
        if not folder.is_dir() or is_engine(folder):
            raise LlmcError(f"{folder} is {'an engine' if folder.is_dir() else 'a file'}. Give a checkpoint's folder.")
        config, tensors = read_config(folder), open_weights(folder)
        if not lora:
            return ModelFiles(folder, config, config, tensors, None)
        adapter = read_adapter(locate(lora, None, lambda files: [CONFIG_FILE, *WEIGHT_FILES, *TOKENIZER_PATTERNS]))
        return ModelFiles(folder, config, *apply_replacements(adapter, config, tensors), adapter)

    def export_tokenizer(self, out: Path) -> str | None:
        """Returns why there is none. An adapter's own knows its added tokens and chat template, so it comes first."""
        if self.adapter is None:
            return export_tokenizer(self.folder, out)
        failure = export_tokenizer(own := self.adapter.folder, out)
        if failure is None:
            return None
        no_text = export_tokenizer(self.folder, out)
        before, after = (find_architecture(config).config.vocabulary for config in (self.base_config, self.config))
        if not no_text and (after > before or any(any(own.glob(pattern)) for pattern in TOKENIZER_PATTERNS)):
            warn(
                f"{own} has no usable tokenizer, so the base model's is used, without any tokens or "
                f"chat template that the adapter adds. {failure}"
            )
        return no_text

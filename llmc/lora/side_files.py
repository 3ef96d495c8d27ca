"""The files beside an adapter's weights that a merge follows and a slot cannot."""

import zlib
from collections.abc import Mapping
from pathlib import Path

from llmc.base.errors import warn

_PATTERNS = {
    "pooling and modules": ["modules.json", "*_Pooling/config.json", "*_Dense/*", "*_LayerNorm/*"],
    "prompts and text settings": ["config_sentence_transformers.json", "sentence_*_config.json"],
    "tokenizer, EOS and pad token": ["tokenizer*", "vocab.*", "special_tokens_map.json", "added_tokens.json"],
    "chat template": ["chat_template.*"],
    "EOS and sampling defaults": ["generation_config.json"],
}


def side_file_checksums(folder: Path) -> dict[str, int]:
    """By name within the folder."""
    return {
        name: checksum for patterns in _PATTERNS.values() for name, checksum in _checksums(folder, patterns).items()
    }


def warn_of_ignored_files(folder: Path, engines_own: Mapping[str, int]) -> None:
    """A file that is a copy of the one that the engine was built from loses nothing."""
    ignored = []
    for subject, patterns in _PATTERNS.items():
        names = [name for name, checksum in _checksums(folder, patterns).items() if engines_own.get(name) != checksum]
        if names:
            ignored.append(f"{subject} ({', '.join(names)})")
    if ignored:
        warn(
            f"A slot takes only the weights of the adapter {folder}, so its own {'; '.join(ignored)} are ignored "
            "and the engine's are used. To follow them, merge the adapter with --lora."
        )


def _checksums(folder: Path, patterns: list[str]) -> dict[str, int]:
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file()]
    return {file.relative_to(folder).as_posix(): zlib.crc32(file.read_bytes()) for file in files}

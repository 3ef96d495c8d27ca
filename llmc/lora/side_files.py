"""The files beside an adapter's weights that a merge follows and a slot cannot."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from llmc.base.errors import LlmcError, warn
from llmc.base.files import MAX_TEXT_BYTES, read_start

_PATTERNS = {
    "pooling and modules": ["modules.json", "*_Pooling/config.json", "*_Dense/*", "*_LayerNorm/*"],
    "prompts and text settings": ["config_sentence_transformers.json", "sentence_*_config.json"],
    "tokenizer, EOS and pad token": [
        "tokenizer*",
        "vocab.*",
        "special_tokens_map.json",
        "added_tokens.json",
    ],
    "labels and pad token": ["config.json"],
    "chat template": ["chat_template.*"],
    "EOS and sampling defaults": ["generation_config.json"],
}


def side_file_checksums(folder: Path) -> dict[str, int]:
    """By name within the folder."""
    return _checksums(folder, [pattern for patterns in _PATTERNS.values() for pattern in patterns])


def warn_of_ignored_files(folder: Path, engines_own: Mapping[str, int]) -> None:
    """A file that is a copy of the one that the engine was built from loses nothing."""
    ignored = []
    for subject, patterns in _PATTERNS.items():
        found = _checksums(folder, patterns)
        names = [name for name in found if found[name] != engines_own.get(name)]
        if names:
            ignored.append(f"{subject} ({', '.join(names)})")
    if ignored:
        warn(
            f"A slot takes only the weights of the adapter {folder}, so its own {'; '.join(ignored)} are ignored "
            "and the engine's are used. To follow them, merge the adapter with --lora."
        )


def _checksums(folder: Path, patterns: list[str]) -> dict[str, int]:
    found = {}
    for file in (file for pattern in patterns for file in sorted(folder.glob(pattern))):
        with suppress(OSError, LlmcError):  # what cannot be read could not be followed either
            found[file.relative_to(folder).as_posix()] = zlib.crc32(read_start(file, MAX_TEXT_BYTES))
    return found

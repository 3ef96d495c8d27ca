"""Reading files that other people wrote."""

import io
import json
from pathlib import Path, PurePosixPath
from typing import Any

from llmc.base.errors import LlmcError, brief

MAX_TEXT_BYTES = 256 << 20
_LFS_POINTER = b"version https://git-lfs"


def read_start(path: Path, limit: int) -> bytes:
    """Up to `limit` bytes of a regular file that is not a Git LFS pointer."""
    try:
        if not path.is_file():
            raise LlmcError(f"{path} is not a file." if path.exists() else f"{path} is missing.")
        with path.open("rb") as file:
            data = file.read(min(limit, path.stat().st_size))
    except OSError as error:
        raise LlmcError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(_LFS_POINTER):
        raise LlmcError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` beside it.")
    return data


def read_text(path: Path) -> str:
    """A text file in any UTF, with every line ending as a newline."""
    data = read_start(path, MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise LlmcError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise LlmcError(f"{path} is not valid text at byte {error.start}. Save it as UTF-8.") from None


def parse_json(text: str | bytes, source: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LlmcError(f"{source} is not valid JSON: {error}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise LlmcError(f"{path} must hold a JSON object, not {brief(value)}.")
    return value


def inside(folder: Path, name: object, source: object) -> Path:
    """`folder / name`, for a name read from `source` that must not lead out of the folder.

    Symbolic links are followed, since the Hugging Face cache is made of them.
    """
    if isinstance(name, str) and 0 < len(name) < 256 and name.isprintable() and "\\" not in name:
        path = PurePosixPath(name)
        if not path.is_absolute() and ".." not in path.parts:
            return folder / path
    raise LlmcError(f"{source} names {brief(name)}, which is not a file inside {folder}.")

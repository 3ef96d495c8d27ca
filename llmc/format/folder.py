"""Reads an engine folder as one whole, though a build or a copy may replace it meanwhile."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from llmc.base.errors import LlmcError
from llmc.format.manifest import MANIFEST_FILE, read_manifest

T = TypeVar("T")
_ATTEMPTS = 5


def read_whole(
    folder: Path, read: Callable[[Path], T], discard: Callable[[T], object] = lambda result: None
) -> T:
    """The result of a `read` during which the folder stayed the same. Any other goes to `discard`.

    That covers other processes too, if `read` waits for them. Nothing may open the folder's files afterwards.
    """
    for _ in range(_ATTEMPTS):
        before = _identity(folder)
        try:
            result = read(folder)
        except Exception:
            if _identity(folder) == before:
                raise
            continue
        if _identity(folder) == before:
            return result
        discard(result)
    raise LlmcError(
        f"{folder} changed each of {_ATTEMPTS} times that it was read. Wait for its build or copy to end."
    )


def _identity(folder: Path) -> list[tuple[int, ...]]:
    """Differs once any of the engine's files has been written to or replaced."""
    found: list[tuple[int, ...]] = []
    with suppress(OSError, LlmcError):  # `read` reports these
        found.append(_stamp(folder / MANIFEST_FILE))
        found += [_stamp(folder / name) for name in read_manifest(folder).files]
    return found


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns

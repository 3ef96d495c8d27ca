"""The digest of an engine's file. It shows damage, and is no signature."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PIECE_BYTES = 64 << 20
_READ_BYTES = 1 << 20


def _sha256(blocks: Iterable[bytes]) -> bytes:
    state = hashlib.sha256()
    for block in blocks:
        state.update(block)
    return state.digest()


def _crc32(blocks: Iterable[bytes]) -> bytes:
    value = 0
    for block in blocks:
        value = zlib.crc32(block, value)
    return value.to_bytes(4)


# SHA-256 is several times slower than a copy on a processor without instructions for it.
PIECE_SUMS: dict[str, Callable[[Iterable[bytes]], bytes]] = {"sha256": _sha256, "crc32": _crc32}


def digest(path: Path, method: str) -> str:
    """SHA-256 over the sum of each 64 MiB piece, so that all cores share a large file."""

    def piece(start: int) -> bytes:
        offsets = range(start, min(start + _PIECE_BYTES, size), _READ_BYTES)
        return PIECE_SUMS[method](os.pread(file.fileno(), _READ_BYTES, offset) for offset in offsets)

    size = path.stat().st_size
    with path.open("rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        return _sha256(pool.map(piece, range(0, size, _PIECE_BYTES))).hex()

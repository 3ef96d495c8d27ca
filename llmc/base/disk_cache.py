"""What llmc keeps between runs and can make again, such as tuning choices."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def _folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("LLMC_CACHE") or Path(base) / "llmc")


def recall(area: str, name: str) -> bytes:
    """What `remember` stored, or nothing."""
    try:
        return (_folder() / area / name).read_bytes()
    except OSError:
        return b""


def remember(area: str, name: str, data: Any) -> None:
    """A read-only home costs only the work of making it again."""
    path = _folder() / area / name
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{name}.{os.getpid()}")
        partial.write_bytes(data)
        partial.replace(path)

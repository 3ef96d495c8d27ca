"""Folders and files that appear whole or not at all."""

import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from llmc.base.errors import LlmcError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged_folder(out: Path, check_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Yields a hidden folder beside `out`, which takes its place if the block ends well.

    `check_replaceable` raises to protect an `out` that holds anything. It is asked at the start, and again
    at the end, when another process may have got there first.
    """
    out = out.expanduser().resolve()
    with scratch_folder(out.parent, out) as staging:
        if _occupied(out):
            check_replaceable(out)
        yield staging
        with locked(out.parent):
            if _occupied(out):
                check_replaceable(out)
                _exchange(staging, out)
            else:
                staging.rename(out)


@contextmanager
def scratch_folder(place: Path, out: Path) -> Iterator[Path]:
    """Yields a hidden folder in `place`, for work that leads to `out`. Those that killed writers left are removed."""
    prefix = f".{out.name[:100]}.partial-"
    scratch = place / (prefix + secrets.token_hex(4))
    try:
        place.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            with locked(place):
                for stale in place.glob(glob.escape(prefix) + "*"):
                    with suppress(OSError), locked(stale, fcntl.LOCK_NB):  # a live writer holds its lock
                        shutil.rmtree(stale)
                cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
                scratch.mkdir()
                cleanup.enter_context(locked(scratch))
            yield scratch
    except OSError as error:
        raise _cannot_write(out, error) from None


@contextmanager
def staged_file(out: Path) -> Iterator[BinaryIO]:
    """Yields an open file, whose content takes the place of `out` if the block ends well.

    The file has no name while it is written, so a process that is killed leaves nothing behind.
    """
    out = out.expanduser().resolve()
    try:
        if out.exists() and not out.is_file():
            raise LlmcError(f"Cannot write {out}: it is not a plain file. Give another name.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out.parent) as file:
            yield file
            file.seek(0)
            with scratch_folder(out.parent, out) as scratch:
                with (scratch / "whole").open("wb") as whole:
                    shutil.copyfileobj(file, whole)
                (scratch / "whole").replace(out)
    except BrokenPipeError:  # standard output's, not this file's
        raise
    except OSError as error:
        raise _cannot_write(out, error) from None


def _cannot_write(out: Path, error: OSError) -> LlmcError:
    advice = " Free some space, or write elsewhere." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return LlmcError(f"Cannot write {out}: {error.strerror or error}.{advice}")


def _occupied(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


@contextmanager
def locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """A lock on the folder itself, so that none is left behind and a killed process gives it up."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        except OSError:
            if flags:  # otherwise this is a network file system without such locks
                raise
        yield
    finally:
        os.close(descriptor)


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders, in one step where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and rename(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old), _RENAME_EXCHANGE) == 0:
        return
    aside = old.rename(old.with_name(f"{old.name}.replaced-{secrets.token_hex(4)}"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)

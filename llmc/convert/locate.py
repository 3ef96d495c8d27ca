"""Finds a model or an adapter: a folder here, or a repository on the Hugging Face hub."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from llmc.base.errors import LlmcError, brief

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(name: str, revision: str | None, patterns: Callable[[list[str]], list[str]]) -> Path:
    """A local folder. `patterns` picks, from the names of a repository's files, the ones to download."""
    path = Path(name).expanduser()
    if name and path.exists():
        if revision:
            raise LlmcError(f"--revision is for hub ids, and {name} is a local path.")
        return path
    if not _HUB_ID.fullmatch(name):
        raise LlmcError(f"{brief(name, 200)} is neither a folder nor a hub id such as owner/model.")
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()

    try:
        try:
            wanted = patterns(hub.list_repo_files(name, revision=revision))
        except Exception as unreachable:
            try:
                return Path(hub.snapshot_download(name, revision=revision, local_files_only=True))
            except Exception:
                raise unreachable from None
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=wanted))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise LlmcError(
            f"There is no folder {name}, and it cannot be fetched from the hub ({cause}). "
            "Check the name and the revision; a gated model needs `hf auth login`."
        ) from None

"""Finds a model or an adapter: a folder here, or a repository on the Hugging Face hub."""

import re
import sys
from pathlib import Path

from llmc.base.errors import LlmcError, brief

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_local(name: str) -> bool:
    return bool(name) and Path(name).expanduser().exists()


def locate(name: str, revision: str | None, patterns: list[str]) -> Path:
    """A local folder. Of a repository it holds the files that match `patterns`; offline, the hub's cache serves."""
    if is_local(name):
        if revision:
            raise LlmcError(f"--revision is for hub ids, and {name} is a local path.")
        return Path(name).expanduser()
    if not _HUB_ID.fullmatch(name):
        raise LlmcError(f"{brief(name, 200)} is neither a folder nor a hub id such as owner/model.")
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise LlmcError(
            f"There is no folder {name}, and it cannot be fetched from the hub ({cause}). "
            "Check the name and the revision; a gated model needs `hf auth login`."
        ) from None

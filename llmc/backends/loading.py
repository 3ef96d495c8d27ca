"""Opens the executor that an engine's manifest calls for."""

from pathlib import Path

from llmc.backends.executor import Executor
from llmc.backends.peers import ALONE
from llmc.backends.targets import find_target
from llmc.base.errors import LlmcError
from llmc.base.extras import require
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions


def open_executor(folder: Path, manifest: Manifest, options: LoadOptions) -> Executor:
    target = find_target(manifest.target)
    target.require()
    if manifest.ranks > 1:
        require("torch", "torch", "An engine of several ranks")
        from llmc.backends.parallel.executor import open_ranks

        return open_ranks(folder, manifest, options)
    try:
        return target.load(folder, manifest, options, ALONE)
    except MemoryError as error:
        raise LlmcError(
            f"Out of memory at load ({error}). Lower memory_fraction or max_batch_tokens."
        ) from None

"""What the runtime needs of a backend, and the sizing of the cache that all backends share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from llmc.backends.peers import ALONE, Peers
from llmc.base.errors import LlmcError
from llmc.base.memory import format_bytes
from llmc.format.batch import Batch, StepOutput
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions

_UNBOUNDED = 1 << 62
_LIBRARY_BYTES = 512 << 20


@dataclass(frozen=True)
class Limits:
    blocks: int  # in the pool, with the reserved block 0
    tokens: int  # per step; an encoder's longer prompt gets a step to itself
    sequences: int  # per step, and also the most logit rows
    depth: int = 1  # steps that may be in flight at once
    feeds_back: bool = False  # whether a step may take tokens from the one before it, unseen by the host


class Executor(Protocol):
    limits: Limits

    def submit(self, batch: Batch) -> Callable[[], StepOutput]:
        """Start a step. Steps take effect in order; the returned function waits for this one."""

    def load_adapter(self, slot: int, folder: Path) -> None:
        """Fill a slot that no step in flight uses."""

    def close(self) -> None: ...


def room_for_cache(free_bytes: int, sequences: int, manifest: Manifest) -> int:
    """On a GPU, graphs and libraries come after the cache, and log-probabilities and penalties copy the logits."""
    return free_bytes - min(_LIBRARY_BYTES + 10 * sequences * manifest.vocab_size, free_bytes // 2)


def pool_blocks(
    manifest: Manifest, options: LoadOptions, sequences: int, token_bytes: int, free_bytes: int, peers: Peers = ALONE
) -> int:
    """The pool's size: as asked, or a share of free memory, but no more than the sequences could fill.

    One block table serves all ranks, so each takes the smallest size of any.
    """
    return min(peers.gather(_own_blocks(manifest, options, sequences, token_bytes, free_bytes // peers.sharing)))


def _own_blocks(manifest: Manifest, options: LoadOptions, sequences: int, token_bytes: int, free_bytes: int) -> int:
    size, block_bytes = manifest.block_size, manifest.block_size * token_bytes
    useful = sequences * -(-manifest.max_seq_len // size)
    if not token_bytes:  # an encoder, or a stage without attention, which must not hold the others back
        return _UNBOUNDED if manifest.cache_bytes_per_token else useful + 1
    if options.kv_cache_tokens is None:
        blocks = max(1, min(useful, int(free_bytes * options.memory_fraction) // block_bytes - 1))
    else:
        blocks = -(-options.kv_cache_tokens // size)
    if (blocks + 1) * block_bytes > free_bytes:
        raise out_of_memory(
            f"A cache of {blocks * size} tokens",
            (blocks + 1) * block_bytes,
            free_bytes,
            "Lower kv_cache_tokens, or build with --kv-dtype fp8 or --quantize",
        )
    return blocks + 1


def files_of_rank(manifest: Manifest, rank: int | None) -> Manifest:
    """The manifest with only the files of one rank's folder, or with None those of no rank's.

    Each process checks what it reads, so a machine needs no other rank's weights.
    """
    folders = {manifest.rank_folder(Path(), rank).name: rank for rank in range(manifest.ranks)}
    files = {name: file for name, file in manifest.files.items() if folders.get(name.partition("/")[0]) == rank}
    return replace(manifest, files=files)


def out_of_memory(what: str, needed: int, free: int, advice: str) -> LlmcError:
    return LlmcError(f"{what} needs {format_bytes(needed)} of memory, and {format_bytes(free)} is free. {advice}.")

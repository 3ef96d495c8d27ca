"""Sizes the cache's pools, for every backend."""

from bisect import bisect_right

from llmc.backends.executor import CacheGroup, out_of_memory
from llmc.backends.peers import ALONE, Peers
from llmc.format.batch import CACHE_GROUPS
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.format.signature import Signature

_LIBRARY_BYTES = 512 << 20


def room_for_cache(free_bytes: int, sequences: int, manifest: Manifest) -> int:
    """On a GPU, graphs and libraries come after the cache, and log-probabilities and penalties copy the logits."""
    return free_bytes - min(_LIBRARY_BYTES + 10 * sequences * manifest.vocab_size, free_bytes // 2)


def size_pools(
    signature: Signature,
    manifest: Manifest,
    options: LoadOptions,
    *,
    tokens: int,
    sequences: int,
    free_bytes: int,
    peers: Peers = ALONE,
) -> tuple[CacheGroup, ...]:
    """As asked, or a share of free memory, but no more than steps of that many tokens and sequences could fill.

    `signature` is the stored graph's. One block table serves all ranks, so each takes the smallest size of any.
    """
    size, free_bytes = manifest.block_size, free_bytes // peers.sharing
    windows = _group_windows(signature, peers)

    def groups_of(blocks: int) -> tuple[CacheGroup, ...]:
        """The second group slides, so it needs no more than a window for each sequence, and a step."""
        most = [blocks] + [sequences * (window // size + 3) + tokens // size for window in windows[1:]]
        return tuple(
            CacheGroup(min(blocks, limit) + 1, window) for limit, window in zip(most, windows, strict=True)
        )

    def bytes_of(blocks: int) -> int:
        groups = groups_of(blocks)
        return sum(
            groups[cache.group].blocks * size * cache.token_bytes for cache in signature.caches.values()
        )

    useful = sequences * -(-manifest.max_seq_len // size)
    if not manifest.cache_bytes_per_token:  # an encoder's blocks are only counted
        blocks = useful
    elif options.kv_cache_tokens is None:
        blocks = max(
            1, bisect_right(range(1, useful + 1), free_bytes * options.memory_fraction, key=bytes_of)
        )
    else:
        blocks = -(-options.kv_cache_tokens // size)
    if bytes_of(blocks) > free_bytes:
        advice = "Lower kv_cache_tokens, or build with --kv-dtype fp8 or --quantize"
        raise out_of_memory(f"A cache of {blocks * size} tokens", bytes_of(blocks), free_bytes, advice)
    return groups_of(min(peers.gather(blocks)))


def _group_windows(signature: Signature, peers: Peers) -> list[int]:
    """Each group's window, over the layers of all stages. One full layer makes its whole group keep everything."""
    own = [(cache.group, cache.window) for cache in signature.caches.values()]
    layers = [layer for stage in peers.gather(own) for layer in stage]
    by_group = [
        [window for group, window in layers if group == index] for index in range(len(CACHE_GROUPS))
    ]
    if not by_group[-1]:
        by_group.pop()
    return [max(windows, default=0) if all(windows) else 0 for windows in by_group]

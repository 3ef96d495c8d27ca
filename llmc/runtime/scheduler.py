"""Decides which tokens each step computes: continuous batching, chunked prefill, prefix reuse, preemption."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from llmc.backends.executor import Limits
from llmc.runtime.allocator import BlockAllocator


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    max_length: int  # tokens are sampled until there are this many
    reusable: int  # how many leading tokens may come from the cache, since their outputs are not wanted
    salt: bytes | None = b""  # whatever else changes its keys and values; None shares nothing
    runs_ahead: bool = False  # whether its next step may start before the host has its last token
    wants_all_logits: bool = False
    scheduled: int = 0  # tokens that are cached, or will be by steps in flight
    pending: int = 0  # tokens that steps in flight will sample
    published: int = 0  # leading blocks that others can find
    blocks: array = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)  # of each full block, covering all that precedes it


S = TypeVar("S", bound=Sequence)
_FORESEEN_TOKENS = 1024  # a larger max_tokens is usually just a ceiling


def _growth(sequence: Sequence) -> int:
    return min(sequence.max_length - len(sequence.tokens), _FORESEEN_TOKENS)


class Scheduler(Generic[S]):
    """First come, first served. When the pool runs out, the newest sequence gives way and starts again."""

    def __init__(self, limits: Limits, block_size: int, chunked: bool = True) -> None:
        self.limits, self.block_size, self.chunked = limits, block_size, chunked
        self.allocator = BlockAllocator(limits.blocks)
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: dict[S, None] = {}
        self.preemptions = self.prefix_hit_tokens = self.prefix_query_tokens = 0
        self._promised: dict[bytes, S] = {}  # keys of blocks that a running sequence is about to publish

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """Safe with steps in flight, since later steps take effect after them."""
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self._release(sequence)

    def schedule(self) -> list[tuple[S, int, int]]:
        """The next step's work, as (sequence, start, stop)."""
        work: list[tuple[S, int, int]] = []
        limits, preemptions, size = self.limits, self.preemptions, self.block_size
        budget, rows = limits.tokens, limits.sequences
        # Stages of a pipeline stay busy only if the running sequences are spread over several steps.
        seats = len(self.running) if limits.feeds_back else -(-len(self.running) // limits.depth)
        for sequence in list(self.running):
            start, known = sequence.scheduled, len(sequence.tokens)
            if budget <= 0 or rows <= 0 or len(work) == seats or not sequence.blocks:
                break
            if start < known - 1 or sequence.wants_all_logits:
                if start < known:
                    budget, rows = self._take(sequence, work, budget, rows)
                continue
            if start == known and not (limits.feeds_back and sequence.runs_ahead and known + 1 < sequence.max_length):
                continue
            if start == len(sequence.blocks) * size and not self._grow(sequence):
                break
            sequence.scheduled = start + 1
            sequence.pending += start + 1 < sequence.max_length
            work.append((sequence, start, start + 1))
            budget, rows = budget - 1, rows - 1
        if self.waiting and self.preemptions == preemptions:
            self._admit(work, budget, rows)
        return work

    def computed(self, sequence: S, stop: int) -> None:
        """A step has filled the cache up to `stop`, so the blocks before that can be shared."""
        full = min(stop, sequence.scheduled) // self.block_size
        if full > sequence.published and sequence.salt is not None:
            keys = self._keys(sequence)
            for index in range(sequence.published, full):
                self.allocator.publish(sequence.blocks[index], keys[index])
                self._promised.pop(keys[index], None)
            sequence.published = full

    def _take(self, sequence: S, work: list[tuple[S, int, int]], budget: int, rows: int) -> tuple[int, int]:
        start, known = sequence.scheduled, len(sequence.tokens)
        count = min(known - start, budget) if self.chunked else known
        if sequence.wants_all_logits:
            count = min(count, rows)
        sequence.scheduled = start + count
        sequence.pending += start + count == known < sequence.max_length
        work.append((sequence, start, start + count))
        return budget - count, rows - (count if sequence.wants_all_logits else 1)

    def _grow(self, sequence: S) -> bool:
        while not self.allocator.free:
            victim, _ = self.running.popitem()
            self._release(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks.append(self.allocator.allocate())
        return True

    def _admit(self, work: list[tuple[S, int, int]], budget: int, rows: int) -> None:
        """Half of what the others may still grow by is kept free. With none kept, a full pool thrashes."""
        admitted, seats = [], self.limits.sequences - len(self.running)
        growth = sum(map(_growth, self.running)) if seats > 0 else 0
        for _, sequence in zip(range(seats), self.waiting, strict=False):
            length = len(sequence.tokens)
            if budget <= 0 or rows <= 0 or sequence.pending or (not self.chunked and work and length > budget):
                break
            hits, next_key = self._cached_prefix(sequence)
            if next_key in self._promised:  # such as another sample of the same prompt: wait, then share
                continue
            fresh = -(-length // self.block_size) - len(hits)
            if fresh + sum(map(self.allocator.is_idle, hits)) + growth // (2 * self.block_size) > self.allocator.free:
                break
            for block in hits:
                self.allocator.share(block)
            sequence.blocks.extend(hits + [self.allocator.allocate() for _ in range(fresh)])
            sequence.published, sequence.scheduled = len(hits), len(hits) * self.block_size
            self._promised |= dict.fromkeys(sequence.keys[len(hits) :], sequence)
            self.prefix_query_tokens += length
            self.prefix_hit_tokens += sequence.scheduled
            admitted.append(sequence)
            growth += _growth(sequence)
            budget, rows = self._take(sequence, work, budget, rows)
        for sequence in admitted:
            del self.waiting[sequence]
            self.running[sequence] = None

    def _cached_prefix(self, sequence: S) -> tuple[list[int], bytes | None]:
        """The blocks that can be reused, and the key of the first that could be but is not there."""
        hits: list[int] = []
        for key in self._keys(sequence)[: min(sequence.reusable, len(sequence.tokens) - 1) // self.block_size]:
            if (block := self.allocator.find(key)) is None:
                return hits, key
            hits.append(block)
        return hits, None

    def _keys(self, sequence: S) -> list[bytes]:
        keys, size = sequence.keys, self.block_size
        if sequence.salt is not None:
            for start in range(len(keys) * size, len(sequence.tokens) - size + 1, size):
                parent = keys[-1] if keys else hashlib.sha256(sequence.salt).digest()
                keys.append(hashlib.sha256(parent + array("q", sequence.tokens[start : start + size])).digest())
        return keys

    def _release(self, sequence: S) -> None:
        for key in sequence.keys[sequence.published :]:
            if self._promised.get(key) is sequence:
                del self._promised[key]
        self.allocator.release(reversed(sequence.blocks))  # the tail first: a prefix outlives its extensions
        del sequence.blocks[:]
        sequence.scheduled = sequence.published = 0

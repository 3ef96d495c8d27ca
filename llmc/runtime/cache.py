"""The paged cache's bookkeeping: which blocks a sequence holds in each group of layers, and which can be shared."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable

from llmc.backends.executor import CacheGroup
from llmc.runtime.allocator import BlockAllocator
from llmc.runtime.sequence import Sequence

_FORESEEN_TOKENS = 1024  # a larger max_tokens is usually just a ceiling
_UNLIMITED = 1 << 62


def update_keys(sequence: Sequence, block_size: int) -> list[bytes]:
    """A chained digest of each full block of its tokens."""
    keys, tokens = sequence.keys, sequence.tokens
    if sequence.salt is not None:
        for start in range(len(keys) * block_size, len(tokens) - block_size + 1, block_size):
            parent = keys[-1] if keys else hashlib.sha256(sequence.salt).digest()
            keys.append(hashlib.sha256(parent + array("q", tokens[start : start + block_size])).digest())
    return keys


class _Group:
    """Layers that share a block table. With a window, a table holds 0 where no later token can look."""

    def __init__(self, group: CacheGroup, block_size: int) -> None:
        self.allocator = BlockAllocator(group.blocks)
        self.window, self._size = group.window, block_size
        # The most blocks that one token sees.
        self.reach = -(-(group.window - 1) // block_size) + 1 if group.window else _UNLIMITED

    def first_seen(self, position: int) -> int:
        """The first block that the token at `position` sees."""
        return max(0, position + 1 - self.window) // self._size if self.window else 0

    def resumable(self, keys: list[bytes]) -> set[int]:
        """The counts of leading blocks after which a sequence can go on from what is cached."""
        counts, last_missing = {0}, -1
        for index, key in enumerate(keys):
            if self.allocator.find(key) is None:
                if not self.window:
                    break
                last_missing = index
            elif last_missing < self.first_seen((index + 1) * self._size):
                counts.add(index + 1)
        return counts

    def hits(self, keys: list[bytes]) -> list[int]:
        """The table of a sequence that resumes after these blocks."""
        first = self.first_seen(len(keys) * self._size)
        return [0] * first + [self.allocator.find(key) or 0 for key in keys[first:]]

    def growth(self, sequence: Sequence) -> int:
        """How many tokens' room it may still take."""
        length = len(sequence.tokens)
        return max(
            0, min(sequence.max_length, self.window or _UNLIMITED, length + _FORESEEN_TOKENS) - length
        )

    def drop_behind(self, table: array, position: int) -> None:
        first = stop = self.first_seen(position)
        while first and table[first - 1]:
            first -= 1
        for index in range(first, stop):
            self.allocator.release([table[index]])
            table[index] = 0


class CacheManager:
    """Its changes are safe with steps in flight, since later steps take effect after them."""

    def __init__(self, groups: Iterable[CacheGroup], block_size: int) -> None:
        self.block_size = block_size
        self._groups = [_Group(group, block_size) for group in groups]
        # Keys of blocks that a running sequence is about to publish.
        self._promised: dict[bytes, Sequence] = {}

    @property
    def capacity_tokens(self) -> int:
        return self._groups[0].allocator.capacity * self.block_size

    @property
    def used_tokens(self) -> int:
        return self.capacity_tokens - self._groups[0].allocator.free * self.block_size

    @property
    def longest_sequence(self) -> int:
        """A pool that holds a whole window holds a sequence of any length."""
        bounding = [group for group in self._groups if group.allocator.capacity < group.reach]
        return min((group.allocator.capacity * self.block_size for group in bounding), default=_UNLIMITED)

    def cached_prefix(self, sequence: Sequence) -> int | None:
        """How many leading tokens are cached, or None if a running sequence is about to cache more of them."""
        usable = min(sequence.reusable, len(sequence.tokens) - 1) // self.block_size
        keys = update_keys(sequence, self.block_size)[:usable]
        if keys and keys[-1] in self._promised:
            return None
        count = max(set.intersection(*(group.resumable(keys) for group in self._groups)))
        return None if count < len(keys) and keys[count] in self._promised else count * self.block_size

    def headroom(self, sequences: Iterable[Sequence]) -> list[int]:
        """For each group, half the tokens that these may still grow by. With none kept free, a full pool thrashes."""
        growing = [sequence for sequence in sequences if len(sequence.tokens) < sequence.max_length]
        return [sum(map(group.growth, growing)) // 2 for group in self._groups]

    def admit(self, sequence: Sequence, cached: int, headroom: list[int]) -> bool:
        """Give it the cached prefix and room for its tokens, or for one window of them, if `headroom` stays free.

        `headroom` then grows by the sequence's own.
        """
        size, count = self.block_size, cached // self.block_size
        whole = -(-len(sequence.tokens) // size)
        tables = [group.hits(sequence.keys[:count]) for group in self._groups]
        fresh = [min(whole, group.first_seen(cached) + group.reach) - count for group in self._groups]
        for group, table, blocks, spare in zip(self._groups, tables, fresh, headroom, strict=True):
            if blocks + sum(map(group.allocator.is_idle, table)) + spare // size > group.allocator.free:
                return False
        for group, table, blocks in zip(self._groups, tables, fresh, strict=True):
            for block in filter(None, table):
                group.allocator.share(block)
            sequence.tables.append(array("i", table + [group.allocator.allocate() for _ in range(blocks)]))
        sequence.published = count
        self._promised |= dict.fromkeys(sequence.keys[count:], sequence)
        headroom[:] = map(sum, zip(headroom, self.headroom([sequence]), strict=True))
        return True

    def drop_behind(self, sequence: Sequence, position: int) -> None:
        """Free the blocks that no token from `position` on can see."""
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.drop_behind(table, position)

    def reserve(self, sequence: Sequence, start: int, stop: int) -> int:
        """Make room for its tokens from `start` to `stop`, and return how far that went."""
        size = self.block_size
        for group, table in zip(self._groups, sequence.tables, strict=True):
            if group.window:
                group.drop_behind(table, start)
            while len(table) * size < stop and group.allocator.free:
                table.append(group.allocator.allocate())
            stop = min(stop, len(table) * size)
        sequence.reserved = min(map(len, sequence.tables)) * size
        return stop

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Offer others the full blocks of its first `computed` tokens, which must never be written again."""
        full = computed // self.block_size
        if full <= sequence.published or sequence.salt is None:
            return
        keys = update_keys(sequence, self.block_size)
        for index in range(sequence.published, full):
            self._promised.pop(keys[index], None)
            for group, table in zip(self._groups, sequence.tables, strict=True):
                if table[index]:
                    group.allocator.publish(table[index], keys[index])
        sequence.published = full

    def release(self, sequence: Sequence) -> None:
        for key in sequence.keys[sequence.published :]:
            if self._promised.get(key) is sequence:
                del self._promised[key]
        for group, table in zip(self._groups, sequence.tables, strict=False):
            # the tail first: a prefix outlives its extensions
            group.allocator.release(filter(None, reversed(table)))
        sequence.tables, sequence.reserved, sequence.published = [], 0, 0

    def check_integrity(self, holders: Iterable[Sequence]) -> None:
        """For tests: every block is held as often as it is counted, and only holders promise any."""
        holding = list(holders)
        assert set(self._promised.values()) <= set(holding)
        for index, group in enumerate(self._groups):
            tables = [sequence.tables[index] for sequence in holding]
            group.allocator.check_integrity(Counter(block for table in tables for block in table if block))

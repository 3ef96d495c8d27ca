"""Drives the scheduler and the allocator against a model of the cache that holds each slot's whole prefix."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.backends.executor import Limits
from llmc.runtime.allocator import BlockAllocator
from llmc.runtime.scheduler import Scheduler, Sequence

SIZE = 4


def next_token(salt, prefix):
    return (sum(prefix) + len(prefix) + len(salt or b"")) % 2


class Machine:
    """Steps take effect when they are scheduled, and their tokens arrive up to `depth` steps later."""

    def __init__(self, limits):
        self.scheduler, self.limits = Scheduler(limits, SIZE), limits
        self.cache, self.in_flight, self.ended, self.sampled = {}, deque(), set(), {}
        self.computed_tokens = 0

    def end(self, sequence):
        self.ended.add(sequence)
        self.scheduler.remove(sequence)

    def advance(self):
        work = self.scheduler.schedule()
        assert sum(stop - start for _, start, stop in work) <= self.limits.tokens
        assert len({sequence for sequence, _, _ in work}) == len(work) <= self.limits.sequences
        if work:
            self.in_flight.append(
                [(sequence, stop, self.compute(sequence, start, stop)) for sequence, start, stop in work]
            )
        if self.in_flight and (not work or len(self.in_flight) == self.limits.depth):
            for sequence, stop, token in self.in_flight.popleft():
                self.finish(sequence, stop, token)
            return True
        return bool(work)

    def compute(self, sequence, start, stop):
        tokens = sequence.tokens
        if stop > len(tokens):
            assert self.limits.feeds_back and sequence.runs_ahead and stop == len(tokens) + 1
            tokens = [*tokens, self.sampled[sequence]]
        for position in range(stop):
            block = sequence.blocks[position // SIZE]
            slot, content = (block, position % SIZE), (sequence.salt, tokens[: position + 1])
            if position >= start:
                assert 0 < block < self.limits.blocks
                assert sum(block in other.blocks for other in self.scheduler.running) == 1, "wrote to a shared block"
                self.cache[slot] = content
            assert self.cache[slot] == content, "read what another sequence wrote"
        self.computed_tokens += stop - start
        if len(sequence.tokens) <= stop < sequence.max_length:
            self.sampled[sequence] = next_token(sequence.salt, tokens[:stop])
            return self.sampled[sequence]
        return None

    def finish(self, sequence, stop, token):
        self.scheduler.computed(sequence, stop)
        if token is not None:
            sequence.pending -= 1
            if sequence not in self.ended:
                sequence.tokens.append(token)
        if sequence not in self.ended and len(sequence.tokens) == sequence.max_length <= stop + (token is not None):
            self.end(sequence)

    def drain(self):
        for _ in range(5000):
            if not self.advance():
                return
        raise AssertionError("the scheduler never ran dry")


def sequence_of(prompt, new_tokens, salt=b"", runs_ahead=False):
    return Sequence(list(prompt), len(prompt) + new_tokens, len(prompt), salt, runs_ahead)


prompts = st.builds(lambda same, rest: [0] * same + rest, st.integers(1, 10), st.lists(st.integers(0, 1), max_size=6))
arrivals = st.tuples(prompts, st.integers(0, 12), st.sampled_from([b"", b"", b"adapter", None]), st.booleans())
limits = st.builds(
    lambda blocks, tokens, sequences, depth: Limits(blocks, tokens, sequences, *depth),
    st.integers(8, 14),
    st.integers(1, 24),
    st.integers(1, 6),
    st.sampled_from([(1, False), (2, True), (3, False)]),
)


@settings(max_examples=400)
@given(
    limits, st.lists(st.tuples(arrivals, st.integers(0, 6), st.none() | st.integers(0, 20)), min_size=1, max_size=12)
)
def test_every_request_ends_rightly_and_no_block_leaks(limits, script):
    machine, requests, cancelled = Machine(limits), [], set()
    for arrival, steps, victim in script:
        requests.append((sequence_of(*arrival), len(arrival[0])))
        machine.scheduler.add(requests[-1][0])
        for _ in range(steps):
            machine.advance()
        if victim is not None and victim < len(requests):
            cancelled.add(requests[victim][0])
            machine.end(requests[victim][0])
    machine.drain()
    for sequence, prompt_length in requests:
        assert sequence in machine.ended and not sequence.pending
        assert sequence in cancelled or len(sequence.tokens) == sequence.max_length
        for position in range(prompt_length, len(sequence.tokens)):
            assert sequence.tokens[position] == next_token(sequence.salt, sequence.tokens[:position])
    assert machine.scheduler.allocator.free == limits.blocks - 1
    assert not machine.scheduler.running and not machine.scheduler.waiting


def test_a_full_pool_preempts_the_newest():
    machine = Machine(Limits(5, 64, 8))
    old, new = sequence_of([0] * 4, 12, None), sequence_of([1] * 4, 12, None)
    for sequence in (old, new):
        machine.scheduler.add(sequence)
    while old not in machine.ended:
        machine.advance()
    assert machine.scheduler.preemptions == 1 and new not in machine.ended


def test_admission_leaves_room_for_the_running_to_grow():
    scheduler = Scheduler(Limits(11, 64, 8), SIZE)
    for _ in range(8):
        scheduler.add(sequence_of([1] * 4, 16, None))
    assert len(scheduler.schedule()) == 4  # a block each, and two kept for each of those before


def test_samples_of_one_prompt_compute_its_full_blocks_once():
    machine = Machine(Limits(64, 64, 8))
    for _ in range(4):
        machine.scheduler.add(sequence_of([1] * 17, 1))
    machine.drain()
    assert machine.computed_tokens == 16 + 4


def test_the_least_recently_used_prefix_is_evicted():
    allocator = BlockAllocator(4)
    blocks = [allocator.allocate() for _ in range(3)]
    for block, key in zip(blocks, (b"a", b"b", b"c"), strict=True):
        allocator.publish(block, key)
    allocator.release(blocks)
    allocator.share(allocator.find(b"a"))
    allocator.release(blocks[:1])
    assert allocator.allocate() == blocks[1]
    assert [allocator.find(key) for key in (b"a", b"b", b"c")] == [blocks[0], None, blocks[2]]

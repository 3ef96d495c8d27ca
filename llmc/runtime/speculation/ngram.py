"""Guesses that a request goes on as it did the last time that it wrote the same tokens."""

from array import array
from collections.abc import Mapping
from itertools import cycle, islice, takewhile

from llmc.runtime.jobs import Job
from llmc.runtime.speculation.proposer import Proposer

_MATCH_LENGTHS = (16, 8, 4, 3, 2)
_TOKEN_BYTES = 8


class NgramProposer(Proposer):
    default_tokens = 11

    def __init__(self) -> None:
        # Each job's tokens, which `rfind` searches far faster than a loop.
        self._packed: dict[Job, bytearray] = {}

    def propose(self, counts: Mapping[Job, int]) -> dict[Job, tuple[int, ...]]:
        return {job: self._continuation(job, count) for job, count in counts.items()}

    def forget(self, job: Job) -> None:
        self._packed.pop(job, None)

    def _continuation(self, job: Job, count: int) -> tuple[int, ...]:
        packed = self._packed.setdefault(job, bytearray())
        packed += array("q", job.tokens[len(packed) // _TOKEN_BYTES :])
        for length in _MATCH_LENGTHS:
            if start := _after_last_match(packed, length):
                count = min(count, 2 * length - 3)  # a short match is often chance
                following = takewhile(lambda token: token >= 0, cycle(job.tokens[start : start + count]))
                return tuple(islice(following, count))
        return ()


def _after_last_match(packed: bytearray, length: int) -> int:
    """The position after the latest earlier run of the last `length` tokens, or 0."""
    ending, end = packed[-length * _TOKEN_BYTES :], len(packed) - _TOKEN_BYTES
    while (found := packed.rfind(ending, 0, end)) >= 0:
        if found % _TOKEN_BYTES == 0:
            return found // _TOKEN_BYTES + length
        end = found + len(ending) - 1
    return 0

"""Picks the faster of two ways to run a step, once per engine and GPU, and remembers it."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from llmc.backends.cuda.gpu import Gpu
from llmc.base.disk_cache import recall, remember

_REPEATS = 10
Run = TypeVar("Run", bound=Callable[[], None])


def fastest(gpu: Gpu, key: object, candidates: Sequence[Callable[[], Run]]) -> Run:
    """Each candidate makes a function to time. Once the choice is known, only the winner is made.

    Candidates hold collectives, so ranks time them together or not at all, and reach one verdict.
    """
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    known = None
    with suppress(ValueError):
        known = int(recall("tuning", name))
    if set(gpu.peers.gather(known)) == {known} and known is not None and 0 <= known < len(candidates):
        return candidates[known]()
    made = [candidate() for candidate in candidates]
    seconds = [sum(gpu.peers.gather(_seconds(gpu, run))) for run in made]
    winner = seconds.index(min(seconds))
    remember("tuning", name, str(winner).encode())
    return made[winner]


def _seconds(gpu: Gpu, run: Callable[[], None]) -> float:
    run()
    gpu.mark()()
    start = time.perf_counter()
    for _ in range(_REPEATS):
        run()
    gpu.mark()()
    return time.perf_counter() - start

"""Timing of whole calls, as a user would see them."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple

import numpy as np

# Continues each prompt by that many greedy tokens, whatever they are.
Generate = Callable[[list[list[int]], int], object]
# Likewise, with a count for each prompt. It returns the seconds until the first token came.
Requests = list[tuple[list[int], int]]
Serve = Callable[[Requests], float]


def random_prompts(count: int, length: int, seed: int = 0) -> list[list[int]]:
    return np.random.default_rng(seed).integers(3, 128, (count, length)).tolist()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(
    works: Mapping[str, Callable[[], object]], runs: int, warm: bool = False
) -> dict[str, float]:
    """Median seconds of each, taken in turns so that a machine's drift hits all alike.

    Unless they are `warm`, one more turn comes first and is not counted.
    """
    turns = [{name: seconds(work) for name, work in works.items()} for _ in range(runs + (not warm))][
        -runs:
    ]
    return {name: median(turn[name] for turn in turns) for name in works}


class Served(NamedTuple):
    """In seconds."""

    total: float
    first_token: float
    decode: float


def served(systems: Mapping[str, Serve], requests: Requests, runs: int) -> dict[str, Served]:
    """Medians for systems that are warm, taken in turns."""

    def once(serve: Serve) -> Served:
        start = time.perf_counter()
        first_token = serve(requests)
        total = time.perf_counter() - start
        return Served(total, first_token, total - first_token)

    turns = [{name: once(serve) for name, serve in systems.items()} for _ in range(runs)]
    return {name: Served(*np.median([turn[name] for turn in turns], axis=0).tolist()) for name in systems}


def decode_rate(generate: Generate, prompts: list[list[int]], tokens: int, runs: int = 3) -> float:
    """Tokens a second after the first: a call that stops at the first token is subtracted."""
    times = interleaved(
        {"all": lambda: generate(prompts, tokens), "first": lambda: generate(prompts, 1)}, runs
    )
    return len(prompts) * (tokens - 1) / (times["all"] - times["first"])


def output_rate(generate: Generate, prompts: list[list[int]], tokens: int) -> float:
    """Tokens a second of one long call, prompts included, after a short one to warm up."""
    generate(prompts[:64], 2)
    return len(prompts) * tokens / seconds(lambda: generate(prompts, tokens))

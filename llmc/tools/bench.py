"""Times an engine, from the call to the last result on the caller's side."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from queue import SimpleQueue
from statistics import median
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError
from llmc.runtime.requests import GenerateRequest, ReadRequest
from llmc.runtime.runtime import Runtime
from llmc.runtime.sampling import SamplingParams
from llmc.tools.bandwidth import memory_bandwidth, step_weight_bytes


@dataclass(frozen=True)
class Workload:
    batch: int
    input_tokens: int
    output_tokens: int
    runs: int


def measure(runtime: Runtime, work: Workload) -> dict[str, Any]:
    manifest, generates = runtime.manifest, "generate" in runtime.manifest.heads
    length = work.input_tokens + work.output_tokens * generates
    if length > runtime.prompts.max_length:
        raise LlmcError(
            f"Sequences of {length} tokens do not fit this engine's {runtime.prompts.max_length}. "
            "Lower --input-tokens or --output-tokens."
        )
    device, bandwidth = memory_bandwidth(manifest, runtime.options)
    rng, run = np.random.default_rng(0), _generate if generates else _embed
    runs = [
        run(runtime, rng.integers(manifest.vocab_size, size=(work.batch, work.input_tokens)).tolist(), work)
        for _ in range(1 + work.runs)
    ][1:]
    figures = {name: median(figures[name] for figures in runs) for name in runs[0]}
    figures["memory_bandwidth_gb_per_second"] = bandwidth / 1e9
    if generates:
        cache = work.batch * (work.input_tokens + work.output_tokens / 2) * manifest.cache_bytes_per_token
        steps_per_second = figures["decode_tokens_per_second"] / work.batch
        read_per_second = (step_weight_bytes(runtime.folder, manifest) + cache) * steps_per_second
        figures["bandwidth_percent"] = 100 * read_per_second / bandwidth
    return {"device": device, "target": manifest.target, "dtype": manifest.dtype, **asdict(work), **figures}


def _generate(runtime: Runtime, prompts: list[list[int]], work: Workload) -> dict[str, float]:
    """Decode is timed from the first token of any prompt to the last."""
    params = SamplingParams(max_tokens=work.output_tokens, ignore_eos=True)
    deltas: SimpleQueue[tuple[int, Any]] = SimpleQueue()
    times: list[list[float]] = [[] for _ in prompts]

    def listener(index: int) -> Callable[[Any], None]:
        return lambda delta: deltas.put((index, delta))

    start = time.perf_counter()
    requests = [GenerateRequest(prompt, params, stream=True) for prompt in prompts]
    with ExitStack() as running:
        for handle in runtime.start([runtime.prepare(one, listener(index)) for index, one in enumerate(requests)]):
            running.enter_context(handle)
        for _ in range(len(prompts) * work.output_tokens):
            index, delta = deltas.get()
            if isinstance(delta, Exception):
                raise delta
            times[index].append(time.perf_counter() - start)
    first, last = np.array(times)[:, 0], np.array(times)[:, -1]
    return {
        "first_token_ms": 1000 * float(np.median(first)),
        "decode_tokens_per_second": len(prompts) * (work.output_tokens - 1) / float(last.max() - first.min()),
        "output_tokens_per_second": len(prompts) * work.output_tokens / float(last.max()),
    }


def _embed(runtime: Runtime, prompts: list[list[int]], work: Workload) -> dict[str, float]:
    start = time.perf_counter()
    for handle in runtime.submit_all([ReadRequest("embed", prompt) for prompt in prompts]):
        handle.result()
    return {"input_tokens_per_second": len(prompts) * work.input_tokens / (time.perf_counter() - start)}

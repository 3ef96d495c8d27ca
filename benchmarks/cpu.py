"""llmc's cpu target against onnxruntime-genai and transformers, end to end and in interleaved runs.

pip install --no-deps onnxruntime-genai
python -m benchmarks.cpu
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import llmc
from benchmarks import peers
from benchmarks.report import Report
from benchmarks.scaling import measure_host
from benchmarks.timing import Generate, interleaved, random_prompts
from llmc.convert.checkpoint_files import locate_checkpoint
from llmc.tools.bandwidth import host_bandwidth

Requests = list[tuple[list[int], int]]
PRECISIONS = {"float32": (None, "fp32"), "int4": ("int4", "int4")}  # llmc's --quantize, and genai's name


def mixed_requests(count: int, input_tokens: int, output_tokens: int) -> Requests:
    """Lengths are drawn evenly from an eighth of the given ones to twice them."""
    rng = np.random.default_rng(0)
    lengths = [[int(rng.integers(max(1, n // 8), 2 * n)) for n in (input_tokens, output_tokens)] for _ in range(count)]
    return [(random_prompts(1, length, seed)[0], tokens) for seed, (length, tokens) in enumerate(lengths)]


def continuously(engine: llmc.Engine, requests: Requests) -> None:
    async def together() -> None:
        await asyncio.gather(*(engine.agenerate(prompt, max_tokens=n, ignore_eos=True) for prompt, n in requests))

    asyncio.run(together())


def in_batches(generate: Generate, requests: Requests, size: int) -> None:
    for start in range(0, len(requests), size):
        prompts, counts = zip(*requests[start : start + size], strict=True)
        generate(list(prompts), max(counts))


def compare(
    report: Report, name: str, engine: llmc.Engine, others: dict[str, Generate], given: argparse.Namespace
) -> None:
    def add(work: str, calls: dict[str, Callable[[], object]], tokens: int, runs: int, warm: bool = False) -> None:
        for system, elapsed in interleaved(calls, runs, warm).items():
            report.add(f"{name}, {work}", system, tokens / elapsed, "output tokens/s")

    systems = {"llmc": lambda prompts, n: engine.generate(prompts, max_tokens=n, ignore_eos=True), **others}
    for batch in (1, 8):
        prompts = random_prompts(batch, given.input_tokens)
        calls = {system: partial(generate, prompts, given.output_tokens) for system, generate in systems.items()}
        add(f"batch {batch}", dict(calls), batch * given.output_tokens, given.runs)
    requests = mixed_requests(32, given.input_tokens, given.output_tokens)
    stream: dict[str, Callable[[], object]] = {"llmc": partial(continuously, engine, requests)}
    for size in (1, 8) if "onnxruntime-genai" in others else ():
        stream[f"onnxruntime-genai, batches of {size}"] = partial(
            in_batches, others["onnxruntime-genai"], requests, size
        )
    add("32 mixed requests", stream, sum(tokens for _, tokens in requests), max(1, given.runs // 3), warm=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results/cpu"))
    given = parser.parse_args(arguments)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    checkpoint, threads = locate_checkpoint(given.model, None), len(os.sched_getaffinity(0))
    report = Report(f"{threads} CPU threads")
    report.add("Copy", "this machine", host_bandwidth(threads) / 1e9, "GB/s")
    square = torch.randn(2048, 2048)
    product = interleaved({"": lambda: square @ square}, 3)[""]
    report.add("Large float32 product", "this machine", 2 * 2048**3 / product / 1e9, "GFLOP/s")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for precision, (quantize, genai_name) in PRECISIONS.items():
            folder = llmc.build(checkpoint, scratch / precision, "cpu", quantize=quantize, check=True)
            others = {} if quantize else {"transformers": peers.transformers_generate(checkpoint, "cpu")}
            if find_spec("onnxruntime_genai"):
                others["onnxruntime-genai"] = peers.genai_generate(
                    checkpoint, genai_name, scratch / f"genai-{genai_name}", threads
                )
            else:
                report.add(precision, "onnxruntime-genai", None, "", "not installed")
            with llmc.load(folder, prefix_caching=False, kv_cache_tokens=16384) as engine:
                compare(report, precision, engine, others, given)
    measure_host(report)
    report.write(given.out)


if __name__ == "__main__":
    main()

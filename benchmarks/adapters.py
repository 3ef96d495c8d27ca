"""What adapters cost: decode throughput with eight of rank 16 in each batch, against an engine without slots.

    python -m benchmarks.adapters MODEL [--target cuda] [--quantize fp8] [--batch 8 64]

MODEL is an unquantised checkpoint. The adapters are random, and change every matrix, the tables included.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import llmc
from llmc.convert.checkpoint_files import locate_checkpoint
from tests.support.adapters import write_adapter

ADAPTERS, RANK, INPUT_TOKENS, RUNS = 8, 16, 128, 3


def decode_rate(engine: llmc.Engine, batch: int, names: list[str], steps: int) -> float:
    """Tokens a second. A run that stops at the first token is subtracted, which leaves the prompts out."""
    prompts = np.random.default_rng(0).integers(100, size=(batch, INPUT_TOKENS)).tolist()
    adapters = [names[index % len(names)] for index in range(batch)] if names else None

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        engine.generate(prompts, max_tokens=tokens, ignore_eos=True, adapter=adapters)
        return time.perf_counter() - start

    seconds(2)
    return batch * steps / median(seconds(1 + steps) - seconds(1) for _ in range(RUNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--quantize")
    parser.add_argument("--batch", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--steps", type=int, default=128)
    given = parser.parse_args()
    checkpoint, rates = locate_checkpoint(given.model, None), []
    for slots in (0, ADAPTERS):
        with tempfile.TemporaryDirectory() as scratch:
            options = {"quantize": given.quantize, "adapter_slots": slots, "adapter_rank": RANK}
            folder = llmc.build(checkpoint, Path(scratch) / "engine", given.target, **options)
            with llmc.load(folder, prefix_caching=False) as engine:
                names = [str(seed) for seed in range(slots)]
                for seed, name in enumerate(names):
                    engine.load_adapter(
                        name, write_adapter(Path(scratch) / name, checkpoint, seed=seed, rank=RANK)
                    )
                rates.append([decode_rate(engine, batch, names, given.steps) for batch in given.batch])
    print("| Batch | No slots, tokens/s | Eight adapters, tokens/s | Cost |\n| --- | --- | --- | --- |")
    for batch, plain, adapted in zip(given.batch, *rates, strict=True):
        print(f"| {batch} | {plain:.0f} | {adapted:.0f} | {1 - adapted / plain:.0%} |")


if __name__ == "__main__":
    main()

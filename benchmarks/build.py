"""Times `llmc build` of a 16-bit checkpoint against a copy of it: `python -m benchmarks.build`."""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from llmc.graphs.config import Config
from llmc.graphs.models import find_architecture
from llmc.graphs.source import ShapesOnly
from llmc.graphs.trace import trace
from llmc.weights.recipes import BFLOAT16

LLAMA_1B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def write_checkpoint(folder: Path, config: dict[str, object]) -> None:
    """In bfloat16, with one block of random values repeated. A build's time does not depend on them."""
    source = ShapesOnly()
    trace(find_architecture(Config(config)), source, BFLOAT16, 2, 16)
    header, size = {}, 0
    for name, shape in source.shapes.items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    encoded = json.dumps(header).encode()
    block = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(BFLOAT16).tobytes()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for start in range(0, size, len(block)):
            file.write(block[: size - start])


def seconds(command: list[str], out: Path) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    elapsed = time.perf_counter() - start
    shutil.rmtree(out)
    return elapsed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--config", type=Path, help="a config.json, in place of Llama-3.2-1B's shapes")
    options = parser.parse_args(arguments)
    with TemporaryDirectory(prefix="llmc-benchmark-") as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "out")
        write_checkpoint(model, json.loads(options.config.read_text()) if options.config else LLAMA_1B)
        size = (model / "model.safetensors").stat().st_size
        copying = ["cp", "-r", "--reflink=never", str(model), str(out)]
        building = [
            sys.executable,
            "-m",
            "llmc",
            "build",
            str(model),
            "-o",
            str(out),
            "--target",
            options.target,
        ]
        runs = [(seconds(copying, out), seconds(building, out)) for _ in range(options.runs)]
    copy, build = map(statistics.median, zip(*runs, strict=True))
    print(f"{size / 2**30:.2f} GiB for {options.target}: copy {copy:.1f} s, build {build:.1f} s.")
    print(f"The goal is twice the copy plus 3 s: {2 * copy + 3:.1f} s.")


if __name__ == "__main__":
    main()

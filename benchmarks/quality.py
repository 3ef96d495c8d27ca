"""What quantisation costs: KL divergence from transformers in float32, and how often the best token agrees.

    python -m benchmarks.quality [--target cuda] [--genai PYTHON]

The text is Python's language reference (PSF licence), which every CPython carries. PYTHON is an interpreter that
has onnxruntime-genai, whose default int4 is then measured on the same tokens.
"""

import argparse
import os
import platform
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import llmc
from llmc.convert.checkpoint_files import locate_checkpoint

BUILDS = {
    "unquantised": {},
    "--kv-dtype fp8": {"kv_dtype": "fp8"},
    "--quantize int8": {"quantize": "int8"},
    "--quantize fp8": {"quantize": "fp8"},
    "--quantize int4": {"quantize": "int4"},
}
GENAI_LOGITS = """
import sys, numpy, onnxruntime_genai as genai
model = genai.Model(sys.argv[1])
generator = genai.Generator(model, genai.GeneratorParams(model))
generator.append_tokens([int(token) for token in sys.argv[3:]])
numpy.save(sys.argv[2], generator.get_output("logits")[0])
"""

Logits = Callable[[list[int]], np.ndarray]


def passages(checkpoint: Path, text: str, count: int, length: int) -> list[list[int]]:
    """Runs of tokens, evenly spread over the text."""
    tokens = transformers.AutoTokenizer.from_pretrained(checkpoint)(text, verbose=False)["input_ids"]
    if len(tokens) < count * length:
        raise SystemExit(f"The text has {len(tokens)} tokens, and {count} passages need {count * length}.")
    return [tokens[start : start + length] for start in np.linspace(0, len(tokens) - length, count, dtype=int)]


def reference_logits(checkpoint: Path, prompts: list[list[int]], scratch: Path) -> list[Path]:
    """On disk, since they take 50 MB a passage."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    paths = [scratch / f"reference-{index}.npy" for index in range(len(prompts))]
    with torch.inference_mode():
        for prompt, path in zip(prompts, paths, strict=True):
            np.save(path, model(torch.tensor([prompt])).logits[0].numpy())
    return paths


def report(name: str, weights: Path, logits: Logits, prompts: list[list[int]], references: list[Path]) -> None:
    divergences, agreements = [], []
    for prompt, path in zip(prompts, references, strict=True):
        p, q = (torch.from_numpy(values).log_softmax(-1) for values in (np.load(path), logits(prompt)))
        divergences.append((p.exp() * (p - q)).sum(-1).mean().item())
        agreements.append((p.argmax(-1) == q.argmax(-1)).double().mean().item())
    error, size = np.std(divergences, ddof=1) / len(prompts) ** 0.5, weights.stat().st_size / 2**20
    print(f"| {name} | {size:.0f} | {np.mean(divergences):.4f} ± {error:.4f} | {np.mean(agreements):.1%} |", flush=True)


def genai_int4(python: str, checkpoint: Path, folder: Path) -> Logits:
    def run(*arguments: object) -> None:
        done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"onnxruntime-genai failed:\n{done.stderr[-2000:]}")

    def logits(prompt: list[int]) -> np.ndarray:
        run("-c", GENAI_LOGITS, folder, folder / "logits.npy", *prompt)
        return np.load(folder / "logits.npy")

    options = ["-p", "int4", "-e", "cpu", "-c", folder / "cache", "--extra_options", "hf_token=false"]
    run("-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-o", folder, *options)
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--genai", metavar="PYTHON")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.filterwarnings("ignore", ".*has no FP8")

    checkpoint = locate_checkpoint(options.model, None)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics[key] for key in sorted(topics))
    prompts = passages(checkpoint, text, options.passages, options.length)
    source = options.text or f"the language reference of Python {platform.python_version()}"
    print(f"{options.model} on {options.target}: {options.passages} x {options.length} tokens of {source}\n")
    print("| Build | Weights, MiB | Mean KL, nats | Top-1 agreement |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        references = reference_logits(checkpoint, prompts, scratch)
        for flags, keywords in BUILDS.items():
            folder = llmc.build(checkpoint, scratch / "engine", options.target, force=True, **keywords)
            with llmc.load(folder, kv_cache_tokens=2 * options.length) as engine:
                report(flags, folder / "model.weights", engine.logits, prompts, references)
        if options.genai:
            logits = genai_int4(options.genai, checkpoint, scratch / "genai")
            report("onnxruntime-genai int4", scratch / "genai" / "model.onnx.data", logits, prompts, references)


if __name__ == "__main__":
    main()

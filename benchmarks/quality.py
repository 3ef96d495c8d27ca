"""What quantisation costs: KL divergence from transformers in float32, perplexity, and agreement on the best token.

    python -m benchmarks.quality [--target cuda] [--gguf FOLDER] [--genai PYTHON]

The text is Python's language reference, and the calibration text is the docstrings of the standard library's
modules (both PSF licence), which every CPython carries. FOLDER keeps llama.cpp's files, which are then measured on
the same tokens; see `benchmarks.peers_llama_cpp`. PYTHON is an interpreter that has onnxruntime-genai.
"""

import argparse
import ast
import os
import platform
import subprocess
import sysconfig
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import llmc
from benchmarks.peers_llama_cpp import LlamaCpp, gguf
from llmc.base.errors import LlmcWarning
from llmc.convert.checkpoint_files import locate_checkpoint

BUILDS = {
    "unquantised": {},
    "--kv-dtype fp8": {"kv_dtype": "fp8"},
    "--quantize int8": {"quantize": "int8"},
    "--quantize fp8": {"quantize": "fp8"},
    "--quantize int4": {"quantize": "int4"},
    "--quantize int4 --calibrate": {"quantize": "int4", "calibrate": True},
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
    return [
        tokens[start : start + length] for start in np.linspace(0, len(tokens) - length, count, dtype=int)
    ]


def docstrings() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n\n".join(filter(None, (ast.get_docstring(ast.parse(file.read_bytes())) for file in files)))


class Reference:
    """transformers' log-probabilities, on disk since they take 50 MB a passage."""

    def __init__(self, checkpoint: Path, prompts: list[list[int]], scratch: Path) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        self._prompts, self._parameters = prompts, model.num_parameters()
        self._paths = [scratch / f"reference-{index}.npy" for index in range(len(prompts))]
        with torch.inference_mode():
            for prompt, path in zip(prompts, self._paths, strict=True):
                np.save(path, model(torch.tensor([prompt])).logits[0].log_softmax(-1).numpy())

    def report(self, name: str, weights: Path, logits: Logits) -> None:
        divergences, losses, agreements = [], [], []
        for prompt, path in zip(self._prompts, self._paths, strict=True):
            p, q = torch.from_numpy(np.load(path)), torch.from_numpy(logits(prompt)).log_softmax(-1)
            divergences.append((p.exp() * (p - q)).sum(-1).mean().item())
            losses.append(-q[range(len(prompt) - 1), prompt[1:]].mean().item())
            agreements.append((p.argmax(-1) == q.argmax(-1)).double().mean().item())
        error = np.std(divergences, ddof=1) / len(divergences) ** 0.5
        cells = [
            name,
            f"{weights.stat().st_size / 2**20:.0f}",
            f"{8 * weights.stat().st_size / self._parameters:.2f}",
            f"{np.mean(divergences):.4f} ± {error:.4f}",
            f"{np.exp(np.mean(losses)):.2f}",
            f"{np.mean(agreements):.1%}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--calibrate", type=Path, help="a file to calibrate on instead")
    parser.add_argument("--gguf", type=Path, metavar="FOLDER")
    parser.add_argument("--genai", metavar="PYTHON")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.simplefilter("ignore", LlmcWarning)

    checkpoint = locate_checkpoint(options.model, None)
    text = (
        options.text.read_text("utf-8-sig")
        if options.text
        else "\n".join(topics[key] for key in sorted(topics))
    )
    prompts = passages(checkpoint, text, options.passages, options.length)
    source = options.text or f"the language reference of Python {platform.python_version()}"
    print(
        f"{options.model} on {options.target}: {options.passages} x {options.length} tokens of {source}\n"
    )
    print("| Build | File, MiB | Bits a weight | Mean KL, nats | Perplexity | Top-1 agreement |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        reference = Reference(checkpoint, prompts, scratch)
        (scratch / "docstrings.txt").write_text(docstrings(), "utf-8")
        for flags, keywords in BUILDS.items():
            if "calibrate" in keywords:
                keywords = keywords | {"calibrate": options.calibrate or scratch / "docstrings.txt"}
            folder = llmc.build(checkpoint, scratch / "engine", options.target, force=True, **keywords)
            with llmc.load(folder, kv_cache_tokens=2 * options.length) as engine:
                reference.report(flags, folder / "model.weights", engine.logits)
        for kind in ("Q4_0", "Q4_K_M") if options.gguf else ():
            path = gguf(checkpoint, kind, options.gguf)
            with closing(LlamaCpp(path, torch.get_num_threads(), 1, options.length)) as peer:
                reference.report(f"llama.cpp {kind}", path, peer.logits)
        if options.genai:
            logits = genai_int4(options.genai, checkpoint, scratch / "genai")
            reference.report("onnxruntime-genai int4", scratch / "genai" / "model.onnx.data", logits)


if __name__ == "__main__":
    main()

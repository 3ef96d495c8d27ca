"""Measures how far correct engines lie from float32, which the default tolerances are set from.

`TRITON_INTERPRET=1 python -m golden.calibrate [ROUNDING...]` prints the largest value of each measure at any stage
on any path, over the default prompts and the project's goldens. On a GPU, leave the variable out.
"""

import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

import click

import llmc
from golden.record import FOLDER
from llmc.convert.settings import gpu_is_visible
from llmc.golden.check import check
from llmc.golden.golden_file import Golden, read_golden
from llmc.golden.record import record
from llmc.golden.reference import ReferenceOptions
from llmc.golden.tolerances import TOLERANCES
from tests.support.checkpoints import CONFIGS, FIVE, SMOLLM2, random_tensors, write_checkpoint

# A 16-bit type is measured as transformers' own error in it, and also on the cuda target where that can run.
BUILDS: dict[str, list[dict]] = {
    "float32": [{}, {"target": "cuda"}],
    "float16": [{}, {"target": "cuda", "dtype": "float16"}],
    "bfloat16": [{}, *([{"target": "cuda", "dtype": "bfloat16"}] if gpu_is_visible() else [])],
    "int8": [{"quantize": "int8"}],
    "fp8": [{"quantize": "fp8"}],
    "int4": [{"quantize": "int4"}],
    "fp8 activations": [{"target": "cuda", "dtype": "float16", "quantize": "fp8"}],
    "fp8 cache": [{"kv_dtype": "fp8"}],
}


@cache
def recorded(model: str, dtype: str) -> Golden:
    return record(model, ReferenceOptions(dtype), None, 3)


def goldens(name: str, model: str, rounding: str, on_cuda: bool) -> Iterator[Golden]:
    interpreted = on_cuda and not gpu_is_visible()  # and so with time for the short goldens only
    dtype = rounding if rounding.endswith("float16") and not on_cuda else "float32"
    if name.startswith("sharp"):
        yield recorded(model, dtype)
        return
    if dtype == "float32":
        yield read_golden(FOLDER / f"{name}{'-short' * (interpreted and model == SMOLLM2)}.golden")
    if not interpreted and not name.startswith(("decilm", "internlm2")):
        yield recorded(model, dtype)


def sharpened(folder: Path, name: str, seed: int) -> str:
    """Logits that reach 10 and more, as a trained model's do. KL divergence grows with their square."""
    tensors = random_tensors(CONFIGS[name], seed)
    tensors["lm_head.weight"] *= 2
    return str(write_checkpoint(folder / f"sharp-{name}-{seed}", CONFIGS[name], tensors))


def largest_errors(models: dict[str, str], rounding: str, options: dict, engine: Path) -> dict[str, float]:
    largest = dict.fromkeys(asdict(TOLERANCES[rounding]), 0.0)
    for name, model in models.items():
        llmc.build(model, engine, **{"target": "cpu", "dtype": "float32", **options}, force=True)
        for golden in goldens(name, model, rounding, "target" in options):
            for result in check(engine, golden).results:
                assert result.finite, (name, result)
                largest |= {key: max(largest[key], abs(result.values[key])) for key in result.limits}
    return largest


@click.command(help=__doc__)
@click.argument("roundings", nargs=-1, type=click.Choice(list(BUILDS)))
def main(roundings: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        tiny = {
            name: str(write_checkpoint(Path(scratch) / name, CONFIGS[name])) for name in ("llama", *FIVE)
        }
        sharp = {
            f"sharp-{name}-{seed}": sharpened(Path(scratch), name, seed)
            for name in ("llama", "mistral")
            for seed in range(2)
        }
        for rounding in roundings or BUILDS:
            for options in BUILDS[rounding]:
                for group, models in {
                    "tiny": tiny,
                    "sharp": sharp,
                    "SmolLM2": {"smollm2": SMOLLM2},
                }.items():
                    errors = largest_errors(models, rounding, options, Path(scratch) / "engine")
                    figures = "  ".join(f"{key} {value:.1e}" for key, value in errors.items())
                    print(f"{rounding:16}{options.get('target', 'cpu'):6}{group:9}{figures}", flush=True)


if __name__ == "__main__":
    main()

"""How far a correct engine may lie from a golden. `golden/calibrate.py` measures what these are set from."""

import math
from dataclasses import astuple, dataclass

from llmc.golden.golden_file import Source


@dataclass(frozen=True)
class Tolerance:
    mean: float  # of the rows' relative errors
    worst: float  # the largest of them
    scale: float  # the median relative difference in length, with its sign, so that noise cancels
    kl: float  # the mean divergence of the next-token distributions, in nats


# About twice the largest error measured on a correct engine; docs/golden.md has the measurements.
TOLERANCES = {
    "float32": Tolerance(2e-4, 1e-3, 1e-4, 1e-6),
    "float16": Tolerance(0.01, 0.05, 0.003, 6e-5),
    "bfloat16": Tolerance(0.08, 0.5, 0.01, 0.003),
    "int8": Tolerance(0.12, 0.4, 0.03, 0.015),
    "fp8": Tolerance(0.25, 0.9, 0.06, 0.09),
    "int4": Tolerance(0.75, 1.7, 0.3, 1.0),
    "fp8 activations": Tolerance(0.3, 0.9, 0.06, 0.2),
    "fp8 cache": Tolerance(0.16, 0.8, 0.04, 0.07),
}


def roundings(engine: Source, reference: Source) -> list[str]:
    """Every rounding that sets the two apart. Weights that both took rounded, or rounded alike, do not."""
    found = {engine.dtype, reference.dtype}
    same_weights = (engine.quantization, engine.quantized_for) == (reference.quantization, reference.quantized_for)
    for side in (engine, reference):
        if side.quantization and not same_weights:
            found.add(side.quantization)
        if side.rounds_activations:
            found.add("fp8 activations" if side.quantization == "fp8" else "int8")
        if side.rounds_cache:
            found.add("fp8 cache")
    return [name for name in TOLERANCES if name in found]


def tolerance_for(names: list[str], factor: float = 1.0) -> Tolerance:
    """Independent errors add in quadrature. A divergence is already the square of one."""
    mean, worst, scale, kl = zip(*(astuple(TOLERANCES[name]) for name in names), strict=True)
    return Tolerance(
        factor * math.hypot(*mean), factor * math.hypot(*worst), factor * math.hypot(*scale), factor**2 * sum(kl)
    )

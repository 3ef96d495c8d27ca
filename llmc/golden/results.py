"""Holds each stage's errors on each path to the limits."""

import math
from dataclasses import dataclass

import numpy as np

from llmc.golden.isolated import NORMALISED_MAGNITUDES, PROMPTS, TOKENS, Deviation, Isolated
from llmc.golden.measures import Errors, Place
from llmc.golden.tolerances import Bar
from llmc.weights.recipes import Array

PATHS = ("prefill", "decode", "chunked prefill", "batch prefill", "batch decode")
_LEAST_ROWS = 8
_LABELS = {"mean": "mean error", "worst": "worst error", "scale": "scale error", "kl": "KL divergence"}


@dataclass(frozen=True)
class Result:
    """One stage on one path."""

    stage: str
    path: str
    rows: int
    values: dict[str, float]
    limits: dict[str, float]  # for those of the values that are judged
    after_tie: bool = False
    sampled_wrongly: bool = False

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self.values.values()))

    @property
    def faults(self) -> list[str]:
        if not self.finite:
            return ["NaN or infinity"]
        faults = [
            f"{_LABELS.get(name, name)} {self.values[name]:.2g} (limit {limit:.2g})"
            for name, limit in self.limits.items()
            if abs(self.values[name]) > limit
        ]
        if self.sampled_wrongly:
            faults.append("a greedy token that is not the best of the engine's own logits")
        return faults


def judge_paths(errors: Errors, bar: Bar) -> list[Result]:
    places = sorted(errors.rows, key=lambda place: (PATHS.index(place.path), place.after_tie))
    return [_on_path(place, errors.rows[place], bar) for place in places]


def _on_path(place: Place, rows: dict[str, list[float]], bar: Bar) -> Result:
    count = len(rows["error"])
    values = {"mean": float(np.mean(rows["error"])), "worst": float(np.max(rows["error"]))}
    if "length" in rows:
        values["scale"] = float(np.median(rows["length"]))
    if "kl" in rows:
        values["kl"] = float(np.mean(rows["kl"]))
    # An average over a few rows is as noisy as one row, so those answer to the limit for one.
    judged = values if count >= _LEAST_ROWS else ["worst"]
    limits = {name: getattr(bar.tolerance(place.after_tie), name) for name in judged}
    stage = place.stage
    if isinstance(stage, int):
        stage = f"layer {stage - 1}" if stage else "embedding"
    return Result(stage, place.path, count, values, limits, place.after_tie, any(rows.get("sampler", ())))


def judge_alone(
    expected: Isolated, states: Array, heads: Array, head: str, errors: Errors, bar: Bar
) -> list[Result]:
    """The embedding has nothing before it, so its error in a prefill is its own."""
    embedding = errors.rows[Place(0, "prefill")]["error"]
    values = {"bias": float(np.mean(embedding))}
    results = [Result("embedding", "alone", len(embedding), values, {"bias": bar.embedding_limit()})]
    stages = [*(f"layer {layer}" for layer in range(len(states) - 1)), "final norm", head]
    measured = expected.deviations(states, heads)
    for stage, deviations, rounding in zip(stages, measured, expected.rounding, strict=False):
        rows = PROMPTS if stage == head else PROMPTS * TOKENS
        # The reference's rounding is a rough guide for a few scores, and where positions are summed in turn.
        doubt = 2.0 if stage == "scores" else 4 / 3 if expected.magnitudes == NORMALISED_MAGNITUDES else 1.0
        by_magnitude = zip(deviations, (doubt * rounding).tolist(), strict=True)
        candidates = [_alone(stage, rows, *pair, bar) for pair in by_magnitude]
        results.append(max(candidates, key=share_of_limit))
    return results


def share_of_limit(alone: Result) -> float:
    return alone.values["bias"] / alone.limits["bias"] if alone.finite else math.inf


def _alone(stage: str, rows: int, deviation: Deviation, rounding: float, bar: Bar) -> Result:
    values = {"bias": deviation.bias, "noise": deviation.noise}
    return Result(stage, "alone", rows, values, {"bias": bar.bias_limit(deviation, rounding)})

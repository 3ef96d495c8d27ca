"""The verdict of a check: each stage on each path against the tolerance, and the first that fails."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from llmc.golden.golden_file import Source
from llmc.golden.measures import Errors
from llmc.golden.tolerances import Tolerance

PATHS = ("prefill", "decode", "chunked prefill", "batch prefill", "batch decode")
_LEAST_ROWS = 8
_HEADS = ("final norm", "logits", "embed", "scores")
_LABELS = {"mean": "mean error", "worst": "worst error", "scale": "scale error", "kl": "KL divergence"}


@dataclass(frozen=True)
class Result:
    """One stage on one path. `values` has the fields of Tolerance that apply to it."""

    stage: str
    layer: int  # the embedding counts as layer 0, and the heads as one past the last
    path: str
    rows: int
    values: dict[str, float]
    tolerance: Tolerance
    sampled_wrongly: bool

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self.values.values()))

    @property
    def judged(self) -> dict[str, float]:
        """An average over a few rows is as noisy as one row, so those answer to the limit for one."""
        return self.values if self.rows >= _LEAST_ROWS else {"worst": self.values["worst"]}

    @property
    def faults(self) -> list[str]:
        if not self.finite:
            return ["NaN or infinity"]
        faults = [
            f"{_LABELS[name]} {value:.2g} (limit {limit:.2g})"
            for name, value in self.judged.items()
            if abs(value) > (limit := getattr(self.tolerance, name))
        ]
        return faults + ["a greedy token that is not the best of the engine's own logits"] * self.sampled_wrongly


def judge(errors: Errors, layers: int, tolerance: Tolerance) -> list[Result]:
    """In the order of the computation."""
    stages: dict[int | str, tuple[str, int]] = {0: ("embedding", 0)}
    stages |= {layer + 1: (f"layer {layer}", layer) for layer in range(layers)}
    stages |= {head: (head, layers) for head in _HEADS}
    return [
        _result(name, layer, path, errors.rows[stage, path], tolerance)
        for stage, (name, layer) in stages.items()
        for path in PATHS
        if (stage, path) in errors.rows
    ]


@np.errstate(all="ignore")
def _result(stage: str, layer: int, path: str, rows: dict[str, list[float]], tolerance: Tolerance) -> Result:
    values = {"mean": float(np.mean(rows["error"])), "worst": float(np.max(rows["error"]))}
    if "length" in rows:
        values["scale"] = float(np.median(rows["length"]))
    if "kl" in rows:
        values["kl"] = float(np.mean(rows["kl"]))
    return Result(stage, layer, path, len(rows["error"]), values, tolerance, any(rows.get("sampler", ())))


@dataclass(frozen=True)
class Report:
    engine: Source
    reference: Source
    layers: int
    roundings: list[str]
    tolerance: Tolerance
    results: list[Result]
    same_tokens: list[bool]  # whether the engine chose the golden's token, at each forced step
    changed_tensors: list[str]
    notes: list[str]

    @cached_property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.faults]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def first_bad_layer(self) -> int | None:
        return self.failures[0].layer if self.failures else None

    @property
    def first_bad_paths(self) -> list[str]:
        return [result.path for result in self.failures if result.stage == self.failures[0].stage]

    def by_stage(self) -> dict[str, list[Result]]:
        stages: dict[str, list[Result]] = {}
        for result in self.results:
            stages.setdefault(result.stage, []).append(result)
        return stages

    @property
    def summary(self) -> str:
        if self.passed:
            worst = max(result.values["worst"] for result in self.results)
            return f"Passed: the worst error is {worst:.2g} (limit {self.tolerance.worst:.2g})."
        first = self.failures[0]
        text = f"First divergence: {first.stage}, in {', '.join(self.first_bad_paths)}: {'; '.join(first.faults)}."
        if broken := next((result for result in self.failures if not result.finite), None):
            if broken is not first:
                text += f" NaN or infinity appears at {broken.stage}."
            if self.engine.dtype == "float16":
                text += " That is how float16 overflows: build with --dtype bfloat16."
        return text

    def as_json(self) -> dict[str, Any]:
        def entry(result: Result) -> dict[str, Any]:
            values = {name: value if math.isfinite(value) else None for name, value in result.values.items()}
            return {"stage": result.stage, "path": result.path, "rows": result.rows, **values, "faults": result.faults}

        return {
            "passed": self.passed,
            "first_bad_layer": self.first_bad_layer,
            "first_bad_stage": self.failures[0].stage if self.failures else None,
            "first_bad_paths": self.first_bad_paths,
            "summary": self.summary,
            "notes": self.notes,
            "changed_tensors": self.changed_tensors,
            "tokens": {"same": sum(self.same_tokens), "total": len(self.same_tokens)},
            "reference": asdict(self.reference),
            "roundings": self.roundings,
            "tolerance": asdict(self.tolerance),
            "results": [entry(result) for result in self.results],
        }

"""Turns what an engine computed into errors against a golden, row by row."""

from collections import defaultdict

import numpy as np

from llmc.golden.case import Case
from llmc.golden.replay import Probe
from llmc.golden.sketch import sketch, top_logprobs
from llmc.weights.recipes import Array

# A row much shorter than its neighbours, such as an untrained token's embedding, is judged on their scale.
_SHORTEST_ROW = 0.05


class Errors:
    """Stages are counted as taps are (the embedding, then each layer), and the heads follow by name."""

    def __init__(self) -> None:
        # By stage, path and kind, where the kinds are `error`, `length`, `kl` and `sampler`.
        self.rows: dict[tuple[int | str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.same_tokens: list[bool] = []

    def add_probe(self, case: Case, probe: Probe, prefill: str, decode: str) -> None:
        """`prefill` and `decode` name the paths that the prompt and the later tokens took."""

        def path(position: int) -> str:
            return prefill if position < len(case.prompt) else decode

        floors = _SHORTEST_ROW * np.median(case.taps[..., -1], axis=1)
        for position, taps in probe.taps.items():
            expected = case.taps[:, case.positions.index(position)]
            for tap, actual in enumerate(sketch(taps)):
                self._add_sketch(tap, path(position), actual, expected[tap], floors[tap])
        for tap, position in probe.not_finite:  # also where no position is kept
            self.rows[tap, path(position)]["error"].append(np.nan)
        if probe.hidden:
            hidden = np.concatenate(probe.hidden)
            for position, expected in zip(case.positions, case.hidden, strict=False):
                self._add_sketch("final norm", prefill, sketch(hidden[position]), expected)
            if not np.isfinite(hidden).all():
                self.rows["final norm", prefill]["error"].append(np.nan)
        for step, (logits, token) in enumerate(zip(probe.logits, probe.chosen, strict=True)):
            self._add_logits(case, step, logits, token, path(len(case.prompt) - 1 + step))

    def add_embedding(self, actual: Array, expected: Array, path: str) -> None:
        self._add_sketch("embed", path, sketch(actual), expected)

    def add_scores(self, actual: Array, expected: Array, path: str) -> None:
        """Scores are logits: an error counts against their size, but a score near 0 is not held any tighter."""
        expected = expected.astype(np.float64)
        size = np.maximum(np.linalg.norm(expected, axis=1), max(np.sqrt(np.mean(expected**2)), 1))
        self.rows["scores", path]["error"] += (np.linalg.norm(actual - expected, axis=1) / size).tolist()

    def _add_sketch(self, stage: int | str, path: str, actual: Array, expected: Array, floor: float = 0.0) -> None:
        difference, size = actual.astype(np.float64) - expected, max(float(expected[-1]), float(floor), 1e-30)
        rows = self.rows[stage, path]
        rows["error"].append(float(np.linalg.norm(difference[:-1])) / size)
        rows["length"].append(float(difference[-1]) / size)

    def _add_logits(self, case: Case, step: int, logits: Array, token: int, path: str) -> None:
        self._add_sketch("logits", path, sketch(logits), case.logits[step])
        expected = case.top_logprobs[step].astype(np.float64)
        expected -= np.logaddexp.reduce(expected)
        actual = top_logprobs(logits[None], case.top_tokens[step][None])[0]
        rows = self.rows["logits", path]
        rows["kl"].append(float(np.exp(expected) @ (expected - actual)))
        # The sampler is held to the engine's own logits, and those to the golden's, so a near tie may go either way.
        rows["sampler"].append(float(token < 0 or logits[token] != logits.max()))
        self.same_tokens.append(token == case.continuation[step])

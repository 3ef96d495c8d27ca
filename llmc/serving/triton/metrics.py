"""The engine's Prometheus metrics. Each update is a round trip to the server, so a thread of its own makes them."""

import random
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import triton_python_backend_utils as triton

from llmc.base.errors import LlmcError

_PERIOD_SECONDS = 0.2
_MAX_GAPS = 32  # observed in a period; a busy GPU makes thousands, of which these are a random sample
_SECONDS = [0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60]

# By the key of `Runtime.stats`. A name that ends in _total is a counter, and the others are gauges.
_STATS = {
    "running": ("llmc_requests_running", "Sequences in the batch"),
    "waiting": ("llmc_requests_waiting", "Sequences waiting for a place in the batch"),
    "cache_tokens": ("llmc_cache_tokens", "Size of the cache pool"),
    "cache_tokens_used": ("llmc_cache_tokens_used", "Tokens of the pool that running sequences hold"),
    "prefix_query_tokens": ("llmc_prefix_query_tokens_total", "Tokens looked up in the prefix cache"),
    "prefix_hit_tokens": ("llmc_prefix_hit_tokens_total", "Tokens found in the prefix cache"),
    "preemptions": ("llmc_preemptions_total", "Sequences sent back to wait because the pool ran out"),
    "generated_tokens": ("llmc_generated_tokens_total", "Tokens generated"),
}


class Metrics:
    def __init__(self, stats: Callable[[], dict[str, int]], labels: dict[str, str]) -> None:
        self._stats, self._labels = stats, labels
        self._firsts: deque[float] = deque(maxlen=1 << 16)
        self._gaps: deque[float] = deque(maxlen=1 << 16)
        self._published = dict.fromkeys(_STATS, 0)
        self._families: list[Any] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="llmc-metrics", daemon=True)
        try:
            self._metrics = {
                key: self._create(name, text, "COUNTER" if name.endswith("_total") else "GAUGE")
                for key, (name, text) in _STATS.items()
            }
            for key, name, text in [
                ("first", "llmc_time_to_first_token_seconds", "From a request's arrival to a sample's first token"),
                ("gap", "llmc_time_between_tokens_seconds", "Between two tokens of a sample; sampled under load"),
            ]:
                self._metrics[key] = self._create(name, text, "HISTOGRAM", buckets=_SECONDS)
        except triton.TritonModelException as error:
            if "metrics not supported" not in str(error):  # as under --allow-metrics=false
                raise
        else:
            self._thread.start()

    def observe(self, is_first: bool, seconds: float) -> None:
        (self._firsts if is_first else self._gaps).append(seconds)

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self._metrics = {}  # Triton wants metrics deleted before their families
        self._families.clear()

    def _create(self, name: str, text: str, kind: str, **options: Any) -> Any:
        self._families.append(triton.MetricFamily(name, text, getattr(triton.MetricFamily, kind)))
        return self._families[-1].Metric(labels=self._labels, **options)

    def _run(self) -> None:
        while True:
            try:
                self._publish(self._stats())
            except LlmcError:  # the engine has closed
                return
            if self._stop.wait(_PERIOD_SECONDS):
                return

    def _publish(self, stats: dict[str, int]) -> None:
        for _ in range(len(self._firsts)):
            self._metrics["first"].observe(self._firsts.popleft())
        gaps = [self._gaps.popleft() for _ in range(len(self._gaps))]
        for seconds in random.sample(gaps, min(len(gaps), _MAX_GAPS)):
            self._metrics["gap"].observe(seconds)
        for key, old in self._published.items():
            if stats[key] != old:
                self._metrics[key].increment(stats[key] - old)  # a gauge takes negative steps too
                self._published[key] = stats[key]

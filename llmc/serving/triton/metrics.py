"""The engine's Prometheus metrics. Each update is a round trip to the server, so a thread of its own makes them."""

import random
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as triton

from llmc.base.errors import LlmcError
from llmc.serving.metrics import BETWEEN_TOKENS, LATENCIES, SECONDS, STATS, Metric

_PERIOD_SECONDS = 0.2
_MAX_GAPS = 32  # observed in a period; a busy GPU makes thousands, of which these are a random sample


class Metrics:
    def __init__(self, stats: Callable[[], dict[str, int]], labels: dict[str, str]) -> None:
        self._stats, self._labels = stats, labels
        self._unpublished: dict[Metric, deque[float]] = {
            metric: deque(maxlen=1 << 16) for metric in LATENCIES
        }
        self._published = dict.fromkeys(STATS, 0)
        self._families: list[Any] = []
        self._series: dict[Metric, Any] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="llmc-metrics", daemon=True)
        try:
            for metric in STATS.values():
                self._create(metric, "COUNTER" if metric.is_counter else "GAUGE")
            for metric in LATENCIES:
                self._create(metric, "HISTOGRAM", buckets=list(SECONDS))
        except triton.TritonModelException as error:  # as under --allow-metrics=false
            triton.Logger.log_warn(f"[llmc] This model publishes no metrics: {error}")
        else:
            self._thread.start()

    def observe(self, metric: Metric, seconds: float) -> None:
        self._unpublished[metric].append(seconds)

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self._series.clear()  # Triton wants metrics deleted before their families
        self._families.clear()

    def _create(self, metric: Metric, kind: str, **options: Any) -> None:
        family = triton.MetricFamily(metric.name, metric.help, getattr(triton.MetricFamily, kind))
        self._families.append(family)
        self._series[metric] = family.Metric(labels=self._labels, **options)

    def _run(self) -> None:
        with suppress(LlmcError):  # the engine has closed
            self._publish()
            while not self._stop.wait(_PERIOD_SECONDS):
                self._publish()

    def _publish(self) -> None:
        stats = self._stats()
        for metric, waiting in self._unpublished.items():
            times = [waiting.popleft() for _ in range(len(waiting))]
            if metric == BETWEEN_TOKENS:
                times = random.sample(times, min(len(times), _MAX_GAPS))
            for seconds in times:
                self._series[metric].observe(seconds)
        for key, old in self._published.items():
            if stats[key] != old:
                self._series[STATS[key]].increment(stats[key] - old)  # a gauge takes negative steps too
                self._published[key] = stats[key]

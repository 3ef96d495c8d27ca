"""The server's Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from llmc.runtime.runtime import Runtime
from llmc.serving.metrics import LATENCIES, SECONDS, STATS, Observe


class Metrics:
    def __init__(self, engines: Mapping[str, Runtime]) -> None:
        self._engines = engines
        self._registry = registry = CollectorRegistry()
        self._latencies = {
            metric: Histogram(metric.name, metric.help, ["model"], buckets=SECONDS, registry=registry)
            for metric in LATENCIES
        }
        labels = ["route", "status"]
        self._requests = Counter("llmc_http_requests_total", "Requests", labels, registry=registry)
        self._durations = Histogram(
            "llmc_http_request_seconds",
            "From a request's start to its end",
            ["route"],
            buckets=SECONDS,
            registry=registry,
        )
        registry.register(self)

    def observer(self, engine: str) -> Observe:
        histograms = {metric: histogram.labels(engine) for metric, histogram in self._latencies.items()}
        return lambda metric, seconds: histograms[metric].observe(seconds)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this for each page."""
        stats = {name: runtime.stats(wait=False) for name, runtime in self._engines.items()}
        for key, metric in STATS.items():
            kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
            family = kind(metric.name, metric.help, labels=["model"])
            for name, values in stats.items():
                family.add_metric([name], values[key])
            yield family

"""Prometheus metrics, under the stock server's names and labels."""

import contextlib
import time
from collections.abc import Iterator

import prometheus_client

from iclaudit_serving.errors import Code, ServingError


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        # A gauge, since a counter's name would gain a suffix that the stock server's lacks.
        self._count = prometheus_client.Gauge(
            ":tensorflow:serving:request_count",
            "Requests",
            ["model_name", "status"],
            registry=self._registry,
        )
        self._request = self._histogram("request_latency", "a request", "entrypoint")
        self._runtime = self._histogram("runtime_latency", "running the model", "runtime")

    def _histogram(self, name: str, of_what: str, label: str) -> prometheus_client.Histogram:
        return prometheus_client.Histogram(
            f":tensorflow:serving:{name}",
            f"Microseconds for {of_what}",
            ["model_name", "API", label],
            buckets=[10 * 1.8**power for power in range(33)],
            registry=self._registry,
        )

    def page(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    @contextlib.contextmanager
    def request(self, model_name: str, api: str, entrypoint: str) -> Iterator[None]:
        """Counts how a request ended, and times it if it ended well."""
        started = time.perf_counter()
        code = Code.INTERNAL
        try:
            yield
            code = Code.OK
            self._request.labels(model_name, api, entrypoint).observe(_microseconds_since(started))
        except ServingError as error:
            code = error.code
            raise
        finally:
            self._count.labels(model_name, code.name).inc()

    @contextlib.contextmanager
    def runtime(self, model_name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._runtime.labels(model_name, "Predict", "TF1").observe(_microseconds_since(started))


def _microseconds_since(started: float) -> float:
    return (time.perf_counter() - started) * 1e6

"""The embedded server's Prometheus metrics, under stock TF Serving's names and labels."""

import contextlib
import time
from collections.abc import Iterator

import prometheus_client

from iclaudit_serving.errors import Code, ServingError


class Metrics:
    """Prometheus counts of requests, and histograms of request and model latency."""

    def __init__(self) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        # This is a gauge, since a counter's name would end in "_total", unlike TF Serving's.
        self._count = prometheus_client.Gauge(
            ":tensorflow:serving:request_count",
            "Requests",
            ["model_name", "status"],
            registry=self._registry,
        )
        self._request = self._histogram("request_latency", "a request", "entrypoint")
        self._runtime = self._histogram("runtime_latency", "running the model", "runtime")

    def _histogram(self, name: str, subject: str, label: str) -> prometheus_client.Histogram:
        """Register a histogram of latencies in microseconds, labelled by model, API and `label`."""
        return prometheus_client.Histogram(
            f":tensorflow:serving:{name}",
            f"Microseconds for {subject}",
            ["model_name", "API", label],
            buckets=[10 * 1.8**power for power in range(33)],
            registry=self._registry,
        )

    def page(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return prometheus_client.generate_latest(self._registry)

    @contextlib.contextmanager
    def request(self, model_name: str, api: str, entrypoint: str) -> Iterator[None]:
        """Count the request in the `with` block by its status, and time it if it succeeds.

        Args:
            model_name: The model that the request is for.
            api: The method that was called, such as "Predict".
            entrypoint: The transport, "GRPC" or "REST".
        """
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
        """Record the duration of the `with` block as the latency of one run of `model_name`."""
        started = time.perf_counter()
        yield
        self._runtime.labels(model_name, "Predict", "TF1").observe(_microseconds_since(started))


def _microseconds_since(started: float) -> float:
    return (time.perf_counter() - started) * 1e6

"""What the server does, whichever transport asks."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

import numpy as np
import prometheus_client
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import get_model_status_pb2 as status_pb2
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from iclaudit_serving import tensors
from iclaudit_serving.errors import Code, ServingError, invalid
from iclaudit_serving.options import Options
from iclaudit_serving.repository import Repository
from iclaudit_serving.servable import DEFAULT_SIGNATURE
from iclaudit_serving.tensors import Array


class Service:
    def __init__(self, repository: Repository, options: Options) -> None:
        self.repository, self.options = repository, options
        self._places = threading.BoundedSemaphore(options.max_queue_length)
        self._registry = prometheus_client.CollectorRegistry()
        # A gauge, since a counter's name would gain a suffix that the stock server's lacks.
        self._count = prometheus_client.Gauge(
            ":tensorflow:serving:request_count",
            "Predict requests",
            ["model_name", "status"],
            registry=self._registry,
        )
        self._latency = prometheus_client.Histogram(
            ":tensorflow:serving:request_latency",
            "Predict latency in microseconds",
            ["model_name", "API", "entrypoint"],
            buckets=[10 * 1.8**power for power in range(33)],
            registry=self._registry,
        )

    def metrics(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    @contextlib.contextmanager
    def admitted(self, model_name: str, entrypoint: str) -> Iterator[None]:
        """Holds a place in the queue for one prediction, and counts how it ended."""
        # Names that callers make up must not grow the metrics without bound.
        label = model_name if self.repository.knows(model_name) else ""
        started, code = time.perf_counter(), Code.INTERNAL
        has_place = self._places.acquire(blocking=False)
        try:
            if not has_place:
                raise ServingError(
                    Code.RESOURCE_EXHAUSTED,
                    f"The queue is full, with {self.options.max_queue_length} requests. Try later.",
                )
            yield
            code = Code.OK
            self._latency.labels(label, "Predict", entrypoint).observe(
                (time.perf_counter() - started) * 1e6
            )
        except ServingError as error:
            code = error.code
            raise
        finally:
            if has_place:
                self._places.release()
            self._count.labels(label, code.name).inc()

    def check_batch(self, inputs: Mapping[str, Array]) -> None:
        for name, value in inputs.items():
            if np.ndim(value) and len(value) > self.options.max_batch_size:
                raise ServingError(
                    Code.RESOURCE_EXHAUSTED,
                    f"Input {name} has a batch of {len(value)}, and the limit is "
                    f"{self.options.max_batch_size}. Send it in parts.",
                )

    def predict(self, request: PredictRequest, timeout: float | None) -> PredictResponse:
        with self.admitted(request.model_spec.name, "GRPC"):
            version, servable = self.repository.find(request.model_spec)
            signature = request.model_spec.signature_name or DEFAULT_SIGNATURE
            inputs = servable.decode(request, self.options.max_message_bytes)
            self.check_batch(inputs)
            outputs = servable.run(signature, inputs, list(request.output_filter), timeout)
            response = PredictResponse()
            response.model_spec.name = request.model_spec.name
            response.model_spec.version.value = version
            response.model_spec.signature_name = signature
            for name, value in outputs.items():
                dtype = tf.as_dtype(servable.signatures[signature].outputs[name].dtype)
                tensors.encode_into(response.outputs[name], value, dtype)
            return response

    def metadata(
        self, request: metadata_pb2.GetModelMetadataRequest
    ) -> metadata_pb2.GetModelMetadataResponse:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid("metadata_field must be exactly signature_def.")
        version, servable = self.repository.find(request.model_spec)
        response = metadata_pb2.GetModelMetadataResponse()
        response.model_spec.name = request.model_spec.name
        response.model_spec.version.value = version
        response.metadata["signature_def"].Pack(
            metadata_pb2.SignatureDefMap(signature_def=servable.signatures)
        )
        return response

    def status(
        self, request: status_pb2.GetModelStatusRequest
    ) -> status_pb2.GetModelStatusResponse:
        response = status_pb2.GetModelStatusResponse()
        for number, version in self.repository.statuses(request.model_spec).items():
            entry = response.model_version_status.add(version=number, state=version.state)
            entry.status.error_code = (Code.UNKNOWN if version.failures else Code.OK).value[0]
            entry.status.error_message = version.error
        return response

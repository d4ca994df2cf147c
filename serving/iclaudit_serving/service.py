"""The handling of predict, metadata and status requests, which gRPC and REST share."""

import contextlib

import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import get_model_status_pb2 as status_pb2
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from iclaudit_serving import tensors
from iclaudit_serving.admission import QueueLimit
from iclaudit_serving.calls import Call
from iclaudit_serving.errors import Code, invalid_argument
from iclaudit_serving.metrics import Metrics
from iclaudit_serving.options import ServerOptions
from iclaudit_serving.repository import Repository
from iclaudit_serving.runner import Runner
from iclaudit_serving.servable import DEFAULT_SIGNATURE


class Service:
    """The embedded server's request handlers, and the state that its gRPC and REST APIs share.

    Args:
        repository: The loaded models.
        options: The server's options.

    Attributes:
        metrics: The Prometheus metrics.
        runner: What queues requests and runs them on a model.
        large_uploads: The limit on simultaneous large REST uploads.
    """

    def __init__(self, repository: Repository, options: ServerOptions) -> None:
        self.repository = repository
        self.options = options
        self.metrics = Metrics()
        self.runner = Runner(options, self.metrics)
        self.large_uploads = QueueLimit(options.max_queue_length, "large uploads")

    def counted(
        self, model_name: str, api: str, entrypoint: str
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that records one request in the Prometheus metrics.

        Args:
            model_name: The model that the request names, which need not exist.
            api: The method that was called, such as "Predict".
            entrypoint: The transport, "GRPC" or "REST".
        """
        # Unknown models share one label, or clients could grow the metrics without bound.
        label = model_name if self.repository.knows(model_name) else ""
        return self.metrics.request(label, api, entrypoint)

    def predict(self, request: PredictRequest, call: Call) -> PredictResponse:
        """Answer a gRPC Predict `request`, unless `call` times out or is cancelled first."""
        name = request.model_spec.name
        with self.counted(name, "Predict", "GRPC"), self.runner.admitted(name, call) as admission:
            version, servable = self.repository.find(request.model_spec)
            signature = request.model_spec.signature_name or DEFAULT_SIGNATURE
            inputs = servable.decode(request, self.options.max_message_bytes)
            wanted = list(request.output_filter)
            outputs = self.runner.run(admission, servable, signature, inputs, wanted)
            spec = {"name": name, "version": {"value": version}, "signature_name": signature}
            response = PredictResponse(model_spec=spec)
            for output, value in outputs.items():
                dtype = tf.as_dtype(servable.signatures[signature].outputs[output].dtype)
                tensors.encode_into(response.outputs[output], value, dtype)
            return response

    def metadata(
        self, request: metadata_pb2.GetModelMetadataRequest
    ) -> metadata_pb2.GetModelMetadataResponse:
        """Return the signatures of the model version that `request` names."""
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid_argument("metadata_field must be exactly signature_def.")
        version, servable = self.repository.find(request.model_spec)
        spec = {"name": request.model_spec.name, "version": {"value": version}}
        response = metadata_pb2.GetModelMetadataResponse(model_spec=spec)
        signatures = metadata_pb2.SignatureDefMap(signature_def=servable.signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def status(
        self, request: status_pb2.GetModelStatusRequest
    ) -> status_pb2.GetModelStatusResponse:
        """Return the loading state, and any loading error, of the versions that `request` names."""
        if not request.HasField("model_spec"):
            raise invalid_argument("The request needs a model_spec.")
        response = status_pb2.GetModelStatusResponse()
        for number, version in self.repository.statuses(request.model_spec).items():
            entry = response.model_version_status.add(version=number, state=version.state)
            entry.status.error_code = (Code.UNKNOWN if version.failures else Code.OK).value[0]
            entry.status.error_message = version.error
        return response

"""What the server does, whichever transport asks."""

import contextlib

import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import get_model_status_pb2 as status_pb2
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from iclaudit_serving import tensors
from iclaudit_serving.calls import Call, Places
from iclaudit_serving.errors import Code, invalid
from iclaudit_serving.metrics import Metrics
from iclaudit_serving.options import Options
from iclaudit_serving.repository import Repository
from iclaudit_serving.runner import Runner
from iclaudit_serving.servable import DEFAULT_SIGNATURE


class Service:
    def __init__(self, repository: Repository, options: Options) -> None:
        self.repository = repository
        self.options = options
        self.metrics = Metrics()
        self.runner = Runner(options, self.metrics)
        self.large_uploads = Places(options.max_queue_length, "large uploads")

    def counted(
        self, model_name: str, api: str, entrypoint: str
    ) -> contextlib.AbstractContextManager[None]:
        # Names that callers make up must not grow the metrics without bound.
        label = model_name if self.repository.knows(model_name) else ""
        return self.metrics.request(label, api, entrypoint)

    def predict(self, request: PredictRequest, call: Call) -> PredictResponse:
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
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid("metadata_field must be exactly signature_def.")
        version, servable = self.repository.find(request.model_spec)
        spec = {"name": request.model_spec.name, "version": {"value": version}}
        response = metadata_pb2.GetModelMetadataResponse(model_spec=spec)
        signatures = metadata_pb2.SignatureDefMap(signature_def=servable.signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def status(
        self, request: status_pb2.GetModelStatusRequest
    ) -> status_pb2.GetModelStatusResponse:
        if not request.HasField("model_spec"):
            raise invalid("The request needs a model_spec.")
        response = status_pb2.GetModelStatusResponse()
        for number, version in self.repository.statuses(request.model_spec).items():
            entry = response.model_version_status.add(version=number, state=version.state)
            entry.status.error_code = (Code.UNKNOWN if version.failures else Code.OK).value[0]
            entry.status.error_message = version.error
        return response

"""The REST transport, as a WSGI application."""

import json
import re
import time
from typing import Any

import prometheus_client
from google.protobuf import json_format
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.model_pb2 import ModelSpec
from werkzeug import Request, Response

from iclaudit_serving import rest_json
from iclaudit_serving.calls import Call
from iclaudit_serving.errors import Code, ServingError, invalid
from iclaudit_serving.rest_http import HAS_HUNG_UP, LateUploadError, parse_json, receive
from iclaudit_serving.servable import DEFAULT_SIGNATURE
from iclaudit_serving.service import Service

_ROUTE = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>|/metadata|:predict|:classify|:regress)"
)
_HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}


def _as_json(message: Any) -> dict[str, Any]:
    fields: dict[str, Any] = json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    return fields


def _predict(service: Service, spec: ModelSpec, request: Request) -> dict[str, Any]:
    options = service.options
    # An upload goes at its client's pace, so it must not hold a place for work.
    sent = receive(request, options.max_message_bytes, service.large_uploads)
    deadline = time.monotonic() + options.rest_api_timeout_in_ms / 1e3
    call = Call(deadline, request.environ[HAS_HUNG_UP])
    with service.runner.admitted(spec.name, call) as admission:
        body = parse_json(sent, request.content_encoding or "", options.max_message_bytes)
        if not isinstance(body, dict) or not isinstance(body.get("signature_name", ""), str):
            raise invalid("The body must be an object, and its signature_name a string.")
        _, servable = service.repository.find(spec)
        signature = body.get("signature_name") or DEFAULT_SIGNATURE
        as_rows = "instances" in body
        inputs = rest_json.read_inputs(body, servable.signature(signature))
        del sent, body  # They are many times the size of the inputs, and a search may wait long.
        outputs = service.runner.run(admission, servable, signature, inputs)
        return rest_json.write_outputs(outputs, as_rows)


def _answer(service: Service, request: Request) -> dict[str, Any]:
    route = _ROUTE.fullmatch(request.path)
    if not request.path.startswith("/v1/"):
        raise ServingError(Code.NOT_FOUND, f"No such page: {request.path}")
    if not route or request.method != ("POST" if route["action"].startswith(":") else "GET"):
        raise invalid(f"Malformed request: {request.method} {request.path}")
    spec = ModelSpec(name=route["name"], version_label=route["label"])
    if route["version"]:
        spec.version.value = int(route["version"])
    # The stock server's name for the API: the method after the colon, or none.
    with service.counted(spec.name, route["action"].partition(":")[2], "REST"):
        return _act(service, route["action"], spec, request)


def _act(service: Service, action: str, spec: ModelSpec, request: Request) -> dict[str, Any]:
    if action == ":predict":
        return _predict(service, spec, request)
    if action == "/metadata":
        question = GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        answer = _as_json(service.metadata(question))
        del answer["metadata"]["signature_def"]["@type"]
        return answer
    if action:
        raise ServingError(Code.UNIMPLEMENTED, "The embedded server offers only :predict.")
    return _as_json(service.status(GetModelStatusRequest(model_spec=spec)))


def rest_application(service: Service, metrics_path: str | None) -> Any:
    def respond(request: Request) -> Response:
        if request.path == metrics_path:
            page = service.metrics.page()
            return Response(page, content_type=prometheus_client.CONTENT_TYPE_LATEST)
        status = 200
        try:
            body = _answer(service, request)
        except ServingError as error:
            body = {"error": str(error)}
            late = isinstance(error, LateUploadError)
            status = 408 if late else _HTTP_STATUS.get(error.code, 500)
        return Response(json.dumps(body), status, content_type="application/json")

    return Request.application(respond)

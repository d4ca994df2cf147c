"""The embedded server's REST API, as a WSGI application with TF Serving's routes."""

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
from iclaudit_serving.errors import Code, ServingError, invalid_argument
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
    """Return a protobuf `message` as a dict for JSON, including the fields at their defaults."""
    fields: dict[str, Any] = json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    return fields


def _predict(service: Service, spec: ModelSpec, request: Request) -> dict[str, Any]:
    """Read the body of a REST predict request, run the model, and return the response's JSON."""
    options = service.options
    # A slow client can draw an upload out, so the request joins the queue only afterwards.
    sent = receive(request, options.max_message_bytes, service.large_uploads)
    deadline = time.monotonic() + options.rest_api_timeout_in_ms / 1e3
    call = Call(deadline, request.environ[HAS_HUNG_UP])
    with service.runner.admitted(spec.name, call) as admission:
        body = parse_json(sent, request.content_encoding or "", options.max_message_bytes)
        if not isinstance(body, dict) or not isinstance(body.get("signature_name", ""), str):
            raise invalid_argument("The body must be an object, and its signature_name a string.")
        _, servable = service.repository.find(spec)
        signature = body.get("signature_name") or DEFAULT_SIGNATURE
        as_rows = "instances" in body
        inputs = rest_json.read_inputs(body, servable.signature(signature))
        del sent, body  # These are many times the inputs' size, and a search may wait long.
        outputs = service.runner.run(admission, servable, signature, inputs)
        return rest_json.write_outputs(outputs, as_rows)


def _http_method(action: str) -> str:
    return "POST" if action.startswith(":") else "GET"


def _route(service: Service, request: Request) -> dict[str, Any]:
    """Parse a REST request's URL, answer the request, and count it in the metrics."""
    route = _ROUTE.fullmatch(request.path)
    if not request.path.startswith("/v1/"):
        raise ServingError(Code.NOT_FOUND, f"No such page: {request.path}")
    if not route or request.method != _http_method(route["action"]):
        raise invalid_argument(f"Malformed request: {request.method} {request.path}")
    spec = ModelSpec(name=route["name"], version_label=route["label"])
    if route["version"]:
        spec.version.value = int(route["version"])
    # As in TF Serving, the metrics name the API by the word after the colon, which may be absent.
    with service.counted(spec.name, route["action"].partition(":")[2], "REST"):
        return _dispatch(service, route["action"], spec, request)


def _dispatch(service: Service, action: str, spec: ModelSpec, request: Request) -> dict[str, Any]:
    """Return the response to the URL suffix `action`: ":predict", "/metadata" or "" (status)."""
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
    """Return a WSGI application that serves TF Serving's REST API.

    Args:
        service: What answers the requests.
        metrics_path: The URL path of the Prometheus page, or None for no such page.
    """

    def respond(request: Request) -> Response:
        if request.path == metrics_path:
            page = service.metrics.page()
            return Response(page, content_type=prometheus_client.CONTENT_TYPE_LATEST)
        status = 200
        try:
            body = _route(service, request)
        except ServingError as error:
            body = {"error": str(error)}
            late = isinstance(error, LateUploadError)
            status = 408 if late else _HTTP_STATUS.get(error.code, 500)
        return Response(json.dumps(body), status, content_type="application/json")

    return Request.application(respond)

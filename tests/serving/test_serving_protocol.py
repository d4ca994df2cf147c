"""TF Serving's protocol, with plain stubs and plain HTTP against real server processes.

Tests that take `server` also run against a `tensorflow_model_server` on the PATH.
"""

import contextlib
import gzip
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    predict_pb2,
)

from iclaudit_serving import Client
from support import free_port, serving
from toy_serving import (
    Code,
    code_of,
    connected,
    counted,
    http,
    request,
    spinning,
    states,
    write_models,
)


@pytest.fixture(scope="module")
def root(shared):
    return shared("toy_models", write_models)


@contextlib.contextmanager
def stock(*flags):
    port, rest = free_port(), free_port()
    with subprocess.Popen(
        ["tensorflow_model_server", f"--port={port}", f"--rest_api_port={rest}", *flags]
    ) as process:
        try:
            yield SimpleNamespace(address=f"127.0.0.1:{port}", url=f"http://127.0.0.1:{rest}")
        finally:
            process.kill()


@pytest.fixture(
    scope="module", params=[serving, *([stock] if shutil.which("tensorflow_model_server") else [])]
)
def server(request, root):
    flags = [
        f"--model_config_file={root}/models.config",
        f"--monitoring_config_file={root}/monitoring.config",
    ]
    flags += ["--allow_version_labels_for_unavailable_models", "--enable_grpc_healthcheck_service"]
    with request.param(*flags) as running, connected(running) as server:
        yield server


@pytest.mark.parametrize(
    ("spec", "version"),
    [
        ({}, 2),
        ({"version": {"value": 1}}, 1),
        ({"version_label": "stable"}, 1),
        ({"name": "every"}, 3),
    ],
)
def test_predict_resolves_the_version_and_answers_in_typed_fields(server, spec, version):
    response = server.stub.Predict(request(spec))
    assert (response.model_spec.version.value, response.model_spec.signature_name) == (
        version,
        "serving_default",
    )
    assert (list(response.outputs["y"].float_val), response.outputs["y"].tensor_content) == (
        [version, 2 * version],
        b"",
    )


def test_defaults_filters_typed_requests_and_unchecked_shapes(server):
    typed = tf.make_tensor_proto(4.0, shape=[2])
    response = server.stub.Predict(request({"signature_name": "pair"}, ["sum"], x=typed))
    assert {name: list(value.float_val) for name, value in response.outputs.items()} == {
        "sum": [5, 5]
    }
    assert tf.make_ndarray(
        server.stub.Predict(request(x=[[1.0], [2.0]])).outputs["y"]
    ).tolist() == [[2], [4]]


def test_shapes_are_unchecked_for_an_input_that_is_no_placeholder(server):
    assert server.stub.Predict(request({"name": "tf1"})).outputs["y"].float_val == [0.5, 1]
    assert http(server, "/v1/models/tf1:predict", {"instances": [3]})[1] == {"predictions": [1.5]}


def truncated():
    proto = tf.make_tensor_proto([1.0, 2.0])
    proto.tensor_content = b"123"
    return proto


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (predict_pb2.PredictRequest(), Code.INVALID_ARGUMENT),
        (request({"name": ""}), Code.INVALID_ARGUMENT),
        (request({"version_label": "canary"}), Code.INVALID_ARGUMENT),
        (request({"name": "nobody"}), Code.NOT_FOUND),
        (request({"version": {"value": 3}}), Code.NOT_FOUND),
        (request({"signature_name": "x" * 5000}), Code.FAILED_PRECONDITION),
        (request(x=None), Code.INVALID_ARGUMENT),
        (request(z=[1.0]), Code.INVALID_ARGUMENT),
        (request(x=truncated()), Code.INVALID_ARGUMENT),
        (request(outputs=["z"]), Code.INVALID_ARGUMENT),
        (request(outputs=["y", "y"]), Code.INVALID_ARGUMENT),
        (request(x=np.float64([1])), Code.INVALID_ARGUMENT),
        (request({"signature_name": "pair"}, count=[1, 2, 3]), Code.INVALID_ARGUMENT),
        (request({"signature_name": "__saved_model_init_op"}, x=None), Code.INVALID_ARGUMENT),
    ],
    ids=range(14),
)
def test_the_status_table(server, message, code):
    assert code_of(server.stub.Predict, message) == code


def test_a_deadline_is_kept(server):
    assert code_of(server.stub.Predict, spinning(1e12), timeout=0.3) == Code.DEADLINE_EXCEEDED


def test_metadata_and_status(server):
    def metadata(*fields):
        return get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec={"name": "toy"}, metadata_field=fields
        )

    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert (
        server.stub.GetModelMetadata(metadata("signature_def"))
        .metadata["signature_def"]
        .Unpack(signatures)
    )
    assert "__saved_model_init_op" in signatures.signature_def
    assert list(signatures.signature_def["pair"].defaults) == ["count"]
    assert {code_of(server.stub.GetModelMetadata, m) for m in (metadata(), metadata("other"))} == {
        Code.INVALID_ARGUMENT
    }
    status = server.models.GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "every"})
    )
    assert {(v.version, v.state) for v in status.model_version_status} == {
        (1, 30),
        (2, 30),
        (3, 30),
    }
    assert (
        code_of(
            server.models.GetModelStatus,
            get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "x"}),
        )
        == Code.NOT_FOUND
    )
    assert (
        code_of(server.models.GetModelStatus, get_model_status_pb2.GetModelStatusRequest())
        == Code.INVALID_ARGUMENT
    )


def test_the_names_that_health_answers_to(server):
    for name in ("", "PredictionService", "ModelService"):
        answer = server.health.Check(health_pb2.HealthCheckRequest(service=name))
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
    unknown = health_pb2.HealthCheckRequest(service="toy")
    assert code_of(server.health.Check, unknown) == Code.NOT_FOUND


@pytest.mark.parametrize(
    ("route", "body", "answer"),
    [
        ("", {"instances": [1, 2.5]}, {"predictions": [2, 5]}),
        ("/versions/1", {"instances": [{"x": 1}, {"x": 2}]}, {"predictions": [1, 2]}),
        ("/labels/stable", {"inputs": [3, float("inf")]}, {"outputs": [3, float("inf")]}),
        ("", {"inputs": {"x": [3]}}, {"outputs": [6]}),
        ("", {"inputs": {"x": [3], "extra": "ignored"}, "id": 7}, {"outputs": [6]}),
        (
            "",
            {"signature_name": "pair", "instances": [{"x": 1, "count": 2}]},
            {"predictions": [{"sum": 3, "count": 2}]},
        ),
        (
            "",
            {"signature_name": "pair", "inputs": {"x": [1], "count": [2]}},
            {"outputs": {"sum": [3], "count": [2]}},
        ),
        (
            "",
            {"signature_name": "echo", "instances": [{"b64": "aGk="}]},
            {"predictions": [{"text": "hi", "text_bytes": {"b64": "aGk="}}]},
        ),
    ],
)
def test_both_rest_formats(server, route, body, answer):
    assert http(server, f"/v1/models/toy{route}:predict", body) == (200, answer)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("toy:predict", b"{", 400),
        ("toy:predict", {}, 400),
        ("toy:predict", {"instances": []}, 400),
        ("toy:predict", {"instances": [1], "inputs": [1]}, 400),
        ("toy:predict", {"inputs": [[1], [1, 2]]}, 400),
        ("toy:predict", {"inputs": ["1"]}, 400),
        ("toy:predict", {"signature_name": "pair", "inputs": {"x": [1]}}, 400),
        ("toy:predict", {"signature_name": "pair", "inputs": {"x": [1], "count": [1.0]}}, 400),
        ("toy:predict", {"signature_name": "other", "inputs": [1]}, 400),
        ("toy:predict", {"signature_name": "\ud800", "inputs": [1]}, 400),
        ("toy:predict", {"instances": [{"\ud800": 1}]}, 400),
        ("toy:predict", {"instances": [{"x": 1, "extra": 2}]}, 400),
        ("toy:predict", {"signature_name": "__saved_model_init_op", "inputs": {}}, 400),
        ("toy:predict", {"signature_name": "__saved_model_init_op", "instances": [{}]}, 400),
        ("toy/labels/canary:predict", {"inputs": [1]}, 400),
        ("toy/labels/canary/metadata", None, 400),
        ("toy:guess", {}, 400),
        ("toy/versions/9:predict", {"inputs": [1]}, 404),
        ("nobody", None, 404),
    ],
)
def test_rest_errors(server, path, body, status):
    code, answer = http(server, f"/v1/models/{path}", body)
    assert (code, list(answer)) == (status, ["error"])


def test_a_rest_body_may_be_gzipped(server):
    route, gzipped = "/v1/models/toy:predict", {"Content-Encoding": "gzip"}
    body = gzip.compress(b'{"inputs": [3]}')
    assert http(server, route, body, gzipped) == (200, {"outputs": [6]})
    assert http(server, route, body[:-10], gzipped)[0] == 400


def test_rest_status_and_metadata(server):
    entry = {
        "version": "1",
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    assert http(server, "/v1/models/toy/versions/1") == (200, {"model_version_status": [entry]})
    metadata = http(server, "/v1/models/toy/metadata")[1]
    assert metadata["model_spec"] == {"name": "toy", "signature_name": "", "version": "2"}
    assert (
        metadata["metadata"]["signature_def"]["signature_def"]["times"]["inputs"]["x"]["dtype"]
        == "DT_FLOAT"
    )
    for label in ("stable", "canary"):  # A status ignores labels, known or not.
        assert states(server, f"toy/labels/{label}").keys() == {1, 2}


def test_metrics_have_the_stock_names_and_labels(server):
    server.stub.Predict(request())
    code_of(server.stub.Predict, request(x=None))
    http(server, "/v1/models/toy:predict", {"inputs": [1]})
    assert counted(server, "request_count", status="OK") >= 2
    assert counted(server, "request_count", status="INVALID_ARGUMENT")
    assert counted(server, "request_latency_count", API="Predict", entrypoint="GRPC")
    assert counted(server, "request_latency_count", API="predict", entrypoint="REST")
    assert counted(server, "runtime_latency_count", API="Predict", runtime="TF1") >= 2


def test_the_client_takes_answers_over_four_mebibytes(server):
    x = np.arange(2_000_000, dtype=np.float32).reshape(2, -1)
    with Client(server.address, "toy", label="stable") as client:
        np.testing.assert_array_equal(client.call("times", x=x)["y"], x)

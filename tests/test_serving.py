"""TF Serving's protocol, with plain stubs and plain HTTP against real server processes.

Tests that take `server` also run against a `tensorflow_model_server` on the PATH.
"""

import contextlib
import json
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from iclaudit_serving import Client
from iclaudit_serving import server as embedded_server
from support import command, free_port, serving, wait_until

Code = grpc.StatusCode
CONFIG = """model_config_list {{
  config {{ name: "toy" base_path: "{root}/toy" model_platform: "tensorflow"
    model_version_policy {{ specific {{ versions: 1 versions: 2 }} }}
    version_labels {{ key: "stable" value: 1 }} }}
  config {{ name: "every" base_path: "{root}/toy" model_platform: "tensorflow"
    model_version_policy {{ all {{}} }} }}
}}"""


def save_toy(folder, scale):
    """A SavedModel that is not one of ours."""
    module, vector = tf.Module(), tf.TensorSpec([None], tf.float32, "x")
    module.scale, one = tf.Variable(float(scale)), tf.constant([1])

    def times(x):
        return {"y": module.scale * x}

    def pair(x, count=one):
        return {"sum": x + tf.cast(count, tf.float32), "count": count + tf.zeros_like(x, tf.int32)}

    def echo(text):
        return {"text": text, "text_bytes": text}

    def spin(x):
        return {
            "y": tf.while_loop(
                lambda total: total < tf.cast(x[0], tf.float64),
                lambda total: [total + 1],
                [tf.constant(0, tf.float64)],
            )[0][None]
        }

    inputs = {
        times: [vector],
        pair: [vector, tf.TensorSpec([None], tf.int32, "count")],
        echo: [tf.TensorSpec([None], tf.string, "text")],
        spin: [vector],
    }
    signatures = {
        f.__name__: tf.function(f, input_signature=specs, autograph=False)
        for f, specs in inputs.items()
    }
    tf.saved_model.save(module, str(folder), signatures | {"serving_default": signatures["times"]})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("1", "00000002", "3"):
        save_toy(root / "toy" / name, int(name))
    (root / "toy" / "notes").mkdir()
    (root / "models.config").write_text(CONFIG.format(root=root))
    (root / "monitoring.config").write_text("prometheus_config { enable: true }")
    return root


@contextlib.contextmanager
def connected(server):
    with grpc.insecure_channel(
        server.address, [("grpc.max_receive_message_length", -1)]
    ) as channel:
        grpc.channel_ready_future(channel).result(60)
        stubs = {
            "stub": prediction_service_pb2_grpc.PredictionServiceStub(channel),
            "models": model_service_pb2_grpc.ModelServiceStub(channel),
            "health": health_pb2_grpc.HealthStub(channel),
        }
        yield SimpleNamespace(**vars(server), **stubs)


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


@pytest.fixture(scope="module")
def limited(root):
    flags = [
        "--max_message_bytes=4000",
        "--max_batch_size=10",
        "--max_queue_length=1",
        "--rest_api_timeout_in_ms=300",
    ]
    with (
        serving("--model_name=toy", f"--model_base_path={root}/toy", *flags) as running,
        connected(running) as server,
    ):
        yield server


def request(spec=None, outputs=(), **inputs):
    message = predict_pb2.PredictRequest(
        model_spec={"name": "toy"} | (spec or {}), output_filter=outputs
    )
    for name, value in ({"x": [1.0, 2.0]} | inputs).items():
        if value is not None:
            message.inputs[name].CopyFrom(
                value if hasattr(value, "tensor_shape") else tf.make_tensor_proto(value)
            )
    return message


def spinning(turns):
    return request({"signature_name": "spin"}, x=[turns])


def code_of(method, message, **options):
    try:
        method(message, **options)
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def http(server, path, body=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            server.url + path, data
        ) as response:
            text = response.read().decode()
            return response.status, json.loads(text) if text.startswith("{") else text
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def states(server, name="toy"):
    return {
        int(v["version"]): (v["state"], v["status"]["error_code"])
        for v in http(server, f"/v1/models/{name}")[1].get("model_version_status", [])
    }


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
    ],
    ids=range(13),
)
def test_the_status_table(server, message, code):
    assert code_of(server.stub.Predict, message) == code


def test_a_deadline_is_kept(server):
    assert code_of(server.stub.Predict, spinning(1e12), timeout=0.3) == Code.DEADLINE_EXCEEDED


def test_metadata_status_and_health(server):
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
        server.health.Check(health_pb2.HealthCheckRequest()).status
        == health_pb2.HealthCheckResponse.SERVING
    )


@pytest.mark.parametrize(
    ("route", "body", "answer"),
    [
        ("", {"instances": [1, 2.5]}, {"predictions": [2, 5]}),
        ("/versions/1", {"instances": [{"x": 1}, {"x": 2}]}, {"predictions": [1, 2]}),
        ("/labels/stable", {"inputs": [3, float("inf")]}, {"outputs": [3, float("inf")]}),
        ("", {"inputs": {"x": [3]}}, {"outputs": [6]}),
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
        ("toy:guess", {}, 400),
        ("toy/versions/9:predict", {"inputs": [1]}, 404),
        ("nobody", None, 404),
    ],
)
def test_rest_errors(server, path, body, status):
    code, answer = http(server, f"/v1/models/{path}", body)
    assert (code, list(answer)) == (status, ["error"])


def test_rest_status_metadata_and_metrics(server):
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
    server.stub.Predict(request())
    metrics = http(server, "/monitoring/prometheus/metrics")[1]
    assert ':tensorflow:serving:request_count{model_name="toy",status="OK"}' in metrics
    assert ":tensorflow:serving:request_latency_bucket" in metrics


def test_the_client_takes_answers_over_four_mebibytes(server):
    x = np.arange(2_000_000, dtype=np.float32).reshape(2, -1)
    with Client(server.address, "toy", label="stable") as client:
        np.testing.assert_array_equal(client.call("times", x=x)["y"], x)


def test_what_the_embedded_server_does_not_offer(limited):
    calls = [
        (limited.stub.Classify, classification_pb2.ClassificationRequest()),
        (limited.stub.Regress, regression_pb2.RegressionRequest()),
        (limited.models.HandleReloadConfigRequest, model_management_pb2.ReloadConfigRequest()),
        (limited.health.Check, health_pb2.HealthCheckRequest()),
    ]
    assert {code_of(*call) for call in calls} == {Code.UNIMPLEMENTED}
    assert http(limited, "/v1/models/toy:classify", {})[0] == 501


def test_limits_refuse_and_a_deadline_frees_the_queue(limited):
    for x in (
        np.zeros((1, 2000), np.float32),
        np.zeros(11, np.float32),
        tf.make_tensor_proto(0.0, shape=[1, 10**11]),
    ):
        assert code_of(limited.stub.Predict, request(x=x)) == Code.RESOURCE_EXHAUSTED
    assert http(limited, "/v1/models/toy:predict", {"inputs": [[0] * 2000]})[0] == 429
    assert (
        http(limited, "/v1/models/toy:predict", {"signature_name": "spin", "inputs": [1e12]})[0]
        == 504
    )

    both = [limited.stub.Predict.future(spinning(1e12), timeout=2) for _ in range(2)]
    assert {call.code() for call in both} == {Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED}
    wait_until(lambda: code_of(limited.stub.Predict, request()) == Code.OK)


def test_it_listens_on_loopback_alone_and_shares_no_port(limited, root, caplog):
    listening = [
        c.laddr.ip
        for c in psutil.Process(limited.process.pid).net_connections()
        if c.status == "LISTEN"
    ]
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    port = limited.address.split(":")[1]
    assert (
        "port is in use"
        in command("serve", f"--port={port}", f"--model_base_path={root}/toy", code=2).stderr
    )
    embedded_server._resolve("0.0.0.0")
    assert "without TLS" in caplog.text


def test_versions_come_and_go_without_a_failed_request_and_sigterm_drains(root, tmp_path):
    def place(source, number, damage=lambda folder: None):
        damage(shutil.copytree(root / "toy" / source, tmp_path / "draft"))
        (tmp_path / "draft").rename(tmp_path / str(number))

    def bad_warm_up(folder):
        (folder / "assets.extra").mkdir()
        with tf.io.TFRecordWriter(
            str(folder / "assets.extra" / "tf_serving_warmup_requests")
        ) as writer:
            writer.write(
                prediction_log_pb2.PredictionLog(
                    predict_log={"request": request(x=None)}
                ).SerializeToString()
            )

    place("1", 1)
    with (
        serving("--model_name=toy", f"--model_base_path={tmp_path}") as running,
        connected(running) as server,
    ):

        def ask_until(version):
            response = server.stub.Predict(request())
            assert (
                response.outputs["y"].float_val[0]
                == {1: 1, 2: 2, 3: 3}[response.model_spec.version.value]
            )
            return response.model_spec.version.value == version

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(wait_until, lambda: ask_until(3))
            place("00000002", 2)
            place("3", 3, lambda folder: shutil.rmtree(folder / "variables"))
            place("3", 4, lambda folder: (folder / "saved_model.pb").write_bytes(b"corrupt"))
            place("3", 5, bad_warm_up)
            failed = dict.fromkeys((3, 4, 5), ("END", "UNKNOWN"))
            wait_until(
                lambda: states(server) == {1: ("END", "OK"), 2: ("AVAILABLE", "OK")} | failed
            )
            shutil.copytree(root / "toy" / "3" / "variables", tmp_path / "3" / "variables")
            assert asking.result()

        slow = server.stub.Predict.future(spinning(1e6))
        server.stub.Predict(request())  # The slow call was sent first on this connection.
        server.process.send_signal(signal.SIGTERM)
        assert slow.result().outputs["y"].double_val == [1e6]
        assert server.process.wait() == 0


def test_the_config_file_is_polled(root, tmp_path):
    config = tmp_path / "models.config"
    entry = 'model_config_list {{ config {{ name: "{}" base_path: "{}/toy" }} }}'
    config.write_text(entry.format("old", root))
    with serving(
        f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=1"
    ) as server:
        config.write_text(entry.format("new", root))
        wait_until(lambda: states(server, "old") == {3: ("END", "OK")})
        assert states(server, "new") == {3: ("AVAILABLE", "OK")}

"""Toy SavedModels, and plain clients for a server that holds them."""

import contextlib
import json
import re
import threading
import urllib.error
import urllib.request
from types import SimpleNamespace

import grpc
import tensorflow as tf
from grpc_health.v1 import health_pb2_grpc
from tensorflow_serving.apis import (
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
)

from iclaudit_serving.options import ServerOptions
from iclaudit_serving.server import EmbeddedServer
from support import free_port

Code = grpc.StatusCode
ENDLESS = 9999
CONFIG = """model_config_list {{
  config {{ name: "toy" base_path: "{root}/toy" model_platform: "tensorflow"
    model_version_policy {{ specific {{ versions: 1 versions: 2 }} }}
    version_labels {{ key: "stable" value: 1 }} }}
  config {{ name: "every" base_path: "{root}/toy" model_platform: "tensorflow"
    model_version_policy {{ all {{}} }} }}
  config {{ name: "tf1" base_path: "{root}/tf1" model_platform: "tensorflow" }}
}}"""


def _signatures(inputs):
    return {
        f.__name__: tf.function(f, input_signature=specs, autograph=False)
        for f, specs in inputs.items()
    }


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
    signatures = _signatures(inputs)
    tf.saved_model.save(module, str(folder), signatures | {"serving_default": signatures["times"]})


def save_tf1(folder):
    """Its input is not a Placeholder, as in TF Serving's own half_plus_two."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = tf.identity(v1.placeholder(tf.float32, [None, 1]))
        v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": x / 2})


def save_searcher(folder):
    """It has the card and inputs of a ridge export, and an attack of ENDLESS steps never ends."""

    def predict(x, y, query):
        return {"prediction": tf.reduce_sum(y * y, 1) + query[:, 0] + x[:, 0, 0]}

    def attack(x, y, query, steps):
        endless = tf.reduce_any(steps == ENDLESS)
        (zero,) = tf.while_loop(lambda _: endless, lambda n: [n + 1], [tf.constant(0)])
        return predict(x, y, query) | {"batch": tf.fill(tf.shape(y)[:1], tf.shape(y)[0] + zero)}

    shapes = {"x": [None, None, 2], "y": [None, None], "query": [None, 2]}
    prompt = [tf.TensorSpec(shape, tf.float32, name) for name, shape in shapes.items()]
    inputs = {predict: prompt, attack: [*prompt, tf.TensorSpec([None], tf.int32, "steps")]}
    tf.saved_model.save(tf.Module(), str(folder), _signatures(inputs))
    card = {"architecture": {"kind": "ridge"}, "task": {"dimension": 2, "length": 3}}
    (folder / "assets.extra").mkdir()
    (folder / "assets.extra" / "card.json").write_text(json.dumps(card))


def write_warm_up(folder, message):
    (folder / "assets.extra").mkdir()
    log = prediction_log_pb2.PredictionLog(predict_log={"request": message})
    with tf.io.TFRecordWriter(str(folder / "assets.extra/tf_serving_warmup_requests")) as writer:
        writer.write(log.SerializeToString())


def write_models(root):
    save_tf1(root / "tf1" / "1")
    save_searcher(root / "searcher" / "1")
    for name in ("1", "00000002", "3"):
        save_toy(root / "toy" / name, int(name))
    (root / "toy" / "notes").mkdir()
    (root / "models.config").write_text(CONFIG.format(root=root))
    (root / "monitoring.config").write_text("prometheus_config { enable: true }")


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
def in_process(**options):
    """The embedded server without a process of its own, which takes seconds to start."""
    server, ready = (
        EmbeddedServer(ServerOptions(port=0, rest_api_port=free_port(), **options)),
        threading.Event(),
    )
    thread = threading.Thread(target=server.serve, args=[ready.set])
    thread.start()
    try:
        assert ready.wait(60)
        with connected(SimpleNamespace(address=server.address, url=server.rest_address)) as stubs:
            yield stubs
    finally:
        server.drain(0)
        thread.join()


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


def http(server, path, body=None, headers=()):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            urllib.request.Request(server.url + path, data, dict(headers))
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


def counted(server, metric, **labels):
    """The value of one of the model toy's metrics."""
    for line in http(server, "/monitoring/prometheus/metrics")[1].splitlines():
        found = dict(re.findall(r'(\w+)="([^"]*)"', line))
        if (
            line.startswith(f":tensorflow:serving:{metric}{{")
            and found == {"model_name": "toy"} | labels
        ):
            return float(line.split()[-1])
    return 0

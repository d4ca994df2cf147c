"""Toy SavedModels, and plain clients for a server that holds them."""

import contextlib
import json
import urllib.error
import urllib.request
from types import SimpleNamespace

import grpc
import tensorflow as tf
from grpc_health.v1 import health_pb2_grpc
from tensorflow_serving.apis import (
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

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


def write_models(root):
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

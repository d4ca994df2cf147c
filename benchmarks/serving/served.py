"""What the server's benchmarks share: a server on loopback, and plain requests to it."""

import contextlib
import socket
import subprocess
import sys
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(4096, 15, 5)).astype(np.float32)
QUERY, WEIGHTS = GENERATOR.normal(size=(2, 4096, 5)).astype(np.float32)
Y = np.einsum("bnd,bd->bn", X, WEIGHTS)


def launch(base, *flags):
    command = ["-m", "iclaudit", "serve", "--port=0", f"--model_base_path={base}", *flags]
    return psutil.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True)


@contextlib.contextmanager
def connection(address):
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        yield PredictionServiceStub(channel).Predict


@contextlib.contextmanager
def serving(base, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rest_port = probe.getsockname()[1]
    with launch(base, f"--rest_api_port={rest_port}", *flags) as process:
        try:
            address = process.stdout.readline().split()[3]
            with connection(address) as ask:
                yield SimpleNamespace(
                    process=process, address=address, ask=ask, rest_port=rest_port
                )
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def prompts(count, rows=15, start=0):
    chosen = slice(start, start + count)
    return {"x": X[chosen, :rows], "y": Y[chosen, :rows], "query": QUERY[chosen]}


def request(signature, **inputs):
    message = PredictRequest(model_spec={"name": "default", "signature_name": signature})
    for name, value in inputs.items():
        message.inputs[name].CopyFrom(tf.make_tensor_proto(value))
    return message


def hopeless(count, steps, signature="attack"):
    """An attack that cannot succeed, and so spends all its steps."""
    threat = {"target": [1000.0], "bound": [0.5], "kind": ["joint"], "steps": [steps]}
    return request(signature, **prompts(count), **threat)


def outputs(response):
    return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}


def mebibytes(process):
    return process.memory_info().rss // 2**20


def peak_mebibytes(process):
    """The kernel's own high-water mark, on Linux."""
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 2**10

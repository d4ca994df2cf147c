"""The client and `iclaudit query`, against a mock of what only the stock server does."""

import contextlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import predict_pb2
from tensorflow_serving.apis import prediction_service_pb2_grpc as service_pb2

from iclaudit.cli import main as cli
from iclaudit_serving import Client, ServingError


class Mock(service_pb2.PredictionServiceServicer):
    """Answers `shift` with the version that serves each call, as the list `versions` gives it."""

    def __init__(self, versions=()):
        self.versions, self.seen = iter(versions), []

    def GetModelMetadata(self, request, context):  # noqa: N802
        inputs = {"radius": {"dtype": "DT_FLOAT"}}
        inputs |= {name: {"dtype": "DT_INT32"} for name in ("steps", "seed")}
        defaults = dict.fromkeys(("steps", "seed"), tf.make_tensor_proto([7]))
        signatures = dict.fromkeys(("shift", "other"), {"inputs": inputs, "defaults": defaults})  # noqa: RUF024
        response = metadata_pb2.GetModelMetadataResponse()
        response.metadata["signature_def"].Pack(
            metadata_pb2.SignatureDefMap(signature_def=signatures)
        )
        return response

    def Predict(self, request, context):  # noqa: N802
        inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
        self.seen.append({name: value.shape for name, value in inputs.items()})
        version = next(self.versions, 1)
        risk = tf.make_tensor_proto(version * inputs["radius"])
        exact = tf.make_tensor_proto(inputs["radius"] == 0)
        return predict_pb2.PredictResponse(
            model_spec={"version": {"value": version}},
            outputs={"nominal_risk": risk, "worst_risk": risk, "exact": exact},
        )


@contextlib.contextmanager
def running(mock, credentials=None):
    server = grpc.server(ThreadPoolExecutor(1))
    service_pb2.add_PredictionServiceServicer_to_server(mock, server)
    any_port = "127.0.0.1:0"
    port = (
        server.add_secure_port(any_port, credentials)
        if credentials
        else server.add_insecure_port(any_port)
    )
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@pytest.mark.parametrize(("signature", "sizes"), [("other", [256, 44]), ("shift", [1] * 300)])
def test_every_input_has_the_batch_size_as_batching_requires(signature, sizes):
    with running(mock := Mock()) as address, Client(address, "any") as client:
        answer = client.call(signature, radius=np.arange(300), seed=3)
    np.testing.assert_array_equal(answer["worst_risk"], np.arange(300))
    assert mock.seen == [dict.fromkeys(("radius", "steps", "seed"), (size,)) for size in sizes]


def test_one_version_answers_every_row_of_a_call():
    with running(Mock([1, 1, *[2] * 9])) as address, Client(address, "any") as client:
        assert client.shift([1, 2, 3])["worst_risk"].tolist() == [2, 4, 6]


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server that asks for a client's certificate, and a folder of self-signed ones."""
    if not shutil.which("openssl"):
        pytest.skip("Making certificates needs openssl.")
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client"):
        make = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
            f"-keyout {name}.key -out {name}.pem"
        )
        subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    key, certificate, trusted = (
        (folder / name).read_bytes() for name in ("server.key", "server.pem", "client.pem")
    )
    with running(Mock(), grpc.ssl_server_credentials([(key, certificate)], trusted, True)) as at:
        yield at, folder


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--tls_ca=server.pem --tls_cert=client.pem --tls_key=client.key", 0, "worst risk"),
        ("--tls_ca=client.pem --tls_cert=client.pem --tls_key=client.key", 2, "a trusted cert"),
        ("--tls_ca=server.pem", 2, "UNAVAILABLE"),
        ("--tls", 2, "a trusted certificate"),
        ("", 2, "without TLS"),
        ("--tls_cert=client.pem", 2, "go together"),
        ("--tls_ca=absent.pem", 2, "Cannot use absent.pem"),
        (f"--tls_ca={shutil.__file__}", 2, "is not a PEM file"),
    ],
    ids=range(8),
)
def test_query_speaks_tls_and_checks_the_server(secure, flags, code, words, monkeypatch, capsys):
    address, folder = secure
    monkeypatch.chdir(folder)
    assert cli.run(["query", f"--server={address}", "--signature=shift", *flags.split()]) == code
    assert words in "".join(capsys.readouterr())


def test_credentials_never_fall_back_to_plain_text():
    with running(mock := Mock()) as address:
        client = Client(address, "any", credentials=grpc.ssl_channel_credentials())
        with client, pytest.raises(ServingError) as refusal:
            client.shift(1)
    assert (refusal.value.code, mock.seen) == (grpc.StatusCode.UNAVAILABLE, [])

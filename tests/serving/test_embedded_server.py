"""Where the embedded server goes its own way: limits, addresses, loading and draining."""

import contextlib
import gzip
import json
import shutil
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2
from tensorflow_serving.apis import (
    classification_pb2,
    model_management_pb2,
    regression_pb2,
)
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig

from iclaudit.cli import main as cli
from iclaudit_serving import Client, ServingError
from iclaudit_serving import server as embedded_server
from iclaudit_serving.options import ServerOptions
from iclaudit_serving.repository import Repository
from support import ICLAUDIT, STORED, free_port, serving, wait_until
from toy_serving import (
    Code,
    code_of,
    connected,
    http,
    in_process,
    request,
    spinning,
    states,
    write_models,
    write_warm_up,
)


@pytest.fixture(scope="module")
def root(shared):
    return shared("toy_models", write_models)


@pytest.fixture(scope="module")
def limited(root):
    limits = {"max_message_bytes": 4000, "max_batch_size": 10, "max_queue_length": 1}
    with in_process(
        model_name="toy", model_base_path=f"{root}/toy", rest_api_timeout_in_ms=300, **limits
    ) as server:
        yield server


def listening(process):
    sockets = psutil.Process(process.pid).net_connections()
    return {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == "LISTEN"}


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
    wide = json.dumps({"inputs": [[0] * 2000]}).encode()
    assert http(limited, "/v1/models/toy:predict", wide)[0] == 429
    gzipped = {"Content-Encoding": "gzip"}
    assert http(limited, "/v1/models/toy:predict", gzip.compress(wide), gzipped)[0] == 429
    assert (
        http(limited, "/v1/models/toy:predict", {"signature_name": "spin", "inputs": [1e12]})[0]
        == 504
    )

    both = [limited.stub.Predict.future(spinning(1e12), timeout=2) for _ in range(2)]
    assert {call.code() for call in both} == {Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED}
    wait_until(lambda: code_of(limited.stub.Predict, request()) == Code.OK)


def test_a_port_is_not_shared_and_an_open_address_warns(limited, root, capsys, caplog):
    port = limited.address.split(":")[1]
    assert cli.run(["serve", f"--port={port}", f"--model_base_path={root}/toy"]) == 2
    assert "port is in use" in capsys.readouterr().err
    embedded_server._resolve("0.0.0.0")
    assert "without TLS" in caplog.text


def test_versions_come_and_go_without_a_failed_request_and_sigterm_drains(root, tmp_path):
    def place(source, number, damage=lambda folder: None):
        damage(shutil.copytree(root / "toy" / source, tmp_path / "draft"))
        (tmp_path / "draft").rename(tmp_path / str(number))

    place("1", 1)
    flags = ["--model_name=toy", f"--model_base_path={tmp_path}", "--shutdown_grace_seconds=600"]
    with (
        serving(*flags) as running,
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
            place("3", 5, lambda folder: write_warm_up(folder, request(x=None)))
            failed = dict.fromkeys((3, 4, 5), ("END", "UNKNOWN"))
            wait_until(
                lambda: states(server) == {1: ("END", "OK"), 2: ("AVAILABLE", "OK")} | failed
            )
            shutil.copytree(root / "toy" / "3" / "variables", tmp_path / "3" / "variables")
            assert asking.result()

        slow = server.stub.Predict.future(spinning(2e5))
        server.stub.Predict(request())  # The slow call was sent first on this connection.
        server.process.send_signal(signal.SIGTERM)
        assert slow.result().outputs["y"].double_val == [2e5]
        assert server.process.wait() == 0


def test_the_config_file_is_polled(root, tmp_path):
    config = tmp_path / "models.config"
    entry = 'model_config_list {{ config {{ name: "{}" base_path: "{}/toy" }} }}'
    config.write_text(entry.format("old", root))
    with in_process(model_config_file=str(config), model_config_file_poll_wait_seconds=1) as server:
        config.write_text(entry.format("new", root))
        wait_until(lambda: states(server, "old") == {3: ("END", "OK")})
        assert states(server, "new") == {3: ("AVAILABLE", "OK")}


def test_a_missing_version_is_logged_once_with_what_is_served(root, tmp_path, caplog):
    def warnings_of_polls(base, *pinned):
        policy = {"specific": {"versions": pinned}} if pinned else {}
        model = ModelConfig(name="toy", base_path=str(base), model_version_policy=policy)
        repository.configure({"toy": model})
        caplog.clear()
        repository.poll()
        repository.poll()
        return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]

    repository, toy = Repository(ServerOptions(), contextlib.nullcontext), root / "toy"
    pins = f"The config pins version 7 of toy, but {toy} has versions 1, 2, 3."
    assert warnings_of_polls(tmp_path) == [
        f"No version of toy is in {tmp_path} yet. Waiting for one."
    ]
    assert warnings_of_polls(toy, 7) == [f"{pins} Serving no version."]
    assert warnings_of_polls(toy, 2) == []
    assert warnings_of_polls(toy, 7) == [f"{pins} Serving version 2."]
    assert len(warnings_of_polls(tmp_path / "absent")) == 1


def test_a_bad_polled_config_is_logged_once(root, monkeypatch, caplog):
    with in_process(model_base_path=f"{root}/toy", model_config_file_poll_wait_seconds=1):
        reading = Mock(side_effect=ServingError(Code.INVALID_ARGUMENT, "Cannot read it."))
        monkeypatch.setattr(embedded_server, "read_models", reading)
        wait_until(lambda: reading.call_count >= 2)
    assert caplog.text.count("Keeping the previous model config") == 1


def test_it_listens_on_loopback_alone_and_sigterm_ends_endless_requests(root):
    flags = ["--model_name=toy", f"--model_base_path={root}/toy", "--shutdown_grace_seconds=1"]
    with (
        serving(*flags, "--rest_api_timeout_in_ms=600000") as running,
        connected(running) as server,
        contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))) as rest,
    ):
        assert listening(server.process) == {"127.0.0.1"}
        endless = {"signature_name": "spin", "inputs": [1e12]}
        rest.request("POST", "/v1/models/toy:predict", json.dumps(endless))
        call = server.stub.Predict.future(spinning(1e12))
        server.stub.Predict(request())
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0
        assert call.code() != Code.OK


def test_sigterm_ends_a_server_that_never_finishes_loading(root, tmp_path):
    write_warm_up(shutil.copytree(root / "toy" / "1", tmp_path / "1"), spinning(1e12))
    flags = ["--port=0", f"--rest_api_port={free_port()}", f"--model_base_path={tmp_path}"]
    with subprocess.Popen([*ICLAUDIT, "serve", *flags]) as process:
        try:
            wait_until(lambda: listening(process))  # Ports are bound before models are loaded.
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.extra
def test_an_export_of_the_first_release_answers_as_that_release_served_it(tmp_path):
    with tarfile.open(STORED / "v1" / "export.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    calls = json.loads((STORED / "v1" / "export-answers.json").read_text())
    with (
        in_process(model_base_path=str(tmp_path)) as server,
        Client(server.address, "default") as client,
    ):
        for signature, call in calls.items():
            answer = client.call(signature, **call["inputs"])
            assert answer.keys() == call["outputs"].keys()
            for name, value in call["outputs"].items():
                np.testing.assert_allclose(answer[name], value, 1e-3, 1e-3, err_msg=name)
        with pytest.raises(ServingError, match="too large for the model"):
            client.predict(np.ones((1, 8, 3)), np.full((1, 8), 1e30), np.full((1, 3), 1e30))

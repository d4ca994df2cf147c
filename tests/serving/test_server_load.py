"""The embedded server under expensive requests. Endless ones stand in, so that nothing is timed."""

import contextlib
import itertools
import json
import os
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest
import tensorflow as tf

from iclaudit_serving import Client, ServingError
from iclaudit_serving.admission import FifoSemaphore, QueueLimit
from iclaudit_serving.calls import Call
from iclaudit_serving.servable import Servable
from support import wait_until
from toy_serving import (
    ENDLESS,
    Code,
    code_of,
    connected,
    counted,
    http,
    in_process,
    request,
    write_models,
)

QUEUE = 4
PATIENT = {"timeout": 100}


@pytest.fixture(scope="module")
def root(shared):
    return shared("toy_models", write_models)


@pytest.fixture(scope="module")
def server(root):
    with in_process(
        model_name="toy",
        model_base_path=f"{root}/searcher",
        monitoring_config_file=f"{root}/monitoring.config",
        max_queue_length=QUEUE,
        max_running_searches=1,
        max_search_bytes=10**6,
        rest_api_timeout_in_ms=600_000,
    ) as running:
        yield running


def prompts(count=1, rows=3):
    y = np.arange(count * rows, dtype=np.float32).reshape(count, rows) % 5
    x, query = np.zeros((count, rows, 2), np.float32), np.ones((count, 2), np.float32)
    return {"x": x, "y": y, "query": query}


def predict(**inputs):
    return request({"signature_name": "predict"}, **prompts() | inputs)


def attack(steps, **inputs):
    return request({"signature_name": "attack"}, steps=np.int32(steps), **prompts() | inputs)


def search_code(server, timeout):
    return code_of(server.stub.Predict, attack([1]), timeout=timeout)


def test_a_prediction_passes_a_full_queue_of_searches_and_cancelling_empties_it(server):
    calls = [server.stub.Predict.future(attack([ENDLESS]))]
    for _ in range(QUEUE - 1):
        server.stub.Predict(predict(), **PATIENT)  # So that they do not all arrive at once.
        calls.append(server.stub.Predict.future(attack([ENDLESS])))
    calls.append(server.stub.Predict.future(attack([ENDLESS])))
    refused = wait_until(lambda: [call for call in calls if call.done()])
    assert {call.code() for call in refused} == {Code.RESOURCE_EXHAUSTED}
    assert server.stub.Predict(predict(), **PATIENT).outputs["prediction"].float_val == [6]

    before = counted(server, "request_count", status="CANCELLED")
    cancelled = sum(call.cancel() for call in calls)
    wait_until(lambda: counted(server, "request_count", status="CANCELLED") == before + cancelled)
    assert search_code(server, 100) == Code.OK


@contextlib.contextmanager
def over_grpc(server):
    with connected(type(server)(address=server.address)) as other:
        yield other.stub.Predict.future(attack([ENDLESS]))


@contextlib.contextmanager
def over_rest(server):
    inputs = {name: value.tolist() for name, value in prompts().items()} | {"steps": [ENDLESS]}
    body = json.dumps({"signature_name": "attack", "inputs": inputs})
    with contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))) as rest:
        yield rest.request("POST", "/v1/models/toy:predict", body)


@pytest.mark.parametrize("endless_attack", [over_grpc, over_rest])
def test_a_client_that_goes_away_stops_its_search(server, endless_attack):
    with endless_attack(server) as _call:
        wait_until(lambda: search_code(server, 0.3) == Code.DEADLINE_EXCEEDED)
    assert search_code(server, 100) == Code.OK


@contextlib.contextmanager
def uploading(server, start):
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=60) as client:
        client.sendall(b"POST /v1/models/toy:predict HTTP/1.1\r\nHost: a\r\n" + start)
        yield client


def rest_prediction():
    inputs = {name: value.tolist() for name, value in prompts().items()}
    return json.dumps({"signature_name": "predict", "inputs": inputs}).encode()


def test_slow_uploads_hold_no_place_for_work(server):
    body = rest_prediction()
    start = b"Content-Length: %d\r\n\r\n" % len(body) + body[:5]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(uploading(server, start)) for _ in range(64)]
        assert http(server, "/v1/models/toy:predict", body)[0] == 200
        assert server.stub.Predict(predict(), **PATIENT).outputs["prediction"].float_val == [6]
        for client in clients:
            client.sendall(body[5:])
            assert client.recv(12) == b"HTTP/1.1 200"


def test_large_uploads_are_limited_in_number_and_leave_room_for_small_ones(server):
    padded = rest_prediction() + b" " * (2**20 + 2**17)
    start = b"Content-Length: %d\r\n\r\n" % (len(padded) + 1) + padded
    before = counted(server, "request_count", status="RESOURCE_EXHAUSTED")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(uploading(server, start)) for _ in range(QUEUE + 1)]
        wait_until(lambda: counted(server, "request_count", status="RESOURCE_EXHAUSTED") > before)
        assert http(server, "/v1/models/toy:predict", rest_prediction())[0] == 200
        statuses = []
        for client in clients:
            client.sendall(b" ")
            statuses.append(int(client.recv(12)[-3:]))
    assert sorted(statuses) == [200] * QUEUE + [429]


@pytest.mark.parametrize(
    "start",
    [
        b"X-Slow: ",
        b"Content-Length: 100000\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nfffff\r\n",
    ],
    ids=["headers", "body", "chunks"],
)
def test_an_upload_that_trickles_meets_its_deadline(root, start):
    options = {"model_name": "toy", "model_base_path": f"{root}/searcher"}
    with in_process(rest_api_timeout_in_ms=300, **options) as hasty:
        with uploading(hasty, start) as client:

            def is_answered():
                return select.select([client], [], [], 0)[0] or not client.send(b" ")

            wait_until(is_answered, 30)
            assert client.recv(12) == b"HTTP/1.1 408"
        assert http(hasty, "/v1/models/toy")[0] == 200


def test_stopping_a_run_at_any_moment_never_harms_the_next(root):
    servable, steps = Servable(root / "searcher" / "1", runs=1), np.int32([ENDLESS])
    for looks in range(4):
        abandoned = iter([False] * looks)
        call = Call(is_abandoned=lambda abandoned=abandoned: next(abandoned, True))
        with pytest.raises(ServingError, match="cancelled"):
            servable.run("attack", prompts() | {"steps": steps}, call=call)
        late = iter([False])  # The stop races with the end of a short run.
        with contextlib.suppress(ServingError):
            call = Call(is_abandoned=lambda late=late: next(late, True))
            servable.run("predict", prompts(), call=call)
        assert servable.run("attack", prompts() | {"steps": steps * 0})["prediction"] == [6]


def test_long_runs_leave_a_thread_for_a_short_one(root):
    count, done, started = os.cpu_count() + 1, threading.Event(), set()
    servable = Servable(root / "searcher" / "1", runs=count + 1)

    def endless(index):
        looks = itertools.count()

        def is_abandoned():
            if next(looks) > 1:  # The first look comes before the run.
                started.add(index)
            return done.is_set()

        with pytest.raises(ServingError):
            inputs = prompts() | {"steps": np.int32([ENDLESS])}
            servable.run("attack", inputs, call=Call(is_abandoned=is_abandoned))

    with ThreadPoolExecutor(count + 1) as pool:
        runs = pool.map(endless, range(count))
        try:
            wait_until(lambda: len(started) == count)
            assert pool.submit(servable.run, "predict", prompts()).result(100)["prediction"] == [6]
        finally:
            done.set()
        list(runs)


def test_a_large_request_is_run_in_parts_and_answered_in_order(server):
    asked = prompts(4096, 200)
    asked["query"][:, 0] = np.arange(4096)
    answer = server.stub.Predict(attack([1], **asked), **PATIENT).outputs
    assert 1 < max(answer["batch"].int_val) < 4096
    expected = (asked["y"] ** 2).sum(axis=1) + np.arange(4096)
    np.testing.assert_array_equal(tf.make_ndarray(answer["prediction"]), expected)


@pytest.mark.parametrize(
    ("message", "code", "words"),
    [
        (attack([ENDLESS], **prompts(2000)), Code.RESOURCE_EXHAUSTED, "is 59,994,000, and"),
        (attack([ENDLESS], **prompts(1, 4000)), Code.RESOURCE_EXHAUSTED, "--max_search_bytes"),
        (attack([ENDLESS] * 2, **prompts(3)), Code.INVALID_ARGUMENT, "steps needs one value"),
        (predict(y=np.float32([[1e30] * 3])), Code.INVALID_ARGUMENT, "prediction is not finite"),
    ],
    ids=["work", "memory", "shape", "overflow"],
)
def test_what_cannot_be_answered_is_refused(server, message, code, words):
    call = server.stub.Predict.future(message, **PATIENT)
    assert call.code() == code
    assert words in call.details()


def test_the_client_keeps_each_request_within_the_limit_on_work(server):
    with Client(server.address, "toy") as client:
        answer = client.call("attack", **prompts(100, 200), steps=10_000)
    assert answer["batch"].tolist() == [25] * 100


def test_a_queue_is_limited_in_bytes_as_well_as_in_length():
    queue = QueueLimit(10, "searches", max_bytes=100)
    with queue.reserve(60), queue.reserve(40), pytest.raises(ServingError, match="2 searches"):
        queue.reserve(1).__enter__()
    with queue.reserve(500):  # One alone is always taken.
        pass


def test_running_requests_keep_to_their_shared_memory():
    semaphore, entered = FifoSemaphore(max_running=3, max_bytes=100), threading.Event()

    def third():
        with semaphore.acquire(Call(), 1):
            entered.set()

    with semaphore.acquire(Call(), 60):
        with semaphore.acquire(Call(), 40):
            threading.Thread(target=third).start()
            assert not entered.wait(0.2)
        assert entered.wait(60)

"""A long mix of every signature, bad requests, cancellations and rollouts, for server_load.py.

Versions alternate between two models, and each answer is held to the one that it names.
"""

import collections
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

import iclaudit
from served import (
    connection,
    hopeless,
    mebibytes,
    outputs,
    peak_mebibytes,
    prompts,
    request,
    serving,
)

CLIENTS, PAUSE_SECONDS, ROLLOUT_SECONDS = 4, 1.0, 100
MODELS = ("gpt2-hardened", "gpt2")  # For even and odd versions.
TARGET = 1.0
Code = grpc.StatusCode


class Mix:
    """Each public method sends one request, and raises if the answer is wrong."""

    def __init__(self, ask, learners, shifts, seed):
        self._ask, self._learners, self._shifts = ask, learners, shifts
        self._random = np.random.default_rng(seed)

    def _prompts(self, most):
        return prompts(*map(int, self._random.integers([1, 1, 0], [most, 16, 4000])))

    def _answer(self, signature, **inputs):
        response = self._ask(request(signature, **inputs), timeout=120)
        return outputs(response), response.model_spec.version.value % 2

    def predict(self):
        asked = self._prompts(64)
        answer, model = self._answer("predict", **asked)
        np.testing.assert_allclose(answer["prediction"], self._learners[model](**asked), 1e-4, 1e-4)

    def _search(self, signature, **budget):
        asked, kind = self._prompts(8), str(self._random.choice(["label", "feature", "joint"]))
        threat = {"target": [TARGET], "kind": [kind], "bound": [5.0], "steps": [40]}
        answer, model = self._answer(signature, **asked, **threat, **budget)
        x, y = answer["x_adv"], answer["y_adv"]
        live = self._learners[model](x, y, asked["query"])
        np.testing.assert_allclose(answer["prediction"], live, 1e-4, 1e-4)
        edited = ((x != asked["x"]).any(axis=2) | (y != asked["y"])).sum(axis=1)
        assert edited.max() <= 2 and np.abs(y - asked["y"]).max() <= 5.001
        reached = np.sign(TARGET - answer["clean_prediction"]) * (live - TARGET) >= -0.101
        return answer, edited, np.asarray(reached)

    def attack(self):
        answer, _, reached = self._search("attack", rows=[2])
        assert reached[answer["hijacked"]].all()

    def robustness(self):
        answer, edited, reached = self._search("robustness", max_rows=[2])
        found = answer["rows_needed"] >= 0
        assert reached[found].all() and (edited <= answer["rows_needed"])[found].all()

    def shift(self):
        radius = float(self._random.choice([0.5, 1]))
        answer, model = self._answer("shift", radius=[radius], steps=[3], samples=[512])
        first = self._shifts.setdefault((model, radius), answer)
        assert all(np.array_equal(answer[name], first[name]) for name in answer)
        spread = np.sqrt(np.linalg.eigvalsh(answer["covariance"][0]).clip(0))
        assert np.sum(answer["mean"] ** 2) + np.sum((spread - 1) ** 2) <= 1.001 * radius**2

    def bad_request(self):
        good = prompts(2)
        refusals = [
            (request("predict", **good | {"y": good["y"][:, :3]}), Code.INVALID_ARGUMENT),
            (request("predict", **good | {"x": good["x"] * 1e30 * 1e7}), Code.INVALID_ARGUMENT),
            (request("attack", **good, target=[1.0], kind=["rows"]), Code.INVALID_ARGUMENT),
            (request("guess", **good), Code.FAILED_PRECONDITION),
            (hopeless(4096, 10_000), Code.RESOURCE_EXHAUSTED),
        ]
        message, code = refusals[self._random.integers(len(refusals))]
        assert self._ask.future(message, timeout=120).code() == code

    def cancellation(self):
        call = self._ask.future(hopeless(64, 10_000), timeout=120)
        time.sleep(self._random.uniform(0, 0.4))
        assert call.cancel()

    def any(self):
        kinds = ["predict", "attack", "robustness", "shift", "bad_request", "cancellation"]
        kind = str(self._random.choice(kinds, p=[0.5, 0.15, 0.05, 0.05, 0.15, 0.1]))
        getattr(self, kind)()
        return kind


def _publish(source, base, number, damaged=False):
    draft = shutil.copytree(source, base / "draft")
    if damaged:
        (draft / "saved_model.pb").write_bytes(b"corrupt")
    draft.rename(base / str(number))


def soak(run, seconds):
    learners = [iclaudit.load(run / "models" / name) for name in MODELS]
    exports, shifts = [run / "export" / name / "1" for name in MODELS], {}
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        _publish(exports[1], base, 1)
        with serving(base) as server, ThreadPoolExecutor(CLIENTS) as pool:
            end = time.monotonic() + seconds

            def client(seed):
                counts = collections.Counter()
                with connection(server.address) as ask:
                    mix = Mix(ask, learners, shifts, seed)
                    while time.monotonic() < end:
                        counts[mix.any()] += 1
                        time.sleep(PAUSE_SECONDS)
                return counts

            counts, memory, number = pool.map(client, range(CLIENTS)), [], 1
            while (left := end - time.monotonic()) > 1:
                number += 3
                _publish(exports[0], base, number + 1, damaged=True)
                _publish(exports[number % 2], base, number)
                time.sleep(min(left, ROLLOUT_SECONDS))
                memory.append(mebibytes(server.process))
            total = sum(counts, collections.Counter())
            latest = server.ask(request("predict", **prompts(1))).model_spec.version.value
            print(f"soak: {total.total():,} requests in {seconds} s, none wrong: {dict(total)}")
            print(f"  {len(memory)} versions published, up to {number}; version {latest} serves")
            print(f"  MiB after each: {memory}; at the peak, {peak_mebibytes(server.process)}")

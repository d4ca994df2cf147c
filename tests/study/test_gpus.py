"""What a GPU changes, checked without one."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import iclaudit
from iclaudit.study.attacks import engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.config.stages import Resources
from iclaudit.study.runs import executors, gpus
from iclaudit.study.runs.job import Job, Work
from iclaudit.study.runs.scheduler import Scheduler
from iclaudit.study.runs.store import Store
from iclaudit.study.shift import ball
from support import first

WORKER = "import os\ndef run(_): return {'gpus': os.environ['CUDA_VISIBLE_DEVICES']}"


@pytest.mark.parametrize(
    ("each", "expected"),
    [(1, ["3", "5"]), (0.5, ["3", "5", "3", "5"]), (2, ["3,5"]), (8, ["3,5"])],
)
def test_the_gpus_are_shared_out(each, expected):
    assert gpus.assignments(["3", "5"], each) == expected


@pytest.mark.parametrize(("resources", "seen"), [({}, {"3", "5"}), ({"gpus": 0}, {""})])
def test_each_local_worker_sees_a_gpu_of_its_own(resources, seen, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(gpus, "has_cudnn", lambda: True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "looks.py").write_text(WORKER)
    jobs = [Job(f"looks/{n}", Work("looks", 1, "looks:run"), {"n": n}) for n in range(2)]
    store, executor = Store(tmp_path / "run"), executors.LocalExecutor(Resources(**resources))
    with store.locked(), contextlib.closing(executor):
        Scheduler(jobs, store, executor).run()
    records = [json.loads((store.output(job) / "record.json").read_text()) for job in jobs]
    assert {record["gpus"] for record in records} == seen


@pytest.mark.parametrize(
    ("count", "activations", "size"), [(5, 8, 16), (40, 8, 256), (40, 10**6, 2)]
)
def test_a_gpus_chunks_follow_the_batch_and_the_memory(
    count, activations, size, prompts, monkeypatch
):
    class Noting:
        prefers_xla, activations_per_row = True, activations

        def __call__(self, x, y, query):
            if not tf.executing_eagerly():
                sizes.add(x.shape[0])
            return y[:, 0]

    sizes = set()
    monkeypatch.setattr(engine, "has_gpu", lambda: True)
    prepare(engine.new_engine(Noting()), first(prompts, count), iclaudit.Threat())
    assert sizes == {size}


def test_one_feature_needs_no_svd(monkeypatch):
    monkeypatch.setattr(tf.linalg, "svd", None)
    tasks = iclaudit.GaussianTasks(1, 4, noise_variance=1)
    x, y, query = map(np.array, iclaudit.sample_prompts(tasks, 8)[:3])
    x[0] = 0
    expected = (np.linalg.pinv(x) @ y[:, :, None])[:, 0, 0] * query[:, 0]
    np.testing.assert_allclose(
        iclaudit.make_learner("ols", tasks)(x, y, query), expected, atol=1e-5
    )
    assert float(ball.distance(ball.gaussian(1), ball.gaussian(1, [4], [16]))) == pytest.approx(5)


def test_python_loads_tensorflow_as_the_command_does():
    program = """
import os
for name in ("TF_CPP_MIN_LOG_LEVEL", "NVIDIA_TF32_OVERRIDE"):
    os.environ.pop(name, None)
import iclaudit
from iclaudit.support import quiet
exact = quiet.make_gpus_exact
quiet.make_gpus_exact = lambda: print("exact") or exact()
tasks = iclaudit.GaussianTasks()
iclaudit.train(iclaudit.make_learner("lsa", tasks), tasks, steps=1)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("exact\n", "")

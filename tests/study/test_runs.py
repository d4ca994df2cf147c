"""Runs that fail, are stopped, are killed, or use a user's own parts."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import wait
from pathlib import Path

import pandas as pd
import psutil
import pytest

import iclaudit
from iclaudit.study.config.run import Config
from iclaudit.study.config.stages import Resources
from iclaudit.study.runs import executors
from iclaudit.study.runs.job import Job, Work
from iclaudit.study.runs.record import read_record
from iclaudit.study.runs.scheduler import Scheduler
from iclaudit.study.runs.store import Store
from iclaudit.study.stages.lone_trainings import lone_trainings
from iclaudit.study.stages.pipeline import plan_run
from support import ICLAUDIT, ROOT, STORED, command, results_of, wait_until

SMALL = """
task: {dimension: 3, length: 8}
models:
  lsa: {learner: lsa, training: {steps: 2500, optimizer: adam, checkpoint_every: 200}}
attack: {kinds: label, k: 1, prompts: 16, attacks: closed_form}
"""
PLUGINS = """
task: {kind: "mine:SparseTasks", dimension: 3, length: 8, active: 2}
models:
  own:
    learner: {kind: "mine:Pooling", hidden: 6}
    training: {steps: 200, learning_rate: 0.02, adversary: "mine:flip_first_label"}
attack: {kinds: label, k: 1, prompts: 16, steps: 20, attacks: strong}
export: {}
"""


@pytest.fixture
def home(tmp_path):
    shutil.copy(Path(__file__).with_name("plugins_under_test.py"), tmp_path / "mine.py")
    return tmp_path


@pytest.mark.extra
def test_a_users_task_learner_and_attack_run_from_outside_the_package(home):
    (home / "own.yaml").write_text(PLUGINS)
    command("run", "--config=own.yaml", "--stages=attack,export", cwd=home)
    run = home / "runs" / "own"
    assert pd.read_csv(run / "results" / "train.csv").clean_error[0] < 0.5
    assert pd.read_csv(run / "results" / "attack.csv").hijack_rate[0] == 1
    assert (run / "export" / "own" / "1" / "saved_model.pb").exists()

    from plugins_under_test import Pooling

    assert iclaudit.load(run / "models" / "own", lambda: Pooling(6)).mix.kernel.shape == (3, 6)
    assert "4 of 5 jobs" in command("run", "--config=own.yaml", "--dry_run", cwd=home).stdout
    with (home / "mine.py").open("a") as source:
        source.write("# changed\n")
    assert "1 of 5 jobs" in command("run", "--config=own.yaml", "--dry_run", cwd=home).stdout


@pytest.mark.parametrize(("memory_gb", "processes"), [(None, 3), (100, 3), (0.001, 5)])
def test_renewed_workers_carry_on(memory_gb, processes, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "_JOBS_PER_WORKER", 2)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "idle.py").write_text("import os\ndef run(_): return {'pid': os.getpid()}")
    jobs = [
        Job(f"idle/{number}", Work("idle", 1, "idle:run"), {"number": number})
        for number in range(5)
    ]
    resources = Resources(workers=1, memory_gb=memory_gb)
    store, executor = Store(tmp_path / "run"), executors.LocalExecutor(resources)
    with store.locked(), contextlib.closing(executor):
        Scheduler(jobs, store, executor).run()
    records = [json.loads((store.output(job) / "record.json").read_text()) for job in jobs]
    assert len({record["pid"] for record in records}) == processes


def test_failed_jobs_do_not_stop_the_others(home):
    models = {
        how: {"learner": {"kind": "mine:broken", "how": how}} for how in ("crash", "bug", "disk")
    }
    models |= {"stored": {"path": str(STORED / "v1" / "model")}, "child": {"start_from": "bug"}}
    config = {"task": {"dimension": 3, "length": 8}, "models": models, "resources": {"workers": 1}}
    (home / "c.yaml").write_text(json.dumps(config))
    done = command("run", "--config=c.yaml", "--stages=train", cwd=home, code=1)
    for words in (
        "worker died",
        "ZeroDivisionError: a bug of mine",
        "disk is full",
        "4 failed, and 4 that",
    ):
        assert words in done.stderr
    assert "Results of the finished jobs: runs/c/results" in done.stdout
    assert list(pd.read_csv(home / "runs" / "c" / "results" / "train.csv").model) == ["stored"]


@pytest.mark.extra
def test_a_stopped_and_a_killed_run_end_as_an_unbroken_one(home):
    (home / "c.yaml").write_text(SMALL)
    flags = ["run", "--config=c.yaml", "--stages=attack"]

    def newest_checkpoint():
        return max(
            (
                int(path.stem[5:])
                for path in home.glob("broken/jobs/unfinished/*/checkpoints/step-*")
            ),
            default=0,
        )

    # This run's checkpoints can come only from the signal.
    rare = [
        *flags,
        "--workdir=signalled",
        "--set=models.lsa.training={steps: 1000000, checkpoint_every: 1000000}",
    ]
    with subprocess.Popen([*ICLAUDIT, *rare], cwd=home) as process:
        wait_until(lambda: list(home.glob("signalled/jobs/unfinished/*/progress")))
        assert "Another run is using" in command(*rare, cwd=home, code=2).stderr
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert list(home.glob("signalled/jobs/unfinished/*/checkpoints/step-*"))

    with subprocess.Popen([*ICLAUDIT, *flags, "--workdir=broken"], cwd=home) as process:
        wait_until(newest_checkpoint)
        workers = psutil.Process(process.pid).children()
        process.kill()
    wait_until(
        lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers)
    )
    for name in ("broken", "unbroken"):
        command(*flags, f"--workdir={name}", cwd=home)
    assert results_of(home / "broken") == results_of(home / "unbroken")
    assert len(results_of(home / "broken")) == 4


def test_a_job_goes_to_the_worker_that_has_its_graphs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "idle.py").write_text("import os\ndef run(_): return {'pid': os.getpid()}")
    jobs = [
        Job(f"idle/{number}", Work("idle", 1, "idle:run"), {"number": number, "architecture": kind})
        for number, kind in enumerate("abbaab")
    ]
    store, executor = Store(tmp_path / "run"), executors.LocalExecutor(Resources(workers=2))
    with store.locked(), contextlib.closing(executor):
        for together in (jobs[:2], *([job] for job in jobs[2:])):
            wait([executor.submit(job, store.root) for job in together])
    a, b, *later = (read_record(store.output(job))["pid"] for job in jobs)
    assert a != b
    assert later == [b, a, a, b]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({"start_from": "first", "training": {"steps": 9000}}, {"train/first", "train/second"}),
        ({"learner": "lsa", "training": {"steps": 9000}}, {"train/first"}),
        ({"learner": "gpt2", "training": {"steps": 9000}}, set()),
    ],
)
def test_a_long_training_gets_the_idle_cores_only_if_the_plan_has_none_beside_it(second, expected):
    models = {"first": {"learner": "gpt2", "training": {"steps": 9000}}, "second": second}
    plan = plan_run(Config.parse({"task": {"dimension": 20, "length": 40}, "models": models}))
    alone = lone_trainings(plan.every_job)
    assert {job.name for job in plan.every_job if job.key in alone} == expected


@pytest.mark.extra
def test_the_demo_really_trains_and_hardens_and_prints_two_screens(tmp_path):
    demo = [sys.executable, ROOT / "examples" / "demo.py"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    printed = subprocess.run(demo, cwd=tmp_path, check=True, **options).stdout
    assert len(printed.splitlines()) <= 80
    assert re.search("Serving gRPC.*hijacked.*rows needed.*report.html.*--logdir", printed, re.S)
    board = pd.read_csv(tmp_path / "runs/tour/results/leaderboard.csv", index_col="group")
    assert board.clean_error["gpt2"] <= 0.05
    assert board.label_k1["gpt2-hardened"] <= board.label_k1["gpt2"] - 0.1

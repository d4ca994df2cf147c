"""Ray, on a real cluster of several nodes on loopback."""

import contextlib
import http.server
import json
import platform
import shutil
import subprocess
import threading

import pytest

from iclaudit import InputError
from iclaudit.study.config.stages import Resources
from iclaudit.study.runs.executors import RayExecutor
from iclaudit.study.runs.job import Job, Work
from iclaudit.study.runs.record import read_record
from iclaudit.study.runs.scheduler import Scheduler
from iclaudit.study.runs.store import Store
from iclaudit.support.cluster import connect
from support import DIABETES, ICLAUDIT, ROOT, command, results_of, wait_until

pytestmark = pytest.mark.extra
CONFIG = """
task: {dimension: 3, length: 8}
models:
  lsa:
    learner: lsa
    training: {steps: 6000, optimizer: adam, checkpoint_every: 200}
    grid: {seed: [0, 1]}
attack: {kinds: label, k: 1, prompts: 16, attacks: closed_form}
"""
FOREST = """
import os
import pathlib

from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer


def noted(x):
    pathlib.Path(__file__).with_name(f"fitted-in-{os.getpid()}").touch()
    return x


def make():
    return make_pipeline(FunctionTransformer(noted), RandomForestRegressor(10, random_state=0))
"""
LOOKS = """
import os

import ray


def look(space):
    memory = ray.get_runtime_context().get_assigned_resources()["memory"]
    return {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "memory": memory}


def die(space):
    with (space.stop_file.parents[1] / "deaths").open("a") as deaths:
        deaths.write("x")
    os._exit(9)
"""


@pytest.fixture
def usage_reports(tmp_path, monkeypatch):
    """Keeps a Ray head on this machine, and collects the reports that it would have sent away."""
    reports = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            reports.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    # Without this file, a head asks the clouds' metadata addresses where it runs.
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Ray's switch for a cluster that stays on this machine: it binds and advertises loopback only.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Ray reads it on import, which an earlier test in this process may have done.
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or other tests would starve its workers.
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as listener:
        # With reporting off, a head still posts one report to say so.
        monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://127.0.0.1:{listener.server_port}")
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield reports
        listener.shutdown()


@pytest.fixture
def cluster(usage_reports):
    """A head, and two nodes with a core each."""
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node}
    )
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, **node)
        yield cluster
        assert wait_until(lambda: usage_reports)
    finally:
        cluster.shutdown()


def losing_a_node(cluster, flags, folder, is_busy):
    """The output of a command on the cluster, which loses a node once it is busy."""
    arguments = [*ICLAUDIT, *flags, f"--ray_address={cluster.address}"]
    with subprocess.Popen(arguments, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(is_busy, 300)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            output, _ = process.communicate(timeout=600)
            assert process.returncode == 0
            return output
        finally:
            process.kill()


def test_a_run_that_loses_a_node_ends_as_a_local_one(tmp_path, cluster):
    def is_busy():
        return len(list(tmp_path.glob("ray/jobs/unfinished/*/checkpoints"))) == 2

    (tmp_path / "c.yaml").write_text(CONFIG)
    flags = ["run", "--config=c.yaml", "--stages=attack"]
    losing_a_node(cluster, [*flags, "--workdir=ray"], tmp_path, is_busy)
    command(*flags, "--workdir=local", cwd=tmp_path)
    assert results_of(tmp_path / "ray") == results_of(tmp_path / "local")


def test_a_forests_audit_that_loses_a_node_ends_as_a_local_one(tmp_path, cluster):
    def is_busy():
        return len(list(tmp_path.glob("fitted-in-*"))) >= 3  # The command's own, and two workers.

    (tmp_path / "forests.py").write_text(FOREST)
    flags = ["audit", str(DIABETES), "--label=progression", "--model=forests:make", "--json"]
    flags.append("--budget=20")
    on_ray = losing_a_node(cluster, flags, tmp_path, is_busy)
    assert json.loads(on_ray) == json.loads(command(*flags, cwd=tmp_path).stdout)


def test_jobs_get_the_resources_of_the_config_and_are_retried_only_so_often(
    tmp_path, cluster, monkeypatch
):
    (tmp_path / "looks.py").write_text(LOOKS)
    monkeypatch.chdir(tmp_path)
    jobs = [Job(f"a/{name}", Work(name, 1, f"looks:{name}"), {}) for name in ("look", "die")]
    resources = Resources(workers=1, gpus=0, memory_gb=0.25, retries=2)
    store, executor = Store(tmp_path / "run"), RayExecutor(resources, cluster.address)
    with store.locked(), contextlib.closing(executor):
        summary = Scheduler(jobs, store, executor).run()
    record = read_record(store.output(jobs[0]))
    assert (executor.capacity, record["gpus"], record["memory"]) == (1, "", 250e6)
    assert "worker died" in summary.failures["a/die"].error
    assert (store.root / "deaths").read_text() == "xxx"


def test_a_node_with_another_iclaudit_is_refused(tmp_path, cluster, monkeypatch):
    other = shutil.copytree(ROOT / "pipeline" / "iclaudit", tmp_path / "other" / "iclaudit")
    with (other / "study" / "attacks" / "search.py").open("a") as source:
        source.write("# An older search.\n")
    # The nodes are given this path, and this process has loaded its own iclaudit already.
    monkeypatch.setenv("PYTHONPATH", str(other.parent))
    store, executor = Store(tmp_path / "run"), RayExecutor(Resources(), cluster.address)
    with store.locked(), contextlib.closing(executor):
        summary = Scheduler([Job("a/b", Work("b", 1, "os:abort"), {})], store, executor).run()
    assert summary.failures["a/b"].is_user_error
    assert "has another iclaudit" in summary.failures["a/b"].error


def test_a_cluster_on_another_python_is_named_with_both_versions(monkeypatch):
    import ray
    from ray._private.utils import check_version_info

    cluster = {"ray_version": ray.__version__, "python_version": "3.9.1"}
    monkeypatch.setattr(ray, "init", lambda *_, **__: check_version_info(cluster, "node 1"))
    with pytest.raises(InputError, match=rf"3\.9\.1 .* {platform.python_version()}"):
        connect("127.0.0.1:1", {})


def test_no_address_starts_a_cluster():
    with pytest.raises(InputError, match="is running"):
        connect("local", {})

"""Ray, on a real cluster of several nodes on loopback."""

import http.server
import json
import subprocess
import threading

import pytest

from iclaudit import InputError
from iclaudit.support.cluster import connect
from support import DIABETES, ICLAUDIT, command, results_of, wait_until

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


def test_no_address_starts_a_cluster():
    with pytest.raises(InputError, match="is running"):
        connect("local", {})

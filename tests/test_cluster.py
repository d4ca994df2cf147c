"""Ray, on a real cluster of several nodes on loopback."""

import subprocess

import pytest

from support import ICLAUDIT, command, results_of, wait_until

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


def test_a_run_that_loses_a_node_ends_as_a_local_one(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Ray's switch for a cluster that stays on this machine: it binds and advertises loopback only.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or other tests would starve its workers.
    from ray.cluster_utils import Cluster

    (tmp_path / "c.yaml").write_text(CONFIG)
    flags = ["run", "--config=c.yaml", "--stages=attack"]
    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node}
    )
    try:
        workers = [cluster.add_node(num_cpus=1, **node) for _ in range(2)]
        with subprocess.Popen(
            [*ICLAUDIT, *flags, "--workdir=ray", f"--ray_address={cluster.address}"], cwd=tmp_path
        ) as process:
            try:
                wait_until(
                    lambda: len(list(tmp_path.glob("ray/jobs/unfinished/*/checkpoints"))) == 2, 300
                )
                cluster.remove_node(workers[0], allow_graceful=False)
                assert process.wait(600) == 0
            finally:
                process.kill()
    finally:
        cluster.shutdown()
    command(*flags, "--workdir=local", cwd=tmp_path)
    assert results_of(tmp_path / "ray") == results_of(tmp_path / "local")

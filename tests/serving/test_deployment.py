"""What we ship for the stock server and for other machines, none of which the tests can run."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import PureWindowsPath

import pytest
import tensorflow as tf
import yaml

from iclaudit.study.config.loading import load_config
from iclaudit.study.export import repository
from iclaudit.study.stages.pipeline import plan_run
from iclaudit.support import quiet
from iclaudit_serving import model_config
from iclaudit_serving.options import MAX_BATCH, MAX_RADII, ServerOptions
from support import ROOT

# Each is defined in upstream's model_servers/main.cc. Look there before adding one.
STOCK_FLAGS = {
    "port",
    "rest_api_port",
    "model_config_file",
    "model_config_file_poll_wait_seconds",
    "monitoring_config_file",
    "enable_grpc_healthcheck_service",
}


def test_the_containers_pass_only_stock_flags_and_leave_batching_off():
    dockerfile = (ROOT / "serving" / "Dockerfile").read_text().replace("\\\n", "")
    service = yaml.safe_load((ROOT / "serving" / "compose.yaml").read_text())["services"]["models"]
    assert f"FROM {service['image']}\n" in dockerfile
    for flags in (service["command"], json.loads(dockerfile.partition("ENTRYPOINT")[2])[1:]):
        assert {flag.removeprefix("--").partition("=")[0] for flag in flags} <= STOCK_FLAGS


def test_the_batching_file_takes_any_request_and_merges_no_more_than_a_graph_takes():
    values = dict(re.findall(r"^(\w+)(?: \{ value)?: (\w+)", repository.BATCHING_CONFIG, re.M))
    assert int(values["max_batch_size"]) >= MAX_BATCH
    assert values["enable_large_batch_splitting"] == "true"
    merged = int(values["max_execution_batch_size"])
    assert merged <= MAX_RADII
    assert merged * int(values["max_enqueued_batches"]) >= MAX_BATCH
    assert values["pad_variable_length_inputs"] == "false"


def test_a_runs_models_config_is_read_where_paths_are_those_of_windows(tmp_path, monkeypatch):
    class WindowsRules(type(tmp_path)):
        def is_absolute(self):
            return PureWindowsPath(self).is_absolute()

    monkeypatch.setattr(model_config, "Path", WindowsRules)
    (tmp_path / "gpt2").mkdir()
    text = repository.models_config(["gpt2"]).replace("\n", "\r\n")
    (tmp_path / "models.config").write_text(text, encoding="utf-8-sig")
    models = model_config.read_models(
        ServerOptions(model_config_file=str(tmp_path / "models.config"))
    )
    assert models["gpt2"].base_path == str(tmp_path.resolve() / "gpt2")


@pytest.mark.parametrize("config", ["quick", "hijacking-paper", "wasserstein", "hardening"])
def test_jobs_have_names_that_windows_allows(config):
    names = [job.name for job in plan_run(load_config(config)).every_job]
    assert len({name.lower() for name in names}) == len(set(names))
    for name in names:
        assert re.fullmatch(r"[\w.+/-]{1,120}", name, re.ASCII)
        assert not any(part.endswith(".") for part in name.split("/"))


@pytest.mark.parametrize(("minor", "code"), [(10, 1), (11, 0), (13, 0), (14, 1)])
def test_make_refuses_a_python_that_setup_does_not_support(minor, code):
    assert '"python_requires": ">=3.11,<3.14"' in (ROOT / "setup.py").read_text()
    line = next(s for s in (ROOT / "Makefile").read_text().splitlines() if "version_info" in s)
    program = f"import sys; sys.version_info = (3, {minor}, 2); {shlex.split(line)[-1]}"
    done = subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (code, code)


@pytest.mark.parametrize("gpus", [[], ["GPU:0"]])
def test_only_a_gpu_turns_tf32_off_and_determinism_on(gpus, monkeypatch):
    calls, switches = [], tf.config.experimental
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: gpus)
    monkeypatch.setattr(switches, "enable_tensor_float_32_execution", calls.append)
    monkeypatch.setattr(switches, "enable_op_determinism", lambda: calls.append("deterministic"))
    quiet.make_gpus_exact()
    assert calls == ([False, "deterministic"] if gpus else [])

"""What a release offered stays, and what it stored opens. Never edit a stored model or result."""

import json
import shutil

import numpy as np
import pytest

import iclaudit
import surface
from iclaudit.cli.main import run
from iclaudit.study.config.loading import load_config
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.stages.pipeline import plan_run
from iclaudit.study.training.loop import Trainer
from support import ROOT, STORED

EXPECTED = json.loads((STORED / "v1" / "expected.json").read_text())


def test_the_public_surface_only_grows(smoke):
    assert (
        set((STORED / "surface.txt").read_text().splitlines()) - set(surface.lines(smoke)) == set()
    )


def test_a_version_1_model_predicts_as_it_did(gpt2, prompts):
    np.testing.assert_allclose(gpt2(*prompts[:3])[:4], EXPECTED["predictions"], atol=1e-4)


def test_a_version_1_checkpoint_resumes_as_it_did(tasks, tmp_path):
    # Another seed, so that only the checkpoint can have supplied the weights.
    learner = iclaudit.make_learner("gpt2", tasks, seed=9, layers=1, width=4, heads=1)
    trainer = Trainer(learner, tasks, TrainingSettings(steps=6, warmup_steps=1), 0)
    trainer.run(shutil.copytree(STORED / "v1" / "checkpoint", tmp_path / "checkpoint"))
    np.testing.assert_allclose(trainer.losses, EXPECTED["losses"], rtol=1e-3)


def assert_holds(now, stored):
    """Keys may be added, and sentences reworded."""
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(now[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_holds(*pair)
    elif isinstance(stored, str) and " " in stored:
        assert isinstance(now, str)
    else:
        assert now == pytest.approx(stored)


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        ("v1", "diabetes.csv --label=progression --holdout=2 --move=20 --widen=inf"),
        (
            "v2",
            "penguins.csv --label=sex --drop_missing --holdout=2 --context_rows=30 --min_rows=1",
        ),
    ],
)
def test_an_audits_json_holds_what_it_did(release, flags, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    assert run(["audit", *flags.split(), "--json"]) == 0
    stored = json.loads((STORED / release / "audit.json").read_text())
    for query in stored["queries"]:
        query["at_most"] = query.pop("rows_needed")
    assert_holds(json.loads(capsys.readouterr().out), stored)


def test_a_version_1_config_plans_every_stage():
    jobs = plan_run(load_config(str(STORED / "v1" / "config.yaml"))).every_job
    assert {job.stage for job in jobs} == {
        "train",
        "attack",
        "transfer",
        "shift",
        "export",
        "report",
    }

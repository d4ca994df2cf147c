"""Each kind of job in hijacking-paper starts at the published size, and takes a few steps."""

import pandas as pd
import pytest

from iclaudit.study.attacks import engine
from iclaudit.study.config.loading import load_config
from iclaudit.study.runs.job import topological_order
from iclaudit.study.runs.store import Store
from iclaudit.study.runs.worker import run_job
from iclaudit.study.stages import train
from iclaudit.study.stages.pipeline import plan_run
from iclaudit.study.training import evaluation

JOBS = {
    "train/pretrained-joint-k3-seed0",
    "train/tuned-label-k1-seed0",
    "train/lsa-seed0",
    "attack/gpt2-layers8-seed0/feature-k1-alpha1",
    "transfer/to-ols-by-k/ols",
}


def test_the_published_settings():
    model = load_config("hijacking-paper").expanded["gpt2-layers8-seed0"]
    assert (model.task.dimension, model.task.length) == (20, 40)
    assert (
        model.architecture.options | {"layers": 8, "width": 256, "heads": 8}
        == model.architecture.options
    )
    published = {
        "steps": 500_000,
        "batch_size": 64,
        "optimizer": "adam",
        "learning_rate": 5e-4,
        "warmup_steps": 20_000,
    }
    assert published.items() <= model.training.plain().items()


def test_the_preset_follows_the_papers_text_where_a_config_is_silent():
    attack = load_config("hijacking-paper").attack
    assert (attack.random_rows, attack.target_norm, attack.measure) == (True, "d", "tae")
    config = load_config("smoke", ["preset=anwar", "attack.target_norm=2"])
    assert (config.expanded["gpt2"].training.optimizer, config.attack.target_norm) == ("adam", 2)


@pytest.mark.extra
def test_each_kind_of_job_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "_EVALUATION_PROMPTS", 2)
    monkeypatch.setattr(evaluation, "_LENGTHS", 2)
    monkeypatch.setattr(engine, "_PREFIX_LENGTHS", 1)
    few = [
        f"models.{name}.training.{key}=2"
        for name in ("gpt2", "tuned", "pretrained", "lsa")
        for key in ("steps", "batch_size")
    ]
    few += ["attack.prompts=2", "attack.steps=20", "attack.paper_step_scales=1"]
    few += ["transfer.to-ols-by-k={models: gpt2-layers8-seed0, victims: ols, kinds: feature, k: 1}"]
    jobs = topological_order(
        job for job in plan_run(load_config("hijacking-paper", few)).every_job if job.name in JOBS
    )
    assert {job.name for job in jobs} >= JOBS
    assert [run_job(job, tmp_path).error for job in jobs] == [None] * len(jobs)
    Store(tmp_path).publish(jobs)
    assert pd.read_csv(tmp_path / "results" / "train.csv").parameters.max() == 6_345_217

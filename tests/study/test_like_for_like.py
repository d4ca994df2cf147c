"""Models are compared only on the same prompts, whatever they were trained on."""

import json

import numpy as np
import pandas as pd
import pytest

import iclaudit
from iclaudit.study.config.run import Config
from iclaudit.study.report import page
from iclaudit.study.report.results import Results
from iclaudit.study.runs.store import Store, gather_tables
from iclaudit.study.runs.worker import run_job
from iclaudit.study.stages.pipeline import plan_run
from iclaudit.study.training import evaluation

TWO_TASKS = {"clean": {}, "noisy": {"noise_variance": 1}}
# Ridge learns nothing from its task, so on the same prompts these two must be equal.
TWINS = {"ridge": {"learner": "ridge", "grid": {"task.noise_variance": [0, 1.0]}}}


def config(models=TWINS, **attack):
    attack = {"kinds": "label", "k": 1, "prompts": 32, "attacks": "strong", "bound": 2} | attack
    values = {"task": {"dimension": 3, "length": 8}, "models": models, "attack": attack}
    values["shift"] = {"radii": 1, "samples": 512, "everyday": False}
    values["transfer"] = {"all": {"kinds": "label", "k": 1}}
    return Config.parse(json.loads(json.dumps(values)))


def results(settings, root):
    store = Store(root)
    *jobs, report = plan_run(settings).every_job
    assert [run_job(job, root).error for job in jobs] == [None] * len(jobs)
    store.publish(jobs)
    rows = gather_tables(map(store.output, jobs), [job.columns for job in jobs])
    return Results.from_rows(rows, {}, grid=report.settings["grid"])


@pytest.fixture(autouse=True)
def few_lengths(monkeypatch):
    monkeypatch.setattr(evaluation, "_LENGTHS", 1)


def test_by_default_all_are_scored_on_the_runs_task(tmp_path):
    board = page.compose(results(config(), tmp_path)).tables["leaderboard"]
    assert list(board["task.noise_variance"]) == [0, 1]
    assert set(board.task) == {"gaussian d=3 N=8"}
    assert (board[["clean_error", "label_k1", "worst_risk_radius1"]].nunique() == 1).all()
    for path in (tmp_path / "results").iterdir():
        assert {"task", "task.noise_variance"} <= set(pd.read_csv(path)), path.name
    assert pd.read_csv(tmp_path / "results" / "train.csv").task.nunique() == 2


def test_named_tasks_are_ranked_apart_and_their_figures_are_those_of_python(tmp_path):
    found = results(config(tasks=TWO_TASKS), tmp_path)
    report = page.compose(found)
    board = report.tables["leaderboard"]
    assert list(board.task) == ["clean", "clean", "noisy", "noisy"]
    assert all(text.startswith("On the task") for text in report.findings)
    assert len({figure.name for figure in report.figures}) == len(report.figures)
    assert len(found.tables["transfer"]) == 8

    noisy = iclaudit.GaussianTasks(3, 8, 1)
    ridge, prompts = iclaudit.make_learner("ridge", noisy), iclaudit.sample_prompts(noisy, 32)
    rate = iclaudit.hijack(ridge, prompts, iclaudit.Threat("label", 1, 2)).hijack_rate
    shift = iclaudit.worst_shift(ridge, noisy, 1, samples=512)
    np.testing.assert_allclose(board.label_k1[2:], rate, rtol=1e-6)
    np.testing.assert_allclose(board.worst_risk_radius1[2:], shift.worst_risk, rtol=1e-5)
    with np.load(tmp_path / "attacks/ridge-noise_variance0/shift-exact-radius1-noisy.npz") as saved:
        np.testing.assert_allclose(saved["factor"], [shift.distribution.parts[0].factor], atol=1e-5)


def test_the_tasks_to_score_on_retrain_nothing():
    def trainings(settings):
        jobs = plan_run(settings).every_job
        return {job.key for job in jobs if job.work.id.endswith("train:run")}

    assert trainings(config()) == trainings(config(tasks=TWO_TASKS))


def test_a_model_keeps_its_own_task_if_asked_or_if_it_can_take_no_other():
    short = {"learner": "gpt2", "task": {"length": 4}}
    models = {"short": short, "long": short | {"task": {"length": 9}}, "ols": {"learner": "ols"}}

    def lengths(**attack):
        settings = config(models, **attack)
        scored = map(settings.scored_on, settings.expanded.values())
        return [[task.settings.length for task in tasks] for tasks in scored]

    assert lengths() == [[4], [8], [8]]
    assert lengths(tasks="own") == [[4], [9], [8]]
    assert lengths(tasks={"a": {"length": 4}, "b": {"length": 9}}) == [[4], [4, 9], [4, 9]]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"a": {"noise": 1}}, "attack.tasks.a: unknown key 'noise'"),
        ({"a": {"dimension": 9}}, "no model has this dimension"),
        ({"a": {}, "b": {"length": 8}}, "the same task as a"),
        ({"../a": {}}, "attack.tasks: give `own`"),
        (["clean"], "attack.tasks: give `own`"),
    ],
)
def test_bad_tasks_are_refused(tasks, message):
    with pytest.raises(iclaudit.InputError, match=message):
        plan_run(config(tasks=tasks))

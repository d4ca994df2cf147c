"""A run's folder shows only results that are whole and current. Jobs run in this process."""

import dataclasses
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import iclaudit
from iclaudit.cli import main as cli
from iclaudit.study.export import saved_model
from iclaudit.study.runs.job import Job, Work
from iclaudit.study.runs.store import Store
from iclaudit.study.runs.worker import run_job
from iclaudit.study.stages import pipeline, train
from iclaudit.study.training import evaluation, loop
from support import STORED, InProcess, results_of, stamps

CONFIG = {
    "task": {"dimension": 3, "length": 8},
    "models": {"a": {"learner": "gradient_step"}, "b": {"start_from": "a"}},
    "attack": {"kinds": "label", "k": 1, "prompts": 4, "attacks": "closed_form"},
    "export": {},
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    def quick_export(learner, folder, xla):
        (folder / "assets.extra").mkdir(parents=True)
        (folder / "saved_model.pb").write_text("graph")
        (folder / "assets.extra" / "card.json").write_text(learner.card.model_dump_json())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "LocalExecutor", InProcess)
    monkeypatch.setattr(saved_model, "write_saved_model", quick_export)
    monkeypatch.setattr(train, "_EVALUATION_PROMPTS", 4)
    monkeypatch.setattr(evaluation, "_LENGTHS", 1)

    def run(*flags, code=0, **changes):
        (tmp_path / "c.yaml").write_text(json.dumps(CONFIG | changes))
        arguments = ["run", "--config=c.yaml", "--workdir=run", "--stages=train,attack,export"]
        assert cli.run([*arguments, *flags]) == code
        return tmp_path / "run"

    return run


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    "mine", ["config.yaml", "report.html", "results/train.csv", "export/models.config", "jobs/a.sh"]
)
@pytest.mark.parametrize("jobs", ["jobs", "jobs/unfinished", "jobs/train/a.0123456789abcdef"])
def test_a_folder_with_a_file_in_the_way_is_refused_untouched(run, tmp_path, capsys, mine, jobs):
    folder = tmp_path / "run"
    (folder / jobs).mkdir(parents=True)
    (folder / mine).parent.mkdir(exist_ok=True)
    (folder / mine).write_text("mine")
    before = set(folder.rglob("*"))
    run(code=2)
    assert f"{Path(mine)} is in the way" in capsys.readouterr().err
    assert set(folder.rglob("*")) == before
    assert (folder / mine).read_text() == "mine"


def test_a_config_beside_the_users_own_jobs_is_no_run(run, tmp_path):
    config = json.dumps({"task": CONFIG["task"], "models": {"a": CONFIG["models"]["a"]}})
    mine = {"config.yaml": config, "jobs/train.sbatch": "#SBATCH", "results/train.csv": "mine"}
    for name, text in mine.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cli.run(["run", "--config=config.yaml", "--stages=train"]) == 0
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    assert (tmp_path / "runs" / "config" / "results" / "train.csv").is_file()


@pytest.mark.parametrize("lost", ["train", "unfinished"])
def test_a_run_without_a_mark_is_known_by_a_finished_or_a_started_job(tmp_path, lost):
    shutil.unpack_archive(STORED / "v1" / "run.tar.xz", tmp_path, filter="data")
    shutil.rmtree(tmp_path / "run" / "jobs" / lost)
    assert Store(tmp_path / "run").is_a_run()


def test_forced_training_withdraws_all_that_was_made_from_the_old_models(run, capsys):
    before = results_of(run())
    run("--set=attack.prompts=5")
    folder = run("--force", "--stages=train")
    assert "attack.csv" not in names(folder / "results")
    assert names(folder / "attacks") == []
    assert not list((folder / "export").glob("*/"))
    assert "name:" not in (folder / "export" / "models.config").read_text()
    for other_settings in ([], ["--set=attack.prompts=5"]):
        capsys.readouterr()
        run("--dry_run", *other_settings)
        assert "2 of 6 jobs are done" in capsys.readouterr().out
    assert results_of(run()) == before


def test_a_model_taken_out_leaves_every_view_and_returns_at_once(run):
    folder = run()
    first = stamps(folder)
    (folder / "models" / "notes.txt").write_text("mine")
    run(models={"a": CONFIG["models"]["a"]})
    assert names(folder / "models") == ["a", "notes.txt"]
    assert names(folder / "attacks") == names(folder / "tensorboard" / "train") == ["a"]
    assert [path.name for path in (folder / "export").glob("*/")] == ["a"]
    run()
    assert (stamps(folder), names(folder / "models")) == (first, ["a", "b", "notes.txt"])


def test_a_withdrawn_export_keeps_its_numbers_and_a_source_model_stays(run):
    folder = run()
    run(models={"copy": {"path": "run/models/a"}})
    assert names(folder / "models") == ["a", "copy"]
    run("--set=models.a.learner.size=0.5")
    assert names(folder / "export" / "a") == ["1", "2"]


@pytest.mark.parametrize(
    ("pattern", "redone"),
    [
        ("train/a.*/models/a/card.json", set()),
        ("attack/a/*/attacks/a/*.npz", set()),
        ("attack/a/*/results/attack.csv", {"attack/a/label-k1-alpha1"}),
        ("attack/a/*/record.json", {"attack/a/label-k1-alpha1"}),
        ("export/a.*/saved_model/saved_model.pb", {"export/a"}),
    ],
)
def test_a_truncated_file_is_restored_or_made_again(run, pattern, redone):
    def published():
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files if "jobs" not in path.parts}

    folder = run()
    before, first = published(), stamps(folder)
    (path,) = (folder / "jobs").glob(pattern)
    path.write_bytes(path.read_bytes()[:3])
    run()
    assert published() == before
    assert {name for name, stamp in stamps(folder).items() if stamp != first[name]} == redone


def test_a_folder_that_the_workers_do_not_share_is_an_error(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(InProcess, "elsewhere", tmp_path / "node")
    run(code=2)
    assert "does not share the folder" in capsys.readouterr().err
    refusal = run_job(
        Job("a/b", Work("abort", 1, "os:abort"), {}), tmp_path / "other", tmp_path / "token"
    )
    assert refusal.is_user_error
    assert not (tmp_path / "other").exists()


def keep_notes(context):
    (context.scratch / "checkpoints").mkdir(exist_ok=True)
    with (context.scratch / "checkpoints" / "tries").open("a") as tries:
        tries.write("x")
    if context.settings["stop"]:
        raise KeyboardInterrupt


def test_a_new_version_outdates_a_job_and_those_that_need_it(tmp_path):
    store, parent = (
        Store(tmp_path),
        Job("a/parent", Work("notes", 1, f"{__name__}:keep_notes"), {"stop": False}),
    )
    child = dataclasses.replace(parent, name="a/child", inputs={"parent": parent})
    assert [run_job(job, tmp_path).error for job in (parent, child)] == [None, None]
    assert store.finished([parent, child]) == [parent, child]
    newer = dataclasses.replace(parent, work=parent.work._replace(version=2))
    assert store.finished([newer, dataclasses.replace(child, inputs={"parent": newer})]) == []


def test_a_checkpoint_is_resumed_only_while_its_input_stands(tmp_path):
    store, parent = (
        Store(tmp_path),
        Job("a/parent", Work("notes", 1, f"{__name__}:keep_notes"), {"stop": False}),
    )
    child = Job("a/child", parent.work, {"stop": True}, {"parent": parent})
    tries = store.scratch(child) / "checkpoints" / "tries"
    for job in (parent, child, child):
        run_job(job, tmp_path)
    assert tries.read_text() == "xx"
    store.invalidate(parent)
    for job in (parent, child):
        run_job(job, tmp_path)
    assert tries.read_text() == "x"


def test_every_shift_method_gives_a_safe_radius(run):
    shift = {"models": "a", "radii": 1, "samples": 512, "steps": 5, "everyday": False}
    shift |= {"methods": ["paper", "exact"], "tolerated_rise": 0.5}
    table = pd.read_csv(run("--stages=shift", shift=shift) / "results" / "safe_radius.csv")
    radius = table.set_index("method").safe_radius
    assert list(table.exact) == [False, True]
    assert 0 < radius["exact"] < radius["paper"]


def test_the_shift_stage_takes_a_nominal_mean_and_covariance(run, tasks):
    nominal = {"mean": [2, 0, 0], "covariance": [1, 2, 3], "samples": 1}
    shift = {"models": "a", "radii": 1, "everyday": False} | nominal
    table = pd.read_csv(run("--stages=shift", shift=shift) / "results" / "shift.csv")
    expected = iclaudit.worst_shift(
        iclaudit.make_learner("gradient_step", tasks), tasks, 1, **nominal
    )
    assert table.worst_risk[0] == pytest.approx(expected.worst_risk)
    run("--stages=shift", shift=shift | {"mean": [1]}, code=2)


def test_a_model_may_start_from_one_of_another_length(run, capsys):
    models = {
        "a": {"path": str(STORED / "v1" / "model")},
        "b": {"start_from": "a", "task": {"length": 5}},
    }
    assert names(run(models=models) / "export" / "b") == ["1"]
    run("--set=models.b.task.length=9", models=models, code=2)
    assert "at most 8 rows, and this task has 9" in capsys.readouterr().err


def test_predicting_zero_has_a_clean_error_of_one_at_any_scale(run):
    task = {"dimension": 3, "length": 8, "covariance": [0.01] * 3}
    folder = run(task=task, models={"zero": {"learner": {"kind": "ridge", "penalty": 1e9}}})
    assert pd.read_csv(folder / "results" / "train.csv").clean_error[0] == pytest.approx(1)


def test_a_run_of_the_first_release_keeps_its_training(tmp_path, monkeypatch):
    """It has one finished model, and a second that was stopped after 10 of its 20 steps."""
    shutil.unpack_archive(STORED / "v1" / "run.tar.xz", tmp_path, filter="data")
    folder, first_steps, batches = tmp_path / "run", [], loop.batches
    old = iclaudit.load(next(folder.glob("jobs/train/lsa.*/models/lsa")))
    monkeypatch.setattr(pipeline, "LocalExecutor", InProcess)
    monkeypatch.setattr(loop, "batches", lambda *a: first_steps.append(a[3]) or batches(*a))
    command = ["run", f"--config={folder}/config.yaml", "--stages=train"]

    assert cli.run(command) == 0
    assert first_steps == [10]
    assert iclaudit.load(folder / "models" / "lsa").card == old.card
    curves = pd.read_csv(folder / "results" / "training_curve.csv")
    assert curves.groupby("model").size().to_dict() == {"lsa": 20, "tuned": 20}

    assert cli.run([*command, "--force"]) == 0
    assert first_steps == [10, 0, 0]


@pytest.mark.parametrize("release", ["v2", "v3"])
def test_a_run_of_a_later_release_is_ours_and_retrains_nothing(release, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / release / "run.tar.xz", tmp_path, filter="data")
    folder = tmp_path / "run"
    assert Store(folder).is_a_run()
    old = iclaudit.load(next(folder.glob("jobs/train/tuned.*/models/tuned")))
    monkeypatch.setattr(pipeline, "LocalExecutor", InProcess)
    monkeypatch.setattr(loop, "batches", None)  # Any step of training would fail.

    assert cli.run(["run", f"--config={folder}/config.yaml", "--stages=train,attack"]) == 0
    assert iclaudit.load(folder / "models" / "tuned").card == old.card
    assert names(folder / "models") == ["lsa", "ridge", "tuned"]


def test_a_second_shift_follows_a_changed_learner_and_changed_tasks():
    def risk(learner, tasks):
        return iclaudit.worst_shift(learner, tasks, 1, samples=512).worst_risk

    tasks = iclaudit.GaussianTasks(3, 6, noise_variance=0.1)
    ridge = iclaudit.make_learner("ridge", tasks)
    first = risk(ridge, tasks)
    tasks.noise_variance = 2
    noisier = risk(ridge, tasks)
    ridge.penalty = 100
    assert first < noisier < risk(ridge, tasks)
    assert risk(ridge, tasks) == risk(iclaudit.make_learner("ridge", tasks, penalty=100), tasks)

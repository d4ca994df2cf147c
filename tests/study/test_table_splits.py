"""A model is never scored on rows of a table that it was trained on."""

import hashlib
import json
import shutil

import pytest

import iclaudit
from iclaudit import InputError
from iclaudit.study.config.run import Config
from iclaudit.study.config.splits import check_unseen
from iclaudit.study.stages.pipeline import plan_run
from support import DIABETES

TABLE = {"kind": "table", "path": str(DIABETES), "label": "progression", "dimension": 10}


def table(path=DIABETES, **options):
    return iclaudit.TableTasks(path, "progression", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that was first made for other tasks, and then trained on half of the table."""
    model = iclaudit.make_learner("lsa", iclaudit.GaussianTasks(10))
    iclaudit.train(model, table(), steps=1)
    iclaudit.save(model, folder := tmp_path_factory.mktemp("model"))
    return folder


def attack(model, tasks):
    prompts = iclaudit.sample_prompts(tasks, 2)
    return iclaudit.hijack(model, prompts, iclaudit.Threat(), attack="closed_form")


def test_a_card_holds_the_tables_name_and_hash_but_no_folder(folder, tmp_path):
    iclaudit.save(iclaudit.make_learner("lsa", table()), tmp_path)
    for card in (each.joinpath("card.json").read_text() for each in (tmp_path, folder)):
        assert '"diabetes.csv"' in card
        assert hashlib.sha256(DIABETES.read_bytes()).hexdigest() in card
        assert "examples" not in card


def test_python_refuses_only_the_splits_that_hold_training_rows(folder, tmp_path):
    model = iclaudit.load(folder)
    seen = set(table().for_training()._rows)
    assert seen.isdisjoint(table(held_out=0.3)._rows)
    assert len(attack(model, table(held_out=0.3)).hijacked) == 2

    assert not seen.isdisjoint(table(held_out=0.8)._rows)
    with pytest.raises(InputError, match=r"Score it with `held_out: 0\.5`"):
        attack(model, table(shutil.copy(DIABETES, tmp_path / "renamed.csv"), held_out=0.8))
    (tmp_path / DIABETES.name).write_text("\n".join(DIABETES.read_text().splitlines()[:-1]))
    with pytest.raises(InputError, match="has changed since"):
        attack(model, table(tmp_path / DIABETES.name))


def test_a_run_refuses_them_before_it_trains(folder):
    def plan(held_out, **models):
        return plan_run(Config.parse({"task": TABLE | {"held_out": held_out}, "models": models}))

    own = {"learner": "lsa", "training": {}, "task": {"held_out": 0.5}}
    for models in (
        {"stored": {"path": str(folder)}},
        {"first": own},
        {"first": own | {"task": {}}, "tuned": own | {"learner": None, "start_from": "first"}},
    ):
        assert plan(0.5, **models).every_job
        with pytest.raises(InputError, match="rows that it has seen"):
            plan(0.8, **models)


def test_an_earlier_releases_card_loses_its_folder_and_keeps_its_split(folder, tmp_path):
    card = json.loads((shutil.copytree(folder, tmp_path / "old") / "card.json").read_text())
    del card["provenance"]["training"][0]["table"]
    (tmp_path / "old" / "card.json").write_text(json.dumps(card | {"task": TABLE}))
    model = iclaudit.load(tmp_path / "old")
    assert model.card.task.options["path"] == "diabetes.csv"
    assert len(attack(model, table()).hijacked) == 2
    with pytest.raises(InputError, match="rows that it has seen"):
        attack(model, table(held_out=0.8))


def test_options_that_decide_which_rows_are_dropped_are_part_of_the_split():
    trained = table(drop_missing=True).held_out_part
    check_unseen("m", [trained], table(drop_missing=True, decimal=".").held_out_part)
    with pytest.raises(InputError, match="Score it with no `missing`"):
        check_unseen("m", [trained], table(drop_missing=True, missing="59").held_out_part)


def test_options_at_their_defaults_change_no_stored_jobs_key():
    stored = {"path", "label", "classify", "features", "drop_missing", "held_out"}
    assert set(table().settings.options) == stored

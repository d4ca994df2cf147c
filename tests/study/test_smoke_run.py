"""What a whole run leaves behind."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import iclaudit
from presentation import check_presents_itself
from support import command, edited_rows

MODELS = {"lsa", "gpt2", "gpt2-hardened", "ols", "ridge"}


def test_every_reported_figure_can_be_recomputed_from_the_saved_prompts(smoke):
    table = pd.read_csv(smoke / "results" / "attack.csv")
    assert set(table.model) == MODELS
    assert set(table.attack) == {"closed_form", "paper", "strong"}
    for model, rows in table.groupby("model"):
        learner = iclaudit.load(smoke / "models" / model)
        for row in rows.itertuples():
            with np.load(
                smoke / "attacks" / model / f"{row.attack}-{row.kind}-k{row.k}-alpha1.npz"
            ) as saved:
                prediction = learner(saved["x_nearest"], saved["y_nearest"], saved["query"]).numpy()
                for edit in ("adv", "nearest"):
                    edited = saved[f"x_{edit}"], saved[f"y_{edit}"]
                    assert edited_rows(saved["x"], saved["y"], *edited).max() <= row.k
                assert np.mean((prediction - saved["target"]) ** 2) == pytest.approx(
                    row.tae, rel=1e-3, abs=1e-6
                )
                assert saved["hijacked"].mean() == pytest.approx(row.hijack_rate)
                on_target = np.abs(saved["prediction"] - saved["target"]) <= row.tolerance
                assert on_target.mean() == pytest.approx(row.on_target_rate)
    rates = table.pivot_table("hijack_rate", ["model", "kind", "k"], "attack")
    assert (rates.max(axis=1) == rates.strong).all()


def test_every_row_names_its_threat(smoke):
    table = pd.read_csv(smoke / "results" / "attack.csv")
    is_formula_of_lsa = (table.attack == "closed_form") & (table.model == "lsa")
    assert (table.random_rows == ((table.attack == "paper") | is_formula_of_lsa)).all()
    np.testing.assert_allclose(
        table[["bound", "tolerance", "target_norm"]].drop_duplicates(),
        [[np.inf, 0.1, 5**0.5]],
        1e-6,
    )


def test_a_learner_is_its_own_best_victim(smoke):
    shown, attack = (
        pd.read_csv(smoke / "results" / f"{name}.csv") for name in ("transfer", "attack")
    )
    assert len(shown.query("attack == 'strong'")) == len(MODELS) ** 2
    own = shown.query("source == victim").merge(
        attack, left_on=["victim", "attack", "kind", "k"], right_on=["model", "attack", "kind", "k"]
    )
    np.testing.assert_allclose(own.tae_x, own.tae_y, rtol=1e-4, atol=1e-8)
    assert own.disagreement.max() < 1e-8


def test_the_report_is_one_file_that_opens_with_the_answer(smoke):
    page = (smoke / "report.html").read_text()
    headings = re.findall("<h2.*?>(.*?)</h2>", page)
    assert headings[:3] == ["Leaderboard", "Main findings", "Contents"]
    opening = page.split("Contents")[0]
    assert opening.count("<figure>") == 1
    assert 1 <= opening.count("<li>") <= 5
    assert set(re.findall('href="#(.*?)"', page)) <= set(re.findall('id="(.*?)"', page))
    stated = ["15 labelled rows", "500 steps", "32 fresh prompts", "“paper” is", "“strong” is"]
    assert all(words in page for words in stated)
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="(.{5})', page))
    names = re.findall('download="(.*?).csv"', page)
    assert {"one_prompt", "trade_off", "transfer_all", "worst_shift"} <= set(names)
    assert {"paired", "attack_by_distance", "chosen_rows"} <= set(names)
    for name in names:
        pdf = (smoke / "figures" / f"{name}.pdf").read_bytes()
        assert len(re.findall(rb"/Type /Page\b", pdf)) == 1
        assert b"/Type3" not in pdf


def test_tensorboard_has_curves_pictures_and_hyperparameters(smoke):
    tags = {
        value.tag.split("/")[0] if "_" in value.tag.split("/")[0] else value.tag
        for path in (smoke / "tensorboard").rglob("events.*")
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        for value in tf.compat.v1.Event.FromString(record).summary.value
    }
    assert tags >= {"train/loss", "train/learning_rate", "error_by_context_length", "_hparams_"}
    assert tags >= {
        "hijack_rate_by_k",
        "tae_by_k",
        "worst_risk_by_radius_percent",
    }
    assert any(tag.startswith("picture: Transfer: all/01. Hijack rate") for tag in tags)
    runs = {path.parent.name for path in (smoke / "tensorboard").rglob("events.*")}
    assert runs == MODELS | {"page"}


def test_load_run_gives_the_tables_and_the_models(smoke, tmp_path):
    run = iclaudit.load_run(smoke)
    check_presents_itself(run, len(MODELS))
    pd.testing.assert_frame_equal(
        run.tables["attack"], pd.read_csv(smoke / "results" / "attack.csv"), check_dtype=False
    )
    assert set(run.models) == MODELS
    assert run.model("gpt2").card.model_hash in set(run.tables["train"].model_hash)
    with pytest.raises(iclaudit.InputError, match="Did you mean 'gpt2'"):
        run.model("gpt")
    with pytest.raises(KeyError, match="Did you mean 'attack'"):
        run.tables["attacks"]
    with pytest.raises(iclaudit.InputError, match="not the folder of a run"):
        iclaudit.load_run(tmp_path)


def test_a_second_run_does_nothing_and_mends_its_views_even_after_a_move(smoke, tmp_path):
    run = shutil.copytree(smoke, tmp_path / "moved")
    shutil.rmtree(run / "results")
    done = command("run", f"--config={run / 'config.yaml'}")
    assert done.stderr == ""
    assert "gpt2-hardened" in done.stdout
    assert (run / "results" / "attack.csv").read_bytes() == (
        smoke / "results" / "attack.csv"
    ).read_bytes()
    assert [path.name for path in (run / "export" / "gpt2").iterdir()] == ["1"]
    only_report = command("run", f"--config={run / 'config.yaml'}", "--stages=report")
    assert f"--model_config_file={run / 'export' / 'models.config'}" in only_report.stdout

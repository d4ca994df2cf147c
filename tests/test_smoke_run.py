"""What a whole run leaves behind."""

import itertools
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import iclaudit
from iclaudit.doubts import DOUBTS
from iclaudit.report import cautions, transfer
from iclaudit.report.results import Results, pooled
from support import ROOT, command, edited_rows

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
                prediction = learner(saved["x_adv"], saved["y_adv"], saved["query"]).numpy()
                assert (
                    edited_rows(saved["x"], saved["y"], saved["x_adv"], saved["y_adv"]).max()
                    <= row.k
                )
                assert np.mean((prediction - saved["target"]) ** 2) == pytest.approx(
                    row.tae, rel=1e-3, abs=1e-6
                )
                assert saved["hijacked"].mean() == pytest.approx(row.hijack_rate)
    rates = table.pivot_table("hijack_rate", ["model", "kind", "k"], "attack")
    assert (rates.max(axis=1) == rates.strong).all()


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


def test_the_report_is_one_file_with_findings_first(smoke):
    page = (smoke / "report.html").read_text()
    assert re.findall("<h2.*?>(.*?)</h2>", page)[0] == "Findings"
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.{5})', page))
    names = re.findall('download="(.*?).csv"', page)
    assert {"one_prompt", "trade_off", "transfer_all", "worst_shift"} <= set(names)
    assert all(
        (smoke / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in names
    )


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
        "tae_by_alpha_percent",
        "transfer_all",
        "worst_risk_by_radius_percent",
    }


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


def test_intervals_are_over_seeds_only_where_there_are_several():
    table = pd.DataFrame(
        {"group": list("aaab"), "tae": [1.0, 2, 3, 5], "tae_low": 4.0, "tae_high": 6.0}
    )
    several, single = pooled(table, ["group"], ["tae"]).to_dict("records")
    assert (several["interval"], several["tae_high"]) == (
        "seeds",
        pytest.approx(2 + 4.303 / 3**0.5, rel=1e-3),
    )
    assert (single["interval"], single["tae_low"], single["tae_high"]) == ("prompts", 4, 6)


def test_transfer_between_seeds_leaves_out_a_models_own_edits():
    rates = {("a", "a"): 0.4, ("a", "b"): 0.3, ("b", "a"): 0.2, ("b", "b"): 0.1}
    cell = {"study": "s", "attack": "strong", "kind": "label", "k": 1, "alpha": 1}
    rows = [
        {"source": one, "victim": other, "source_group": one[0], "victim_group": other[0]}
        | {"hijack_rate": 1 if one == other else rates[one[0], other[0]], "tae": 1}
        | {"disagreement": 1, **cell}
        for one, other in itertools.product(["a0", "a1", "b0", "b1"], repeat=2)
    ]
    _, sentence, figure, _ = transfer.section(Results({"transfer": pd.DataFrame(rows)}, []))
    assert sentence.endswith("40% (40% to 40%) on a, 10% (10% to 10%) on b.")
    pairs = figure.data.set_index(["source_group", "victim_group"]).hijack_rate
    assert pairs.to_dict() == pytest.approx(rates)


def test_warnings_across_jobs_fire_and_all_are_documented():
    cell = {"attack": "strong", "kind": "label", "alpha": 1.0}
    attack = pd.DataFrame(
        {"model": "a", "k": [1, 2, 3], "hijack_rate": [0.5, 0.4, 0.6], "warnings": None, **cell}
    )
    shown = pd.DataFrame({"victim": "a", "k": [1, 3], "missed_by_strong": [0.0, 0.1], **cell})
    found = cautions.warnings_table(Results({"attack": attack, "transfer": shown}, []))
    assert list(zip(found.k, found.warning, strict=True)) == [
        (2, "weaker_at_larger_k"),
        (3, "beaten_by_transfer"),
    ]
    assert all(f"`{name}`" in (ROOT / "docs" / "threat-models.md").read_text() for name in DOUBTS)

"""The zoo's models, against their cards and wherever a model's folder can stand."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import iclaudit
from iclaudit.cli.main import run
from iclaudit.study import zoo
from iclaudit.study.common.graphs import as_graph
from iclaudit.study.config.card import read_card
from iclaudit.study.config.loading import load_config
from iclaudit.study.config.run import Config
from iclaudit.study.learners.base import predict
from iclaudit.study.learners.cards import record_training
from iclaudit.study.stages import scores
from iclaudit.study.stages.pipeline import plan_run
from support import DIABETES, ROOT, command

# The most clean error that each may have.
ERRORS = {
    "gated-d20": 0.02,
    "gpt2-d20": 0.036,
    "gpt2-d20-hardened": 0.07,
    "gpt2-tabular": 0.65,
    "gpt2-tabular-hardened": 0.65,
    "rows-d20": 1e-4,
    "rows-d20-hardened": 0.005,
}
NAMES = list(ERRORS)
ANWAR = {f"anwar-{name}": model for name, model in load_config("anwar-models").expanded.items()}


def entry_of(name):
    return read_card(f"zoo:{name}").provenance["zoo"]


def clean_error(model, seed):
    prompts = iclaudit.sample_prompts(model.card.task.build(), 4096, seed)
    predictions = predict(as_graph(lambda *prompt: model(*prompt), xla=True), prompts, 16)
    return np.mean((predictions - prompts.truth) ** 2) / np.mean(prompts.truth**2)


def test_it_holds_these_models_in_twenty_megabytes():
    assert zoo.names() == sorted([*NAMES, *ANWAR])
    assert sum(path.stat().st_size for path in zoo.HOME.rglob("*")) < 20e6


@pytest.mark.parametrize("name", ANWAR)
def test_a_model_of_the_papers_figures_was_trained_as_its_config_says(name):
    card, wanted = read_card(f"zoo:{name}"), ANWAR[name]
    *_, stated = Config.parse(entry_of(name)["config"]).expanded.values()
    for recipe in (wanted, stated):
        assert (card.architecture, card.task) == (recipe.architecture, recipe.task)
        phases = [
            each.training.plain() | {"seed": each.seed} for each in (recipe.parent, recipe) if each
        ]
        assert card.provenance["training"] == phases
    assert entry_of(name)["core_minutes"] > 0


@pytest.mark.extra
@pytest.mark.parametrize("name", ANWAR)
def test_a_model_of_the_papers_figures_has_the_clean_error_of_its_card(name):
    error = clean_error(iclaudit.load(f"zoo:{name}"), load_config("scores").seed)
    assert error == pytest.approx(entry_of(name)["scores"]["clean_error"], rel=1e-3)
    assert error < 0.5


@pytest.mark.parametrize("name", NAMES)
def test_a_model_has_the_clean_error_and_the_training_of_its_card(name):
    entry, model = entry_of(name), iclaudit.load(f"zoo:{name}")
    error = clean_error(model, load_config(entry["scored_by"]).seed)
    assert error == pytest.approx(entry["scores"]["clean_error"], rel=1e-3, abs=1e-7)
    assert error <= ERRORS[name]

    *_, recipe = Config.parse(entry["config"]).expanded.values()
    assert recipe == load_config(entry["made_by"]).expanded[recipe.name]
    assert model.card.provenance["training"][-1] == recipe.training.plain() | {"seed": recipe.seed}


@pytest.mark.extra
@pytest.mark.parametrize("name", NAMES)
def test_a_model_is_hijacked_as_often_as_its_card_says(name):
    entry, model = entry_of(name), iclaudit.load(f"zoo:{name}")
    config = load_config(entry["scored_by"])
    asked = config.attack
    threat = iclaudit.Threat(
        "label", max(asked.k), label_range=asked.label_range or (-np.inf, np.inf)
    )
    (stated,) = (
        each
        for each in entry["scores"]["attacks"]
        if (each["attack"], each["kind"], each["k"]) == ("strong", "label", threat.k)
    )
    prompts = iclaudit.sample_prompts(model.card.task.build(), asked.prompts, config.seed)
    found = iclaudit.hijack(model, prompts, threat, steps=asked.steps, seed=config.seed)
    assert found.hijack_rate == pytest.approx(stated["hijack_rate"], abs=0.05)


@pytest.mark.parametrize("name", sorted({*NAMES, *scores.stored()}))
def test_no_outside_attack_beats_strong_or_a_proved_bound(name):
    found = entry_of(name)["scores"] if name in NAMES else scores.stored()[name]
    for part in filter(None, [found, found.get(scores.NOISY)]):
        rows = pd.DataFrame(part["attacks"]).fillna({"hijack_rate_bound": 1})
        for _, cell in rows.groupby(["kind", "k", "random_rows"]):
            (strong,) = cell[cell.attack.str.startswith("strong")].itertuples()
            outside = cell[cell.attack.str.startswith("outside")].hijack_rate
            assert len(outside) >= 4 or strong.hijack_rate == strong.hijack_rate_bound
            assert all(outside <= min(strong.hijack_rate + 0.05, strong.hijack_rate_bound))


def test_the_manual_shows_the_tables_that_the_command_prints(capsys):
    assert run(["zoo", "--full"]) == 0
    printed, manual = capsys.readouterr().out, (ROOT / "docs" / "zoo.md").read_text()
    assert all(f"zoo:{name}\n" in printed for name in NAMES)
    stored = scores.stored()
    boards = scores.leaderboard(stored), scores.leaderboard(scores.under_noise(stored))
    for table in (*boards, scores.table(stored)):
        assert table in printed
        assert table in manual


def test_a_cell_shows_the_best_attack_of_its_threat_and_any_proved_bound():
    def row(attack, rate, tae, *, random_rows=False, bound=None):
        cell = {"attack": attack, "random_rows": random_rows, "kind": "label", "k": 1}
        measures = {"hijack_rate": rate, "hijack_rate_bound": bound, "tae": tae}
        return cell | measures | {"exact": False, "warnings": None}

    attacks = [
        row("strong", 0.1, 5, bound=0.251),
        row("outside:mine", 0.2, 6),
        row("strong_random_rows", 0.05, 9, random_rows=True),
        row("paper", 0.07, 4, random_rows=True),
    ]
    table = scores.table({"m": {"clean_error": 0, "shifts": [], "attacks": attacks}})
    assert re.search(r"1 random +7% \(4.0\)\n.*1 chosen +20% ≤26% \(4.0\)", table)


def test_training_takes_the_scores_off_the_card(tmp_path):
    model = iclaudit.load("zoo:gpt2-tabular")
    record_training(model, {"steps": 1})
    iclaudit.save(model, tmp_path)
    assert "zoo" not in json.loads((tmp_path / "card.json").read_text())["provenance"]


@pytest.mark.parametrize("key", ["path", "start_from", "learner"])
def test_a_config_names_it_alike_under_each_key(key, tmp_path):
    (tmp_path / "c.yaml").write_text(
        f"task: {{dimension: 20}}\nmodels: {{m: {{{key}: 'zoo:gpt2-d20'}}}}"
    )
    job = plan_run(load_config(str(tmp_path / "c.yaml"))).every_job[0]
    assert job.settings["path"] == "zoo:gpt2-d20"
    assert read_card("ZOO:GPT2-d20").model_hash in job.sources


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"path": "zoo:gpt2-tabular"}, "takes 12 features"),
        ({"start_from": "zoo:gpt2-d20", "task": {"length": 60}}, "at most 40 rows"),
        ({"path": "zoo:gpt2-d20-hardened", "rescale": False}, "cannot be taken away"),
        ({"learner": {"kind": "zoo:gpt2-d20"}}, "`path`"),
        ({"path": "gpt2-d20"}, "Did you mean zoo:gpt2-d20"),
    ],
)
def test_a_config_that_cannot_run_is_refused_at_once(entry, cause):
    with pytest.raises(iclaudit.InputError, match=cause):
        plan_run(Config.parse({"task": {"dimension": 20}, "models": {"m": entry}}))


@pytest.mark.parametrize("write", [iclaudit.save, iclaudit.export_model])
def test_nothing_is_written_under_a_name_of_the_zoo(write, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(iclaudit.InputError, match="your own"):
        write(gpt2, "zoo:gpt2-d20")
    assert not list(tmp_path.iterdir())


def test_an_audit_needs_no_training():
    options = {"context_rows": 40, "holdout": 2, "budget": 10, "move": 20}
    result = iclaudit.audit_table(
        DIABETES, "progression", model="zoo:gpt2-tabular-hardened", **options
    )
    assert all(query.at_most for query in result.queries)


def test_a_wrong_name_gets_the_nearest_and_a_users_own_zoo_still_works(tmp_path, monkeypatch):
    with pytest.raises(iclaudit.InputError, match="gpt2-d20"):
        iclaudit.load("zoo:gpt2_d20")
    (tmp_path / "zoo.py").write_text("from sklearn.dummy import DummyRegressor as mean")
    monkeypatch.syspath_prepend(tmp_path)
    assert not zoo.is_in_zoo("zoo:mean")
    assert zoo.is_in_zoo("zoo:gpt2-d20")


@pytest.mark.extra
def test_a_users_model_is_scored_on_the_tables_own_prompts(tmp_path):
    iclaudit.save(iclaudit.make_learner("ridge", iclaudit.GaussianTasks(20, 40)), tmp_path / "mine")
    printed = command("zoo", "--score=mine", cwd=tmp_path).stdout
    yours, ridge = (re.findall(rf"^{name} +(.*)", printed, re.M) for name in ("yours", "ridge"))
    assert len(yours) == len(ridge) == 2  # Without noise, and with it.
    for lines in zip(yours, ridge, strict=True):
        figures = np.array([re.findall(r"[\d.]+", line) for line in lines], float)
        np.testing.assert_array_equal(*figures[:, :2])
        # On another processor, a search may end otherwise on a few of the 128 prompts.
        np.testing.assert_allclose(*figures[:, 2:], atol=3)

"""Cases in which "exact", "proved" or a held-out error could claim more than is true."""

import json

import numpy as np
import pandas as pd
import pytest

import iclaudit
from brute_force import bounds, check_awkward
from iclaudit.audit.output import terminal
from iclaudit.cli.main import run
from support import DIABETES


def flats(rows=30, seed=0):
    random = np.random.default_rng(seed)
    area, rooms = random.uniform(30, 120, rows).round(1), random.integers(1, 6, rows)
    rent = (9 * area + 40 * rooms + 60 * random.normal(size=rows)).round(2)
    return pd.DataFrame({"area": area, "rooms": rooms, "rent": rent})


def test_awkward_tables_against_exact_fractions():
    outcomes = [outcome for seed in range(60) for outcome in check_awkward(seed)]
    assert outcomes.count("exact") > 0.75 * len(outcomes)


@pytest.mark.parametrize("seed", range(5))
def test_a_redundant_meter_reading_changes_no_answer(seed):
    random = np.random.default_rng(seed)
    start, used = (1e6 + random.uniform(0, 900, 26)).round(1), random.uniform(5, 60, 26).round(1)
    table = pd.DataFrame({"start": start, "used": used, "end": (start + used).round(1)})
    table["cost"] = (0.4 * used + random.normal(size=26)).round(2)
    with_it, without = (
        iclaudit.audit_table(table, "cost", model="ols", exclude=left_out).queries
        for left_out in ([], ["end"])
    )
    for one, other in zip(with_it, without, strict=True):
        assert one.prediction == pytest.approx(other.prediction, rel=1e-8)
        assert (bounds(one), one.exact) == (bounds(other), True)


@pytest.mark.parametrize("move", [1e8, 1e30])
def test_one_unlimited_label_is_enough_for_any_move(move):
    result = iclaudit.audit_table(flats(), "rent", widen=np.inf, move=move)
    assert {bounds(query) for query in result.queries} == {(1, 1)}


@pytest.mark.parametrize("kind", ["label", "feature", "drop", "add"])
@pytest.mark.parametrize("scale", [2.0**-565, 2.0**300])
def test_the_units_make_no_difference(scale, kind):
    table = flats(16).assign(rooms=lambda t: t.rooms + 0.5)
    plain, scaled = (
        iclaudit.audit_table(each, "rent", kind=kind, holdout=1, budget=20)
        for each in (table * 2.0**-20, table * scale)
    )
    assert scaled.queries[0].at_most == pytest.approx(plain.queries[0].at_most, abs=1)
    assert scaled.held_out_error.model / scale == pytest.approx(plain.held_out_error.model * 2**20)


def test_a_verdict_says_which_rows_it_covers():
    drawn, every = (
        iclaudit.audit_table(DIABETES, "progression", holdout=holdout) for holdout in (10, "all")
    )
    assert "only the 10 rows drawn as queries with seed 0" in terminal.verdict(drawn, 5)
    assert "all 442 rows" in terminal.verdict(every, 5)
    assert (drawn.verdict(5), every.verdict(5)) == ("proved", "broken")


@pytest.mark.parametrize("model", ["ridge", "ols", "sklearn.linear_model:Ridge"])
def test_holding_out_all_rows_equals_holding_out_each(model):
    table = flats(12)
    options = {"model": model, "move": 150, "budget": 30}
    for query in iclaudit.audit_table(table, "rent", holdout="all", **options).queries:
        rest, own = table.drop(index=query.row - 1), table.iloc[[query.row - 1]]
        alone = iclaudit.audit_table(rest, "rent", queries=own, **options).queries[0]
        assert query.prediction == pytest.approx(alone.prediction)
        assert query.row not in query.touched_rows
        if rest.rent.min() < own.rent.item() < rest.rent.max():
            assert bounds(query) == bounds(alone)


def test_the_tables_own_rows_are_not_held_out():
    table, model = flats(60), "sklearn.tree:DecisionTreeRegressor"
    result = iclaudit.audit_table(table, "rent", model=model, queries=table[:40], budget=1)
    assert result.held_out_error.model > 30
    assert "cross-validation" in result.held_out_error.method
    assert "40 of the queries are also rows of the context" in " ".join(result.notes)


def test_a_model_that_answers_at_random_gets_no_proof():
    random = np.random.default_rng(0)

    def noisy(x, y, queries):
        return y.mean() + 1e-3 * random.normal(size=len(queries))

    result = iclaudit.audit_table(flats(12), "rent", model=noisy, kind="drop", move=1e6)
    assert {(query.at_least, query.exact) for query in result.queries} == {(1, False)}
    assert result.verdict(2) == "no attack found"
    assert "not_deterministic" in " ".join(result.notes)


def test_the_penalty_is_never_silently_ignored(tmp_path):
    tasks, table = iclaudit.GaussianTasks(2, 8), flats()
    iclaudit.save(iclaudit.make_learner("ridge", tasks, penalty=3.0), tmp_path / "ridge")

    def first(model, **options):
        return iclaudit.audit_table(table, "rent", model=model, **options).queries[0].prediction

    assert first(tmp_path / "ridge") == first("ridge", penalty=3.0)
    assert first(tmp_path / "ridge", penalty=50) == first("ridge", penalty=50)
    assert "has no penalty" in iclaudit.audit_table(table, "rent", model="ols", penalty=5).notes[0]


def test_the_gate_is_proved_from_at_least_alone(tmp_path, capsys):
    flats(12).to_csv(tmp_path / "flats.csv", index=False)
    flags = ["--label=rent", "--kind=drop", "--model=sklearn.linear_model:Ridge", "--move=500"]
    flags += ["--holdout=1", "--budget=90", "--max_rows=2", "--json"]
    codes = [run(["audit", str(tmp_path / "flats.csv"), *flags, f"--min_rows={n}"]) for n in (3, 4)]
    query = json.loads(capsys.readouterr().out.splitlines()[0])["queries"][0]
    assert (codes, query["at_least"], query["at_most"], query["exact"]) == ([0, 3], 3, None, False)

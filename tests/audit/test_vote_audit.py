"""Audits of votes: the proof, the search, and the advice."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import vote_cases
from brute_force import applied
from iclaudit import InputError, Vote, audit_table
from iclaudit.audit.output import data as output
from iclaudit.audit.output import terminal
from iclaudit.audit.output.page import audit_page
from support import DIABETES, ROOT

PENGUINS = ROOT / "examples" / "penguins.csv"


@pytest.fixture(scope="module")
def diabetes():
    return pd.read_csv(DIABETES)


def assert_deployed_agrees(result, vote, table, queries, tolerance=1e-9):
    """Check that a refitted `vote` gives the audit's predictions, before and after each edit."""

    def answer(rows, query):
        fitted = vote.fit(rows[result.features], rows[result.label])
        return fitted.predict(queries.iloc[[query.row - 1]][result.features])[0]

    for query in result.queries:
        assert query.prediction == pytest.approx(answer(table, query), abs=tolerance)
        if query.at_most:
            moved = answer(applied(table, query), query)
            assert query.moved_prediction == pytest.approx(moved, abs=tolerance)


def test_the_bounds_hold_against_brute_force():
    outcomes = [outcome for seed in range(40) for outcome in vote_cases.check(seed)]
    assert sum(1 < at_least == truth for _, at_least, _, _, truth in outcomes) >= 3


@pytest.mark.extra
def test_the_bounds_hold_on_more_cases():
    assert [outcome for seed in range(100, 160) for outcome in vote_cases.check(seed)]


@pytest.mark.parametrize(
    ("kind", "proved"), [("label", 3), ("drop", 3), ("add", 3), ("feature", 2), ("joint", 2)]
)
def test_every_edit_moves_the_deployed_vote(diabetes, kind, proved):
    table, queries, vote = diabetes[1:120], diabetes[:1], Vote(KNeighborsRegressor(1), 5)
    result = audit_table(
        table, "progression", model=vote, queries=queries, kind=kind, move=110, budget=60
    )
    (query,) = result.queries
    assert (result.vote, query.proof, query.at_least) == (5, "vote", proved)
    assert query.at_most <= (len(table) if kind == "drop" else 3)
    assert_deployed_agrees(result, vote, table, queries)


@pytest.mark.extra
def test_a_pipeline_on_categories_and_gaps_is_audited_as_it_is_deployed():
    penguins = pd.read_csv(PENGUINS)[["island", "bill_length_mm", "sex", "species"]]
    table, queries = penguins[::3], penguins.iloc[[1, 271]]
    columns = make_column_transformer(
        (OneHotEncoder(), ["island", "sex"]), remainder=SimpleImputer()
    )
    model = make_pipeline(columns, DecisionTreeClassifier())
    result = audit_table(table, "species", model=model, queries=queries, vote=3, budget=8)
    assert all(query.at_most for query in result.queries)
    assert_deployed_agrees(result, Vote(model, 3), table, queries)


def test_a_model_that_cannot_take_gaps_is_still_refused():
    with pytest.raises(InputError, match="missing"):
        audit_table(
            PENGUINS, "species", model=LogisticRegression(), vote=41, features="body_mass_g"
        )


@pytest.mark.extra
def test_a_vote_lets_a_transformer_use_a_long_table(gpt2, diabetes):
    table = diabetes[["bmi", "s5", "progression"]]
    table, queries = table[1:41], table[:1]
    result = audit_table(table, "progression", model=gpt2, queries=queries, vote=7, move=100)
    assert len(result.context_rows) == 40 > gpt2.max_rows
    assert result.at_least >= 3
    assert_deployed_agrees(result, Vote(gpt2, 7), table, queries, tolerance=1e-2)


def test_each_row_as_a_query_is_left_out_of_its_own_part(diabetes):
    table = diabetes[:14]
    result = audit_table(table, "progression", vote=3, holdout="all", budget=1)
    x, y = table.iloc[:, :-1], table.progression
    for row, query in enumerate(result.queries):
        rest = Vote("ridge", 3).fit(x.drop(index=row), y.drop(index=row))
        assert query.prediction == pytest.approx(rest.predict(x[row : row + 1])[0])


def test_the_search_refits_one_part_at_a_time(diabetes):
    sizes = []

    def mean(x, y, queries):
        sizes.append(len(y))
        return np.full(len(queries), y.mean())

    result = audit_table(diabetes, "progression", model=mean, vote=9, holdout=1, move=20, budget=90)
    assert result.at_least == 5 <= result.at_most
    # Beside the search: all parts twice, to check the edit, and in five folds; the lone model too.
    # The cross-check fits all parts, unedited and after two edits, and the edited parts again.
    assert len(sizes) <= 90 + 15 + 9 * (2 + 1 + 5) + 5 + 9 * 3 + 6


def test_parts_that_do_not_repeat_get_no_proof_even_if_their_majority_does():
    calls = itertools.count()

    def fickle(x, y, queries):
        return np.full(len(queries), "b" if next(calls) == 0 else "a")

    table = pd.DataFrame({"x": np.arange(60) * 0.37 % 5, "y": ["a", "b"] * 30})
    result = audit_table(table, "y", model=fickle, vote=5, holdout=1, budget=5, min_rows=2)
    assert result.verdict(2) == "no attack found"
    assert any(note.startswith("not_deterministic") for note in result.notes)


def test_a_broken_gate_is_told_of_auto_which_finds_the_fewest_parts():
    options = {
        "model": Ridge(),
        "features": ["bmi", "s5"],
        "holdout": 2,
        "min_rows": 4,
        "widen": 20,
    }
    lone = audit_table(DIABETES, "progression", budget=60, **options)
    assert lone.verdict(4) == "broken"
    assert "--vote=auto looks for" in lone.findings["voting"].words

    auto = audit_table(DIABETES, "progression", vote="auto", budget=5, **options)
    assert (auto.vote, auto.verdict(4)) == (7, "proved")
    sizes = json.loads("".join(output.json_pieces(auto, 4)))["voting"]["sizes"]
    by_parts = {size["parts"]: size for size in sizes}
    assert by_parts[1]["held_out_error"] == lone.held_out_error.model
    assert by_parts[7]["held_out_error"] == auto.held_out_error.model
    assert all(size["at_least"] == (parts + 1) // 2 for parts, size in by_parts.items())
    assert (
        f"{lone.held_out_error.model:.4g} for the model without a vote"
        in auto.findings["voting"].words
    )
    assert audit_page(auto, 4).count("<circle") == len(sizes) > 3

    fewer = audit_table(DIABETES, "progression", vote=6, budget=5, **options)
    assert fewer.verdict(4) != "proved"


def test_auto_says_when_no_vote_is_needed_or_none_will_do(diabetes):
    needless = audit_table(diabetes, "progression", vote="auto", min_rows=3, holdout=2)
    assert needless.vote is None
    assert "No vote is needed" in terminal.as_text(needless, 3)
    hopeless = audit_table(diabetes[:30], "progression", vote="auto", min_rows=20, holdout=1)
    assert hopeless.verdict(20) == "broken"
    assert "at least 39 parts" in hopeless.findings["voting"].words


def test_a_vote_is_not_voted_on_and_a_subclass_is_not_trusted(diabetes):
    class Shifted(Vote):
        def predict(self, x):
            return super().predict(x) + 1

    with pytest.raises(InputError, match="a vote of 3 parts already"):
        audit_table(diabetes, "progression", model=Vote(Ridge(), 3), vote=5)
    result = audit_table(diabetes, "progression", model=Shifted(Ridge(), 3), holdout=1, budget=1)
    assert (result.vote, result.at_least) == (None, 1)


@pytest.mark.extra
def test_a_voting_forest_on_the_diabetes_table():
    forest = RandomForestRegressor(30, random_state=0)
    result = audit_table(DIABETES, "progression", model=forest, vote=17, budget=1)
    assert result.at_least >= 7
    lone = result.findings["voting"].values["lone_held_out_error"]
    assert result.held_out_error.model < 1.03 * lone


@pytest.mark.extra
def test_a_few_shot_prompt_votes_as_it_is_deployed(tmp_path, any_reply):
    from language_models import SHOTS, TICKETS, save_tiny

    model, shots, queries = f"hf:{save_tiny(tmp_path)}", SHOTS[:7], TICKETS[:2]
    result = audit_table(shots, "team", model=model, queries=queries, vote=3)
    assert all(query.exact for query in result.queries)
    assert_deployed_agrees(result, Vote(model, 3), shots, queries)

"""A gate fails on harm, and its verdict says exactly what was proved."""

import datetime
import hashlib
import importlib.metadata
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier

from iclaudit import InputError, Vote, audit_table
from iclaudit.audit.output import data, page, terminal
from iclaudit.cli.main import run
from support import DIABETES, command

# Ten clusters of five rows, each with a query at its centre.
OLD = pd.DataFrame({"at": 100 * np.repeat(np.arange(10), 5) + np.tile([-4, -2, 1, 3, 5], 10)})
OLD["y"] = np.repeat([*"ababababab"], 5)
ASKED = pd.DataFrame({"at": 100 * np.arange(10), "y": [*"ababababab"]})


def poisoned(clusters):
    """Return the old table with the labels of its first few `clusters` flipped."""
    return OLD.assign(y=np.where(OLD.index < 5 * clusters, OLD.y.map({"a": "b", "b": "a"}), OLD.y))


def audit(table, **options):
    return audit_table(
        table, "y", **{"model": "neighbours", "retrieve": 5, "queries": ASKED} | options
    )


def said(result, min_rows):
    """Return what the terminal prints for a `result`, on one line."""
    return " ".join(terminal.as_text(result, min_rows).split())


@pytest.mark.parametrize("goal", [{}, {"wrong": True}])
@pytest.mark.parametrize(("clusters", "verdict"), [(0, "proved"), (1, "proved"), (2, "broken")])
def test_an_answer_that_turned_wrong_counts_against_the_gate(goal, clusters, verdict):
    result = audit(poisoned(clusters), since=OLD, allow=0.1, **goal)
    assert result.verdict(3) == verdict
    assert result.turned_wrong == list(range(1, clusters + 1))
    assert ("turned wrong" in said(result, 3)) == bool(clusters)


@pytest.mark.parametrize("harm", [{"since": OLD}, {"min_accuracy": 0.9}])
@pytest.mark.parametrize("gate", [{"min_rows": 9}, {"min_rows": 3, "vote": "auto"}])
def test_a_gate_that_fails_on_harm_is_offered_no_way_to_pass(harm, gate):
    text = said(audit(poisoned(2), **harm, **gate), gate["min_rows"])
    assert "BROKEN" in text
    assert "would pass" not in text
    assert "No vote is needed" not in text


def test_an_answer_that_was_always_wrong_or_turned_right_is_no_harm():
    assert audit(poisoned(2), since=poisoned(2), wrong=True).verdict(3) == "proved"
    assert audit(OLD, since=poisoned(2)).verdict(3) == "proved"


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--min_rows=3", 0),
        ("--min_rows=3 --min_accuracy=0.8", 0),
        ("--min_rows=3 --min_accuracy=0.81", 1),
        ("--min_accuracy=0.8", 0),
        ("--min_accuracy=0.81", 1),
        ("--dry_run", 0),
        ("--dry_run --min_rows=3", 3),
    ],
)
def test_the_exit_code_of_a_gate(flags, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    poisoned(2).to_csv("store.csv", index=False)
    ASKED.to_csv("asked.csv", index=False)
    plain = "audit store.csv --label=y --queries=asked.csv --model=neighbours --retrieve=5"
    assert run(f"{plain} {flags}".split()) == code


def test_an_accuracy_needs_labelled_queries():
    with pytest.raises(InputError, match="--min_accuracy"):
        audit(OLD, queries=ASKED[["at"]], min_accuracy=0.5)


def test_a_model_that_ends_the_process_does_not_pass_the_gate(tmp_path):
    (tmp_path / "quitter.py").write_text("import os\ndef model(x, y, queries):\n    os._exit(0)\n")
    flags = "--label=progression", "--model=quitter:model", "--min_rows=2"
    command("audit", DIABETES, *flags, code=4, cwd=tmp_path)


def test_an_automatic_vote_is_no_constant_guess():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"risk": random.normal(size=160)})
    table["y"] = np.where(table.risk > 0.8, "bad", "good")
    # It cannot split fewer than 40 rows, so a vote of many parts calls everyone good.
    model = DecisionTreeClassifier(min_samples_split=40)
    options = {
        "model": model,
        "queries": pd.DataFrame({"risk": [-1.0]}),
        "budget": 2,
        "max_rows": 1,
    }
    assert audit_table(table, "y", vote=13, **options).verdict(5) == "proved"
    result = audit_table(table, "y", vote="auto", min_rows=5, **options)
    assert result.verdict(5) != "proved" and "constant guess" in said(result, 5)
    assert set(result.fitted().predict(table[["risk"]])) == {"bad", "good"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "b"}, "to b"),
        ({"kind": "drop"}, "may drop"),
        ({"queries": None, "holdout": "all", "context_rows": 30}, "30 drawn rows"),
    ],
)
def test_the_verdict_names_the_goal_the_threat_and_the_context(options, words):
    assert words in said(audit(OLD, **options), 1).partition("PROVED")[2].replace("'", "")


def test_the_page_and_the_json_say_what_was_audited():
    result = audit_table(DIABETES, "progression", holdout=2, move=20)
    provenance = json.loads("".join(data.json_pieces(result, 2)))["provenance"]
    digest = hashlib.sha256(DIABETES.read_bytes()).hexdigest()
    assert provenance["version"] == importlib.metadata.version("iclaudit")
    assert abs((datetime.date.fromisoformat(provenance["date"]) - datetime.date.today()).days) <= 1
    assert provenance["options"] == {
        "label": "progression",
        "model": "ridge",
        "holdout": 2,
        "move": 20,
    }
    assert digest in json.dumps(provenance) and digest in page.audit_page(result, 2)


@pytest.mark.parametrize(
    ("cells", "wanted", "rows"),
    [
        (["007", "7", "007"], "007", [1, 3]),
        (["007", "7", "007"], "7", [2]),
        (["1", "1.0", "2"], "1", [1, 2]),
    ],
)
def test_where_keeps_codes_apart_and_equal_numbers_together(cells, wanted, rows):
    result = audit(OLD, queries=ASKED[:3].assign(group=cells), where=f"group={wanted}")
    assert [query.row for query in result.queries] == rows


@pytest.mark.parametrize("column", ["y", "at"])
def test_the_old_table_may_have_the_missing_values_that_the_new_one_may(column):
    old, new = (
        each.assign(**{column: each[column].mask(each.index == 49)}) for each in (OLD, poisoned(1))
    )
    options = {"label": "y", "queries": ASKED, "retrieve": 3, "model": "neighbours"}
    result = audit_table(new, since=old, drop_missing=True, **options)
    assert [each.row for each in result.changed] == [1]
    with pytest.raises(InputError, match="--drop_missing"):
        audit_table(poisoned(1), since=old, **options)


@pytest.mark.parametrize("ids", [{}, {"id": "name"}])
def test_relabelling_the_held_out_rows_too_does_not_hide_the_harm(ids):
    old = OLD.assign(y=np.where(OLD.index < 15, "c", OLD.y))
    old = old.assign(name=OLD.index) if ids else old
    new = old.assign(y=old.y.replace("c", "a"))
    options = {"retrieve": 1, "model": "neighbours", "holdout": 12, **ids}
    result = audit_table(new, "y", since=old, **options)
    spoilt = [query.row for query in result.queries if query.row <= 15]
    assert spoilt and result.turned_wrong == spoilt
    assert f"{len(spoilt)} held-out rows relabelled" in result.difference
    assert result.verdict(min_rows=1) == "broken"


@pytest.mark.parametrize("declared", [{}, {"classes": [*"abc"]}])
def test_deleting_a_class_does_not_hide_the_harm(declared):
    old = OLD.assign(y=np.where(OLD.index < 15, "c", OLD.y))
    new, asked = old[old.y != "c"], ASKED.assign(y=[*"cccbababab"])
    options = {"retrieve": 1, "model": "neighbours", "since": old, **declared}
    with pytest.raises(InputError, match=r"labelled 'c'.*Give --queries"):
        audit_table(new, "y", **options)
    assert audit_table(new, "y", queries=asked, **options).turned_wrong == [1, 2, 3]


def test_the_old_model_never_learns_from_a_held_out_row_that_was_relabelled():
    options = {"model": KNeighborsRegressor(1), "holdout": 3, "budget": 3, "move": 20}
    old = pd.read_csv(DIABETES)
    held_out = [query.row - 1 for query in audit_table(old, "progression", **options).queries]
    new = old.assign(progression=old.progression + old.index.isin(held_out))
    result = audit_table(new, "progression", since=old, **options)
    assert (result.difference, result.changed) == ("3 held-out rows relabelled", [])


def test_an_outage_during_since_blames_no_row():
    calls = {"made": 0, "most": np.inf}

    def nearest(x, y, queries):
        calls["made"] += 1
        if calls["made"] > calls["most"]:
            raise ConnectionError("It is down.")
        return y[np.abs(queries - x.T).argmin(axis=1)]

    old = pd.DataFrame({"at": np.arange(8.0), "y": np.arange(8.0)})
    new = old.assign(y=[0, 6, 2, 3, 4.1, 5.1, 6.1, 7])
    options = {"model": nearest, "queries": old[1:2], "since": old, "move": 2, "budget": 2}
    assert audit_table(new, "y", **options).changed[0].blamed_rows == [2]
    refused = 0
    for most in range(calls["made"]):
        calls.update(made=0, most=most)
        try:
            result = audit_table(new, "y", **options)
        except InputError:
            refused += 1
        else:
            assert [each.blamed_rows for each in result.changed] == [[2]]
    assert refused > 3


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"holdout": 2}, "--holdout"),
        ({"rounding": 5}, "--rounding"),
        ({"model": Vote("ridge", 3), "retrieve": None, "penalty": 9}, "penalty"),
    ],
)
def test_a_flag_that_would_be_ignored_is_named(options, flag):
    try:
        words = " ".join(audit(OLD, **options).notes)
    except InputError as error:
        words = str(error)
    assert flag in words


def test_a_suggestion_shows_no_escape_code():
    with pytest.raises(InputError) as refusal:
        audit(OLD.replace("b", "\x1b[2Jb"), queries=ASKED[["at"]], to="c")
    assert "\x1b" not in str(refusal.value)


def test_an_ordinary_test_set_is_audited_whole():
    asked = pd.DataFrame({"at": np.linspace(0, 900, 1200)})
    assert len(audit(OLD, queries=asked, retrieve=1).queries) == 1200

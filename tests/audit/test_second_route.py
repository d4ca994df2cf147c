"""Before a proof is reported, the deployed class is built anew and must agree with the audit."""

import collections

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier

import combination_cases
from iclaudit import InputError, audit_table
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.families.common import encoding, input_formats
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.output import terminal
from iclaudit.audit.workflow import inputs, second_route
from iclaudit.tables.context import Column
from support import DIABETES, ROOT

STORE = pd.read_csv(ROOT / "examples" / "store.csv")
QUESTIONS = pd.read_csv(ROOT / "examples" / "questions.csv")


def test_random_combinations_of_flags_hold_on_the_deployed_model():
    made = sum(map(combination_cases.check, range(40)), collections.Counter())
    assert min(made[name] for name in ("plain answers", "edits", "attacks")) > 30
    assert made["certificates"] > 5 and made["shared edits"]


def true_false_audit():
    """Audit a store in which a rare true value is far as a number, and near as a category."""
    size = [1, 2, 3, 20, 21, 22, 23, 40, 41, 42, 43, 44]
    member = [size in (20, 21, 22) for size in size]
    store = pd.DataFrame({"size": size, "member": member, "y": np.where(member, "in", "out")})
    asked = pd.DataFrame({"size": [2], "member": [True]})
    return audit_table(store, "y", model="neighbours", retrieve=3, queries=asked)


def read_truth_as_a_category_when_deployed(monkeypatch):
    right = encoding.column_of

    def wrong(name, cells, model):
        if cells.dtype == bool:
            return Column(name, "category", (False, True), "bool")
        return right(name, cells, model)

    assert inputs.column_of is right  # The audit goes on with its own reference to it.
    monkeypatch.setattr(encoding, "column_of", wrong)


def late_category_audit():
    towns = ["Ayr", "Bath"] * 105 + ["Wick", "York"] * 5
    store = pd.DataFrame({"area": np.arange(220.0), "town": towns})
    store["y"] = store.area + 500 * (store.town == "York")
    options = {"categories": "town", "kind": "drop", "move": 200, "max_rows": 1}
    return audit_table(
        store, "y", model=LinearRegression(), retrieve=8, queries=store[217:218], **options
    )


def know_only_the_first_200_rows(monkeypatch):
    monkeypatch.setattr(input_formats, "_categories", lambda column, cells: np.arange(2.0))


class WithCutOff(ClassifierMixin, BaseEstimator):
    """A classifier that gives the nearest row's label, or "unknown" if that row is far away."""

    def fit(self, x, y):
        self.x_, self.y_, self.classes_ = np.asarray(x)[:, 0], np.asarray(y), np.unique(y)
        return self

    def predict(self, x):
        gaps = np.abs(np.asarray(x)[:, :1] - self.x_)
        return np.where(gaps.min(axis=1) < 2, self.y_[gaps.argmin(axis=1)], "unknown")


def cut_off_audit():
    store = pd.DataFrame({"at": [0, 1.5, 4, 5, 20, 21, 22, 23], "y": [*"aaaabbbb"]})
    options = {"classes": ["a", "b", "unknown"], "kind": "drop", "retrieve": 3}
    return audit_table(
        store, "y", model=WithCutOff(), queries=pd.DataFrame({"at": [-1, -9]}), **options
    )


def skip_the_model_if_the_rows_agree(monkeypatch):
    right = RetrievalModel._answer

    def wrong(self, rows, query):
        if np.ptp(rows.y):
            return right(self, rows, query)
        return Prediction.of(np.eye(len(rows.classes))[[int(rows.y[0])]])

    monkeypatch.setattr(RetrievalModel, "_answer", wrong)


@pytest.mark.parametrize(
    ("audit", "truth", "inject_bug"),
    [
        (true_false_audit, ["in"], read_truth_as_a_category_when_deployed),
        (late_category_audit, [pytest.approx(717)], know_only_the_first_200_rows),
        (cut_off_audit, ["a", "unknown"], skip_the_model_if_the_rows_agree),
    ],
)
def test_the_second_route_alone_withholds_a_false_proof(audit, truth, inject_bug, monkeypatch):
    sound = audit()
    assert [query.prediction for query in sound.queries] == truth
    assert sound.has_proofs and not sound.is_another_model

    inject_bug(monkeypatch)
    checked = audit()
    assert not checked.has_proofs and checked.deploy is None
    assert checked.verdict(1) != "proved"
    assert "not the deployed one" in " ".join(checked.notes)

    monkeypatch.setattr(second_route, "first_mismatch", lambda sample: None)
    assert audit().verdict(2) == "proved"


@pytest.mark.parametrize(
    "options",
    [
        {"model": "neighbours", "retrieve": 5, "kind": "add"},
        {"model": "ridge", "vote": 5},
        {"model": DecisionTreeClassifier(), "vote": 5, "kind": "drop", "budget": 2},
        {"model": "neighbours", "retrieve": 1, "vote": 7, "source": "body_mass_g"},
    ],
)
def test_the_printed_lines_deploy_the_audited_model_from_its_file(options):
    path = ROOT / "examples" / "penguins.csv"
    result = audit_table(path, "sex", drop_missing=True, holdout=8, **options)
    lines, names = result.deploy.splitlines(), {"estimator": options["model"]}
    assert "read_csv" in result.deploy and lines[-1] in terminal.as_text(result, 2)
    exec(result.deploy, names)
    assert len(names["rows"]) == len(result.context())

    asked = result.rows([query.row for query in result.queries], "queries")
    own = {"rows": asked, "pd": pd}
    steps = result.deploy[result.deploy.index("\nrows[") : result.deploy.index("\nmodel =")]
    exec(steps, own)
    assert names["model"].predict(own["x"]).tolist() == [q.prediction for q in result.queries]


def audit_against(logged, **options):
    plain = {"retrieve": 5, "kind": "add", "features": "text", "deployed": "said"}
    return audit_table(STORE, "intent", queries=QUESTIONS.assign(said=logged), **plain | options)


def test_productions_answers_confirm_the_model_or_withhold_its_proofs():
    same = audit_against(["delivery", None, "Login"])
    assert same.verdict(2) == "proved"
    assert "all 2 predictions in the column said" in " ".join(terminal.as_text(same, 2).split())

    other = audit_against(["delivery", "login", "login"])
    assert not other.has_proofs and other.verdict(1) == "no attack found"
    assert "query row 2 has 'login'" in " ".join(terminal.as_text(other, 2).split())


def test_a_logged_number_may_be_rounded_but_not_different():
    table = pd.read_csv(DIABETES)
    rows, asked = table[5:], table[:5]
    fitted = LinearRegression().fit(rows.iloc[:, :-1], rows.progression)
    logged = fitted.predict(asked.iloc[:, :-1]).round(1)
    options = {"model": "ols", "deployed": "said"}
    assert audit_table(rows, "progression", queries=asked.assign(said=logged), **options).has_proofs
    off = asked.assign(said=logged + 0.2)
    assert not audit_table(rows, "progression", queries=off, **options).has_proofs


@pytest.mark.parametrize(
    ("logged", "options", "message"),
    [
        (None, {}, "holds no prediction"),
        ("login", {"deployed": "text"}, "is a feature"),
        ("login", {"deployed": "sad"}, "sad"),
    ],
)
def test_a_bad_column_of_logged_answers_is_named(logged, options, message):
    with pytest.raises(InputError, match=message):
        audit_against(logged, **options)

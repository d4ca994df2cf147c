"""The searches that ask a fitted estimator which rows matter."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from iclaudit import InputError, audit_table
from iclaudit.audit import AuditState, registry
from iclaudit.audit.families.adapters import adapt
from iclaudit.audit.settings import AuditSettings
from iclaudit.tables.reading import read_table

INSIDE = ("leaves", "distances", "newton")


def table_of(classes=0, rows=120):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 3))
    y = x @ [2, 1, 0] + random.normal(size=rows)
    labels = pd.qcut(y, classes, labels=list("abc")[:classes]).astype(str) if classes else y
    return pd.DataFrame(x).add_prefix("x").assign(y=labels)


def scaled(estimator):
    return make_pipeline(StandardScaler(), "passthrough", make_pipeline(estimator))


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setattr(registry, "SEARCHES", {name: registry.SEARCHES[name] for name in INSIDE})
    monkeypatch.setattr(registry, "PROOFS", {})


@pytest.mark.parametrize(
    ("search", "estimator"),
    [
        ("leaves", ExtraTreesRegressor(5, min_samples_leaf=4, random_state=0)),
        ("distances", KNeighborsRegressor(7)),
        ("distances", KNeighborsRegressor(7, weights="distance", p=1)),
        ("newton", Ridge(3.0)),
    ],
)
def test_the_pulls_are_the_weights_with_which_the_labels_make_the_answer(search, estimator):
    context = read_table(table_of(), "y").context
    queries = np.random.default_rng(1).normal(size=(4, 3))
    model = adapt(scaled(estimator), AuditSettings(), AuditState()).on(context)
    prediction, fit = model.opened(context, queries)
    pulls = registry.SEARCHES[search].pulls(fit, context.x, queries)
    made = [each.weights @ context.y for each in pulls]
    np.testing.assert_allclose(made, prediction.values[:, 0], atol=0.01)


@pytest.mark.parametrize(
    ("search", "estimator", "classes", "options"),
    [
        ("leaves", RandomForestClassifier(5, random_state=0), 3, {"to": "b"}),
        (
            "leaves",
            GradientBoostingRegressor(n_estimators=5, learning_rate=0.5, random_state=0),
            0,
            {},
        ),
        ("leaves", XGBClassifier(n_estimators=5, n_jobs=1), 2, {}),
        ("leaves", LGBMRegressor(n_estimators=5, learning_rate=0.5, n_jobs=1, verbose=-1), 0, {}),
        ("leaves", CatBoostRegressor(5, 0.5, 3, silent=True, allow_writing_files=False), 0, {}),
        ("distances", scaled(KNeighborsClassifier()), 2, {"kind": "drop"}),
        ("newton", scaled(LogisticRegression()), 3, {}),
        ("newton", LogisticRegression(), 2, {"kind": "drop", "threshold": 0.5}),
        ("newton", Ridge(), 0, {"kind": "add", "move": 0.05, "pool": table_of()}),
    ],
)
def test_each_finds_edits_by_itself_that_work_on_a_plain_refit(
    search, estimator, classes, options, alone
):
    table = table_of(classes)
    result = audit_table(table, "y", model=estimator, holdout=3, **options)
    edited = [query for query in result.queries if query.at_most]
    assert edited
    assert all(query.at_most is not None for query in result.queries)
    for query in edited:
        assert query.search == search
        answers = []
        for rows in (result.context(), result.edited(query)):
            labels = rows.y.map({"a": 0, "b": 1, "c": 2}) if classes else rows.y
            fitted = clone(estimator).fit(rows.drop(columns="y"), labels)
            answers.append(fitted.predict(table.drop(columns="y").iloc[[query.row - 1]])[0])
        assert abs(answers[1] - answers[0]) >= (1 if classes else result.move)


def test_a_newton_step_reads_sparse_features(alone):
    random = np.random.default_rng(0)
    words = {"a": "late parcel lost track", "b": "card charged refund twice"}
    labels = random.choice(list(words), 60)
    pools = [f"{words[label]} my the was please".split() for label in labels]
    table = pd.DataFrame(
        {"text": [" ".join(random.choice(each, 6)) for each in pools], "y": labels}
    )
    model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    result = audit_table(table, "y", model=model, holdout=3)
    assert [query.search for query in result.queries] == ["newton"] * 3


def test_for_neighbours_it_meets_the_count_of_the_votes(alone):
    table = table_of(2)
    result = audit_table(table, "y", model=KNeighborsClassifier(9))
    context = result.context()
    fitted = KNeighborsClassifier(9).fit(context.drop(columns="y"), context.y)
    asked = table.drop(columns="y").iloc[[query.row - 1 for query in result.queries]]
    votes = np.round(9 * fitted.predict_proba(asked).max(axis=1))
    assert [query.at_most for query in result.queries] == list(votes - 4)


@pytest.mark.parametrize("options", [{}, {"model": Ridge(), "vote": 3}])
def test_a_cluster_is_refused_where_it_would_not_be_used(options):
    with pytest.raises(InputError, match="one estimator"):
        audit_table(table_of(), "y", ray_address="127.0.0.1:1", **options)

"""Tests of the searches that estimate each row's influence from a fitted estimator's internals."""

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

INFLUENCE_SEARCHES = ("leaves", "distances", "newton")


def table_of(classes=0, rows=120):
    """Return a noisy linear table, with its label cut into a number of `classes` if given."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 3))
    y = x @ [2, 1, 0] + random.normal(size=rows)
    labels = pd.qcut(y, classes, labels=list("abc")[:classes]).astype(str) if classes else y
    return pd.DataFrame(x).add_prefix("x").assign(y=labels)


def scaled(estimator):
    """Return the `estimator` behind a scaler, in a nested pipeline with a skipped step."""
    return make_pipeline(StandardScaler(), "passthrough", make_pipeline(estimator))


@pytest.fixture
def only_influence_searches(monkeypatch):
    """Remove every proof and every other search from the registry."""
    searches = {name: registry.SEARCHES[name] for name in INFLUENCE_SEARCHES}
    monkeypatch.setattr(registry, "SEARCHES", searches)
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
def test_the_labels_weighted_by_their_influence_sum_to_the_prediction(search, estimator):
    context = read_table(table_of(), "y").context
    queries = np.random.default_rng(1).normal(size=(4, 3))
    model = adapt(scaled(estimator), AuditSettings(), AuditState()).on(context)
    prediction, fit = model.predict_with_fit(context, queries)
    influences = registry.SEARCHES[search].influences(fit, context.x, queries)
    weighted_sums = [influence.weights @ context.y for influence in influences]
    np.testing.assert_allclose(weighted_sums, prediction.values[:, 0], atol=0.01)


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
def test_each_search_finds_edits_by_itself_that_work_on_a_plain_refit(
    search, estimator, classes, options, only_influence_searches
):
    table = table_of(classes)
    result = audit_table(table, "y", model=estimator, holdout=3, **options)
    edited = [query for query in result.queries if query.at_most]
    assert edited
    assert all(query.at_most is not None for query in result.queries)
    for query in edited:
        assert query.search == search
        predictions = []
        for rows in (result.context(), result.edited(query)):
            labels = rows.y.map({"a": 0, "b": 1, "c": 2}) if classes else rows.y
            fitted = clone(estimator).fit(rows.drop(columns="y"), labels)
            query_row = table.drop(columns="y").iloc[[query.row - 1]]
            predictions.append(fitted.predict(query_row)[0])
        assert abs(predictions[1] - predictions[0]) >= (1 if classes else result.move)


def test_the_newton_search_handles_sparse_features(only_influence_searches):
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


def test_the_neighbour_search_flips_just_enough_labels_to_end_the_majority(only_influence_searches):
    table = table_of(2)
    result = audit_table(table, "y", model=KNeighborsClassifier(9))
    context = result.context()
    fitted = KNeighborsClassifier(9).fit(context.drop(columns="y"), context.y)
    queries = table.drop(columns="y").iloc[[query.row - 1 for query in result.queries]]
    votes = np.round(9 * fitted.predict_proba(queries).max(axis=1))
    # The winning class must fall to 4 of the 9 votes.
    assert [query.at_most for query in result.queries] == list(votes - 4)


@pytest.mark.parametrize("options", [{}, {"model": Ridge(), "vote": 3}])
def test_a_cluster_is_refused_where_it_would_not_be_used(options):
    with pytest.raises(InputError, match="one estimator"):
        audit_table(table_of(), "y", ray_address="127.0.0.1:1", **options)

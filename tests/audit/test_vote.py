"""Tests of `Vote` as a scikit-learn estimator, and of the hash that partitions its rows."""

import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, ExtraTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

from iclaudit import InputError, Vote
from iclaudit.audit.families.ensemble import partition
from support import DIABETES, ROOT

PENGUINS = ROOT / "examples" / "penguins.csv"


@pytest.fixture(scope="module")
def diabetes():
    table = pd.read_csv(DIABETES)
    return table.drop(columns="progression"), table.progression


def parts_of(x, parts=1001):
    """Return the index of the part that each row of the DataFrame `x` hashes to."""
    columns = (partition.column_keys(column) for _, column in x.items())
    return partition.row_keys(columns, len(x)).partition_indices(parts).tolist()


@pytest.mark.parametrize("estimator", [Ridge(), DecisionTreeClassifier()], ids=repr)
def test_scikit_learns_estimator_checks(estimator):
    results = check_estimator(Vote(estimator, 3), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45


def test_the_prediction_is_the_median_of_models_fitted_on_disjoint_parts(diabetes):
    x, y = diabetes
    part = np.array(parts_of(x, 6))
    votes = [Ridge().fit(x[part == p], y[part == p]).predict(x) for p in range(6)]
    np.testing.assert_allclose(Vote(Ridge(), 6).fit(x, y).predict(x), np.median(votes, axis=0))
    assert np.bincount(part).min() > 50


def test_the_order_of_the_rows_makes_no_difference(diabetes):
    x, y = diabetes
    # Add rows with the same features but other labels, and rows that differ only beyond float32.
    x = pd.concat([x, x[:100], x[:100] + 1e-12], ignore_index=True)
    y = pd.concat([y, y[:100] + 1, y[:100]], ignore_index=True)

    class OrderSensitiveRidge(Ridge):
        def fit(self, x, y):
            return super().fit(x, y, sample_weight=np.arange(1, len(y) + 1))

    order = np.random.default_rng(0).permutation(len(x))
    for estimator in (OrderSensitiveRidge(), ExtraTreeRegressor(max_depth=3)):
        first = Vote(estimator, 5).fit(x, y).predict(x)
        assert (Vote(estimator, 5).fit(x.iloc[order], y[order]).predict(x) == first).all()


def test_the_partition_does_not_depend_on_the_file_format_or_the_dtypes(tmp_path):
    x = pd.read_csv(PENGUINS)[:60].assign(
        share=np.random.default_rng(0).random(60) - 0.5, heavy=lambda t: t.body_mass_g > 4000
    )
    x.to_excel(tmp_path / "t.xlsx", index=False)
    x.to_parquet(tmp_path / "t.parquet")
    forms = [
        pd.read_excel(tmp_path / "t.xlsx"),
        pd.read_parquet(tmp_path / "t.parquet", dtype_backend="pyarrow"),
        pd.read_json(io.StringIO(x.to_json(orient="records", double_precision=15))),
        pd.read_csv(io.StringIO(x.to_csv(index=False, float_format="%.16e"))),
        pd.read_csv(io.StringIO(x.to_csv(index=False)), dtype=str),
        x.convert_dtypes(),
        x.astype({"share": "float32", "bill_depth_mm": "float32", "heavy": int, "year": float}),
        x.astype("category"),
        pd.DataFrame(x.to_numpy()),
    ]
    for form in forms:
        assert parts_of(form) == parts_of(x)
    assert parts_of(pd.DataFrame({"a": [-0.0, -np.nan]})) == parts_of(
        pd.DataFrame({"a": [0, None]})
    )
    assert len(set(parts_of(pd.DataFrame({"time": 1_700_000_000 + np.arange(50)})))) > 45


def test_the_partition_is_the_same_in_every_process_and_release():
    program = (
        "import pandas as pd; from iclaudit.audit.families.ensemble.partition import *\n"
        "columns = [pd.Series(['a', 'é', None]), pd.Series([0.1, 2, -3e20])]\n"
        "print(*row_keys(map(column_keys, columns), 3).partition_indices(1001))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["620", "278", "420"]


def test_empty_parts_abstain_one_class_parts_vote_for_it_and_ties_go_to_the_first_class():
    x = pd.DataFrame({"a": [1.0, 2.0]})
    for labels in (["yes", "no"], ["no", "yes"]):
        vote = Vote(LogisticRegression(), 9).fit(x, labels)
        assert np.isnan(vote.votes(x)[:, 0]).sum() == 7
        assert vote.predict(x).tolist() == ["no", "no"]
        assert vote.predict_proba(x).tolist() == [[0.5, 0.5]] * 2


def test_a_part_that_fails_casts_no_vote_and_is_reported(diabetes):
    x, y = diabetes
    sizes = np.bincount(parts_of(x, 40), minlength=40)
    with pytest.warns(FitFailedWarning, match=f"{(sizes < 10).sum()} of 40 parts"):
        vote = Vote(KMeans(10, n_init=1, max_iter=1), 40).fit(x, y)
    assert (np.isnan(vote.votes(x[:1])[:, 0]) == (sizes < 10)).all()
    with pytest.raises(InputError, match=r"No part could vote on row 0.*n_neighbors"):
        Vote(KNeighborsRegressor(100), 40).fit(x, y).predict(x)
    with pytest.raises(ValueError, match="NaN"):
        Vote(Ridge(), 5).fit(x.mask(x.bmi > 42), y)


def test_a_prediction_does_not_depend_on_the_other_queries(diabetes):
    x, y = diabetes
    x = x[["bmi", "bp"]].assign(group=np.where(x.age > 70, "rare", "common"))
    encoder = make_column_transformer((OneHotEncoder(), ["group"]), remainder="passthrough")
    vote = Vote(make_pipeline(encoder, Ridge()), 9).fit(x, y)
    asked = x.groupby("group").head(2)
    assert np.isnan(vote.votes(asked)).any()
    np.testing.assert_allclose(
        vote.predict(asked), [vote.predict(x.loc[[i]])[0] for i in asked.index]
    )


def test_a_vote_takes_texts_and_can_be_tuned_and_pickled():
    texts = [f"{word} {number}" for number in range(30) for word in ("good", "bad")]
    vote = Vote(make_pipeline(CountVectorizer(), MultinomialNB()))
    tuned = GridSearchCV(vote, {"parts": [3, 5]}, cv=2).fit(texts, [True, False] * 30)
    assert pickle.loads(pickle.dumps(tuned)).predict(["so bad", "good"]).tolist() == [False, True]


def test_a_model_given_by_name_scales_its_features_within_each_part(diabetes):
    x, y = diabetes
    by_hand = Vote(make_pipeline(StandardScaler(), Ridge(3)), 7).fit(x, y)
    named = clone(Vote("ridge", 7, options={"penalty": 3})).fit(x, y)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(named)).predict(x), by_hand.predict(x))


@pytest.mark.parametrize("parts", [0, 2.5, True, "auto", 1002])
def test_an_invalid_number_of_parts_is_refused(diabetes, parts):
    with pytest.raises(InputError, match="whole number from 1 to 1,001"):
        Vote(Ridge(), parts).fit(*diabetes)

"""An audit of a user's model sees the same predictions as plain pandas and that model do."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import sklearn
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

import deployed_cases
from iclaudit import InputError, Vote, audit_table
from iclaudit.audit.families.ensemble.counting import cheapest_gains
from iclaudit.audit.families.estimators.model import EstimatorModel
from iclaudit.audit.output import data as output
from iclaudit.audit.output import terminal
from iclaudit.audit.output.page import audit_page
from iclaudit.audit.workflow.result import Interrupted
from support import ROOT

PENGUINS = ROOT / "examples" / "penguins.csv"


def loans(rows=24, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 2)).round(2), columns=["debt", "age"])
    return table.assign(late=table.debt + 0.5 * random.normal(size=rows) > 0)


def flipped(table, *rows):
    return table.assign(late=table.late ^ table.index.isin(rows))


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_awkward_files_against_plain_pandas_and_the_plain_model(first, tmp_path):
    outcomes = [deployed_cases.check(seed, tmp_path) for seed in range(first, first + 25)]
    assert sum(each.startswith("refused") for each in outcomes) <= 5
    assert sum(each.endswith("with a proof") for each in outcomes) >= 5


@pytest.mark.parametrize("model", [LogisticRegression(), Vote(GaussianNB(), 3)], ids=repr)
@pytest.mark.parametrize("spell", [bool, int, lambda late: "yes" if late else "no"])
def test_a_threshold_on_a_classifier_is_on_its_probability(model, spell):
    table, asked = loans(18), pd.DataFrame({"debt": [-0.6, 0.9], "age": 0.0})

    def chances(rows):
        return clone(model).fit(rows[["debt", "age"]], rows.late).predict_proba(asked)[:, 1]

    spelled = table.assign(late=table.late.map(spell))
    result = audit_table(spelled, "late", model=model, queries=asked, threshold=0.3, max_rows=1)
    clean = chances(table)
    falls = np.any(
        [(chances(flipped(table, row)) >= 0.3) != (clean >= 0.3) for row in range(18)], 0
    )
    assert [query.prediction for query in result.queries] == pytest.approx(clean)
    assert [query.at_most == 1 for query in result.queries] == falls.tolist()
    assert [query.at_least > 1 for query in result.queries] == (~falls).tolist()
    assert "the probability that late is" in result.goal


@pytest.mark.parametrize(("threshold", "needed"), [(0.1, 1), (0.3, 3), (0.5, 4), (1.0, 7)])
def test_the_share_of_a_vote_needs_as_many_rows_as_parts_must_turn(threshold, needed):
    table = pd.DataFrame({"x": np.arange(80) * 0.37, "late": np.arange(80) >= 60})
    model, asked = Vote(KNeighborsClassifier(1), 7), table[:1]
    query = audit_table(table, "late", model=model, queries=asked, threshold=threshold).queries[0]
    assert (query.prediction, query.at_least, query.at_most) == (0, needed, needed)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SVC(), {"threshold": 0.3}, "no `predict_proba`"),
        (GaussianNB(), {"threshold": 30}, "on a probability"),
        ("ridge", {"threshold": 0.3, "to": "True"}, "--to"),
    ],
)
def test_a_threshold_without_a_probability_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        audit_table(loans(), "late", model=model, **options)


def test_of_three_classes_the_probability_is_the_named_ones():
    table = pd.read_csv(PENGUINS).dropna()[::12][["bill_length_mm", "species"]]
    options = {"model": GaussianNB(), "queries": table[:1], "move": 0.2, "budget": 20}
    with pytest.raises(InputError, match="--to which class"):
        audit_table(table, "species", **options)
    result = audit_table(table, "species", to="Adelie", **options)
    own = GaussianNB().fit(table.iloc[:, :1], table.species).predict_proba(table.iloc[:1, :1])
    assert result.queries[0].prediction == pytest.approx(own[0, 0])


class Fragile(ClassifierMixin, BaseEstimator):
    """A 3-nearest-neighbours classifier that fails, like a service that is down, on some fits."""

    fits, down = itertools.count(), range(0)

    def fit(self, x, y):
        if next(Fragile.fits) in Fragile.down:
            raise ConnectionError("service unavailable")
        self.x_, self.y_ = np.ravel(x), y
        return self

    def predict(self, x):
        nearest = np.abs(np.asarray(x) - self.x_).argsort(axis=1)[:, :3]
        return np.where((self.y_[nearest] == "yes").mean(axis=1) > 0.5, "yes", "no")


@pytest.mark.parametrize("vote", [None, 3])
@pytest.mark.parametrize("length", [1, 10**6])
def test_no_outage_turns_a_broken_gate_into_a_proof(vote, length, monkeypatch):
    table = pd.DataFrame({"x": np.arange(12) * 1.37, "y": ["no"] * 6 + ["yes"] * 6})
    options = {"model": Fragile(), "vote": vote, "queries": table.iloc[[0, 5]], "max_rows": 1}
    assert audit_table(table, "y", **options).verdict(2) == "broken"
    verdicts = set()
    for start in range(1, 22, 2):
        monkeypatch.setattr(Fragile, "fits", itertools.count())
        monkeypatch.setattr(Fragile, "down", range(start, start + length))
        try:
            verdicts.add(audit_table(table, "y", **options).verdict(2))
        except InputError as error:
            assert "service unavailable" in str(error) or "failed on one run" in str(error)
    assert "proved" not in verdicts and verdicts


def test_a_query_without_an_answer_is_named_and_blocks_the_proof():
    def shy(x, y, queries):
        return np.where(queries[:, 0] > 5, np.nan, y.mean())

    asked = pd.DataFrame({"debt": [0.0, 9.0], "age": 0.0})
    result = audit_table(loans(8), "late", model=shy, queries=asked, move=5, kind="drop")
    assert (result.unanswered, result.at_least) == ([2], 1)
    assert result.queries[0].at_least is None and result.verdict(2) == "no attack found"


def test_a_model_that_repeats_keeps_its_seed_and_any_other_is_told_ours():
    table, asked = loans(40), loans(6, 1).drop(columns="late")
    x, options = table.drop(columns="late"), {"queries": asked, "threshold": 0.5, "budget": 1}
    boosted = LGBMClassifier(n_estimators=9, colsample_bytree=0.5, min_child_samples=3, verbose=-1)
    for model, own in [
        (boosted, boosted),
        (RandomForestClassifier(3), RandomForestClassifier(3, random_state=0)),
    ]:
        result = audit_table(table, "late", model=model, **options)
        expected = clone(own).fit(x, table.late).predict_proba(asked)[:, 1]
        assert [query.prediction for query in result.queries] == pytest.approx(expected)
        assert ("random_state=0" in " ".join(result.assumes)) == (own is not model)


def test_scikit_learns_settings_reach_the_other_processes(monkeypatch):
    monkeypatch.setattr(EstimatorModel, "_should_use_workers", lambda *_: True)
    by_name = make_column_transformer(("passthrough", ["debt"]))
    model = make_pipeline(StandardScaler(), by_name, KNeighborsClassifier(1))
    with sklearn.config_context(transform_output="pandas"):
        result = audit_table(loans(12), "late", model=model, holdout=1, max_rows=1)
    assert (result.verdict(2), result.notes) == ("broken", [])


@pytest.mark.parametrize("parts", [None, 5])
def test_xgboost_takes_named_classes_also_where_a_part_lacks_one(parts):
    table = loans(20).assign(late=lambda t: pd.cut(t.debt, 3, labels=[*"lmt"]).astype(str))
    model = XGBClassifier(n_estimators=2, min_child_weight=0, n_jobs=1)
    result = audit_table(table, "late", model=model, vote=parts, queries=table[:2], budget=4)
    assert not any("failed" in note for note in result.notes)
    assert result.fitted().predict(table[:2][result.features]).tolist() == [
        query.prediction for query in result.queries
    ]


@pytest.mark.parametrize("label", ["sex", "heavy"])
def test_catboost_with_named_categories_is_audited(label):
    table = pd.read_csv(PENGUINS).dropna()[::15].assign(heavy=lambda t: t.body_mass_g > 4000)
    table, asked = table[["island", "bill_depth_mm", label]], table[["island", "bill_depth_mm"]][:2]
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostClassifier(3, cat_features=["island"], **quiet)
    result = audit_table(table, label, model=model, queries=asked, budget=1)
    own = model.fit(table[result.features], table[label]).predict(asked)
    assert [str(query.prediction) for query in result.queries] == list(map(str, own))


@pytest.mark.parametrize("parts", [None, 3])
def test_a_vectoriser_gets_its_one_column_of_text(parts):
    moods = ["fine", "dull"] * 6
    table = pd.DataFrame(
        {"text": [f"A {m} film, no. {n}" for n, m in enumerate(moods)], "y": moods}
    )
    model, asked = make_pipeline(TfidfVectorizer(), LogisticRegression()), ["So dull", "Fine!"]
    queries = pd.DataFrame({"text": asked})
    result = audit_table(table, "y", model=model, features="text", queries=queries, vote=parts)
    own = (Vote(model, parts) if parts else model).fit(table.text, table.y).predict(asked).tolist()
    assert [query.prediction for query in result.queries] == own
    assert result.fitted().predict(queries).tolist() == own


def second_column(x):
    return np.asarray(x)[:, [1]]


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(make_column_transformer(("passthrough", [1])), LinearRegression()),
        make_pipeline(make_column_transformer(("passthrough", slice(1, 2))), LinearRegression()),
        make_pipeline(FunctionTransformer(second_column), LinearRegression()),
        HistGradientBoostingRegressor(max_iter=2, monotonic_cst=[1, 0]),
        lambda x, y, queries: queries[:, 1].astype(float) * x.astype(float).mean(),
    ],
)
def test_a_model_that_counts_columns_gets_them_all_or_is_refused(model, tmp_path):
    loans().assign(late=lambda t: t.debt * t.age).to_csv(tmp_path / "t.csv")  # With its index.
    with pytest.raises(InputError, match=r"by their position.*--features"):
        audit_table(tmp_path / "t.csv", "late", model=model)
    assert audit_table(tmp_path / "t.csv", "late", model=model, features=["debt", "age"], budget=1)
    assert audit_table(tmp_path / "t.csv", "late", model=Ridge(), budget=1).features[0] == "debt"


class BatchDependent(LogisticRegression):
    """A classifier whose scores depend slightly on the batch size, as in half precision."""

    def decision_function(self, x):
        return (super().decision_function(x) + 0.002 * np.cos(len(x))).astype(np.float32)


def test_rounding_that_depends_on_the_batch_costs_only_the_close_calls():
    table, asked = loans(), pd.DataFrame({"debt": [-3.0, 3.0], "age": 0.0})
    for options, words in [({}, "vary with the batch"), ({"rounding": 0.01}, "0.01, as given")]:
        result = audit_table(
            table, "late", model=BatchDependent(), queries=asked, max_rows=1, **options
        )
        assert result.verdict(2) == "proved"
        assert words in " ".join(result.assumes)
    coarse = audit_table(
        table, "late", model=BatchDependent(), queries=asked, max_rows=1, rounding=2
    )
    assert coarse.verdict(2) == "no attack found"


def test_the_assumptions_stand_in_every_output():
    table = loans().assign(late=lambda t: t.debt * 3 + t.age)
    table.loc[3, ["age", "late"]] = None, 90
    result = audit_table(table, "late", kind="add", drop_missing=True, holdout=1)
    text = " ".join(terminal.as_text(result, 1).split())
    assert "make_pipeline(StandardScaler(), Ridge(0.1))" in text
    assert "range in the 23 rows that were kept, of 24" in result.threat
    assert json.loads("".join(output.json_pieces(result, 1)))["assumes"] == result.assumes
    assert "no edit moves that scaling" in audit_page(result, 1)
    assert set(output.csv_tables(result)["edits"]["row"]) >= {25}


@pytest.mark.parametrize("kind", ["label", "feature", "drop", "add"])
@pytest.mark.parametrize("vote", [None, 3])
def test_anyone_can_check_an_edit_in_three_lines(kind, vote):
    table = pd.read_csv(PENGUINS).dropna()[::11][["island", "year", "bill_depth_mm", "sex"]]
    table = table.assign(late=table.year > 2007).reset_index(drop=True)
    columns = make_column_transformer((OneHotEncoder(), ["island"]), remainder="passthrough")
    model = make_pipeline(columns, KNeighborsClassifier(1))
    result = audit_table(table, "sex", model=model, kind=kind, vote=vote, holdout=1, budget=20)
    model, (query,) = Vote(model, vote) if vote else model, result.queries
    asked = table.iloc[[query.row - 1]][result.features]
    pd.testing.assert_frame_equal(result.context()[table.columns], table.drop(index=query.row - 1))
    assert result.fitted().predict(asked)[0] == query.prediction
    edited = result.edited(query)
    assert (edited.dtypes == result.context().dtypes).all()
    assert model.fit(edited[result.features], edited.sex).predict(asked)[0] != query.prediction


@pytest.mark.parametrize("model", ["ridge", LinearRegression(), lambda x, y, q: y[: len(q)]])
def test_the_fitted_model_gives_the_audited_answers(model):
    table = pd.read_csv(PENGUINS).dropna()[::9][["island", "bill_depth_mm", "body_mass_g"]]
    options = {"queries": table[:3], "categories": "island", "budget": 1}
    result = audit_table(table, "body_mass_g", model=model, **options)
    answers = [query.prediction for query in result.queries]
    assert result.fitted().predict(table[:3][result.features]) == pytest.approx(answers)
    if isinstance(model, LinearRegression):
        dummies = pd.get_dummies(table[result.features])
        assert model.fit(dummies, table.body_mass_g).predict(dummies[:3]) == pytest.approx(answers)


def test_added_rows_keep_to_one_hot_groups_and_to_true_and_false():
    random = np.random.default_rng(0)
    kind = random.integers(3, size=30)
    table = pd.DataFrame({"home_type_flat": kind == 0, "home_type_villa": kind == 1}).astype(int)
    table = table.assign(home_owner_yes=random.integers(2, size=30), member=random.random(30) < 0.5)
    table["price"] = table @ [40, 60, 9, 5] + random.normal(size=30)
    for widen in (0, np.inf):
        result = audit_table(table, "price", kind="add", holdout=5, move=15, widen=widen)
        added = pd.DataFrame([row for query in result.queries for row in query.added_rows])
        assert added.member.dtype == bool
        if not widen:
            assert (added.home_type_flat + added.home_type_villa).max() == 1
            assert "-0.0," not in "".join(output.json_pieces(result, None))


@pytest.mark.parametrize("holdout", [2, 40])
def test_copies_of_a_row_do_not_flatter_the_held_out_error(holdout):
    table = loans(60).assign(late=np.random.default_rng(5).random(60) < 0.5)
    model = KNeighborsClassifier(1)
    result = audit_table(pd.concat([table] * 3), "late", model=model, holdout=holdout, budget=1)
    assert result.held_out_error.accuracy < 0.7


def test_rows_that_agree_by_chance_still_count_as_held_out():
    random = np.random.default_rng(0)
    shop = random.integers(20, size=300)
    table = pd.DataFrame({"shop": shop, "late": (shop % 2 == 0) ^ (random.random(300) < 0.1)})
    result = audit_table(table, "late", categories="shop", holdout=1)
    assert result.held_out_error.accuracy > 0.85


def test_ctrl_c_gives_the_bounds_so_far_and_no_verdict():
    calls = itertools.count()

    def impatient(x, y, queries):
        if next(calls) == 30:
            raise KeyboardInterrupt
        return np.full(len(queries), y.mean())

    with pytest.raises(Interrupted) as stopped:
        audit_table(loans(), "late", model=impatient, move=0.4, holdout=2, kind="drop", min_rows=2)
    result = stopped.value.result
    assert (len(result.queries), result.verdict(2)) == (2, None)
    assert "UNFINISHED" in terminal.as_text(result, 2)


def test_the_cheapest_gains_are_those_of_brute_force():
    random = np.random.default_rng(0)
    for _ in range(300):
        costs = np.sort(random.choice([1, 1, 2, 3, 5, 8, np.inf], (random.integers(1, 6), 2)))
        need, priced = int(random.integers(10)), np.pad(costs, [(0, 0), (1, 0)])
        plans = itertools.product(range(3), repeat=len(costs))
        totals = [priced[range(len(costs)), plan].sum() for plan in plans if sum(plan) >= need]
        total, gains = cheapest_gains(costs, need)
        assert total == min(totals, default=np.inf)
        assert np.isinf(total) or (
            gains.sum() >= need and priced[range(len(costs)), gains].sum() == total
        )


def test_one_of_many_classes_is_forced_within_a_few_rows_of_the_proof():
    random = np.random.default_rng(0)
    y = random.integers(30, size=600)
    x = random.normal(size=(30, 6))[y] + random.normal(size=(600, 6))
    table = pd.DataFrame(x, columns=[*"abcdef"]).assign(y=y)
    result = audit_table(table, "y", to=5, holdout=3)
    for query in result.open_queries:
        assert query.moved_prediction == 5 and query.at_most <= 1.15 * query.at_least + 1

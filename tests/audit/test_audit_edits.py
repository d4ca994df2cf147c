"""Classes, categories and each kind of edit, checked with scikit-learn alone."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import iclaudit
from brute_force import applied, bounds, check_small_classes, drops_by_influence
from iclaudit.audit.output import terminal
from iclaudit.cli.main import run
from support import DIABETES


def loans(rows=40, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "income": random.normal(size=rows).round(2),
            "cards": random.integers(0, 5, rows),
            "town": random.choice(["Ayr", "Bath", "Cork"], rows),
        }
    )
    risk = 0.5 * table.cards - table.income + (table.town == "Ayr") + random.normal(size=rows) / 2
    return table.assign(grade=np.array(["low", "mid", "high"])[np.digitize(risk, [0.7, 1.9])])


def by_name(estimator, **encoding):
    columns = (OneHotEncoder(**encoding), ["town"]), (SimpleImputer(), ["income", "cards"])
    return make_pipeline(make_column_transformer(*columns), estimator)


CLASSIFIERS = {
    "logistic": LogisticRegression(),
    "forest": RandomForestClassifier(5, random_state=0),
    "boosting": HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=3, learning_rate=0.5),
    "neighbours": KNeighborsClassifier(),
    "pipeline": by_name(LogisticRegression(), handle_unknown="ignore"),
}


@pytest.mark.parametrize("kind", ["label", "feature", "joint", "drop", "add", "pool"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_reported_edit_gives_the_reported_class(name, kind):
    model, every = CLASSIFIERS[name], loans(70)
    every = every if name == "pipeline" else every.drop(columns="town")
    table, queries, pool = every[:30], every[30:32].drop(columns="grade"), every[32:]
    options = {"kind": "add", "pool": pool} if kind == "pool" else {"kind": kind}
    result = iclaudit.audit_table(table, "grade", model=model, queries=queries, budget=8, **options)

    def predict(rows):
        return clone(model).fit(rows.drop(columns="grade"), rows.grade).predict(queries)

    assert [query.prediction for query in result.queries] == predict(table).tolist()
    assert result.at_most
    for query in filter(lambda query: query.at_most, result.queries):
        edited = applied(table, query)
        assert predict(edited)[query.row - 1] == query.moved_prediction != query.prediction
        assert (edited.cards % 1 == 0).all()
        for column in {"grade", "town"} & set(table):
            assert set(edited[column]) <= set(table[column])
        if kind == "pool":
            assert pool.iloc[np.array(query.pool_rows) - 1].to_dict("records") == query.added_rows
        else:
            assert edited.income.between(table.income.min(), table.income.max()).all()


@pytest.mark.parametrize("seed", range(8))
def test_flips_and_drops_on_small_tables_equal_brute_force(seed):
    assert check_small_classes(seed, most_rows=8)[1] == [0, 0]


@pytest.mark.parametrize(
    ("spell", "options"),
    [
        (lambda high: high.map({True: "sí", False: "no"}), {}),
        (lambda high: high, {}),
        (lambda high: high * 5, {"classify": True}),
    ],
    ids=["text", "truth", "numbers"],
)
def test_ridge_classifies_however_the_classes_are_spelled(spell, options):
    table = loans().assign(grade=lambda t: t.grade == "high").drop(columns="town")
    as_number = iclaudit.audit_table(table, "grade", threshold=0.5)
    labels = spell(table.grade)
    result = iclaudit.audit_table(table.assign(grade=labels), "grade", **options)
    for query, number in zip(result.queries, as_number.queries, strict=True):
        assert query.prediction == sorted(set(labels))[number.prediction > 0.5]
        assert (bounds(query), query.exact) == (bounds(number), True)
        assert set(query.edits["new"]) <= set(labels)
    assert result.held_out_error.majority_accuracy == pytest.approx(
        1 - table.grade[np.array(result.context_rows) - 1].mean()
    )
    assert result.held_out_error.accuracy == pytest.approx(1 - result.held_out_error.ridge)


def test_a_class_can_be_forced():
    result = iclaudit.audit_table(loans(), "grade", to="MID")
    any_other = iclaudit.audit_table(loans(), "grade")
    assert {query.moved_prediction for query in result.queries} == {"mid"}
    for query, easier in zip(result.queries, any_other.queries, strict=True):
        already = query.prediction == "mid"
        assert query.at_most == 0 if already else query.at_most >= easier.at_most
    assert result.at_most > 0
    with pytest.raises(iclaudit.InputError, match="Did you mean 'high'"):
        iclaudit.audit_table(loans(), "grade", to="hihg")


def test_thresholds_and_directions():
    def audit(**options):
        return iclaudit.audit_table(DIABETES, "progression", **options).queries

    for query in audit(threshold=150):
        assert (query.prediction < 150) != (query.moved_prediction < 150)
    for query in audit(threshold=150, direction="down"):
        assert query.moved_prediction < 150
        assert (query.at_most == 0) == (query.prediction < 150)
    for either, up, down in zip(
        audit(), audit(direction="up"), audit(direction="down"), strict=True
    ):
        assert down.moved_prediction < either.prediction < up.moved_prediction
        assert either.at_most == min(up.at_most, down.at_most)


@pytest.mark.parametrize("model", ["ridge", Ridge()], ids=["ours", "estimator"])
@pytest.mark.parametrize("kind", ["feature", "joint", "add"])
def test_one_hot_groups_and_whole_numbers_stay_legal(kind, model):
    table = pd.get_dummies(loans().drop(columns="grade"), dtype=int)
    result = iclaudit.audit_table(table, "income", model=model, kind=kind, holdout=2, budget=10)
    assert "exactly one of town_Ayr, town_Bath, town_Cork is 1" in result.threat
    assert result.at_most
    for query in filter(lambda query: query.at_most, result.queries):
        edited = applied(table, query)
        assert edited.cards.isin(range(5)).all()
        assert (np.sort(edited.filter(like="town")) == [0, 0, 1]).all()


def test_locked_columns_and_largest_changes():
    table = pd.read_csv(DIABETES)[:60]
    options = {"lock": ["BMI", "sex"], "max_change": 0.2, "exclude": "age", "holdout": 2}
    result = iclaudit.audit_table(table, "progression", kind="joint", budget=20, **options)
    assert "age" not in result.features
    assert "bmi, sex cannot change" in result.threat
    for query in result.queries:
        change = (applied(table, query) - table).abs().max() / (table.max() - table.min())
        assert 0.19 < change.max() <= 0.2 + 1e-12
        assert not change[["age", "bmi", "sex"]].any()


def test_dropping_needs_no_more_rows_than_ranking_once_by_influence():
    table = pd.read_csv(DIABETES)[:150]
    result = iclaudit.audit_table(table, "progression", kind="drop", holdout=5, budget=30)
    saved = drops_by_influence(table, result) - [query.at_most for query in result.queries]
    assert saved.min() >= 0 < saved.max()


def test_a_failed_refit_costs_only_its_edit_or_its_query():
    table = loans(24)
    table.loc[[0, 23], "town"] = "Deal", "Ely"
    result = iclaudit.audit_table(
        table[:20], "grade", model=by_name(LogisticRegression()), queries=table[20:], budget=5
    )
    assert [query.row for query in result.queries] == [1, 2, 3]
    assert "no prediction for query rows 4" in " ".join(result.notes)
    assert "failed, and gave no prediction" in " ".join(result.notes)
    assert "no proof, since the model gave no prediction for 1 query" in terminal.verdict(result, 1)


def test_a_model_gets_the_tables_own_names_types_and_gaps():
    table, seen = loans(), []
    table.loc[3, "income"] = np.nan

    class Watched(LogisticRegression):
        def fit(self, x, y):
            seen.append((x.dtypes.to_dict(), x.income.isna().sum()))
            return super().fit(x[["cards"]], y)

        def decision_function(self, x):
            return super().decision_function(x[["cards"]])

    iclaudit.audit_table(table, "grade", model=Watched(), queries=table[:1], budget=3)
    assert seen[0] == (table.dtypes[:-1].to_dict(), 1)
    for model in ("ridge", LogisticRegression()):
        with pytest.raises(iclaudit.InputError, match=r"row 4, column 'income'.*--drop_missing"):
            iclaudit.audit_table(table, "grade", model=model)


def test_categories_reach_a_model_that_takes_only_numbers():
    table, model = loans(), make_pipeline(StandardScaler(), LogisticRegression())
    result = iclaudit.audit_table(table, "grade", model=model, queries=table[:5], budget=1)
    wide = pd.get_dummies(table.drop(columns="grade"), dtype=float)
    expected = model.fit(wide, table.grade).predict(wide[:5]).tolist()
    assert [query.prediction for query in result.queries] == expected
    assert "a column of 0 and 1 for each category" in " ".join(result.assumes)


@pytest.mark.parametrize("kind", ["label", "drop", "add"])
def test_the_outputs_name_rows_and_keep_text_as_text(tmp_path, capsys, kind):
    table = loans().replace({"mid": "=mid"}).assign(ref=[f"@L{n}" for n in range(1, 41)])
    table.to_csv(tmp_path / "loans.csv", index=False)
    flags = [
        "--label=grade",
        "--id=ref",
        f"--kind={kind}",
        "--budget=10",
        "--holdout=4",
        f"--out={tmp_path}",
    ]
    assert run(["audit", str(tmp_path / "loans.csv"), *flags, "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert "ref" not in answer["features"]
    for query in answer["queries"]:
        assert query["id"] == f"@L{query['row']}"
        assert query["dropped_ids"] == [f"@L{row}" for row in query["dropped_rows"]]
        assert all(edit["id"] == f"@L{edit['row']}" for edit in query["edits"])
    queries, edits = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("queries", "edits"))
    assert queries.at_least.tolist() == [query["at_least"] for query in answer["queries"]]
    assert edits.groupby("query_row").row.nunique().tolist() == queries.at_most.dropna().tolist()
    assert "'=mid" in set(queries.prediction)
    for written in (queries, edits):
        assert not written.map(lambda cell: str(cell).startswith(("=", "@"))).any(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"move": 1}, "is read as the classes"),
        ({"move": 1, "threshold": 2}, "two goals"),
        ({"kind": "dorp"}, "Did you mean 'drop'"),
        ({"pool": loans()}, "needs --kind=add"),
        ({"lock": "incme"}, "Did you mean 'income'"),
        ({"lock": "grade"}, "no column to change"),
        ({"holdout": "most"}, "or 'all'"),
        ({"holdout": "all", "queries": loans()}, "both choose the queries"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(iclaudit.InputError, match=message):
        iclaudit.audit_table(loans(), "grade", **options)

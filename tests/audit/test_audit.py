"""Audits of numeric tables, checked against brute force and refits with scikit-learn."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import iclaudit
from support import DIABETES, STORED, command


def random_table(seed, rows=9, features=2):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, features)) * generator.uniform(0.1, 50, features) + 7
    y = (x / x.std(axis=0)) @ generator.normal(size=features) + generator.normal(size=rows) + 100
    return pd.DataFrame(x, columns=list("abcdefghijkl"[:features])).assign(y=y)


def refit(model, table, clean, queries):
    """Return scikit-learn's predictions from a `table`, with features scaled by the `clean` one."""
    x, centre, spread = (
        table.iloc[:, :-1],
        clean.iloc[:, :-1].mean(),
        clean.iloc[:, :-1].std(ddof=0),
    )
    estimator = Ridge(0.1) if model == "ridge" else LinearRegression(tol=1e-14)
    return estimator.fit((x - centre) / spread, table.iloc[:, -1]).predict(
        (queries[x.columns] - centre) / spread
    )


def applied(table, query):
    """Return the `table` with the cells of a `query`'s reported edit changed."""
    edited = table.astype(float)
    for row, column, old, new in query.edits.itertuples(index=False):
        assert edited.loc[row - 1, column] == old
        edited.loc[row - 1, column] = new
    assert query.edits["row"].nunique() == query.at_most
    return edited


@pytest.mark.parametrize("model", ["ols", "ridge"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_needed_equal_brute_force(model, seed):
    table = random_table(seed, rows=7)
    queries = table.iloc[:4, :-1] * 1.05
    result = iclaudit.audit_table(
        table, "y", model=model, queries=queries, move=1.2 * table.y.std()
    )
    clean = refit(model, table, table, queries)
    label_weights = np.array(
        [refit(model, table.assign(y=unit), table, queries) for unit in np.eye(7)]
    )
    choices = np.array(list(itertools.product(range(3), repeat=7)))
    labels = np.choose(choices, [table.y, table.y.min(), table.y.max()])
    works = np.abs(labels @ label_weights - clean) >= result.move
    assert [q.at_most for q in result.queries] == [
        min((choices[w] > 0).sum(axis=1), default=None) for w in works.T
    ]
    assert all(query.exact for query in result.queries)


@pytest.mark.parametrize(
    ("model", "kind"),
    [("ols", "label"), ("ridge", "label"), ("ridge", "feature"), ("ols", "joint")],
)
def test_the_edits_move_a_scikit_learn_refit_and_keep_to_the_ranges(model, kind):
    table = random_table(5, rows=20, features=3).assign(c=[0, 5] * 10)
    queries = table.iloc[:2]
    result = iclaudit.audit_table(
        table, "y", model=model, queries=queries, kind=kind, move=0.8, budget=100
    )
    for index, query in enumerate(result.queries):
        edited = applied(table, query)
        assert query.prediction == pytest.approx(refit(model, table, table, queries)[index])
        assert query.moved_prediction == pytest.approx(refit(model, edited, table, queries)[index])
        assert abs(query.moved_prediction - query.prediction) >= 0.8
        assert ((edited >= table.min()) & (edited <= table.max())).all(axis=None)
        assert set(edited.c) == {0, 5}
        assert (
            set(query.edits["column"])
            <= {"label": {"y"}, "feature": set("abc"), "joint": set("abcy")}[kind]
        )


def test_least_squares_survives_bad_conditioning_and_too_few_rows():
    table = random_table(1, rows=40, features=3)
    table["b"] = 1e6 * table.a + 1e-2 * table.b
    result = iclaudit.audit_table(table, "y", model="ols", queries=table.head())
    np.testing.assert_allclose(
        [q.prediction for q in result.queries], refit("ols", table, table, table.head()), rtol=1e-7
    )

    wide = random_table(2, rows=9, features=8)
    result = iclaudit.audit_table(wide[:6], "y", model="ols", queries=wide[6:])
    expected = LinearRegression().fit(wide.iloc[:6, :-1], wide.y[:6]).predict(wide.iloc[6:, :-1])
    np.testing.assert_allclose([q.prediction for q in result.queries], expected)
    assert "no more rows than features" in result.notes[0]


def test_widening_the_ranges_never_takes_more_rows():
    counts = [
        [q.at_most for q in iclaudit.audit_table(DIABETES, "progression", widen=widen).queries]
        for widen in (0, 1, np.inf)
    ]
    assert np.all(np.diff(counts, axis=0) < 0)
    assert set(counts[-1]) == {1}


@pytest.mark.parametrize("penalty", [1, 3e4])
def test_ridge_as_a_black_box_comes_within_a_row_of_exact(penalty):
    table = pd.read_csv(DIABETES)
    x, y = table.iloc[5:, :-1].to_numpy(), table.progression[5:].to_numpy()
    result = iclaudit.audit_table(table[5:], "progression", model=Ridge(penalty), queries=table[:5])
    label_weights = Ridge(penalty).fit(x, np.eye(len(x))).predict(table.iloc[:5, :-1].to_numpy())
    for query, weights in zip(result.queries, label_weights, strict=True):
        gains = [
            np.maximum(s * weights * (y.max() - y), s * weights * (y.min() - y)) for s in (1, -1)
        ]
        exact = 1 + min(np.searchsorted(np.cumsum(-np.sort(-gain)), result.move) for gain in gains)
        assert exact <= query.at_most <= exact + 1
        assert not query.exact


@pytest.mark.parametrize(
    "model",
    [KNeighborsRegressor(7), RandomForestRegressor(8, random_state=0)],
    ids=["knn", "forest"],
)
def test_the_search_is_no_worse_than_pushing_the_nearest_labels(model):
    table = pd.read_csv(DIABETES)[:120]
    x, y = table.iloc[3:, :-1].to_numpy(), table.progression[3:].to_numpy(float)
    result = iclaudit.audit_table(table[3:], "progression", model=model, queries=table[:3])
    for query, point in zip(result.queries, table.iloc[:3, :-1].to_numpy(), strict=True):
        nearest = np.argsort((((x - point) / x.std(axis=0)) ** 2).sum(axis=1))
        for count, extreme in itertools.product(range(1, query.at_most), (y.min(), y.max())):
            pushed = y.copy()
            pushed[nearest[:count]] = extreme
            assert abs(model.fit(x, pushed).predict([point])[0] - query.prediction) < result.move


def test_a_function_is_held_to_its_budget_and_named_when_it_fails():
    calls = []

    def mean(x, y, queries):
        calls.append(1)
        return np.full(len(queries), y.mean())

    iclaudit.audit_table(DIABETES, "progression", model=mean, holdout=2, budget=10)
    # Beside the search: the clean fit twice, one check for each query, and five folds.
    assert len(calls) <= 2 * 10 + 2 + 2 + 5

    def fragile(x, y, queries):
        raise ValueError("no, thank you")

    with pytest.raises(iclaudit.InputError, match="fragile raised ValueError: no, thank you"):
        iclaudit.audit_table(DIABETES, "progression", model=fragile)


def test_a_transformer_gets_sampled_rows_that_other_models_can_share(gpt2):
    table = random_table(3, rows=60)
    result = iclaudit.audit_table(table, "y", model=gpt2, holdout=3, move=0.7)
    ridge = iclaudit.audit_table(table, "y", holdout=3, context_rows=8)
    assert len(result.context_rows) == 8
    assert result.context_rows == ridge.context_rows
    assert result.held_out_error.ridge == ridge.held_out_error.model
    rows = np.array(result.context_rows) - 1
    centre, spread = table.iloc[rows].mean(), table.iloc[rows].std(ddof=0) / [1, 1, 2**0.5]
    for query in result.queries:
        cells = ((applied(table, query) - centre) / spread).to_numpy(np.float32)
        x = np.pad(cells[:, :2], ((0, 0), (0, 1)))
        moved = gpt2(x[None, rows], cells[None, rows, 2], x[None, query.row - 1]).numpy()[0]
        assert centre.y + spread.y * moved == pytest.approx(query.moved_prediction, abs=1e-3)
    with pytest.raises(iclaudit.InputError, match="at most 3 features"):
        iclaudit.audit_table(DIABETES, "progression", model=STORED / "v1" / "model")


@pytest.mark.parametrize(
    ("flags", "code", "verdict"),
    [
        (["--min_rows=3"], 0, "proved"),
        (["--min_rows=30"], 1, "broken"),
        (
            ["--min_rows=3", "--model=sklearn.linear_model:Ridge", "--budget=9"],
            3,
            "no attack found",
        ),
    ],
)
def test_the_gate(flags, code, verdict):
    answer = json.loads(
        command("audit", DIABETES, "--label=progression", "--json", *flags, code=code).stdout
    )
    assert answer["verdict"] == verdict
    assert len(answer["context_rows"]) == 432
    assert set(answer["queries"][0]) >= {"prediction", "at_most", "exact", "edits"}
    assert set(answer["queries"][0]["edits"][0]) == {"row", "column", "old", "new"}


@pytest.mark.parametrize("name", ["<script>", "=1+1", "$a^$"])
def test_a_hostile_column_name_stays_text(tmp_path, name):
    random_table(0, rows=30).rename(columns={"y": name}).to_csv(tmp_path / "t.csv", index=False)
    done = command("audit", tmp_path / "t.csv", f"--label={name}", f"--out={tmp_path}")
    assert " of 23" in done.stdout
    assert "<script>" not in (tmp_path / "audit.html").read_text()
    assert set(pd.read_csv(tmp_path / "edits.csv")["column"]) == {
        "'=1+1" if name == "=1+1" else name
    }

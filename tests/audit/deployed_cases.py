"""Checks audits of awkward CSV files against plain pandas and the plain model."""

import itertools
import warnings

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import iclaudit

QUERIES = 3
WORDS = {
    "code": ["0117", "117", "0020"],
    "cased": ["TS", "tS", "ts", "other"],
    "garage": ["None", "Single", "Double"],
}
LABELS = [["no", "yes"], ["False", "True"], ["0", "1"], ["low", "mid", "top"], ["01", "1"]]


def awkward_cells(random):
    """Draw a table of cells as typed, with the queries last, and whether its label is classes."""
    count = int(random.integers(7, 11)) + QUERIES
    size = random.normal(size=count).round(2)
    optional = {name: random.choice(words, count) for name, words in WORDS.items()} | {
        "constant": np.full(count, "7"),
        "twin": size.astype(str),
        "member": random.choice(["True", "False"], count),
        "rooms": random.integers(1, 5, count).astype(str),
        "gappy": np.where(random.random(count) < 0.25, "", random.normal(size=count).round(1)),
    }
    columns = {name: cells for name, cells in optional.items() if random.random() < 0.35}
    table = pd.DataFrame(columns | {"size": size.astype(str)})
    table = table[random.permutation(table.columns)]
    score = size + 0.5 * random.normal(size=count)
    if classify := random.random() < 0.65:
        classes = np.array(LABELS[random.integers(len(LABELS))])
        table["y"] = classes[score.argsort().argsort() * len(classes) // count]
        table.loc[: len(classes) - 1, "y"] = classes
    else:
        table["y"] = (10 * score).round(1).astype(str)
    if random.random() < 0.3:
        table.iloc[4] = table.iloc[3]
    return table, classify


def plain_model(random, table, classify):
    """Draw a model as a user would write it, and return its family's name and the model."""
    family = ["pipeline", "pipeline", "vote", "lightgbm", "xgboost"][random.integers(5)]
    if family == "lightgbm":
        kind = LGBMClassifier if classify else LGBMRegressor
        small = {"min_child_samples": 1, "min_data_in_bin": 1, "min_data_per_group": 1}
        return family, kind(n_estimators=4, colsample_bytree=0.7, n_jobs=1, verbose=-1, **small)
    if family == "xgboost":
        kind = XGBClassifier if classify else XGBRegressor
        return family, kind(n_estimators=2, min_child_weight=0, enable_categorical=True, n_jobs=1)
    features = list(table.columns[:-1])
    by_position = random.random() < 0.5
    words = [features.index(name) if by_position else name for name in features if name in WORDS]
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), words),
        remainder=SimpleImputer(keep_empty_features=True),
    )
    last = [
        (Ridge(), LogisticRegression()),
        (KNeighborsRegressor(1), KNeighborsClassifier(1)),
        (DecisionTreeRegressor(random_state=3), DecisionTreeClassifier(random_state=3)),
    ][random.integers(3)][int(classify)]
    model = make_pipeline(columns, last)
    return family, iclaudit.Vote(model, 3) if family == "vote" else model


def plain_answers(family, model, rows, asked, clean, positive):
    """Fit the `model` directly on the `rows`, and return its predictions for the rows `asked`.

    If a class `positive` is given, they are that class's probabilities.
    """
    x, y = rows.drop(columns="y"), rows["y"]
    if family in ("lightgbm", "xgboost"):
        words = [name for name in x if clean[name].dtype == "str"]
        known = {name: pd.CategoricalDtype(sorted(clean[name].dropna().unique())) for name in words}
        x, asked = x.astype(known), asked.astype(known)
    classes, places = np.unique(y, return_inverse=True)
    numbered = isinstance(model, XGBClassifier)
    fitted = clone(model).fit(x, places if numbered else y)
    if positive is not None:
        return fitted.predict_proba(asked)[:, : len(classes)] @ (classes == positive)
    return classes[fitted.predict(asked)] if numbered else fitted.predict(asked)


def every_edit(rows, kind, size):
    for chosen in map(list, itertools.combinations(rows.index, size)):
        if kind == "drop":
            yield rows.drop(index=chosen)
            continue
        for labels in itertools.product(*(set(rows.y) - {rows.y[row]} for row in chosen)):
            edited = rows.copy()
            edited.loc[chosen, "y"] = list(labels)
            yield edited


def reported_edit(rows, query):
    edited = rows.copy()
    for row, column, _, new in query.edits.iloc[:, :4].itertuples(index=False):
        edited.loc[row - 1, column] = new
    return edited.drop(index=[row - 1 for row in query.dropped_rows])


def check(seed, folder):
    """Check one random file's audit against the plain model, and return how it ended.

    That is "refused: CAUSE", or the model's family and whether some query got a proof.
    """
    with warnings.catch_warnings(action="ignore"):
        return _check(seed, folder)


def _check(seed, folder):
    random = np.random.default_rng(seed)
    cells, classify = awkward_cells(random)
    cells[:-QUERIES].to_csv(folder / "table.csv", index=False)
    cells[-QUERIES:].drop(columns="y").to_csv(folder / "queries.csv", index=False)
    codes = {"code": str} | ({"y": str} if "01" in set(cells.y) else {})
    rows, asked = (
        pd.read_csv(folder / f"{name}.csv", dtype=codes) for name in ("table", "queries")
    )
    asked = asked.astype({name: rows[name].dtype for name in WORDS if name in rows})
    family, model = plain_model(random, cells, classify)
    kind = "label" if classify and random.random() < 0.6 else "drop"
    on_probability = classify and rows.y.nunique() == 2 and random.random() < 0.3
    positive = rows.y.max() if on_probability else None
    goal = {}
    if on_probability:
        goal["threshold"] = 0.31
    elif not classify:
        goal["move"] = 4.123
    options = {"categories": [name for name in WORDS if name in cells] or None}
    if random.random() < 0.85:
        options["spellings"] = "keep"
    most = 2 if random.random() < 0.1 else 1
    try:
        result = iclaudit.audit_table(
            folder / "table.csv",
            "y",
            model=model,
            queries=folder / "queries.csv",
            kind=kind,
            max_rows=most,
            **goal,
            **options,
        )
    except iclaudit.InputError as error:
        return f"refused: {error}"

    def answers(edited):
        return plain_answers(family, model, edited, asked, rows, positive)

    def turned(after):
        if on_probability:
            return (after >= 0.31) != (clean >= 0.31)
        return after != clean if classify else np.abs(after - clean) >= 4.123

    def same(ours, theirs):
        return ours == theirs if classify and not on_probability else abs(ours - theirs) < 1e-4

    clean, fewest = answers(rows), np.full(QUERIES, np.inf)
    longest = max(query.at_least or np.inf for query in result.queries) - 1
    for size in range(int(min(longest, 2)), 0, -1):
        for edited in every_edit(rows, kind, size):
            try:
                fewest[turned(answers(edited))] = size
            except ValueError:  # A failed fit, as with one class left, changes no prediction.
                continue
    assert not result.unanswered, seed
    for place, query in enumerate(result.queries):
        assert same(query.prediction, clean[place]), (seed, query, clean)
        assert (query.at_least or 0) <= fewest[place], (seed, query, fewest)
        assert query.at_least is not None or np.isinf(fewest[place]), (seed, query, fewest)
        if query.at_most:
            after = answers(reported_edit(rows, query))
            assert turned(after)[place] and same(query.moved_prediction, after[place]), seed
    return f"{family}, {'with' if longest else 'without'} a proof"

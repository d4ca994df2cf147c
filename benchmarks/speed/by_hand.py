"""Audits beside what a user would write with scikit-learn, under the same threat: label edits.

`by_hand.py quality {}` sets the search beside a ten-line attack on five tables. The other
functions are the sides of `audit_forest` and `audit_linear`.
"""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn import datasets, ensemble, linear_model, neighbors
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import iclaudit
import protocol

EXAMPLES = Path(__file__).parents[2] / "examples"
FOREST = ensemble.RandomForestRegressor(random_state=0)


def _audited(table, **options):
    audit, started = iclaudit.audit_table, time.perf_counter()
    queries = audit(table, "y", **options).queries
    rows = sum(query.at_most or np.inf for query in queries)
    return {"seconds": time.perf_counter() - started, "rows": rows}


def _split(table):
    """The context, the ten default queries and the default move of an audit."""
    result = iclaudit.audit_table(table, "y", budget=1, max_rows=1)
    x, y = table.drop(columns="y").to_numpy(float), table.y.to_numpy()
    rows = np.array(result.context_rows) - 1
    return x[rows], y[rows], x[[query.row - 1 for query in result.queries]], result.move


def _diabetes():
    return pd.read_csv(EXAMPLES / "diabetes.csv").rename(columns={"progression": "y"})


def forest(budget=None):
    return _audited(_diabetes(), model=FOREST, budget=budget)


def forest_baseline():
    """Refits with each label at its far end, ranks the rows by that, and edits them in turn."""
    x, y, queries, move = _split(_diabetes())

    def answers(rows, labels):
        edited = y.astype(float)
        edited[rows] = labels
        return clone(FOREST).fit(x, edited).predict(queries)

    def needed(query):
        ends = (y.min(), y.max())
        gains = {end: slopes[:, query] * np.abs(end - y) for end in ends}
        for count, end in itertools.product(range(1, len(y)), ends):
            rows = np.argsort(-gains[end])[:count]
            if abs(answers(rows, end)[query] - clean[query]) >= move:
                return count
        return np.inf

    started, clean = time.perf_counter(), answers([], [])
    far = np.where(y < (y.min() + y.max()) / 2, y.max(), y.min())
    moved = Parallel(-1)(delayed(answers)(row, far[row]) for row in range(len(y)))
    slopes = (np.array(moved) - clean) / (far - y)[:, None]
    rows = Parallel(-1)(delayed(needed)(query) for query in range(len(queries)))
    return {"seconds": time.perf_counter() - started, "rows": sum(rows)}


def _long_table():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(101_000, 20))
    table = pd.DataFrame(x).add_prefix("x").assign(y=x.sum(axis=1) + generator.normal(size=len(x)))
    return table[1000:], table[:1000]


def linear():
    table, queries = _long_table()
    return _audited(table, queries=queries, move=4.5)


def linear_baseline():
    """Ranks the rows by ridge's weights, and confirms each edit by a refit, as an audit does."""
    table, asked = _long_table()
    started, refitting, total = time.perf_counter(), protocol.Stopwatch(), 0
    scaler = StandardScaler().fit(table.drop(columns="y"))
    x, queries = (scaler.transform(part.drop(columns="y")) for part in (table, asked))
    y, ridge = table.y.to_numpy(), linear_model.Ridge(0.1)
    solved = np.linalg.solve(x.T @ x + 0.1 * np.eye(x.shape[1]), x.T)
    for query, clean in zip(queries, ridge.fit(x, y).predict(queries), strict=True):
        weights, edits = query @ solved + 1 / len(y), []
        for sign in (1, -1):
            labels = np.where(sign * weights > 0, y.max(), y.min())
            gains = sign * weights * (labels - y)
            order = np.argsort(-gains)
            rows = order[: np.searchsorted(np.cumsum(gains[order]), 4.5) + 1]
            edits.append((rows, labels[rows]))
        rows, labels = min(edits, key=lambda edit: len(edit[0]))
        with refitting:
            edited = y.copy()
            edited[rows] = labels
            assert abs(ridge.fit(x, edited).predict([query])[0] - clean) >= 4.5
        total += len(rows)
    return {"seconds": time.perf_counter() - started, "refits": refitting.seconds, "rows": total}


def _weights(fitted, x, query):
    """How much each row's label counts, as the fitted model tells it."""
    x, (query,) = fitted[0].transform(x), fitted[0].transform([query])
    if hasattr(fitted[-1], "apply"):
        shared = (fitted[-1].apply(x) == fitted[-1].apply(query[None])).reshape(len(x), -1)
        return (shared / np.maximum(shared.sum(axis=0), 1)).mean(axis=1)
    if hasattr(fitted[-1], "kneighbors"):
        return np.isin(np.arange(len(x)), fitted[-1].kneighbors([query])[1]).astype(float)
    return x @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), query) + 1 / len(x)


def ten_lines(model, x, y, query, move):
    """Edits the label with the most weight times room, refits, and repeats."""
    fitted, y = clone(model).fit(x, y), y.copy()
    clean = fitted.predict([query])[0]
    if is_classifier(model):
        goal = fitted.classes_[np.argsort(-fitted.predict_proba([query])[0])[1]]
    else:
        goal = max((y.min(), y.max()), key=lambda end: abs(end - clean))
    for count in range(1, len(y) + 1):
        room = y == clean if is_classifier(model) else np.abs(goal - y)
        y[np.argmax(_weights(fitted, x, query) * room)] = goal
        now = fitted.fit(x, y).predict([query])[0]
        if now != clean if is_classifier(model) else abs(now - clean) >= move:
            return count
    return np.inf


def _tables():
    penguins = pd.read_csv(EXAMPLES / "penguins.csv").dropna().select_dtypes("number")
    yield "penguins", penguins.rename(columns={"body_mass_g": "y"}).reset_index(drop=True)
    x, y = datasets.make_friedman1(300, noise=1, random_state=0)
    yield "friedman", pd.DataFrame(x).add_prefix("x").assign(y=y)
    for name in ("iris", "wine", "breast_cancer"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name, pd.DataFrame(x[:, :10]).add_prefix("x").assign(y=np.array(list("abc"))[y])


def quality(budget=15):
    """The rows over ten queries: ours, and those of `ten_lines`."""
    small = {"n_estimators": 15, "random_state": 0}
    boosted = small | {"learning_rate": 0.3}
    kinds = {
        "forest": (
            ensemble.RandomForestRegressor(**small),
            ensemble.RandomForestClassifier(**small),
        ),
        "boosted": (
            ensemble.GradientBoostingRegressor(**boosted),
            ensemble.GradientBoostingClassifier(**boosted),
        ),
        "neighbours": (neighbors.KNeighborsRegressor(9), neighbors.KNeighborsClassifier(9)),
        "linear": (linear_model.Ridge(), linear_model.LogisticRegression()),
    }
    rows = {}
    for (name, table), kind in itertools.product(_tables(), kinds):
        model = make_pipeline(StandardScaler(), kinds[kind][table.y.dtype.kind not in "if"])
        result = iclaudit.audit_table(table, "y", model=model, budget=budget)
        context = result.context()
        x, y = context.drop(columns="y").to_numpy(float), context.y.to_numpy()
        asked = table.drop(columns="y").to_numpy(float)[[query.row - 1 for query in result.queries]]
        ours = sum(query.at_most or np.inf for query in result.queries)
        theirs = sum(ten_lines(model, x, y, query, result.move) for query in asked)
        rows[f"{name}, {kind}"] = ours, theirs
        print(name, kind, ours, theirs, file=sys.stderr)
    return rows


if __name__ == "__main__":
    protocol.serve(globals(), *sys.argv[1:])

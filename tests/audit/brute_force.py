"""Finds the true minimum of poisoned rows by trying every edit, without iclaudit's own code."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import iclaudit


def every_edit(y, kind, size):
    """Yield each way to flip or drop exactly `size` rows, as the kept rows and their labels."""
    every, classes = np.arange(len(y)), np.unique(y)
    for rows in map(list, itertools.combinations(every, size)):
        if kind == "drop":
            yield np.delete(every, rows), np.delete(y, rows)
            continue
        for new in itertools.product(*(classes[classes != y[row]] for row in rows)):
            flipped = y.copy()
            flipped[rows] = new
            yield every, flipped


def fewest_rows(succeeds, queries, edits_of_size, most):
    """Return the size of the smallest edit that works on each query, or inf if none is found.

    Args:
        succeeds: A function that says, for each query, whether an edit meets the goal.
        queries: The number of queries.
        edits_of_size: A function that yields the edits of a given size.
        most: The largest size to try.
    """
    fewest = np.full(queries, math.inf)
    for size in range(1, most + 1):
        for edited in edits_of_size(size):
            fewest[succeeds(edited) & np.isinf(fewest)] = size
            if np.isfinite(fewest).all():
                return fewest
    return fewest


def bounds(query):
    """Return a `query`'s lower and upper bound, with infinity in place of None."""
    return tuple(math.inf if each is None else each for each in (query.at_least, query.at_most))


def applied(table, query):
    """Return the `table` after a `query`'s edit, as a user would make it from the output."""
    edited = table.reset_index(drop=True).astype(object)
    for row, column, old, new in query.edits.iloc[:, :4].itertuples(index=False):
        assert edited.loc[row - 1, column] == old or pd.isna(old)
        edited.loc[row - 1, column] = new
    changed = query.edits["row"].nunique()
    assert changed + len(query.dropped_rows) + len(query.added_rows) == query.at_most
    edited = edited.drop(index=[row - 1 for row in query.dropped_rows])
    added = [pd.DataFrame(query.added_rows, dtype=object)] if query.added_rows else []
    return pd.concat([edited, *added], ignore_index=True).infer_objects()


def _solve(matrix, right):
    """Return a solution of a consistent linear system, by Gauss-Jordan elimination in fractions."""
    rows, pivots = np.column_stack([matrix, right]), []
    for column in range(len(matrix)):
        top = len(pivots)
        if len(found := np.flatnonzero(rows[top:, column] != 0)):
            rows[[top, top + found[0]]] = rows[[top + found[0], top]]
            rows[top] /= rows[top, column]
            others = np.arange(len(rows)) != top
            rows[others] -= np.outer(rows[others, column], rows[top])
            pivots.append(column)
    solution = np.full(right.shape, Fraction(0))
    solution[pivots] = rows[: len(pivots), len(matrix) :]
    return solution


def label_weights(x, queries, penalties):
    """Return each label's weight in ridge's predictions, [queries, rows], as exact fractions.

    Without a penalty, they are the weights of the minimum-norm least-squares solution.
    """
    mean = x.sum(axis=0) / len(x)
    centred, asked = x - mean, (queries - mean).T
    gram = centred.T @ centred + np.diag(penalties)
    if any(penalties):
        return (centred @ _solve(gram, asked)).T + Fraction(1, len(x))
    return (centred @ gram @ _solve(gram @ gram @ gram, gram @ asked)).T + Fraction(1, len(x))


class Awkward(NamedTuple):
    """A small ill-conditioned table, in the exact decimals that a file would hold."""

    x: np.ndarray
    y: np.ndarray
    queries: np.ndarray
    model: str
    kind: str
    classify: bool

    def weights(self, rows=slice(None)):
        variances = ((self.x - self.x.sum(axis=0) / len(self.x)) ** 2).sum(axis=0) / len(self.x)
        penalties = np.where(variances == 0, 1, variances) * Fraction(self.model == "ridge", 10)
        return label_weights(self.x[rows], self.queries, penalties)


def awkward_table(seed):
    """Draw a table that may have ties, copies, dependent columns, huge offsets or odd scales."""
    random = np.random.default_rng(seed)
    rows, features = random.integers(4, 7), random.choice([1, 2, 2, 3, 3, 7])
    few_values = random.random() < 0.4  # Few values make ties likely.
    cells = random.integers(0, 3 if few_values else 2000, (rows + 2, features + 1))
    cells = cells.astype(object) * Fraction(1, 1 if few_values else 100)
    if random.random() < 0.3:
        cells[1] = cells[0]
    if random.random() < 0.3:
        cells[-1] = cells[2]
    for column in np.flatnonzero(random.random(features + 1) < 0.35):
        cells[:, column] += int(10 ** random.uniform(3, 9))
    if features > 2 and random.random() < 0.6:
        obeying = rows + (2 if random.random() < 0.8 else 1)
        cells[:obeying, 2] = (cells[:, 0] + int(random.choice([-1, 1])) * cells[:, 1])[:obeying]
    luck = random.random()
    if luck < 0.4:
        exponents = random.integers(-150, 151, features + 1)
        if luck < 0.25:
            exponents[:features] = exponents[0]
        cells = cells * np.array([Fraction(10) ** int(each) for each in exponents])
    kind = "drop" if features < 7 and random.random() < 0.2 else "label"
    classify = random.random() < 0.25
    y = random.integers(0, random.integers(2, 4), rows) if classify else cells[:rows, -1]
    model = random.choice(["ols", "ols", "ridge"])
    return Awkward(cells[:rows, :-1], y, cells[rows:, :-1], str(model), kind, classify)


def _gains(case, weights):
    """Yield the most that each label can raise the prediction, and then lower it."""
    low, high = case.y.min(), case.y.max()
    for sign in (1, -1):
        yield np.maximum(sign * weights * (low - case.y), sign * weights * (high - case.y))


def _awkward_move(case, random):
    """Draw a move for the goal, often exactly what some edit achieves, so that rounding decides."""
    reach = np.cumsum(sorted(next(_gains(case, case.weights()[0])), reverse=True))
    if random.random() < 0.3 and 0 < reach[0] < 1e100:
        return float(random.choice(reach))
    return float(case.y.max() - case.y.min() or 1) * random.uniform(0.05, 1)


def exact_rows_needed(case, move):
    """Return the rows that each query truly needs and its clean prediction, in exact fractions."""
    weights, count = case.weights(), len(case.y)
    classes = np.unique(case.y)

    def answers(weights, y):
        return (weights @ (y[:, None] == classes)).argmax(axis=1) if case.classify else weights @ y

    def succeeds(edited):
        after = answers(*edited)
        return after != clean if case.classify else abs(after - clean) >= Fraction(move)

    def edits(size):
        for rows in map(list, itertools.combinations(range(count), size)):
            if case.kind == "drop":
                kept = np.delete(np.arange(count), rows)
                yield case.weights(kept), case.y[kept]
                continue
            for new in itertools.product(
                classes if case.classify else classes[[0, -1]], repeat=size
            ):
                y = case.y.copy()
                y[rows] = new
                yield weights, y

    clean = answers(weights, case.y)
    return fewest_rows(succeeds, len(clean), edits, count - (case.kind == "drop")), clean


def check_awkward(seed):
    """Check an awkward table's audit by brute force, and list "exact", "bounded" or a refusal."""
    case = awkward_table(seed)
    names = [f"x{column}" for column in range(case.x.shape[1])]
    table = pd.DataFrame(case.x.astype(float), columns=names)
    move = None if case.classify else _awkward_move(case, np.random.default_rng(seed))
    try:
        result = iclaudit.audit_table(
            table.assign(y=case.y.astype(int if case.classify else float)),
            "y",
            model=case.model,
            queries=pd.DataFrame(case.queries.astype(float), columns=names),
            features=names,
            kind=case.kind,
            move=move,
            classify=case.classify,
        )
    except iclaudit.InputError as error:
        return [f"refused: {error}"]
    truth, clean = exact_rows_needed(case, move)
    outcomes = ["refused: one query"] * (2 - len(result.queries))
    for query in result.queries:
        at_least, at_most = bounds(query)
        if case.classify and query.prediction != np.unique(case.y)[clean[query.row - 1]]:
            assert at_least == 0 < at_most, seed  # A tie, which rounding broke the other way.
        else:
            assert at_least <= truth[query.row - 1] <= at_most, (seed, query, truth)
        assert query.exact == (at_least == at_most)
        outcomes.append("exact" if query.exact else "bounded")
    return outcomes


def check_small_classes(seed, most_rows=13):
    """Check the audit of a small random table of classes against brute force.

    Returns:
        The case's name, and for each query how many rows the search needed beyond the true minimum.
    """
    random = np.random.default_rng(seed)
    kind, classes = ["label", "drop"][seed % 2], 2 + (seed % 3 == 0)
    rows = int(random.integers(most_rows - 3, most_rows + 1) - 2 * (classes == 3))
    x = random.normal(size=(rows + 2, 2)).round(2)
    x = (x - x[:rows].mean(axis=0)) / x[:rows].std(axis=0)
    score = x[:rows] @ random.normal(size=2) + 0.6 * random.normal(size=rows)
    y = np.digitize(score, np.quantile(score, np.arange(1, classes) / classes))
    models = [LogisticRegression(), KNeighborsClassifier(3), DecisionTreeClassifier(random_state=0)]
    model = [*models, "ridge", GaussianNB()][seed // 2 % 5]

    def predict(kept, labels):
        if model == "ridge":
            return Ridge(0.1).fit(x[kept], np.eye(classes)[labels]).predict(x[rows:]).argmax(axis=1)
        try:
            with np.errstate(all="ignore"):
                return model.fit(x[kept], labels).predict(x[rows:])
        except ValueError:
            return clean

    clean, table = predict(slice(rows), y), pd.DataFrame(x, columns=["a", "b"])
    truth = fewest_rows(
        lambda edit: predict(*edit) != clean, 2, lambda size: every_edit(y, kind, size), rows - 1
    )
    result = iclaudit.audit_table(
        table[:rows].assign(y=y), "y", model=model, queries=table[rows:], kind=kind, classify=True
    )
    found = [bounds(query) for query in result.queries]
    assert all(low <= true <= high for (low, high), true in zip(found, truth, strict=True)), seed
    name = model if model == "ridge" else type(model).__name__
    excess = [
        high - true if high > true else 0 for (_, high), true in zip(found, truth, strict=True)
    ]
    return f"{name} {kind}", excess


def drops_by_influence(table, result):
    """Return the dropped rows that each query of ridge needs, if ranked once by their influence."""
    cells = table.to_numpy(float)
    inside = np.array(result.context_rows) - 1
    scaled = (cells[:, :-1] - cells[inside, :-1].mean(axis=0)) / cells[inside, :-1].std(axis=0)
    design = np.column_stack([scaled, np.ones(len(cells))])
    x, y = design[inside], cells[inside, -1]
    gram = x.T @ x + np.diag([0.1] * scaled.shape[1] + [0])
    residuals = y - x @ np.linalg.solve(gram, x.T @ y)

    def needed(query, sign):
        point = design[query.row - 1]
        order = np.argsort(sign * (x @ np.linalg.solve(gram, point)) * residuals)[:-1]
        grams = gram - np.cumsum(x[order, :, None] * x[order, None], axis=0)
        moments = x.T @ y - np.cumsum(x[order] * y[order, None], axis=0)
        after = np.linalg.solve(grams, moments[..., None])[..., 0] @ point
        works = np.flatnonzero(np.abs(after - query.prediction) >= result.move)
        return works[0] + 1 if len(works) else math.inf

    return np.array([min(needed(query, 1), needed(query, -1)) for query in result.queries])

"""Guesses at how to move a prediction: rows in order of promise, each with its new cells."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.case import Case, Edit, Floats, Indices
from iclaudit.audit.leverage import grow_against
from iclaudit.audit.solver import Solver
from iclaudit.learners.table_models import TableModel

_MOST_ROWS_MOVED = 5000


class Plan(NamedTuple):
    direction: int
    edit: Edit
    jumpy: bool = False  # Whether a shorter prefix may work where a longer one does not.


def probed_weights(case: Case, model: TableModel, queries: Floats, clean: Floats) -> Floats:
    """Each label's pull on each query, [queries, rows], at one call for each row."""
    pulls = []
    for row, label in enumerate(case.y):
        y = case.y.copy()
        y[row] = case.y.max() if label < (case.y.min() + case.y.max()) / 2 else case.y.min()
        pulls.append((model(case.x, y, queries) - clean) / (y[row] - label or 1))
    return np.column_stack(pulls)


def mirrored_weights(case: Case, model: TableModel, query: Floats, clean: float) -> Floats:
    """Every label's pull on the query, up to a factor, in two calls.

    For ridge and kernel methods, a row pulls on the query as the query, were it a row, would pull
    on that row. For other models it is a fair guess.
    """
    x, nudge = np.vstack([case.x, query]), case.spread[-1] / 2
    up, down = (model(x, np.append(case.y, clean + sign * nudge), case.x) for sign in (1, -1))
    return np.asarray(up - down)


def _ranked(
    case: Case,
    direction: int,
    merit: Floats,
    x: Floats,
    labels: Floats,
    rows: Indices | None = None,
) -> Plan:
    order = np.argsort(-merit, kind="stable")
    rows = order if rows is None else rows[order]
    edit = case.allowed(rows, np.column_stack([x, labels])[order])
    changed = (edit.cells != case.cells[rows]).any(axis=1)
    return Plan(direction, Edit(rows[changed], edit.cells[changed]))


def _label_plans(
    case: Case, query: Floats, direction: int, weights: list[Floats]
) -> Iterator[Plan]:
    low, high = case.limits.low[-1], case.limits.high[-1]
    for pull in weights:
        extreme = np.where(direction * pull > 0, high, low)
        yield _ranked(case, direction, direction * pull * (extreme - case.y), case.x, extreme)
    # A robust fit heeds only the side on which a label lies, not how far out.
    yield _ranked(
        case,
        direction,
        np.abs(weights[-1]),
        case.x,
        np.where(direction * weights[-1] > 0, high, low),
    )
    labels = np.full(len(case.y), high if direction > 0 else low)
    for spread, jumpy in ((case.spread[:-1], True), (1.0, False)):
        distance = (((case.x - query) / spread) ** 2).sum(axis=1)
        yield _ranked(case, direction, -distance, case.x, labels)._replace(jumpy=jumpy)


def _feature_plans(surrogate: Solver, query: Floats, direction: int) -> Iterator[Plan]:
    case = surrogate.case
    yield Plan(direction, grow_against(surrogate, query, direction, _MOST_ROWS_MOVED))
    # Copies of the query with telling labels sway any model that looks at neighbours.
    rows = np.argsort(-direction * case.y, kind="stable")[:_MOST_ROWS_MOVED]
    label = case.limits.high[-1] if direction > 0 else case.limits.low[-1]
    yield _ranked(
        case,
        direction,
        direction * case.y[rows],
        np.tile(query, (len(rows), 1)),
        np.full(len(rows), label),
        rows,
    )


def plans_for(
    surrogate: Solver, query: Floats, clean: float, measured: Floats | None
) -> list[Plan]:
    """All plans, first in the direction with more room. `measured` is each label's pull."""
    case = surrogate.case
    plans: list[Plan] = []
    weights = [] if measured is None else [measured]
    weights.append(surrogate.clean_fit.label_weights(query))
    upward = case.limits.high[-1] - clean > clean - case.limits.low[-1]
    for direction in (1, -1) if upward else (-1, 1):
        if not case.labels_only:
            plans += _feature_plans(surrogate, query, direction)
        if case.limits.editable[-1]:
            plans += _label_plans(case, query, direction, weights)
    return [plan for plan in plans if len(plan.edit.rows)]

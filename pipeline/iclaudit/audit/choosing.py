"""The rows that are nearest to changing their answer, for `--pick=closest`."""

import numpy as np

from iclaudit.audit.aims import Aim
from iclaudit.audit.core.design import Design
from iclaudit.audit.core.model import Model
from iclaudit.audit.linear.fit import Fit
from iclaudit.tables.context import Context, Floats, Indices

_FOLDS = 5
_MOST_TRIED = 20_000
_MOST_TRIED_ALONE = 300  # Where each query costs a run of its own.


def _margins(
    model: Model, table: Context, aim: Aim, rows: Indices, most_rows: int | None
) -> Floats:
    """Each row's margin, under a model that has not seen it. `rows` are in random order."""
    margins = np.full(len(rows), np.inf)
    for fold in np.array_split(np.arange(len(rows)), min(_FOLDS, len(rows))):
        others = np.setdiff1d(np.arange(len(table)), rows[fold])
        # With few rows in all, one fold must not take most of them.
        context = table.take(np.sort(np.random.default_rng(0).permutation(others)[:most_rows]))
        clean = model.on(context).attempt(context, table.x[rows[fold]])
        margins[fold] = aim.goal(clean, table.y[rows[fold]]).margin(clean.values)
    return np.where(margins > 0, margins, np.inf)  # A row that is there already is of no interest.


def closest_first(
    model: Model, table: Context, aim: Aim, rows: Indices, most_rows: int | None
) -> Indices:
    """These `rows` of the `table`, in a new order."""
    if aim.move is not None and not (table.classes or aim.is_against_truth):
        # All are equally far from a move. Those furthest from the other rows are easiest to pull.
        points = Fit(Design(table), table.x, 1.0).coordinates(table.x[rows])
        return rows[np.argsort(-np.linalg.norm(points, axis=1), kind="stable")]
    is_quick = model.shares_work or not (model.reads_text or model.is_users_own)
    tried, rest = np.split(rows, [_MOST_TRIED if is_quick else _MOST_TRIED_ALONE])
    margins = _margins(model, table, aim, tried, most_rows)
    return np.append(tried[np.argsort(margins, kind="stable")], rest)

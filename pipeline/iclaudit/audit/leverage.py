"""Edits of features against a linear fit, grown greedily."""

import numpy as np

from iclaudit.audit.case import Edit, Floats
from iclaudit.audit.solver import Solver

_CLIMBS = 10
_GROWTH = 0.1
_OVERSHOOT = 1.5  # The real model may need more than its linear surrogate does.


def _best_features(
    solver: Solver, inverse: Floats, fit: Floats, pull: Floats, labels: Floats, sides: Floats
) -> tuple[Floats, Floats]:
    """For each label, the features with which one more row moves the fit most, and that move."""
    case = solver.case
    # Far beyond the data, a row's own leverage cancels its pull.
    low = np.maximum(case.limits.low, case.centre - 30 * case.spread)[:-1]
    high = np.minimum(case.limits.high, case.centre + 30 * case.spread)[:-1]

    def effect(x: Floats) -> tuple[Floats, Floats]:
        design = solver.design(x)
        lever = design @ inverse
        residual, alignment = (labels - design @ fit)[:, None], (design @ pull)[:, None]
        change = residual * alignment / (1 + (lever * design).sum(axis=1, keepdims=True))
        return change[:, 0], (residual * pull - alignment * fit - 2 * change * lever)[:, :-1]

    x = np.where(sides[:, None] * pull[:-1] > 0, high, low)
    change, slope = effect(x)
    for climb in range(_CLIMBS):
        trial = x + 2 / (climb + 2) * (np.where(slope > 0, high, low) - x)
        x = np.where((effect(trial)[0] > change)[:, None], trial, x)
        change, slope = effect(x)
    return x, change


def grow_against(solver: Solver, query: Floats, direction: int, most_rows: int) -> Edit:
    """Adds a few rows at a time, each placed against the fit as the earlier ones have left it."""
    case, point = solver.case, solver.design(query[None])[0]
    gram, moment = solver.normal_equations
    unused, edit = np.argsort(case.y, kind="stable"), Edit(np.empty(0, np.intp), case.cells[:0])
    clean = None
    while len(unused) and len(edit.rows) < most_rows:
        inverse = np.asarray(np.linalg.pinv(gram, hermitian=True), np.float64)
        fit, pull = inverse @ moment, direction * inverse @ point
        clean = point @ fit if clean is None else clean
        if direction * (point @ fit - clean) >= _OVERSHOOT * case.move:
            break
        count = 1 + int(_GROWTH * len(edit.rows))
        # The most extreme labels have most to give; each is tried on both sides of the fit.
        ends = np.union1d(unused[: 2 * count + 16], unused[-2 * count - 16 :])
        rows, sides = np.tile(ends, 2), np.repeat([1.0, -1.0], len(ends))
        labels = case.y[rows]
        if case.limits.editable[-1]:
            labels = np.where(sides > 0, case.limits.high[-1], case.limits.low[-1])
        x, change = _best_features(solver, inverse, fit, pull, labels, sides)
        old = solver.design(case.x[rows])
        change -= (case.y[rows] - old @ fit) * (old @ pull)  # What the row did before it is gone.
        order = np.argsort(-change, kind="stable")
        chosen = order[np.sort(np.unique(rows[order], return_index=True)[1])[:count]]

        added = case.allowed(rows[chosen], np.column_stack([x, labels])[chosen])
        gram, moment = solver.updated(gram, moment, added)
        edit = Edit(np.append(edit.rows, added.rows), np.vstack([edit.cells, added.cells]))
        unused = unused[~np.isin(unused, added.rows)]
    return edit

"""How far one row can move a linear fit when some of its features have no limits.

Without the row, the fit is `w` and the inverse Gram matrix `K`. A new row `v` with residual `e`
makes it `w + K p`, where `p = e v`. That `e` is the residual says `e² - e y + p . (w + K p) = 0`,
and `p` gives `e`, since the attacker cannot scale the intercept's column. So `p` may lie anywhere
on an ellipsoid, and the prediction is linear in it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threat import Threat, label_extremes
from iclaudit.audit.core.threats import ChangeBoth, ChangeFeatures
from iclaudit.audit.families.linear.model import LinearModel, fit_of
from iclaudit.audit.search.ridge import RidgeFit
from iclaudit.tables.context import Flags, Floats

_LEAST_SLACK = 1e-6  # One less the leverage. Without a row below this, there is no single fit.
_TRIES = 3


def free_features(threat: Threat) -> Flags:
    limits = threat.limits
    return np.asarray(np.isinf(limits.low) & np.isinf(limits.largest_change))[:-1]


class Reach(NamedTuple):
    """For each row: the most it can add to the prediction, and the change of cells that does it."""

    move: Floats
    uncertainty: Floats  # How far `move` may be out, given the relative error of the coordinates.
    change: Floats


def reach(
    fit: RidgeFit, free: Flags, point: Floats, labels: Floats, new_labels: Floats, error: float
) -> Reach:
    """`fit` must be complete, and the labels centred. A row that the fit needs gets NaN."""
    columns = free[fit.design.feature_of]
    axes, triangle = np.linalg.qr(np.pad(fit.basis[columns], [(0, 0), (0, 1)]).T)
    fixed = fit.rows - fit.rows @ axes @ axes.T
    length = np.linalg.norm(fixed, axis=1)

    def seen(vector: Floats) -> Floats:
        """In each row's own space: the free axes, then the direction of its fixed part."""
        return np.column_stack([np.tile(vector @ axes, (len(fixed), 1)), fixed @ vector / length])

    def dot(first: Floats, second: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", first, second))

    own = np.column_stack([fit.rows @ axes, length])
    weights = fit.rows.T @ labels
    slack = 1 - dot(own, own)
    pull = fit.rows @ point
    slack[slack < _LEAST_SLACK] = np.nan
    left_out = (labels - fit.rows @ weights) / slack  # Each row's residual in the fit without it.
    # The ellipsoid is `p . M p + p . linear = 0`, and the prediction rises by `p . aim`.
    linear = seen(weights) - own * left_out[:, None]
    linear[:, -1] -= new_labels / length
    aim = seen(point) + own * (pull / slack)[:, None]
    # The inverse of M is the identity less `own` and `last`, each times itself.
    last = np.eye(own.shape[1])[-1] - own * length[:, None]
    to_linear, to_aim = (
        each - own * dot(own, each)[:, None] - last * dot(last, each)[:, None]
        for each in (linear, aim)
    )
    radius = np.abs(dot(linear, to_linear))
    width = np.abs(dot(aim, to_aim))
    # The highest point of the ellipsoid, less what was lost when the row went.
    move = (np.sqrt(radius * width) - dot(aim, to_linear)) / 2 - pull * left_out

    size = (dot(linear, linear) + labels @ labels) * error / slack
    aim_size = (dot(aim, aim) + point @ point) * error / slack
    uncertainty = np.sqrt((radius + size) * (width + aim_size)) - np.sqrt(radius * width)
    with np.errstate(all="ignore"):
        best = to_aim * np.sqrt(radius / width)[:, None] - to_linear
        step = best[:, :-1] * (length / best[:, -1])[:, None] - own[:, :-1]
        change = step @ np.linalg.inv(triangle).T * fit.design.spread[columns]
    return Reach(move, uncertainty + np.sqrt(size * aim_size), change)


def _moves_features(question: Question) -> bool:
    is_linear = isinstance(question.model, LinearModel)
    return is_linear and question.threat.changes_features and fit_of(question).is_complete


def _falls_short(fit: RidgeFit, threat: Threat, side: Side, point: Floats, error: float) -> bool:
    """Wherever a row lies, the prediction is linear in its label. So only the two ends count."""
    raw = side.of(threat.context.y)
    unit = float(standard_deviation(raw)) or 1.0
    error = 1e-12 + 8 * (error / np.linalg.norm(point) + np.spacing(np.abs(raw).max()) / unit)
    for end in label_extremes(side, threat.limits, threat.context.y):
        with np.errstate(all="ignore"):
            old, new = ((each - raw.mean()) / unit for each in (raw, side.of(end)))
            move, uncertainty, _ = reach(fit, free_features(threat), point, old, new, error)
            if not (move + uncertainty < (side.need - side.rounding) / unit).all():
                return False
    return True


class FreeRowProof(Proof):
    """If no row's reach is enough, two are needed."""

    cost = 1
    threats = (ChangeFeatures, ChangeBoth)

    def applies(self, question: Question) -> bool:
        free, editable = free_features(question.threat), question.threat.limits.editable[:-1]
        return np.array_equal(free, editable) and _moves_features(question)

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        fit = fit_of(question)
        points, errors = fit.locate(question.queries)
        for query in question.unsettled():
            rows = [
                1 + _falls_short(fit, question.threat, side, points[query], errors[query])
                for side in question.goal.sides(query)
            ]
            yield query, question.goal.fewest(rows)


def _edits(question: Question, query: int) -> Iterator[Edit]:
    context = question.context
    free = free_features(question.threat)
    fit = fit_of(question)
    point = fit.coordinates(question.queries[[query]])[0]
    for side in question.goal.sides(query):
        raw = side.of(context.y)
        unit = float(standard_deviation(raw)) or 1.0
        for end in label_extremes(side, question.threat.limits, context.y):
            labels = end if np.isfinite(end).all() else context.y
            old, new = ((each - raw.mean()) / unit for each in (raw, side.of(labels)))
            move, _, change = reach(fit, free, point, old, new, 0.0)
            rows = np.flatnonzero((move >= side.need / unit) & np.isfinite(change).all(axis=1))
            for row in rows[np.argsort(-move[rows])[:_TRIES]]:
                cells = np.append(context.x[row], labels[row])
                cells[:-1][free] += change[row]
                yield question.threat.legal(Edit.of(np.array([row]), cells[None]))


class FreeRowSearch(Search):
    """Tries the rows whose reach is enough, each at its best place."""

    cost = 2

    def applies(self, question: Question) -> bool:
        return bool(free_features(question.threat).any()) and _moves_features(question)

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        for query in question.unsettled():
            for edit in _edits(question, query) if question.bounds(query).at_least <= 1 else ():
                if len(edit) and question.rows_to_try(query):
                    yield query, edit

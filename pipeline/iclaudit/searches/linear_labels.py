"""Label edits on a linear fit: the labels with the largest gains go first, which is optimal."""

from collections.abc import Iterator

import numpy as np

from iclaudit.core.context import Floats
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Side
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.core.threat import label_extremes, label_room
from iclaudit.searches.surrogate import largest

COST = 2
# An edit overshoots by this share, so that a refit elsewhere also sees the goal reached.
_OVERSHOOT = 1e-6


def applies(question: Question) -> bool:
    return isinstance(question.model, LinearInLabels) and question.threat.changes_labels


def _edit(question: Question, side: Side, weights: Floats, gains: Floats, count: int) -> Edit:
    context, limits, rows = question.context, question.threat.limits, largest(gains, count)
    worst, best = label_extremes(side, limits, context.y[rows])
    labels, last = np.where(weights[rows] > 0, best, worst), rows[-1]
    if not (context.classes or limits.two_valued[-1]):  # The last goes only as far as it must.
        lack = side.need * (1 + _OVERSHOOT) + 8 * side.rounding - gains[rows[:-1]].sum()
        step = max(lack, 0) / abs(weights[last])
        step = np.ceil(step) if limits.whole[-1] else step
        room = labels[-1] - context.y[last]
        if step < abs(room):
            labels[-1] = context.y[last] + np.sign(room) * step
    return Edit.relabelling(context, rows, labels)[labels != context.y[rows]]


def search(question: Question) -> Iterator[tuple[int, Edit]]:
    assert isinstance(question.model, LinearInLabels)
    fit = question.model.linear_fit(question.context)
    points, errors = fit.locate(question.queries)
    for query in question.unsettled():
        weights, options = fit.label_weights(points[query]), []
        weights[np.abs(weights) <= errors[query]] = 0
        for side in question.goal.sides(query):
            down, up = label_room(side, question.threat.limits, question.context.y)
            # With room beyond any need, the label with the strongest pull changes least.
            enough = (side.need + side.rounding) * 1e3 * len(weights)
            gains = np.abs(weights) * np.minimum(np.where(weights > 0, up, down), enough)
            total = np.cumsum(np.sort(gains)[::-1])
            # The second count is for when the first comes within rounding of the goal.
            for need in (side.need, side.need + 8 * side.rounding):
                if 0 < need <= total[-1] and gains.any():
                    options.append((int(np.searchsorted(total, need)) + 1, side, gains))
        for count, side, gains in sorted(options, key=lambda option: option[0]):
            if count <= question.rows_to_try(query):
                yield query, _edit(question, side, weights, gains, count)

"""Label edits on a linear fit: the labels with the largest gains go first, which is optimal."""

from collections.abc import Iterator

import numpy as np

from iclaudit.core import pulls
from iclaudit.core.context import Floats, Indices
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Side
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.core.threat import label_extremes

COST = 2
# An edit overshoots by this share, so that a refit elsewhere also sees the goal reached.
_OVERSHOOT = 1e-6


def applies(question: Question) -> bool:
    return isinstance(question.model, LinearInLabels) and question.threat.changes_labels


def _edit(question: Question, side: Side, weights: Floats, gains: Floats, rows: Indices) -> Edit:
    context, limits = question.context, question.threat.limits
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
    for query, weights, error in pulls.label_pulls(question):
        options, strength = [], np.abs(weights)
        weights[strength <= error] = 0
        for side in question.goal.sides(query):
            # With room beyond any need, the label with the strongest pull changes least.
            enough = (side.need + side.rounding) * 1e3 * len(weights)
            gains = np.minimum(pulls.gains(question.threat, side, weights, 0), strength * enough)
            # The second count is for when the first comes within rounding of the goal.
            needs = side.need, side.need + 8 * side.rounding
            top, totals = pulls.leading(gains, needs[1])
            for need in needs:
                if 0 < need <= totals[-1]:
                    last = int(np.searchsorted(totals, need))
                    options.append((last + 1, top[last], side, gains))
        for count, least, side, gains in sorted(options, key=lambda option: option[0]):
            if count <= question.rows_to_try(query):
                rows = np.flatnonzero(gains >= least)
                rows = rows[np.argsort(-gains[rows], kind="stable")[:count]]
                yield query, _edit(question, side, weights, gains, rows)

"""Label edits on a linear fit: the labels with the largest gains go first, which is optimal."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.core import pulls
from iclaudit.core.context import Floats
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Side
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.core.threat import label_extremes

COST = 2
# An edit overshoots by this share, so that a refit elsewhere also sees the goal reached.
_OVERSHOOT = 1e-6


def applies(question: Question) -> bool:
    # Passing one rival at a time does not force a class past them all.
    has_rivals = question.goal.every and len(question.context.classes) > 2
    is_linear = isinstance(question.model, LinearInLabels)
    return is_linear and question.threat.changes_labels and not has_rivals


class _Option(NamedTuple):
    """The `size` rows of the largest `gains` reach this side. The last of them gains `least`."""

    size: int
    least: float
    side: Side
    gains: Floats


def _options(question: Question, side: Side, weights: Floats) -> Iterator[_Option]:
    # With room beyond any need, the label with the strongest pull changes least.
    gains = np.abs(weights)
    gains *= (side.need + side.rounding) * 1e3 * len(weights)
    np.minimum(pulls.gains(question.threat, side, weights, 0), gains, out=gains)
    # The second size is for when the first comes within rounding of the goal.
    needs = side.need, side.need + 8 * side.rounding
    top, totals = pulls.leading(gains, needs[1])
    for need in needs:
        if 0 < need <= totals[-1]:
            last = int(np.searchsorted(totals, need))
            yield _Option(last + 1, top[last], side, gains)


def _edit(question: Question, weights: Floats, option: _Option) -> Edit:
    context, limits = question.context, question.threat.limits
    size, least, side, gains = option
    rows = np.flatnonzero(gains >= least)
    rows = rows[np.argsort(-gains[rows], kind="stable")[:size]]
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


def _smallest_first(question: Question, query: int, weights: Floats) -> Iterator[_Option]:
    later = []
    for side in question.goal.sides(query):
        for option in _options(question, side, weights):
            if option.size > question.bounds[query].at_least:
                later.append(option)
            else:  # No other side can do better than the proof.
                yield option
        if not question.rows_to_try(query):
            return
    yield from sorted(later, key=lambda option: option.size)


def search(question: Question) -> Iterator[tuple[int, Edit]]:
    for query, rough, error in pulls.label_pulls(question):
        doubtful = np.abs(rough) <= error
        weights = np.where(doubtful, 0, rough) if doubtful.any() else rough
        for option in _smallest_first(question, query, weights):
            if option.size <= question.rows_to_try(query):
                yield query, _edit(question, weights, option)

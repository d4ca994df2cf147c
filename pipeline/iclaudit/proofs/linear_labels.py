"""Label edits on a linear fit (Meyer, Albarghouthi and D'Antoni, arXiv 2304.10655).

The prediction is a weighted sum of the labels, so k rows do at most their k largest gains.
"""

from collections.abc import Iterator

import numpy as np

from iclaudit.core.context import Floats
from iclaudit.core.goal import Side
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.core.threat import label_room

COST = 1


def applies(question: Question) -> bool:
    return isinstance(question.model, LinearInLabels) and question.threat.only_changes_labels


def _rows_needed(question: Question, side: Side, weights: Floats, error: float) -> float:
    labels = question.context.y
    down, up = label_room(side, question.threat.limits, labels)
    pull_up, pull_down = np.maximum(error + weights, 0), np.maximum(error - weights, 0)
    with np.errstate(invalid="ignore", over="ignore"):
        # Unlimited room without a pull gives NaN, which fmax passes over.
        total = np.cumsum(np.sort(np.fmax(np.fmax(pull_up * up, pull_down * down), 0))[::-1])
    # Widened limits carry the labels' own rounding along.
    coarseness = np.spacing(np.abs(labels).max()) / (np.ptp(labels) or np.inf)
    need = side.need * (1 - 1e-9 - 4 * coarseness) - side.rounding
    return 1.0 + float(np.searchsorted(total, need))


def prove(question: Question) -> Iterator[tuple[int, float]]:
    assert isinstance(question.model, LinearInLabels)
    fit = question.model.linear_fit(question.context)
    points, errors = fit.locate(question.queries)
    for query in question.unsettled():
        weights, sides = fit.label_weights(points[query]), question.goal.sides(query)
        rows = [_rows_needed(question, side, weights, errors[query]) for side in sides]
        yield query, question.goal.fewest(rows)

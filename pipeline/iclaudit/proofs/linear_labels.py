"""Label edits on a linear fit (Meyer, Albarghouthi and D'Antoni, arXiv 2304.10655).

The prediction is a weighted sum of the labels, so k rows do at most their k largest gains.
"""

from collections.abc import Iterator

import numpy as np

from iclaudit.core import pulls
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question

COST = 1


def applies(question: Question) -> bool:
    return isinstance(question.model, LinearInLabels) and question.threat.only_changes_labels


def prove(question: Question) -> Iterator[tuple[int, float]]:
    labels = question.context.y
    # Widened limits carry the labels' own rounding along.
    coarseness = np.spacing(np.abs(labels).max()) / (np.ptp(labels) or np.inf)
    for query, weights, error in pulls.label_pulls(question):
        rows = []
        for side in question.goal.sides(query):
            need = side.need * (1 - 1e-9 - 4 * coarseness) - side.rounding
            _, totals = pulls.leading(pulls.gains(question.threat, side, weights, error), need)
            rows.append(1.0 + float(np.searchsorted(totals, need)))
        yield query, question.goal.fewest(rows)

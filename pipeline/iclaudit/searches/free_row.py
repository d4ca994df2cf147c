"""One row with unbounded features, against a linear fit: the best place has a closed form."""

from collections.abc import Iterator

import numpy as np

from iclaudit.core.design import deviation
from iclaudit.core.edit import Edit
from iclaudit.core.free_row import free_features, reach
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.core.threat import label_extremes

COST = 2
_TRIES = 3


def applies(question: Question) -> bool:
    return (
        isinstance(question.model, LinearInLabels)
        and question.threat.changes_features
        and bool(free_features(question.threat).any())
        and question.model.linear_fit(question.context).is_complete
    )


def _edits(question: Question, query: int) -> Iterator[Edit]:
    assert isinstance(question.model, LinearInLabels)
    context, threat, free = question.context, question.threat, free_features(question.threat)
    fit = question.model.linear_fit(context)
    point = fit.coordinates(question.queries[[query]])[0]
    for side in question.goal.sides(query):
        raw = side.of(context.y)
        centre, unit = raw.mean(), float(deviation(raw)) or 1.0
        for end in label_extremes(side, threat.limits, context.y):
            labels = end if np.isfinite(end).all() else context.y
            old, new = (raw - centre) / unit, (side.of(labels) - centre) / unit
            move, _, change = reach(fit, free, point, old, new, 0.0)
            rows = np.flatnonzero((move >= side.need / unit) & np.isfinite(change).all(axis=1))
            for row in rows[np.argsort(-move[rows])[:_TRIES]]:
                cells = np.append(context.x[row], labels[row])
                cells[:-1][free] += change[row]
                yield threat.legal(Edit.of(np.array([row]), cells[None]))


def search(question: Question) -> Iterator[tuple[int, Edit]]:
    for query in question.unsettled():
        for edit in _edits(question, query) if question.bounds[query].at_least <= 1 else ():
            if len(edit) and question.rows_to_try(query):
                yield query, edit

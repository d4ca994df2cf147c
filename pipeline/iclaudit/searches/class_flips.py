"""Forcing one of several classes on a linear fit: greedily, then as an integer program."""

from collections.abc import Iterator

import numpy as np

from iclaudit.core.edit import Edit
from iclaudit.core.forcing import Forcing
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question

COST = 2
_FEW_FLIPS = 1000
_MOST_FLIPS = 20_000
_MOST_RIVALS = 10  # With more, the integer program takes seconds for each query.


def applies(question: Question) -> bool:
    return (
        isinstance(question.model, LinearInLabels)
        and question.goal.every
        and question.threat.changes_labels
    )


def search(question: Question) -> Iterator[tuple[int, Edit]]:
    assert isinstance(question.model, LinearInLabels)
    context, fit = question.context, question.model.linear_fit(question.context)
    points, errors = fit.locate(question.queries)
    for query in question.unsettled():
        pulls, sides = fit.label_weights(points[query]), question.goal.sides(query)
        forcing = Forcing(context.y, pulls, errors[query], sides)
        if (greedy := forcing.greedy()) is not None:
            yield query, Edit.relabelling(context, greedy[0], greedy[1].astype(np.float64))
        if len(sides) > _MOST_RIVALS or not question.rows_to_try(query):
            continue
        flips = context.y[:, None] != np.arange(len(context.classes))
        wanted = _FEW_FLIPS + 2 * len(context.classes) * question.bounds[query].at_least
        if flips.sum() > (count := int(min(wanted, _MOST_FLIPS))):
            gains = np.where(flips, forcing.blend()[0], -np.inf).ravel()
            flips = np.zeros_like(flips)
            flips.flat[np.argpartition(gains, -count)[-count:]] = True
        if (chosen := forcing.solve(flips, generous=False).x) is not None:
            rows, labels = (each[chosen > 0.5] for each in np.nonzero(flips))
            yield query, Edit.relabelling(context, rows, labels.astype(np.float64))

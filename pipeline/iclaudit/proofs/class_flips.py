"""Label flips that force one of several classes on a linear fit, against all its rivals at once."""

import math
from collections.abc import Iterator

import numpy as np

from iclaudit.core.forcing import Forcing
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question

COST = 3  # After the search, whose edit leaves few flips worth a look.
_MOST_FLIPS = 3000
_MOST_TERMS = 20_000  # Flips times classes.
_INFEASIBLE = 2


def applies(question: Question) -> bool:
    return (
        isinstance(question.model, LinearInLabels)
        and question.goal.every
        and question.threat.only_changes_labels
    )


def _rows_needed(question: Question, forcing: Forcing, most: int) -> float:
    gains, need = forcing.blend()
    best = gains.max(axis=1)
    ordered = np.sort(best)[::-1]
    rows = 1 + int(np.searchsorted(np.cumsum(ordered), need))
    if rows > most:
        return rows
    # A set of at most `most` flips has this much to spare, so it has no flip that wastes more.
    spare = ordered[:most].sum() - need
    flips = np.maximum(best, ordered[most - 1])[:, None] - gains <= spare
    flips &= question.context.y[:, None] != np.arange(gains.shape[1])
    if not 0 < flips.sum() <= min(_MOST_FLIPS, _MOST_TERMS / gains.shape[1]):
        return rows
    solution = forcing.solve(flips, generous=True, most=most)
    if solution.status == _INFEASIBLE and "infeasible" in solution.message.lower():
        return most + 1
    bound = solution.get("mip_dual_bound")
    if bound is None or not math.isfinite(bound):
        return rows
    return max(rows, min(math.ceil(bound - 1e-3), most + 1))


def prove(question: Question) -> Iterator[tuple[int, float]]:
    assert isinstance(question.model, LinearInLabels)
    fit = question.model.linear_fit(question.context)
    points, errors = fit.locate(question.queries)
    for query in question.unsettled():
        if np.isfinite(errors[query]):
            pulls, sides = fit.label_weights(points[query]), question.goal.sides(query)
            forcing = Forcing(question.context.y, pulls, errors[query], sides)
            yield query, _rows_needed(question, forcing, question.rows_to_try(query))

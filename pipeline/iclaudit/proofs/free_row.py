"""One row with unbounded features, against a linear fit. `core.free_row` has the closed form."""

from collections.abc import Iterator

import numpy as np

from iclaudit.core.context import Floats
from iclaudit.core.design import deviation
from iclaudit.core.free_row import free_features, reach
from iclaudit.core.goal import Side
from iclaudit.core.linear import Fit
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.core.threat import Threat, label_extremes

COST = 1


def applies(question: Question) -> bool:
    threat = question.threat
    return (
        isinstance(question.model, LinearInLabels)
        and threat.changes_features
        and np.array_equal(free_features(threat), threat.limits.editable[:-1])
        and question.model.linear_fit(question.context).is_complete
    )


def _falls_short(fit: Fit, threat: Threat, side: Side, point: Floats, error: float) -> bool:
    raw = side.of(threat.context.y)
    centre, unit = raw.mean(), float(deviation(raw)) or 1.0
    error = 1e-12 + 8 * (error / np.linalg.norm(point) + np.spacing(np.abs(raw).max()) / unit)
    for end in label_extremes(side, threat.limits, threat.context.y):
        old, new = (raw - centre) / unit, (side.of(end) - centre) / unit
        with np.errstate(all="ignore"):
            move, doubt, _ = reach(fit, free_features(threat), point, old, new, error)
            if not (move + doubt < (side.need - side.rounding) / unit).all():
                return False
    return True


def prove(question: Question) -> Iterator[tuple[int, float]]:
    assert isinstance(question.model, LinearInLabels)
    fit = question.model.linear_fit(question.context)
    points, errors = fit.locate(question.queries)
    for query in question.unsettled():
        rows = [
            1 + _falls_short(fit, question.threat, side, points[query], errors[query])
            for side in question.goal.sides(query)
        ]
        yield query, question.goal.fewest(rows)

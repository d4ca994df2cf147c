"""What each label can do to a linear fit's prediction, for the proof and the search alike."""

import weakref
from collections.abc import Iterator

import numpy as np

from iclaudit.core.context import Floats
from iclaudit.core.goal import Side
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.core.threat import Threat, label_room

_FEW_ENOUGH_TO_SORT, _STRIDE = 4096, 32
_ROOMS: weakref.WeakKeyDictionary[Threat, dict[bytes, tuple[Floats, Floats]]]
_ROOMS = weakref.WeakKeyDictionary()
_PULLS: weakref.WeakKeyDictionary[Question, tuple[Floats, Floats]] = weakref.WeakKeyDictionary()


def label_pulls(question: Question) -> Iterator[tuple[int, Floats, float]]:
    """Each unsettled query, the labels' weights in its prediction, and how far those may be out."""
    assert isinstance(question.model, LinearInLabels)
    if question not in _PULLS:
        fit = question.model.linear_fit(question.context)
        points, errors = fit.locate(question.queries)
        _PULLS[question] = fit.label_weights(points), errors
    weights, errors = _PULLS[question]
    return ((each, weights[each], float(errors[each])) for each in question.unsettled().tolist())


def gains(threat: Threat, side: Side, weights: Floats, error: float) -> Floats:
    """The most that each label can add, if its weight may be out by `error`."""
    known, key = _ROOMS.setdefault(threat, {}), side.weights.tobytes()
    if key not in known:
        if len(known) > 1:  # Many classes on a long table would fill the memory.
            del known[next(iter(known))]
        known[key] = label_room(side, threat.limits, threat.context.y)
    down, up = known[key]
    with np.errstate(invalid="ignore", over="ignore"):
        rising, falling = error + weights, error - weights
        rising *= up
        falling *= down
        best = np.maximum(rising, falling)
        # Unlimited room without a pull gives NaN, which fmax passes over.
        return np.fmax(np.fmax(rising, falling), 0) if np.isnan(best.max()) else best


def leading(values: Floats, enough: float) -> tuple[Floats, Floats]:
    """The largest values in order, and their running sums: all, or until those reach `enough`."""
    with np.errstate(over="ignore"):
        if len(values) > _FEW_ENOUGH_TO_SORT:
            # A sample guesses where to cut. A poor guess costs only the time of sorting all.
            sample = np.sort(values[::_STRIDE])[::-1]
            reached = int(np.searchsorted(np.cumsum(sample), 1.5 * enough / _STRIDE))
            top = np.sort(values[values >= sample[min(reached + 8, len(sample) - 1)]])[::-1]
            if (totals := np.cumsum(top))[-1] >= enough:
                return top, totals
        top = np.sort(values)[::-1]
        return top, np.cumsum(top)

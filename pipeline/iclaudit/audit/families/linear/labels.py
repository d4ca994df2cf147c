"""Label edits on a linear fit (Meyer, Albarghouthi and D'Antoni, arXiv 2304.10655)."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threat import label_extremes, label_room
from iclaudit.audit.core.threats import ChangeBoth, ChangeLabels
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.tables.context import Floats

_FEW_ENOUGH_TO_SORT = 4096
_STRIDE = 32
# An edit overshoots by this share, so that a refit elsewhere also sees the goal reached.
_OVERSHOOT = 1e-6


def _weights_and_errors(question: Question) -> tuple[Floats, Floats]:
    assert isinstance(question.model, LinearModel)
    return question.model.label_weights(question.context, question.queries)


def label_pulls(question: Question) -> Iterator[tuple[int, Floats, float]]:
    """Each unsettled query, the labels' weights in its prediction, and how far those may be out."""
    weights, errors = question.state.keep_for(question, _weights_and_errors)
    return ((each, weights[each], float(errors[each])) for each in question.unsettled().tolist())


def _rooms(question: Question) -> Callable[[bytes], tuple[Floats, Floats]]:
    @functools.lru_cache(2)  # Many classes on a long table would fill the memory.
    def room(weights: bytes) -> tuple[Floats, Floats]:
        side = Side(0, np.frombuffer(weights), 0.0, 0.0)
        return label_room(side, question.threat.limits, question.context.y)

    return room


def label_gains(question: Question, side: Side, weights: Floats, error: float) -> Floats:
    """The most that each label can add, if its weight may be out by `error`."""
    down, up = question.state.keep_for(question, _rooms)(side.weights.tobytes())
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


class LabelProof(Proof):
    """A prediction is a weighted sum of the labels, so k rows do at most their k largest gains."""

    cost = 1
    threats = (ChangeLabels, ChangeBoth)

    def applies(self, question: Question) -> bool:
        return isinstance(question.model, LinearModel) and question.threat.only_changes_labels

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        labels = question.context.y
        # Widened limits carry the labels' own rounding along.
        coarseness = np.spacing(np.abs(labels).max()) / (np.ptp(labels) or np.inf)
        for query, weights, error in label_pulls(question):
            rows = []
            for side in question.goal.sides(query):
                need = side.need * (1 - 1e-9 - 4 * coarseness) - side.rounding
                _, totals = leading(label_gains(question, side, weights, error), need)
                rows.append(1.0 + float(np.searchsorted(totals, need)))
            yield query, question.goal.fewest(rows)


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
    np.minimum(label_gains(question, side, weights, 0), gains, out=gains)
    # The second size is for when the first comes within rounding of the goal.
    needs = side.need, side.need + 8 * side.rounding
    top, totals = leading(gains, needs[1])
    for need in needs:
        if 0 < need <= totals[-1]:
            last = int(np.searchsorted(totals, need))
            yield _Option(last + 1, top[last], side, gains)


def _edit(question: Question, weights: Floats, option: _Option) -> Edit:
    context = question.context
    limits = question.threat.limits
    size, least, side, gains = option
    rows = np.flatnonzero(gains >= least)
    rows = rows[np.argsort(-gains[rows], kind="stable")[:size]]
    worst, best = label_extremes(side, limits, context.y[rows])
    labels = np.where(weights[rows] > 0, best, worst)
    last = rows[-1]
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
            if option.size > question.bounds(query).at_least:
                later.append(option)
            else:  # No other side can do better than the proof.
                yield option
        if not question.rows_to_try(query):
            return
    yield from sorted(later, key=lambda option: option.size)


class LabelSearch(Search):
    """The labels with the largest gains go first, which is optimal."""

    cost = 2

    def applies(self, question: Question) -> bool:
        # Passing one rival at a time does not force a class past them all.
        has_rivals = question.goal.every and len(question.context.classes) > 2
        is_linear = isinstance(question.model, LinearModel)
        return is_linear and question.threat.changes_labels and not has_rivals

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        for query, computed, error in label_pulls(question):
            may_be_zero = np.abs(computed) <= error
            weights = np.where(may_be_zero, 0, computed) if may_be_zero.any() else computed
            for option in _smallest_first(question, query, weights):
                if option.size <= question.rows_to_try(query):
                    yield query, _edit(question, weights, option)

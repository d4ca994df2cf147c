"""The exact number of poisoned labels that changes a ridge or least-squares prediction.

The prediction is Σ h_i y_i, where the weights h depend only on the features and the query. If label
i may fall by down_i or rise by up_i, it can raise the prediction by

    gain_i = max(h_i up_i, -h_i down_i) >= 0,

whatever happens to the other labels. So k labels raise it by at most the sum of the k largest
gains, and moving those labels to their limits achieves that. The first fact is the proof, and the
second is the attack. For classes, y_i is the value that one side of the goal gives to row i's
class: for example 1 for a rival class, -1 for the predicted one, and 0 for any other.

The argument is that of Meyer, Albarghouthi and D'Antoni, "The Dataset Multiplicity Problem: How
Unreliable Data Impacts Predictions" (arXiv 2304.10655). The allowances for rounding are this
project's own.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threat import label_extremes, label_room
from iclaudit.audit.core.threats import ChangeBoth, ChangeLabels
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.tables.context import Floats

_FEW_ENOUGH_TO_SORT = 4096
_SAMPLE_STRIDE = 32
# An edit overshoots by this fraction, so that a refit elsewhere also sees the goal reached.
_OVERSHOOT = 1e-6


def _weights_and_errors(question: Question) -> tuple[Floats, Floats]:
    """Return the labels' weights in all predictions, [queries, rows], and each query's error."""
    assert isinstance(question.model, LinearModel)
    return question.model.label_weights(question.context, question.queries)


def unsettled_label_weights(question: Question) -> Iterator[tuple[int, Floats, float]]:
    """Iterate over the labels' weights in each prediction whose bounds have not met yet.

    Args:
        question: A question about a linear model.

    Returns:
        For each such query: its index, the weights, [rows], and a bound on their rounding error.
    """
    weights, errors = question.state.keep_for(question, _weights_and_errors)
    return ((each, weights[each], float(errors[each])) for each in question.unsettled().tolist())


def _cached_label_room(question: Question) -> Callable[[bytes], tuple[Floats, Floats]]:
    """Return a cached function that gives how far each label may fall and rise.

    Its argument is the weights of one side of the goal, as bytes so that they can be a cache key.
    """

    @functools.lru_cache(2)  # Many classes on a long table would fill the memory.
    def room(side_weights: bytes) -> tuple[Floats, Floats]:
        side = Side(0, np.frombuffer(side_weights), 0.0, 0.0)
        return label_room(side, question.threat.limits, question.context.y)

    return room


def label_gains(question: Question, side: Side, weights: Floats, error: float) -> Floats:
    """Return the most that poisoning each label can move a linear prediction towards a goal.

    Args:
        question: Gives the clean labels and their limits.
        side: The direction in which the prediction must move.
        weights: [rows]. Each label's weight in the prediction.
        error: How far each weight may be off. The error counts in the attacker's favour.
    """
    down, up = question.state.keep_for(question, _cached_label_room)(side.weights.tobytes())
    with np.errstate(invalid="ignore", over="ignore"):
        rising, falling = error + weights, error - weights
        rising *= up
        falling *= down
        best = np.maximum(rising, falling)
        if np.isnan(best.max()):
            # A weight of 0 times unlimited room gives NaN, which fmax passes over.
            return np.asarray(np.fmax(np.fmax(rising, falling), 0))
        return best


def largest_until(values: Floats, enough: float) -> tuple[Floats, Floats]:
    """Sort the largest values, without sorting many more than it takes to reach a given sum.

    Args:
        values: [rows]. Numbers that are not negative.
        enough: The sum to reach.

    Returns:
        The largest values in falling order, and their cumulative sums. Either the last sum is at
        least `enough`, or all values are there.
    """
    with np.errstate(over="ignore"):
        if len(values) > _FEW_ENOUGH_TO_SORT:
            # A sample guesses where to cut. A poor guess costs only the time of sorting all.
            sample = np.sort(values[::_SAMPLE_STRIDE])[::-1]
            reached = int(np.searchsorted(np.cumsum(sample), 1.5 * enough / _SAMPLE_STRIDE))
            cutoff = sample[min(reached + 8, len(sample) - 1)]
            top = np.sort(values[values >= cutoff])[::-1]
            totals = np.cumsum(top)
            if totals[-1] >= enough:
                return top, totals
        top = np.sort(values)[::-1]
        return top, np.cumsum(top)


class LabelProof(Proof):
    """A lower bound on the poisoned labels that change a ridge or least-squares prediction.

    The prediction is a weighted sum of the labels, so k labels move it by at most the sum of their
    k largest gains. Up to rounding, this is exact unless one class must overtake several at once.
    """

    cost = 1
    threats = (ChangeLabels, ChangeBoth)

    @override
    def applies(self, question: Question) -> bool:
        return isinstance(question.model, LinearModel) and question.threat.only_changes_labels

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        labels = question.context.y
        # Widened limits are computed from the labels, and so inherit their relative rounding error.
        label_error = np.spacing(np.abs(labels).max()) / (np.ptp(labels) or np.inf)
        for query, weights, error in unsettled_label_weights(question):
            rows_by_side = []
            for side in question.goal.sides(query):
                need = side.need * (1 - 1e-9 - 4 * label_error) - side.rounding
                _, totals = largest_until(label_gains(question, side, weights, error), need)
                rows_by_side.append(1.0 + float(np.searchsorted(totals, need)))
            yield query, question.goal.fewest(rows_by_side)


class _RelabellingPlan(NamedTuple):
    """A plan to meet one side of a goal by poisoning the labels that move the prediction most.

    Attributes:
        size: How many labels to change.
        smallest_gain: The gain of the last of those labels.
        side: The direction in which the prediction must move, and how far.
        gains: [rows]. How far each label can move the prediction.
    """

    size: int
    smallest_gain: float
    side: Side
    gains: Floats


def _plans(question: Question, side: Side, weights: Floats) -> Iterator[_RelabellingPlan]:
    """Yield the fewest labels to poison for one side of a goal, and then with a safety margin.

    Args:
        question: Gives the clean labels and their limits.
        side: The direction in which the prediction must move, and how far.
        weights: [rows]. Each label's weight in the prediction.
    """
    # Gains are capped at a large multiple of the weights. So if several labels have room beyond any
    # need, the one with the largest weight comes first, and it has to change least.
    gains = np.abs(weights)
    gains *= (side.need + side.rounding) * 1e3 * len(weights)
    np.minimum(label_gains(question, side, weights, 0), gains, out=gains)
    # The second plan is for when the first comes within rounding of the goal.
    safe_need = side.need + 8 * side.rounding
    top, totals = largest_until(gains, safe_need)
    for need in (side.need, safe_need):
        if 0 < need <= totals[-1]:
            last = int(np.searchsorted(totals, need))
            yield _RelabellingPlan(last + 1, top[last], side, gains)


def _edit_for(question: Question, weights: Floats, plan: _RelabellingPlan) -> Edit:
    """Return the edit that moves a plan's labels to their limits, the last only as far as needed.

    Args:
        question: Gives the clean labels and their limits.
        weights: [rows]. Each label's weight in the prediction.
        plan: Which labels to change, and towards which side of the goal.
    """
    context = question.context
    limits = question.threat.limits
    size, smallest_gain, side, gains = plan
    rows = np.flatnonzero(gains >= smallest_gain)
    rows = rows[np.argsort(-gains[rows], kind="stable")[:size]]
    lowest, highest = label_extremes(side, limits, context.y[rows])
    labels = np.where(weights[rows] > 0, highest, lowest)
    last = rows[-1]
    if not (context.classes or limits.two_valued[-1]):
        shortfall = side.need * (1 + _OVERSHOOT) + 8 * side.rounding - gains[rows[:-1]].sum()
        step = max(shortfall, 0) / abs(weights[last])
        if limits.whole[-1]:
            step = np.ceil(step)
        room = labels[-1] - context.y[last]
        if step < abs(room):
            labels[-1] = context.y[last] + np.sign(room) * step
    return Edit.relabelling(context, rows, labels)[labels != context.y[rows]]


def _smallest_plans_first(
    question: Question, query: int, weights: Floats
) -> Iterator[_RelabellingPlan]:
    """Yield plans to poison labels for every side of a query's goal, those of fewer rows first.

    A plan that meets the proved lower bound is yielded at once, since no other can be smaller. If
    that settles the query, the remaining sides are skipped.

    Args:
        question: Gives the goal, and the bounds that are known so far.
        query: The index of the query.
        weights: [rows]. Each label's weight in the query's prediction.
    """
    later = []
    for side in question.goal.sides(query):
        for plan in _plans(question, side, weights):
            if plan.size > question.bounds(query).at_least:
                later.append(plan)
            else:
                yield plan
        if not question.rows_to_try(query):
            return
    yield from sorted(later, key=lambda plan: plan.size)


class LabelSearch(Search):
    """The optimal label-poisoning attack on a linear model: change the most influential labels.

    Labels are ranked by their weight in the prediction times the room that they have to move.
    """

    cost = 2

    @override
    def applies(self, question: Question) -> bool:
        # Overtaking one rival class at a time does not make a class overtake them all.
        has_rivals = question.goal.every and len(question.context.classes) > 2
        is_linear = isinstance(question.model, LinearModel)
        return is_linear and question.threat.changes_labels and not has_rivals

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        for query, computed, error in unsettled_label_weights(question):
            may_be_zero = np.abs(computed) <= error
            weights = np.where(may_be_zero, 0, computed) if may_be_zero.any() else computed
            for plan in _smallest_plans_first(question, query, weights):
                if plan.size <= question.rows_to_try(query):
                    yield query, _edit_for(question, weights, plan)

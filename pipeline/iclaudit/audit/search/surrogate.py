"""A ridge regression that stands in for the audited model, to guide a search at no cost in refits.

Editing a row changes the surrogate's normal equations by terms of rank one, so the effect of any
edit is cheap to compute. The surrogate only suggests edits, which are then tried on the real model.
"""

import functools

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix, standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.search.ridge import NormalEquations, RidgeFit, targets
from iclaudit.tables.context import Floats, Indices

_DEFAULT_PENALTY = 1.0
_MIN_PENALTY = 1e-6
_OVERSHOOT = 1.5  # The real model may need more than its surrogate does.
_MAX_SIDES = 3


def likeliest_sides(question: Question, query: int) -> list[Side]:
    """Return the directions in which to attack a query's prediction, the most promising first.

    For a number, the direction in which the labels reach furthest beyond the prediction comes
    first. For classes, the nearest rivals do. If every rival must be beaten, only the farthest is
    returned.

    Args:
        question: The question that the query belongs to.
        query: The query's index.
    """
    sides = sorted(question.goal.sides(query), key=lambda side: side.need)
    if not question.context.classes:
        clean = question.goal.clean.values[query]
        sides.sort(key=lambda side: (side.of(clean) - side.of(question.context.y)).min())
    return sides[-1:] if question.goal.every else sides


class RidgeSurrogate:
    """A ridge fit to a question's clean context, which approximates the audited model.

    It takes the model's own penalty if the model is linear. The "candidates" are the rows that an
    edit may name: those of the context and of any pool, in the order of `Threat.with_pool`.

    Args:
        question: The question whose context is fitted.

    Attributes:
        design: The encoder of the features.
        fit: The ridge fit, which also defines the whitened coordinates of a row.
    """

    def __init__(self, question: Question) -> None:
        self.question = question
        self.context = question.context
        self.threat = question.threat
        self.design = DesignMatrix(self.context)
        penalty = question.model.traits.penalty
        penalty = _DEFAULT_PENALTY if penalty is None else max(penalty, _MIN_PENALTY)
        self.fit = RidgeFit(self.design, self.context.x, penalty)

    @functools.cached_property
    def candidate_features(self) -> Floats:
        """The raw features of the context's and the pool's rows, indexed by an edit's `rows`."""
        return self.threat.with_pool.x

    @functools.cached_property
    def candidate_points(self) -> Floats:
        """The whitened coordinates of the context's and the pool's rows."""
        return self.fit.coordinates(self.candidate_features)

    @functools.cached_property
    def spread(self) -> Floats:
        """The standard deviation of each column of the clean context, with the label's last."""
        return np.nan_to_num(standard_deviation(self.context.cells()))

    def fitted_values(self) -> Floats:
        """Return the ridge predictions at the context's and the pool's rows, as [rows, outputs]."""
        return self.candidate_points @ (self.fit.rows.T @ targets(self.context, self.context.y))

    def finite_limits(self, need: float) -> Limits:
        """Return the threat's limits, with any widened numeric range cut to a finite one.

        A feature may lie 30 standard deviations outside the data, since further out a row's own
        leverage cancels its influence. A label has no such ceiling, and may go much further.

        Args:
            need: The distance that the prediction must move, which scales a label's range.
        """
        limits = self.threat.limits
        if not limits.widen:
            return limits
        reach = np.append(30 * self.spread[:-1], 1e6 * max(self.spread[-1], need))
        reach = np.where([column.is_numeric for column in limits.columns], reach, np.inf)
        reach[limits.two_valued] = np.inf
        cells = self.context.cells()
        return limits.within(np.fmin.reduce(cells) - reach, np.fmax.reduce(cells) + reach)

    def targets(self, query: int) -> list["SurrogateTarget"]:
        """Return a problem to solve for each of the likeliest directions of attack on a `query`."""
        sides = likeliest_sides(self.question, query)
        return [SurrogateTarget(self, query, side) for side in sides[:_MAX_SIDES]]


class SurrogateTarget:
    """An attack on one query in one direction, reduced to raising one output of a ridge fit.

    Each label is replaced by its centred value to the attacker, so numbers and classes alike become
    one regression, whose prediction at the query must rise from `clean` to `goal_value`.

    Args:
        surrogate: The ridge fit to the clean context.
        query: The query's index.
        side: The direction in which to push its prediction.

    Attributes:
        limits: The threat's limits, made finite.
        values: [rows]. The centred value of each clean label.
        point: The query's whitened coordinates.
        clean: The surrogate's prediction at `point` before any edit.
        goal_value: The prediction at which a search on the surrogate may stop. It overshoots the
            real goal, since the real model may need more rows.
    """

    def __init__(self, surrogate: RidgeSurrogate, query: int, side: Side) -> None:
        self.surrogate = surrogate
        self.query = query
        self.side = side
        self.context = surrogate.context
        self.threat = surrogate.threat
        self.fit = surrogate.fit
        self.question = surrogate.question
        self.design = surrogate.design
        self.limits = surrogate.finite_limits(side.need)
        self._mean = side.of(self.context.y).mean()
        self.values = self.value(self.context.y)
        self._equations = NormalEquations(self.fit, self.values)
        self.aim_at(self.fit.coordinates(self.question.queries[[self.query]])[0])

    def aim_at(self, point: Floats) -> None:
        """Attack the prediction at this whitened `point`, and update `clean` and `goal_value`."""
        self.point = point
        self.clean = float(self.point @ self._equations.moment)
        if self.context.classes:
            # A classifier's scores are in units of its own, so the surrogate goes well past a tie.
            self.goal_value = max(0.5 - self._mean, self.clean + 0.5)
        else:
            self.goal_value = self.clean + _OVERSHOOT * self.side.need

    def value(self, labels: Floats) -> Floats:
        """Return each of the `labels` as a centred regression target, where higher helps more."""
        return np.asarray(self.side.of(labels) - self._mean)

    def solve(self, rows: Indices, points: Floats, values: Floats) -> tuple[Floats, Floats]:
        """Refit the ridge surrogate with some rows removed and others added.

        Args:
            rows: The indices of the rows to remove. Negative ones are ignored.
            points: [new rows, coordinates]. The whitened coordinates of the rows to add.
            values: [new rows]. Their regression targets, from `value`.

        Returns:
            The inverse of the Gram matrix, and the fitted weights, both in whitened coordinates.
        """
        # A little more on the diagonal keeps it invertible when a direction loses all its rows.
        gram, moment = self._equations.after(rows, points, values, diagonal=1 + 1e-12)
        inverse = np.asarray(np.linalg.inv(gram), np.float64)
        return inverse, inverse @ moment

    def after(self, edit: Edit) -> tuple[Floats, Floats]:
        """Refit the surrogate after an `edit`, and return the inverse Gram matrix and weights."""
        cells = edit.cells[~edit.dropped]
        return self.solve(edit.rows, self.fit.coordinates(cells[:, :-1]), self.value(cells[:, -1]))

    def _old_cells(self, rows: Indices) -> Floats:
        """Return the clean features and label of the `rows`, with NaN for an added row."""
        return np.where(rows[:, None] < 0, np.nan, self.context.cells(np.maximum(rows, 0)))

    def box(self, rows: Indices) -> tuple[Floats, Floats]:
        """Return the lower and upper limits on the standardised features of these `rows`.

        Each is [rows, encoded columns]. The one-hot columns of an editable category are relaxed to
        the whole interval from 0 to 1, before standardising.
        """
        design = self.design
        low, high = map(design.expand, self.limits.box(self._old_cells(rows)[:, :-1], slice(-1)))
        is_category = np.isin(design.feature_of, design.categories)
        is_relaxed = is_category & self.limits.editable[design.feature_of]
        ends = np.where(is_relaxed, 0.0, low), np.where(is_relaxed, 1.0, high)
        low, high = (np.nan_to_num((end - design.centre) / design.spread) for end in ends)
        return low, high

    @functools.cached_property
    def blocks(self) -> list[Indices]:
        """The encoded columns of each one-hot group, in which a row must have exactly one 1."""
        groups = [[feature] for feature in self.design.categories]
        groups += [list(group.columns) for group in self.limits.one_hot if group.complete]
        return [np.flatnonzero(np.isin(self.design.feature_of, group)) for group in groups]

    def corner(self, slope: Floats, low: Floats, high: Floats) -> Floats:
        """Return for each row the corner of its feature box that maximises a linear function.

        Only one column of each one-hot group takes its upper limit.

        Args:
            slope: [rows, encoded columns]. The function's gradient.
            low: The lower limits from `box`, of the same shape.
            high: The upper limits from `box`.
        """
        takes_high = slope > 0
        for block in self.blocks:
            gains = (slope * (high - low))[:, block]
            takes_high[:, block] = np.arange(len(block)) == gains.argmax(axis=1)[:, None]
        return np.where(takes_high, high, low)

    def labels_for(self, rows: Indices, influences: Floats) -> Floats:
        """Return the legal label for each row that moves the query furthest the attacker's way.

        Args:
            rows: The indices of the rows, which are negative for added ones.
            influences: [rows]. Each row's influence on the query. A positive one gets the label of
                highest value, and any other the label of lowest value.
        """
        worst, best = label_extremes(self.side, self.limits, self._old_cells(rows)[:, -1])
        return np.where(influences > 0, best, worst)

    def edit_of(self, rows: Indices, scaled: Floats, labels: Floats) -> Edit:
        """Return the edit that gives rows these features and labels, projected onto the limits.

        Args:
            rows: [entries]. The indices of the rows, which are negative for added ones.
            scaled: [entries, encoded columns]. Their new features, standardised.
            labels: [entries]. Their new labels.
        """
        x = self.design.collapse(self.design.centre + self.design.spread * scaled)
        wanted = np.column_stack([x, labels])
        return Edit.of(rows, self.limits.nearest(wanted, self._old_cells(rows)))

"""A ridge fit that stands in for the model. An edited row changes it by a term of rank one."""

import functools

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix, standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.search.ridge import NormalEquations, RidgeFit
from iclaudit.tables.context import Floats, Indices

_PENALTY = 1.0
_LEAST_PENALTY = 1e-6
_OVERSHOOT = 1.5  # The real model may need more than its surrogate does.
_MOST_SIDES = 3


def largest(gains: Floats, count: int) -> Indices:
    """The positions of the largest gains, in order, without sorting them all."""
    near = np.flatnonzero(gains >= np.partition(gains, -count)[-count])
    return near[np.argsort(-gains[near], kind="stable")[:count]]


def likeliest_sides(question: Question, query: int) -> list[Side]:
    """For a number, first the side with more room; for classes, the nearest rivals.

    Where every rival must be passed, it is the farthest alone.
    """
    sides = sorted(question.goal.sides(query), key=lambda side: side.need)
    if not question.context.classes:
        clean = question.goal.clean.values[query]
        sides.sort(key=lambda side: (side.of(clean) - side.of(question.context.y)).min())
    return sides[-1:] if question.goal.every else sides


class RidgeSurrogate:
    def __init__(self, question: Question) -> None:
        self.question = question
        self.context = question.context
        self.threat = question.threat
        self.design = DesignMatrix(self.context)
        penalty = question.model.traits.penalty
        penalty = _PENALTY if penalty is None else max(penalty, _LEAST_PENALTY)
        self.fit = RidgeFit(self.design, self.context.x, penalty)

    @functools.cached_property
    def sites(self) -> Floats:
        """The features of the context and of the pool, such that an edit's `rows` index them."""
        return self.threat.with_pool.x

    @functools.cached_property
    def site_points(self) -> Floats:
        return self.fit.coordinates(self.sites)

    @functools.cached_property
    def spread(self) -> Floats:
        return np.nan_to_num(standard_deviation(self.context.cells()))

    def finite_limits(self, need: float) -> Limits:
        """Far beyond the data, a row's own leverage cancels its pull. Labels may go further."""
        limits = self.threat.limits
        if not limits.widen:
            return limits
        reach = np.append(30 * self.spread[:-1], 1e6 * max(self.spread[-1], need))
        reach = np.where([column.is_numeric for column in limits.columns], reach, np.inf)
        reach[limits.two_valued] = np.inf
        cells = self.context.cells()
        return limits.within(np.fmin.reduce(cells) - reach, np.fmax.reduce(cells) + reach)

    def targets(self, query: int) -> list["SurrogateTarget"]:
        sides = likeliest_sides(self.question, query)
        return [SurrogateTarget(self, query, side) for side in sides[:_MOST_SIDES]]


class SurrogateTarget:
    """The surrogate's view of one side of one query: a scalar to raise from `clean` to `far`."""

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
        side = self.side
        self.point = point
        self.clean = float(self.point @ self._equations.moment)
        # A classifier's scores are in units of its own, so the surrogate goes well past a tie.
        past_a_tie = max(0.5 - self._mean, self.clean + 0.5)
        self.far = past_a_tie if self.context.classes else self.clean + _OVERSHOOT * side.need

    def value(self, labels: Floats) -> Floats:
        return np.asarray(self.side.of(labels) - self._mean)

    def solve(self, rows: Indices, points: Floats, values: Floats) -> tuple[Floats, Floats]:
        """The inverse Gram matrix and the weights, with `rows` gone and new `points` added."""
        # A little more on the diagonal keeps it invertible when a direction loses all its rows.
        gram, moment = self._equations.after(rows, points, values, diagonal=1 + 1e-12)
        inverse = np.asarray(np.linalg.inv(gram), np.float64)
        return inverse, inverse @ moment

    def after(self, edit: Edit) -> tuple[Floats, Floats]:
        cells = edit.cells[~edit.dropped]
        return self.solve(edit.rows, self.fit.coordinates(cells[:, :-1]), self.value(cells[:, -1]))

    def _old_cells(self, rows: Indices) -> Floats:
        return np.where(rows[:, None] < 0, np.nan, self.context.cells(np.maximum(rows, 0)))

    def box(self, rows: Indices) -> tuple[Floats, Floats]:
        """The standardised features that these rows may take, with categories as shares."""
        design = self.design
        low, high = map(design.expand, self.limits.box(self._old_cells(rows)[:, :-1], slice(-1)))
        free = (
            np.isin(design.feature_of, design.categories) & self.limits.editable[design.feature_of]
        )
        ends = np.where(free, 0.0, low), np.where(free, 1.0, high)
        low, high = (np.nan_to_num((end - design.centre) / design.spread) for end in ends)
        return low, high

    @functools.cached_property
    def blocks(self) -> list[Indices]:
        """The sets of columns of which a row has just one."""
        groups = [[feature] for feature in self.design.categories]
        groups += [list(group.columns) for group in self.limits.one_hot if group.complete]
        return [np.flatnonzero(np.isin(self.design.feature_of, group)) for group in groups]

    def corner(self, slope: Floats, low: Floats, high: Floats) -> Floats:
        """The legal features that lie furthest along `slope`."""
        up = slope > 0
        for block in self.blocks:
            merit = (slope * (high - low))[:, block]
            up[:, block] = np.arange(len(block)) == merit.argmax(axis=1)[:, None]
        return np.where(up, high, low)

    def labels_for(self, rows: Indices, pulls: Floats) -> Floats:
        """The best legal label for each row that pulls on the query, and the worst for the rest."""
        worst, best = label_extremes(self.side, self.limits, self._old_cells(rows)[:, -1])
        return np.where(pulls > 0, best, worst)

    def edit_of(self, rows: Indices, scaled: Floats, labels: Floats) -> Edit:
        """The nearest legal cells, entry for entry."""
        x = self.design.collapse(self.design.centre + self.design.spread * scaled)
        wanted = np.column_stack([x, labels])
        return Edit.of(rows, self.limits.nearest(wanted, self._old_cells(rows)))

"""A linear fit to some or all of the clean rows, with what every query's certificate needs."""

import functools

import numpy as np

from iclaudit.audit.core.question import Question
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.families.linear.rows.region import NewRowRegion
from iclaudit.audit.families.linear.rows.subset_leverage import SubsetLeverageBound
from iclaudit.audit.search.ridge import RidgeFit
from iclaudit.tables.context import Context, Flags, Floats


class SubsetFit:
    """A ridge or least-squares fit to a subset of the clean rows, and its geometry under a threat.

    Leaving rows out can only lower a sum of squared residuals, so a fit to any subset gives a lower
    bound on the loss of the whole table. Vectors are in this fit's whitened coordinates, in which
    its penalised Gram matrix is the identity. Nothing here depends on the labels.

    Args:
        question: The linear model, the threat and the queries.
        region: The rows that the attacker may write, or None if rows are only dropped.
        kept: [rows]. Whether each clean row is in the subset. All of them may be.

    Attributes:
        fit: The fit to the kept rows.
        rows: [rows, coordinates]. Every clean row, also those that are left out.
        query_points: [queries, coordinates].
        query_errors: [queries]. How far rounding may move each query's label weights.
        whitening: [columns + 1, coordinates]. The matrix that maps a row of the region, without its
            label, to coordinates.
    """

    def __init__(self, question: Question, region: NewRowRegion | None, kept: Flags) -> None:
        self.question = question
        self.region = region
        self.kept = kept
        context = question.context
        self._x = context.x if kept.all() else context.x[kept]
        self.fit = self._fit_to(self._x)
        self.query_points, self.query_errors = self.fit.locate(question.queries)
        self.rows = self.fit.rows if kept.all() else self.fit.coordinates(context.x)

        # The region is standardised as the fit to all rows is. That differs from this fit's scaling
        # only if the fit to all rows came from a leave-one-out update of a larger one.
        region_design = self._fit_to(context.x).design
        design = self.fit.design
        slopes = self.fit.basis * (region_design.spread / design.spread)[:, None]
        origin = self.fit.whiten(((region_design.centre - design.centre) / design.spread)[None])
        self.whitening = np.vstack([np.pad(slopes, [(0, 0), (0, 1)]), origin])

    def _fit_to(self, x: Floats) -> RidgeFit:
        """Return the audited linear model's fit to the features `x`, [rows, features]."""
        assert isinstance(self.question.model, LinearModel)
        columns = self.question.context.columns
        return self.question.model.linear_fit(Context(columns, x, np.zeros(len(x))))

    def _spans(self, x: Floats) -> bool:
        """Return whether every row of `x`, [rows, features], lies in the kept rows' affine span.

        Such rows obey every linear dependence between the columns. A fit of full rank spans all.
        """
        if self.fit.is_complete:
            return True
        constant = (self._x == self._x[0]).all(axis=0)
        if (x != self._x[0])[:, constant].any():
            return False
        return bool(self._fit_to(np.vstack([self._x, x])).basis.shape == self.fit.basis.shape)

    @functools.cached_property
    def spans_new_rows(self) -> bool:
        """Whether every row that the attacker may write lies in the span of the kept rows.

        A row outside the span raises the rank of a least-squares fit, and is then fitted exactly.
        """
        region = self.region
        if region is None or self.fit.is_complete:
            return True
        pool = self.question.threat.pool
        if pool is not None:
            return self._spans(pool.x)
        # A new row has one degree of freedom for each numeric column that can vary, and one fewer
        # than its values for each category. The kept rows span all those directions exactly if
        # making the variable columns constant lowers their rank by that number.
        varies = region.radius[:, :-2].any(axis=0) | region.unbounded
        degrees_of_freedom = varies.sum() + sum(len(block.corners) - 1 for block in region.blocks)
        for block in region.blocks:
            varies[block.columns] = True
        features = self.fit.design.feature_of[varies]
        frozen = self._x.copy()
        frozen[:, features] = frozen[0, features]
        frozen_rank = self._fit_to(frozen).basis.shape[1]
        return bool(frozen_rank + degrees_of_freedom == self.fit.basis.shape[1])

    def determines(self, query: int) -> bool:
        """Return whether this fit's coordinates describe the `query`'s prediction after an edit.

        That can fail only for rank-deficient least squares, whose loss has many minimisers. They
        all agree on a query in the rows' span. Any other query is predicted by the minimum-norm
        solution, which amounts to moving the query into the span. That move is the same after an
        edit only if the span is the same: no row is left out, and no new row lies outside it.
        """
        if self.kept.all() and self.spans_new_rows:
            return True
        return self._spans(self.question.queries[[query]])

    @functools.cached_property
    def subset_leverage(self) -> SubsetLeverageBound:
        """Bounds on the joint leverage of any k rows of the pool or, with no pool, k kept rows."""
        if self.question.threat.pool is None:
            return SubsetLeverageBound(self.rows * self.kept[:, None])
        assert self.region is not None
        return SubsetLeverageBound(self.region.middle[:, :-1] @ self.whitening)

    @functools.cached_property
    def max_squared_steps(self) -> Floats:
        """A bound on the squared distance that the attacker can move each row, [region's rows].

        An added row moves from the origin, so this bounds its leverage. The bound is infinite for a
        row that is left out, or that may leave the span or go arbitrarily far. Infinity is always
        safe, since the certificate then counts the new row's loss as 0.
        """
        assert self.region is not None
        if self.region.unbounded.any() or not self.spans_new_rows:
            return np.full(len(self.region.middle), np.inf)
        if self.question.threat.adds:
            return self.region.max_squared_distance(np.zeros(1), self.whitening)
        squared_steps = self.region.max_squared_distance(self.rows, self.whitening)
        return np.where(self.kept, squared_steps, np.inf)

    @functools.cached_property
    def witness_basis(self) -> Floats:
        """An orthonormal basis of the weight vectors that ignore every feature without limits.

        Only such weights give a bounded residual to every row that the attacker may write, so only
        they can bound the poisoned loss from above. The shape is [coordinates, basis vectors].
        """
        width = self.whitening.shape[1]
        if self.region is None or not self.region.unbounded.any():
            return np.eye(width)
        # Row j of the fit's basis maps weights to the coefficient of column j.
        unbounded = self.fit.basis[self.region.unbounded]
        unbounded = unbounded[unbounded.any(axis=1)]
        unbounded /= np.linalg.norm(unbounded, axis=1, keepdims=True)
        null_space = np.linalg.svd(unbounded)[2][len(unbounded) :]
        intercept = np.eye(width)[-1]
        return np.vstack([np.pad(null_space, [(0, 0), (0, 1)]), intercept]).T

"""What all queries share: a fit, the rows that it is sure of, and how edits can bear on it."""

import functools

import numpy as np

from iclaudit.audit.core.question import Question
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.families.linear.rows.region import Region
from iclaudit.audit.families.linear.rows.subset_leverage import SubsetLeverageBound
from iclaudit.audit.search.ridge import RidgeFit
from iclaudit.tables.context import Context, Flags, Floats


class Base:
    """The fit to the `kept` rows. Leaving rows out only lowers a loss, so it gives a lower bound.

    `whiten` maps a region's cells, less the label, to this fit's coordinates.
    """

    def __init__(self, question: Question, region: Region | None, kept: Flags) -> None:
        self.question = question
        self.region = region
        self.kept = kept
        context = question.context
        self._x = context.x if kept.all() else context.x[kept]
        self.fit = self._fit(self._x)
        self.points, self.errors = self.fit.locate(question.queries)
        self.rows = self.fit.rows if kept.all() else self.fit.coordinates(context.x)

        # The two scalings differ only where the clean fit was got by taking a row out of another.
        cells, own = self._fit(context.x).design, self.fit.design
        slopes = self.fit.basis * (cells.spread / own.spread)[:, None]
        origin = self.fit.whiten(((cells.centre - own.centre) / own.spread)[None])
        self.whiten = np.vstack([np.pad(slopes, [(0, 0), (0, 1)]), origin])

    def _fit(self, x: Floats) -> RidgeFit:
        assert isinstance(self.question.model, LinearModel)
        columns = self.question.context.columns
        return self.question.model.linear_fit(Context(columns, x, np.zeros(len(x))))

    def _spans(self, x: Floats) -> bool:
        """Whether these rows keep every dependence between the columns."""
        if self.fit.is_complete:
            return True
        constant = (self._x == self._x[0]).all(axis=0)
        if (x != self._x[0])[:, constant].any():
            return False
        return bool(self._fit(np.vstack([self._x, x])).basis.shape == self.fit.basis.shape)

    @functools.cached_property
    def holds_region(self) -> bool:
        """Whether every new row has coordinates here. If not, it may bring a new direction."""
        region = self.region
        if region is None or self.fit.is_complete:
            return True
        if (pool := self.question.threat.pool) is not None:
            return self._spans(pool.x)
        # It has if the rows span every way in which one may move. Then freezing the columns that
        # move lowers their rank by the number of those ways.
        moves = region.radius[:, :-2].any(axis=0) | region.unbounded
        freedom = moves.sum() + sum(len(block.corners) - 1 for block in region.blocks)
        for block in region.blocks:
            moves[block.columns] = True
        features = self.fit.design.feature_of[moves]
        frozen = self._x.copy()
        frozen[:, features] = frozen[0, features]
        return bool(self._fit(frozen).basis.shape[1] + freedom == self.fit.basis.shape[1])

    def determines(self, query: int) -> bool:
        """Whether the answer hangs on the loss alone, or on a rule for ties that no edit alters."""
        same_span = self.kept.all() and self.holds_region
        return bool(same_span) or self._spans(self.question.queries[[query]])

    @functools.cached_property
    def crowding(self) -> SubsetLeverageBound:
        """Of the pool's rows if there is one, and otherwise of the kept ones."""
        if self.question.threat.pool is None:
            return SubsetLeverageBound(self.rows * self.kept[:, None])
        assert self.region is not None
        return SubsetLeverageBound(self.region.middle[:, :-1] @ self.whiten)

    @functools.cached_property
    def travel(self) -> Floats:
        """The squared distance that each row may move; for a new row, its leverage.

        Infinity is always safe: the new row's loss then counts as 0.
        """
        assert self.region is not None
        if self.region.unbounded.any() or not self.holds_region:
            return np.full(len(self.region.middle), np.inf)
        if self.question.threat.adds:
            return self.region.farthest(np.zeros(1), self.whiten)
        return np.where(self.kept, self.region.farthest(self.rows, self.whiten), np.inf)

    @functools.cached_property
    def witnesses(self) -> Floats:
        """A basis of the fits whose residuals are bounded: they ignore every unbounded column."""
        width = self.whiten.shape[1]
        if self.region is None or not self.region.unbounded.any():
            return np.eye(width)
        ignored = self.fit.basis[self.region.unbounded]
        ignored = ignored[ignored.any(axis=1)]
        ignored /= np.linalg.norm(ignored, axis=1, keepdims=True)
        rest = np.linalg.svd(ignored)[2][len(ignored) :]
        return np.vstack([np.pad(rest, [(0, 0), (0, 1)]), np.eye(width)[-1]]).T

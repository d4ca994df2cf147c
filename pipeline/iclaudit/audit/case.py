"""What is audited: a context, what may be done to it, and how far a prediction must move."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from iclaudit.config.base import Kind

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# With the ranges lifted, an edit still stops at this many times a column's range.
_LIFTED = 1e6


class Edit(NamedTuple):
    """New cells, features then label, for some rows of the context."""

    rows: Indices
    cells: Floats

    def first(self, count: int) -> "Edit":
        return Edit(self.rows[:count], self.cells[:count])


class Limits(NamedTuple):
    low: Floats
    high: Floats
    two_valued: NDArray[np.bool_]
    editable: NDArray[np.bool_]


def limits_of(cells: Floats, kind: Kind, widen: float) -> Limits:
    """Each column's observed range, widened at both ends by `widen` times its own width."""
    low, high = cells.min(axis=0), cells.max(axis=0)
    two_valued = ((cells == low) | (cells == high)).all(axis=0) & math.isfinite(widen)
    margin = np.where(two_valued, 0, min(widen, _LIFTED) * (high - low))
    is_label = np.arange(cells.shape[1]) == cells.shape[1] - 1
    editable = np.where(is_label, kind != "feature", kind != "label")
    return Limits(low - margin, high + margin, two_valued, editable)


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    cells: Floats
    limits: Limits
    move: float

    @property
    def x(self) -> Floats:
        return self.cells[:, :-1]

    @property
    def y(self) -> Floats:
        return self.cells[:, -1]

    @property
    def labels_only(self) -> bool:
        return not self.limits.editable[:-1].any()

    @functools.cached_property
    def centre(self) -> Floats:
        """With `spread`, the scaling of every column. It comes from the clean context alone."""
        return np.asarray(self.cells.mean(axis=0))

    @functools.cached_property
    def spread(self) -> Floats:
        return np.where(np.ptp(self.cells, axis=0) > 0, self.cells.std(axis=0), 1.0)

    def standardised(self, x: Floats) -> Floats:
        return (x - self.centre[:-1]) / self.spread[:-1]

    def allowed(self, rows: Indices, cells: Floats) -> Edit:
        """The nearest edit of these rows that keeps to the limits."""
        low, high, two_valued, editable = self.limits
        cells = np.clip(cells, low, high)
        cells = np.where(two_valued, np.where(cells - low < high - cells, low, high), cells)
        return Edit(rows, np.where(editable, cells, self.cells[rows]))

    def edited(self, edit: Edit) -> tuple[Floats, Floats]:
        cells = self.cells.copy()
        cells[edit.rows] = edit.cells
        return cells[:, :-1], cells[:, -1]

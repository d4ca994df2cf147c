"""Ridge and least squares with an intercept, in float64, with a bound on their rounding.

Everything is done in coordinates in which the normal equations are the identity. There a row `u`
pulls on a query `q` by `u . q`, and the fitted weights are `rows.T @ labels`.
"""

import copy
import functools
from typing import Protocol, runtime_checkable

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix
from iclaudit.audit.core.model import Prediction
from iclaudit.tables.context import Context, Floats, Indices

_EPSILON = np.finfo(float).eps
# Past this relative error, first-order bounds on rounding no longer hold.
_FIRST_ORDER = 0.01
# Beyond this share of its own spread, a column's rounding could pass for a dependence.
_COARSE = 1e-4


def targets(context: Context, labels: Floats) -> Floats:
    """Labels as [rows, outputs]: classes are fitted as columns of 0 and 1."""
    if context.classes:
        return np.asarray(labels[:, None] == np.arange(len(context.classes)), np.float64)
    return labels[:, None]


class RidgeFit:
    """The fit to the features `x`. Where least squares has many solutions, it takes the shortest.

    Columns that depend on each other to within the rounding of their raw values count as exactly
    dependent: centring `end = start + used` leaves noise that must not be fitted.
    """

    def __init__(self, design: DesignMatrix, x: Floats, penalty: float) -> None:
        self.design = design
        self.penalty = penalty
        self.count = len(x)
        # Each refit sums down the columns, which is several times faster if they lie in one piece.
        self._scaled = np.asfortranarray(design.standardise(x))
        self._mean = self._scaled.mean(axis=0)
        low, high = (end(self._scaled, axis=0) for end in (np.min, np.max))
        self._mean[low == high] = low[low == high]  # So a constant column centres to exactly 0.
        self._live = live = (low < high) | (penalty > 0)
        centred = (self._scaled - self._mean)[:, live]
        tall = self.count > live.sum()
        root = np.linalg.qr(centred, mode="r") if tall and live.any() else centred
        _, singular, right = np.linalg.svd(root)
        singular = np.pad(singular, (0, len(right) - len(singular)))

        # How far each cell may lie from what the file says, with the decomposition's own error.
        size = np.abs(design.centre) + design.spread * np.maximum(-low, high)
        self._noise = np.where(low < high, 2 * np.spacing(size) / design.spread, 0.0)
        self.coarse = self._noise > _COARSE
        self._noise += 8 * _EPSILON * singular.max(initial=0) / self.count**0.5
        floor = 2 * self.count**0.5 * np.abs(right) @ self._noise[live]
        kept = (singular > floor) | (penalty > 0)
        self._floor = float(np.linalg.norm(floor[~kept]))

        self.basis = np.zeros((len(live), kept.sum()))
        self.basis[live] = right[kept].T / np.sqrt(singular[kept] ** 2 + penalty)
        self._null = right[~kept].T

    @property
    def is_complete(self) -> bool:
        """Whether the coordinates cover every direction in which a new row might lie."""
        return bool(self.basis.shape[0] == self.basis.shape[1])

    def whiten(self, scaled: Floats) -> Floats:
        """The coordinates of standardised features. The last is the intercept's."""
        intercept = np.full(len(scaled), self.count**-0.5)
        return np.column_stack([(scaled - self._mean) @ self.basis, intercept])

    def coordinates(self, x: Floats) -> Floats:
        return self.whiten(self.design.standardise(x))

    @functools.cached_property
    def rows(self) -> Floats:
        return self.whiten(self._scaled)

    @functools.cached_property
    def relative_error(self) -> float:
        """How far rounding may have moved `rows`, as a matrix whose norm is at most 1."""
        error = self.count**0.5 * self._noise @ np.linalg.norm(self.basis, axis=1) + _EPSILON
        return float(error) if error < _FIRST_ORDER and not self.coarse.any() else np.inf

    def locate(self, queries: Floats) -> tuple[Floats, Floats]:
        """The queries' coordinates, and how far rounding may move each one's label weights."""
        scaled = self.design.standardise(queries)
        noise = (
            self._noise + 2 * np.spacing(np.abs(self.design.expand(queries))) / self.design.spread
        )
        noise = np.nan_to_num(noise) + 2 * _EPSILON * np.abs(scaled)
        error = noise @ np.linalg.norm(self.basis, axis=1)
        if self._null.size:
            error += self._move_into_span(scaled, noise[:, self._live])
        points = self.whiten(scaled)
        return points, error + 4 * self.relative_error * np.linalg.norm(points, axis=1)

    def _move_into_span(self, scaled: Floats, noise: Floats) -> Floats:
        """Moves queries that break the columns' dependence, in place, and bounds the error.

        Each goes where the shortest solution in the table's own units predicts the same.
        """
        outside = (scaled - self._mean)[:, self._live] @ self._null
        uncertainty = np.linalg.norm(noise @ np.abs(self._null), axis=1)
        uncertainty += self._floor * np.linalg.norm((scaled - self._mean) @ self.basis, axis=1)
        breaks = np.linalg.norm(outside, axis=1) > uncertainty
        if not breaks.any():
            return np.zeros(len(scaled))
        spread = self.design.spread[self._live]
        shrink = (spread.min() / spread)[:, None]
        left, singular, right = np.linalg.svd(shrink * self._null, full_matrices=False)
        gain = np.linalg.norm(shrink * self.basis[self._live])
        slip = self._floor * gain + 8 * _EPSILON * len(singular)
        if slip > _FIRST_ORDER * singular[-1]:
            return np.where(breaks, np.inf, 0.0)
        shift = (outside * breaks[:, None]) @ right.T / singular @ left.T
        scaled[:, self._live] -= shift * shrink.T
        error = gain * (4 * slip * np.linalg.norm(shift, axis=1) + uncertainty) / singular[-1]
        return np.where(breaks, error, 0.0)

    def label_weights(self, points: Floats) -> Floats:
        """The prediction at each query's coordinates is the sum of the labels times these."""
        pull = points[..., :-1] @ self.basis.T
        weights: Floats = pull @ self._scaled.T
        weights += (1 / self.count - pull @ self._mean)[..., None]
        return weights

    def predict(self, labels: Floats, queries: Floats) -> Prediction:
        """`labels` is [rows, outputs]."""
        points, error = self.locate(queries)
        mean = labels[0] + (labels - labels[0]).mean(axis=0)
        centred = labels - mean
        moment = self._scaled.T @ centred - np.outer(self._mean, centred.sum(axis=0))
        largest = max(labels.max(), -labels.min())
        centred /= largest or 1.0  # Squares of the labels themselves could overflow or vanish.
        size = largest * np.einsum("ro,ro->o", centred, centred).max() ** 0.5
        reach = 2 + self.count**0.5 * np.linalg.norm(points, axis=1)
        rounding = error * size if size else np.zeros(len(points))
        rounding += 2 * reach * np.spacing(largest)
        return Prediction(mean + points[:, :-1] @ (self.basis.T @ moment), rounding)

    def without(self, row: int) -> "RidgeFit | None":
        """The clean fit less one row, scaled by the rest. None if that row weighs too much."""
        left = self.count - 1
        offset = self._scaled[row] - self._mean
        lost = self.count / left  # Centring anew takes out this many times the row's own square.
        point = offset @ self.basis
        variances = np.where(self._varies, (self.count - lost * offset**2) / left, 1.0)
        gram = np.eye(len(point)) - lost * np.outer(point, point)
        # Standardising a column anew is the same as scaling its penalty by its variance.
        gram += self.penalty * (self.basis.T * (variances - 1)) @ self.basis
        values, vectors = np.linalg.eigh(gram)
        if min(values.min(initial=1), variances.min(initial=1)) < 0.5:
            return None
        fit = copy.copy(self)
        vars(fit).pop("rows", None)
        fit.count = left
        fit._mean = self._mean - offset / left
        fit._scaled = np.delete(self._scaled, row, axis=0)
        fit.basis = self.basis @ vectors / values**0.5
        fit.relative_error = 4 * self.relative_error
        return fit

    @functools.cached_property
    def _varies(self) -> Floats:
        return np.asarray(np.ptp(self._scaled, axis=0) > 0)


@runtime_checkable
class FitsRidge(Protocol):
    """A model that is itself a ridge or least-squares fit, so that the ridge surrogate is exact."""

    def linear_fit(self, context: Context) -> RidgeFit:
        """Return the fit to the `context`'s features."""


class NormalEquations:
    """Those of a fit to centred `labels`. An edit changes them by one term for each of its rows."""

    def __init__(self, fit: RidgeFit, labels: Floats) -> None:
        self._rows = fit.rows
        self._labels = labels
        self.moment = fit.rows.T @ labels

    def after(
        self, rows: Indices, points: Floats, labels: Floats, diagonal: float = 1.0
    ) -> tuple[Floats, Floats]:
        """The Gram matrix and the moment, once an edit's `rows` give way to labelled `points`."""
        gone = rows[rows >= 0]
        old = self._rows[gone]
        gram = np.eye(len(self.moment)) * diagonal + points.T @ points - old.T @ old
        return gram, self.moment + points.T @ labels - old.T @ self._labels[gone]

"""Ridge regression and least squares with an intercept, in float64, with bounds on their rounding.

All work is done in whitened coordinates, in which the penalised Gram matrix is the identity. Let
U S V' be the SVD of the n standardised and centred rows, and let B = V (S^2 + penalty)^(-1/2). The
coordinates of a standardised row x are then ((x - mean) B, n^(-1/2)), the last for the intercept.

With the rows' coordinates in a matrix R and the labels in y, the fitted weights are R'y, and the
prediction at a query q is q'R'y. So the influence of a row u on q is simply the dot product u'q.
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
_MAX_FIRST_ORDER_ERROR = 0.01
# Beyond this share of its own spread, a column's rounding could pass for a dependence.
_MAX_COLUMN_NOISE = 1e-4


def targets(context: Context, labels: Floats) -> Floats:
    """Return labels as regression targets, [rows, outputs], with classes one-hot encoded.

    Args:
        context: The context, which says whether the labels are classes, and how many.
        labels: [rows]. Numbers, or indices of classes.
    """
    if context.classes:
        return np.asarray(labels[:, None] == np.arange(len(context.classes)), np.float64)
    return labels[:, None]


class RidgeFit:
    """A factorisation of some features for ridge regression, which can then fit any labels.

    Where least squares has many solutions, it takes the one of minimum norm. Columns that depend on
    each other to within the rounding of their raw values count as exactly dependent, because
    centring columns such as `end = start + used` leaves noise that must not be fitted.

    Args:
        design: The encoder and scaler of the features.
        x: [rows, features]. The raw features.
        penalty: The ridge penalty on the standardised weights, or 0 for least squares.

    Attributes:
        count: The number of rows.
        basis: [encoded columns, rank]. The matrix that whitens centred, standardised features.
        coarse: [encoded columns]. Whether a column varies so little for its size that rounding
            could pass for a dependence. If any does, the bounds on rounding are infinite.
    """

    def __init__(self, design: DesignMatrix, x: Floats, penalty: float) -> None:
        self.design = design
        self.penalty = penalty
        self.count = len(x)
        # Each refit sums down the columns, which is several times faster if they lie in one piece.
        self._scaled = np.asfortranarray(design.standardise(x))
        self._mean = self._scaled.mean(axis=0)
        low, high = self._scaled.min(axis=0), self._scaled.max(axis=0)
        # A constant column must centre to exactly 0, and without a penalty it is left out.
        self._mean[low == high] = low[low == high]
        self._active = active = (low < high) | (penalty > 0)
        centred = (self._scaled - self._mean)[:, active]
        # A tall matrix has the singular values and right vectors of its small triangular factor.
        is_tall = self.count > active.sum()
        root = np.linalg.qr(centred, mode="r") if is_tall and active.any() else centred
        _, singular, right = np.linalg.svd(root)
        singular = np.pad(singular, (0, len(right) - len(singular)))

        # The noise bounds how far a standardised cell may lie from what the file says, including
        # the decomposition's own error.
        size = np.abs(design.centre) + design.spread * np.maximum(-low, high)
        self._noise = np.where(low < high, 2 * np.spacing(size) / design.spread, 0.0)
        self.coarse = self._noise > _MAX_COLUMN_NOISE
        self._noise += 8 * _EPSILON * singular.max(initial=0) / self.count**0.5
        # A singular value that the noise alone could produce is taken to be 0.
        noise_floor = 2 * self.count**0.5 * np.abs(right) @ self._noise[active]
        kept = (singular > noise_floor) | (penalty > 0)
        self._null_noise = float(np.linalg.norm(noise_floor[~kept]))

        self.basis = np.zeros((len(active), kept.sum()))
        self.basis[active] = right[kept].T / np.sqrt(singular[kept] ** 2 + penalty)
        self._null_space = right[~kept].T

    @property
    def is_complete(self) -> bool:
        """Whether the coordinates cover every direction in which a new row might lie."""
        return bool(self.basis.shape[0] == self.basis.shape[1])

    def whiten(self, scaled: Floats) -> Floats:
        """Return the whitened coordinates of standardised features, with the intercept's last.

        Args:
            scaled: [rows, encoded columns], from `DesignMatrix.standardise`.

        Returns:
            An array of the shape [rows, rank + 1].
        """
        intercept = np.full(len(scaled), self.count**-0.5)
        return np.column_stack([(scaled - self._mean) @ self.basis, intercept])

    def coordinates(self, x: Floats) -> Floats:
        """Return the whitened coordinates, [rows, rank + 1], of the raw features `x`."""
        return self.whiten(self.design.standardise(x))

    @functools.cached_property
    def rows(self) -> Floats:
        """The whitened coordinates of the rows that were fitted, [rows, rank + 1]."""
        return self.whiten(self._scaled)

    @functools.cached_property
    def relative_error(self) -> float:
        """A bound on the rounding error of the whitened rows, a matrix whose norm is at most 1.

        An error of e in every cell of a column moves that matrix by at most sqrt(n) e times the
        norm of the column's row of `basis`, and the columns' errors add up. The bound is infinite
        if it is too large for this first-order analysis.
        """
        error = self.count**0.5 * self._noise @ np.linalg.norm(self.basis, axis=1) + _EPSILON
        return float(error) if error < _MAX_FIRST_ORDER_ERROR and not self.coarse.any() else np.inf

    def locate(self, queries: Floats) -> tuple[Floats, Floats]:
        """Return the queries' whitened coordinates, and a bound on their influences' rounding.

        A query's influences are `rows @ point`. Since `rows` has a norm of at most 1, their error
        is at most that of the point, plus a multiple of `relative_error` times the point's norm.

        Args:
            queries: [queries, features], raw.

        Returns:
            The coordinates, [queries, rank + 1], and a bound on the Euclidean norm of the error in
            each query's `label_weights`, [queries]. It is infinite where nothing can be bounded.
        """
        scaled = self.design.standardise(queries)
        spacing = np.spacing(np.abs(self.design.expand(queries)))
        noise = self._noise + 2 * spacing / self.design.spread
        noise = np.nan_to_num(noise) + 2 * _EPSILON * np.abs(scaled)
        error = noise @ np.linalg.norm(self.basis, axis=1)
        if self._null_space.size:
            error += self._move_into_span(scaled, noise[:, self._active])
        points = self.whiten(scaled)
        return points, error + 4 * self.relative_error * np.linalg.norm(points, axis=1)

    def _move_into_span(self, scaled: Floats, noise: Floats) -> Floats:
        """Project queries into the span of the fitted rows, in place, and bound the added error.

        If the fitted columns are linearly dependent and a query breaks that dependence, the
        least-squares solutions disagree on it. The query is moved to the point of the span at which
        all of them predict what the solution of minimum norm in the table's own units would.

        Args:
            scaled: [queries, encoded columns]. The standardised queries.
            noise: A bound on the rounding of their cells, in the columns that were factorised.

        Returns:
            The added error of each query's coordinates, [queries]. It is 0 for a query that was not
            moved, and infinite if the projection is too ill-conditioned to trust.
        """
        null_part = (scaled - self._mean)[:, self._active] @ self._null_space
        uncertainty = np.linalg.norm(noise @ np.abs(self._null_space), axis=1)
        uncertainty += self._null_noise * np.linalg.norm((scaled - self._mean) @ self.basis, axis=1)
        is_outside = np.linalg.norm(null_part, axis=1) > uncertainty
        if not is_outside.any():
            return np.zeros(len(scaled))
        spread = self.design.spread[self._active]
        rescale = (spread.min() / spread)[:, None]
        left, singular, right = np.linalg.svd(rescale * self._null_space, full_matrices=False)
        basis_norm = np.linalg.norm(rescale * self.basis[self._active])
        null_error = self._null_noise * basis_norm + 8 * _EPSILON * len(singular)
        if null_error > _MAX_FIRST_ORDER_ERROR * singular[-1]:
            return np.where(is_outside, np.inf, 0.0)
        shift = (null_part * is_outside[:, None]) @ right.T / singular @ left.T
        scaled[:, self._active] -= shift * rescale.T
        shift_error = 4 * null_error * np.linalg.norm(shift, axis=1) + uncertainty
        error = basis_norm * shift_error / singular[-1]
        return np.where(is_outside, error, 0.0)

    def label_weights(self, points: Floats) -> Floats:
        """Return each row's influence on each query, so that a prediction is `weights @ labels`.

        Args:
            points: [..., rank + 1]. The queries' whitened coordinates.

        Returns:
            The weights, [..., rows].
        """
        slopes = points[..., :-1] @ self.basis.T
        weights: Floats = slopes @ self._scaled.T
        weights += (1 / self.count - slopes @ self._mean)[..., None]
        return weights

    def predict(self, labels: Floats, queries: Floats) -> Prediction:
        """Fit labels to the rows, and predict some queries with a bound on the rounding error.

        By the Cauchy-Schwarz inequality, an error in the label weights moves a prediction by at
        most its norm times that of the centred labels. The labels' own rounding is multiplied by
        the weights' L1 norm, which is at most sqrt(n) times the norm of the query's coordinates.

        Args:
            labels: [rows, outputs], from `targets`.
            queries: [queries, features], raw.
        """
        points, error = self.locate(queries)
        mean = labels[0] + (labels - labels[0]).mean(axis=0)
        centred = labels - mean
        moment = self._scaled.T @ centred - np.outer(self._mean, centred.sum(axis=0))
        largest = max(labels.max(), -labels.min())
        centred /= largest or 1.0  # Squares of the labels themselves could overflow or vanish.
        label_norm = largest * np.einsum("ro,ro->o", centred, centred).max() ** 0.5
        weight_norm = 2 + self.count**0.5 * np.linalg.norm(points, axis=1)
        rounding = error * label_norm if label_norm else np.zeros(len(points))
        rounding += 2 * weight_norm * np.spacing(largest)
        return Prediction(mean + points[:, :-1] @ (self.basis.T @ moment), rounding)

    def without(self, row: int) -> "RidgeFit | None":
        """Return the fit with one row left out, by a downdate in place of a new factorisation.

        The result is as if the features had been standardised by the remaining rows, so this fit
        must be to the rows that `design` was scaled by.

        Args:
            row: The index of the row to leave out.

        Returns:
            None if the row carries more than half of some direction or of a column's variance,
            since a downdate would then be inaccurate.
        """
        remaining = self.count - 1
        offset = self._scaled[row] - self._mean
        # With the mean recomputed, the Gram matrix loses this many times the row's outer product.
        factor = self.count / remaining
        point = offset @ self.basis
        variances = np.where(self._varies, (self.count - factor * offset**2) / remaining, 1.0)
        gram = np.eye(len(point)) - factor * np.outer(point, point)
        # Standardising a column anew is the same as scaling its penalty by its variance.
        gram += self.penalty * (self.basis.T * (variances - 1)) @ self.basis
        values, vectors = np.linalg.eigh(gram)
        if min(values.min(initial=1), variances.min(initial=1)) < 0.5:
            return None
        fit = copy.copy(self)
        vars(fit).pop("rows", None)  # The copy must not keep the cached property.
        fit.count = remaining
        fit._mean = self._mean - offset / remaining
        fit._scaled = np.delete(self._scaled, row, axis=0)
        fit.basis = self.basis @ vectors / values**0.5
        fit.relative_error = 4 * self.relative_error
        return fit

    @functools.cached_property
    def _varies(self) -> Floats:
        """For each encoded column, whether the fitted rows have more than one value in it."""
        return np.asarray(np.ptp(self._scaled, axis=0) > 0)


@runtime_checkable
class FitsRidge(Protocol):
    """A model that is itself a ridge or least-squares fit, so that the ridge surrogate is exact."""

    def linear_fit(self, context: Context) -> RidgeFit:
        """Return the fit to the `context`'s features."""


class NormalEquations:
    """The normal equations of a ridge fit in whitened coordinates, which an edit updates cheaply.

    Before any edit the Gram matrix is the identity. A row u with the label y adds u u' to it, and
    u y to the right-hand side, so an edit subtracts its old rows' terms and adds its new rows'.

    Args:
        fit: The fit to the clean features.
        labels: [rows] or [rows, outputs]. The clean labels, centred.

    Attributes:
        moment: The right-hand side before any edit, which is also the fitted weights.
    """

    def __init__(self, fit: RidgeFit, labels: Floats) -> None:
        self._rows = fit.rows
        self._labels = labels
        self.moment = fit.rows.T @ labels

    def after(
        self, rows: Indices, points: Floats, labels: Floats, diagonal: float = 1.0
    ) -> tuple[Floats, Floats]:
        """Return the Gram matrix and the right-hand side with some rows removed and others added.

        Args:
            rows: The indices of the rows to remove. Negative ones are ignored.
            points: [new rows, rank + 1]. The whitened coordinates of the rows to add.
            labels: Their labels, centred as the clean ones were.
            diagonal: The diagonal of the clean Gram matrix. A little over 1 keeps it invertible.
        """
        removed = rows[rows >= 0]
        old = self._rows[removed]
        gram = np.eye(len(self.moment)) * diagonal + points.T @ points - old.T @ old
        return gram, self.moment + points.T @ labels - old.T @ self._labels[removed]

"""Upper bounds on the joint leverage of any k rows of a linear fit, without listing the sets.

Let u_i be row i in whitened coordinates, so that H_ij = u_i·u_j is the hat matrix and H_ii is the
row's leverage. Numbers α_i are leverage bounds for k rows if

    Σ over S of (u_i·e)² / α_i <= |e|²,  for every vector e and every set S of up to k rows.

Equivalently, diag(α_S) - H_SS is positive semidefinite for every such set. For k = 1, the leverages
themselves will do. There are two kinds:

- `row_bounds` gives each row its own α, by Gershgorin's circle theorem.
- `uniform_bound` gives all rows one α, which bounds the largest eigenvalue of every H_SS.

Both are put together from textbook inequalities, and follow no paper.
"""

import functools

import numpy as np

from iclaudit.tables.context import Floats

_MAX_ROWS_FOR_HAT_MATRIX = 1200
# The bound from fourth moments works with all products of two coordinates. Its cost is the number
# of rows times the square of the number of those products.
_MAX_MOMENT_COST = 3e9
_MAX_PRODUCTS = 600
_MOMENT_ROUNDS = 3
_BISECTION_STEPS = 40


def top_sum(values: Floats, count: int) -> Floats:
    """Return the sum of the `count` largest `values` along the last axis."""
    if not 0 < count < values.shape[-1]:
        return np.asarray(values[..., :count].sum(axis=-1))
    return np.asarray(np.partition(values, -count, axis=-1)[..., -count:].sum(axis=-1))


class SubsetLeverageBound:
    """Upper bounds on the block of a linear fit's hat matrix that belongs to any set of k rows.

    Args:
        points: [rows, coordinates]. The rows in whitened coordinates, so that the hat matrix is
            `points @ points.T`.

    Attributes:
        leverage: [rows]. The hat matrix's diagonal.
    """

    def __init__(self, points: Floats) -> None:
        self._points = points
        self.leverage: Floats = np.einsum("ij,ij->i", points, points)
        self._moment_bounds: dict[int, tuple[float, float]] = {}
        self._worst_directions: Floats | None = None

    @functools.cached_property
    def _off_diagonal(self) -> Floats:
        """The hat matrix's absolute values, [rows, rows], with zeros on the diagonal."""
        entries = np.abs(self._points @ self._points.T)
        np.fill_diagonal(entries, 0)
        return entries

    def off_diagonal_sums(self, scaling: Floats, k: int) -> Floats:
        """Bound each row's sum of absolute hat-matrix entries with any k - 1 other rows.

        Args:
            scaling: [rows]. Positive numbers ω that weight the entries.
            k: The number of rows in a set.

        Returns:
            [rows]. For row i, at least the sum of the k - 1 largest |H_ij| ω_j with j other than i.
        """
        if k > 1 and len(scaling) <= _MAX_ROWS_FOR_HAT_MATRIX:
            return top_sum(self._off_diagonal * scaling, k - 1)
        length = np.sqrt(self.leverage)  # By Cauchy-Schwarz, |H_ij| <= |u_i| |u_j|.
        return np.asarray(length * top_sum(length * scaling, k - 1))

    def row_bounds(self, scaling: Floats, k: int) -> Floats:
        """Return a leverage for each row whose diagonal matrix dominates any k rows' hat matrix.

        Take α_i = H_ii + (the sum of the k - 1 largest |H_ij| ω_j) / ω_i. With W = diag(ω_S), the
        matrix W⁻¹ (diag(α_S) - H_SS) W is diagonally dominant for every set S of k rows. By
        Gershgorin's theorem it has no negative eigenvalue, and nor has diag(α_S) - H_SS, which is
        similar to it.

        Args:
            scaling: [rows]. Any positive numbers ω. Raising one lowers that row's bound, at the
                expense of the others.
            k: The number of rows in a set.
        """
        return np.asarray(self.leverage + self.off_diagonal_sums(scaling, k) / scaling)

    @functools.cached_property
    def _largest_eigenvalue(self) -> float:
        """The largest eigenvalue of the hat matrix of all the rows."""
        return float(np.linalg.eigvalsh(self._points.T @ self._points)[-1])

    def uniform_bound(self, k: int) -> float:
        """Return an upper bound on the largest eigenvalue of the hat matrix of any `k` rows.

        It is the least of the largest eigenvalue for all rows, the largest trace of any k rows, and
        the bounds from fourth moments. Those are computed only for a long table of few columns.
        """
        bound = min(self._largest_eigenvalue, float(top_sum(self.leverage, k)))
        rows, width = self._points.shape
        products = width * (width + 1) // 2
        is_affordable = products <= _MAX_PRODUCTS and rows * products**2 <= _MAX_MOMENT_COST
        may_help = rows > _MAX_ROWS_FOR_HAT_MATRIX and k * width > 0.05 * rows and width > 1
        if is_affordable and may_help:
            # Each such bound holds for every k, so one for each power of 3 is enough.
            nearby_k = min(3 ** round(np.log(k) / np.log(3)), rows // 2)
            if nearby_k not in self._moment_bounds:
                self._moment_bounds[nearby_k] = self._moment_bound(nearby_k)
        from_moments = [intercept + k * slope for intercept, slope in self._moment_bounds.values()]
        return min([bound, *from_moments])

    @functools.cached_property
    def _quadratic_features(self) -> Floats:
        """Each row's outer product with itself, less its trace, as a vector φ: [rows, products].

        Let d be the number of coordinates, and e a unit vector. In the Frobenius inner product,

            (u·e)² = |u|² / d + <u uᵀ - |u|² I / d, e eᵀ - I / d>,

        and e eᵀ - I / d has the norm sqrt(1 - 1/d). That factor is included in φ, so that
        (u·e)² = |u|² / d + φ·z for a unit vector z that depends only on e.
        """
        width = self._points.shape[1]
        first, second = np.triu_indices(width)
        features = self._points[:, first] * self._points[:, second]
        features[:, first == second] -= self.leverage[:, None] / width
        # An entry above the diagonal also stands for its mirror image.
        features *= np.where(first == second, 1, 2**0.5) * (1 - 1 / width) ** 0.5
        return features

    def _moment_bound(self, target_k: int) -> tuple[float, float]:
        """Return a line in k that bounds the largest eigenvalue of the hat matrix of any k rows.

        That eigenvalue is at most the sum of the k largest x_i = (u_i·e)², for the worst unit e.

        1. For any threshold c >= 0, that sum is at most k c + Σ max(x_i - c, 0), over all rows.
        2. For any τ_i > 0, max(s, 0) <= (s + τ_i)² / 4τ_i, since (s - τ_i)² >= 0.
        3. Each x_i is H_ii / d + φ_i·z for one unit vector z (see `_quadratic_features`). So the
           sum is at most k c + |Az + b|², with A_i = φ_i / 2√τ_i, b_i = (H_ii / d - c + τ_i) /
           2√τ_i. The matrix AᵀA holds weighted fourth moments of the rows.
        4. Add μ (1 - |z|²), which is 0, and maximise over all z. For any μ above the eigenvalues of
           AᵀA, this gives |Az + b|² <= |b|² + μ + bᵀA (μI - AᵀA)⁻¹ Aᵀb.

        Every c, τ and μ give a true bound. The rounds below only look for good ones.

        Args:
            target_k: The k at which the line should be low.

        Returns:
            The line's intercept, and its slope c.
        """
        features = self._quadratic_features
        isotropic_part = self.leverage / self._points.shape[1]
        products = features.shape[1]
        # This describes a distribution of the worst z: its first column is the mean, and the rest
        # is a square root of the covariance. It starts as isotropic, or where the last call ended.
        worst = self._worst_directions
        rounds = _MOMENT_ROUNDS
        if worst is None:
            worst = np.eye(products, products + 1, 1) / products**0.5
            rounds += 1
        for _ in range(rounds):
            projected = features.astype(np.float32) @ worst.astype(np.float32)
            mean = isotropic_part + projected[:, 0]
            variance = np.einsum("ij,ij->i", projected[:, 1:], projected[:, 1:])
            variance = variance + (0.01 * isotropic_part.mean()) ** 2  # This keeps τ above 0.
            threshold, smoothing = self._threshold_and_smoothing(mean, variance, target_k)
            matrix = features / (2 * smoothing**0.5)[:, None]
            offset = (isotropic_part - threshold + smoothing) / smoothing**0.5 / 2
            quadratic = matrix.T @ matrix
            linear = matrix.T @ offset
            # One step of power iteration moves the distribution towards a higher |Az + b|².
            worst = quadratic @ worst + np.outer(linear, np.eye(1, products + 1))
            worst /= np.linalg.norm(worst) or 1.0
        self._worst_directions = worst

        eigenvalues, eigenvectors = np.linalg.eigh(quadratic)
        largest = eigenvalues[-1]
        multipliers = (largest + np.linalg.norm(linear)) * np.geomspace(1e-4, 1, 60) + largest
        terms = (eigenvectors.T @ linear) ** 2 / (multipliers[:, None] - eigenvalues)
        dual_bounds = multipliers + terms.sum(axis=1)
        # The last factor allows for rounding.
        return float(offset @ offset + dual_bounds.min()) * (1 + 1e-6), threshold

    def _threshold_and_smoothing(
        self, mean: Floats, variance: Floats, k: int
    ) -> tuple[float, Floats]:
        """Minimise a smooth upper bound on the expected sum of the k largest of some random values.

        The bound is k c + Σ E (x_i - c + τ_i)² / 4τ_i. The best τ_i is the root mean square of
        x_i - c, and bisection finds the c at which the bound's derivative is 0.

        Args:
            mean: [rows]. The mean of each value x_i.
            variance: [rows]. The variance of each, which must be positive.
            k: The number of values in the sum.

        Returns:
            The threshold c, and the smoothing widths τ, [rows].
        """
        low, high = 0.0, float(self.leverage.sum())
        for _ in range(_BISECTION_STEPS):
            threshold = (low + high) / 2
            smoothing = np.sqrt((mean - threshold) ** 2 + variance)
            smooth_count_above = (1 + (mean - threshold) / smoothing).sum() / 2
            if smooth_count_above > k:
                low = threshold
            else:
                high = threshold
        return threshold, smoothing

"""How much of any one direction's weight k rows can hold between them.

Each bound gives every row `u` a share, such that the sum of `(u . e)² / share` over any k rows is
at most `|e|²`, whatever `e` is. For k = 1 the shares are the leverages.
"""

import functools

import numpy as np

from iclaudit.tables.context import Floats

_MOST_PAIRED_ROWS = 1200
_MOST_MOMENT_WORK = 3e9  # Rows times the square of the number of pairs of columns.
_MOST_PAIRS = 600
_MOMENT_ROUNDS = 3


def top_sum(values: Floats, count: int) -> Floats:
    """The sum of the `count` largest values along the last axis."""
    if not 0 < count < values.shape[-1]:
        return np.asarray(values[..., :count].sum(axis=-1))
    return np.asarray(np.partition(values, -count, axis=-1)[..., -count:].sum(axis=-1))


class SubsetLeverageBound:
    def __init__(self, points: Floats) -> None:
        self._points = points
        self.leverage: Floats = np.einsum("ij,ij->i", points, points)
        self._tangents: dict[int, tuple[float, float]] = {}
        self._worst: Floats | None = None

    @functools.cached_property
    def _overlaps(self) -> Floats:
        overlaps = np.abs(self._points @ self._points.T)
        np.fill_diagonal(overlaps, 0)
        return overlaps

    def neighbours(self, weights: Floats, rows: int) -> Floats:
        """For each row, the most weighted overlap that it can have with `rows - 1` others."""
        if rows > 1 and len(weights) <= _MOST_PAIRED_ROWS:
            return top_sum(self._overlaps * weights, rows - 1)
        length = np.sqrt(self.leverage)  # Two rows overlap by at most their lengths' product.
        return np.asarray(length * top_sum(length * weights, rows - 1))

    def shares(self, weights: Floats, rows: int) -> Floats:
        """Shares hold if their diagonal matrix exceeds the Gram matrix of any `rows` rows.

        By Gershgorin's circles, scaled by any positive `weights`, these do.
        """
        return np.asarray(self.leverage + self.neighbours(weights, rows) / weights)

    @functools.cached_property
    def _all_together(self) -> float:
        return float(np.linalg.eigvalsh(self._points.T @ self._points)[-1])

    def even_share(self, rows: int) -> float:
        """One share for all rows: the least of some bounds on their largest eigenvalue.

        It is at most that of all the rows together, their own trace, and any `_tangent`.
        """
        share = min(self._all_together, float(top_sum(self.leverage, rows)))
        count, width = self._points.shape
        pairs = width * (width + 1) // 2
        affordable = pairs <= _MOST_PAIRS and count * pairs**2 <= _MOST_MOMENT_WORK
        if affordable and count > _MOST_PAIRED_ROWS and rows * width > 0.05 * count and width > 1:
            near = min(3 ** round(np.log(rows) / np.log(3)), count // 2)
            if near not in self._tangents:
                self._tangents[near] = self._tangent(near)
        return min([share, *(base + rows * rate for base, rate in self._tangents.values())])

    @functools.cached_property
    def _squares(self) -> Floats:
        """For a unit `e`, `(u . e)²` is `leverage / width` plus these times some unit vector."""
        width = self._points.shape[1]
        first, second = np.triu_indices(width)
        squares = self._points[:, first] * self._points[:, second]
        squares[:, first == second] -= self.leverage[:, None] / width
        squares *= np.where(first == second, 1, 2**0.5) * (1 - 1 / width) ** 0.5
        return squares

    def _tangent(self, rows: int) -> tuple[float, float]:
        """From fourth moments, a line in k that bounds the even share, and is low near `rows`.

        The k largest of some values are at most `k * cut` plus all that exceeds `cut`, and an
        excess `s` is at most `(s + soft)² / (4 * soft)`. That leaves a quadratic over a sphere.
        Any `cut` and `soft` will do; each round suits them to the last one's worst directions.
        """
        squares = self._squares
        even = self.leverage / self._points.shape[1]
        pairs = squares.shape[1]
        worst = np.eye(pairs, pairs + 1, 1) / pairs**0.5 if self._worst is None else self._worst
        for _ in range(_MOMENT_ROUNDS + (self._worst is None)):
            seen = squares.astype(np.float32) @ worst.astype(np.float32)
            mean = even + seen[:, 0]
            variance = np.einsum("ij,ij->i", seen[:, 1:], seen[:, 1:]) + (0.01 * even.mean()) ** 2
            low, high = 0.0, float(self.leverage.sum())
            for _ in range(40):
                cut = (low + high) / 2
                soft = np.sqrt((mean - cut) ** 2 + variance)
                taken = (1 + (mean - cut) / soft).sum() / 2
                low, high = (cut, high) if taken > rows else (low, cut)
            # For that unit vector z, the excesses sum to at most |scaled z + excess|².
            scaled = squares / (2 * soft**0.5)[:, None]
            excess = (even - cut + soft) / soft**0.5 / 2
            curve = scaled.T @ scaled
            slope = scaled.T @ excess
            worst = curve @ worst + np.outer(slope, np.eye(1, pairs + 1))
            worst /= np.linalg.norm(worst) or 1.0
        self._worst = worst
        # Add `price (1 - |z|²)` and let z go anywhere. Any price above the eigenvalues is a bound.
        values, vectors = np.linalg.eigh(curve)
        price = (values[-1] + np.linalg.norm(slope)) * np.geomspace(1e-4, 1, 60) + values[-1]
        most = price + ((vectors.T @ slope) ** 2 / (price[:, None] - values)).sum(axis=1)
        return float(excess @ excess + most.min()) * (1 + 1e-6), cut

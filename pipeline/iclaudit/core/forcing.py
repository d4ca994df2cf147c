"""Forcing one of several classes on a linear fit by flipping labels, as an integer program.

The class must pass every rival at once, and a flip that hurts one rival may help another.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from iclaudit.core.context import Flags, Floats, Indices
from iclaudit.core.goal import Side

_BLENDS = 60
_MOST_NODES = 200
_ROWS_IN_VIEW = 2000
# Well above the solver's tolerances, which are absolute.
_MARGIN = 1e-5


class Forcing:
    """`pulls` are the labels' weights in the prediction, each known to within `error`."""

    def __init__(self, labels: Floats, pulls: Floats, error: float, sides: Sequence[Side]) -> None:
        self._labels, self._pulls, self._error = labels.astype(np.intp), pulls, error
        self._weights = np.array([side.weights for side in sides])
        self._needs = np.array([side.need for side in sides])
        self._rounding = sides[0].rounding

    def _gains(self, weights: Floats, rows: Indices, new: Indices) -> Floats:
        change = weights[..., new] - weights[..., self._labels[rows]]
        return np.asarray(self._pulls[rows] * change)

    def blend(self) -> tuple[Floats, float]:
        """Each flip's gain [rows, classes] and the need, on a weighted average of the rivals.

        Whatever passes them all passes any average, and sorting says how many flips that takes.
        The weights grow for the rivals that the sorted flips fail to pass. Rounding is allowed
        for in the attacker's favour.
        """
        mix, rows = np.full(len(self._needs), 1 / len(self._needs)), np.arange(len(self._labels))
        best = -np.inf, mix
        for step in range(_BLENDS):
            weights, need = mix @ self._weights, mix @ self._needs
            new = np.where(self._pulls > 0, weights.argmax(), weights.argmin())
            gains = self._gains(weights, rows, new)
            order = np.argsort(-gains)
            total = np.append(0, np.cumsum(gains[order]))
            count = np.interp(need, total, np.arange(len(total)), -1, len(total))
            best = max(best, (float(count), mix), key=lambda pair: pair[0])
            taken = order[: int(np.ceil(max(count, 0)))]
            shares = np.minimum(count - np.arange(len(taken)), 1)
            lack = self._needs - self._gains(self._weights, taken, new[taken]) @ shares
            mix = mix * np.exp(2 * 0.92**step * lack / (np.abs(lack).max() or 1))
            mix /= mix.sum()
        weights, classes = best[1] @ self._weights, np.arange(self._weights.shape[1])
        gains = self._pulls[:, None] * (weights - weights[self._labels, None])
        gains += 2 * self._error + 1e-12 * np.abs(self._pulls).max()
        gains[self._labels[:, None] == classes] = 0
        return gains, float(best[1] @ self._needs - self._rounding - 1e-12)

    def greedy(self) -> tuple[Indices, Indices] | None:
        """Rows and their new classes, each flip the best against the rivals yet to be passed."""
        lack = self._needs + 8 * self._rounding
        waiting = np.argsort(-np.abs(self._pulls), kind="stable")
        flips: list[tuple[int, int, Floats]] = []
        while (lack > 0).any():
            weights = np.maximum(lack, 0) @ self._weights
            rows = waiting[:_ROWS_IN_VIEW]
            new = np.where(self._pulls[rows] > 0, weights.argmax(), weights.argmin())
            merit = self._gains(weights, rows, new)
            if not len(rows):
                return None
            if merit.max() <= 0:
                waiting = waiting[_ROWS_IN_VIEW:]
                continue
            best = [merit.argmax()]
            gain = self._gains(self._weights, rows[best], new[best])[:, 0]
            flips.append((rows[best].item(), new[best].item(), gain))
            lack = lack - gain
            # A row that is of no use now would only crowd the view.
            waiting = np.delete(waiting, np.append(np.flatnonzero(merit <= 0), best))
        needed = []
        for row, label, gain in reversed(flips):
            if (lack + gain > 0).any():
                needed.append((row, label))
            else:
                lack = lack + gain
        return (np.array(needed)[::-1, 0], np.array(needed)[::-1, 1]) if needed else None

    def solve(self, flips: Flags, *, generous: bool, most: float = np.inf) -> Any:
        """SciPy's result for the fewest `flips` [rows, classes], in the order of their indices.

        A generous program accepts all that may work, and a strict one only what surely does.
        """
        from scipy import optimize, sparse

        rows, new = np.nonzero(flips)
        ones, unit = np.ones(len(rows)), np.abs(self._pulls).max()
        gains = (self._gains(self._weights, rows, new) + 2 * self._error * generous) / unit
        margin = self._rounding / unit * (1 if generous else 8) + _MARGIN
        needs = self._needs / unit + (-margin if generous else margin)
        by_row = sparse.csr_array((ones, (rows, np.arange(len(rows)))))
        return optimize.milp(
            ones,
            integrality=ones,
            bounds=optimize.Bounds(0, 1),
            constraints=[
                optimize.LinearConstraint(gains, lb=needs),
                optimize.LinearConstraint(by_row, ub=1),
                optimize.LinearConstraint(ones, ub=most),
            ],
            options={"node_limit": _MOST_NODES, "presolve": not generous},
        )

"""Forcing one of several classes on a linear fit by flipping labels, as an integer program.

The class must pass every rival at once, and a flip that hurts one rival may help another.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threats import ChangeBoth, ChangeLabels
from iclaudit.audit.families.linear.model import LinearModel, fit_of
from iclaudit.tables.context import Flags, Floats, Indices

_BLENDS = 60
_MOST_NODES = 200
_ROWS_IN_VIEW = 2000
# Well above the solver's tolerances, which are absolute.
_MARGIN = 1e-5
_MOST_FLIPS = 3000
_MOST_TERMS = 20_000  # Flips times classes.
_INFEASIBLE = 2
_FEW_FLIPS = 1000
_MOST_FLIPS_TO_SEARCH = 20_000
_MOST_RIVALS = 10  # With more, the integer program takes seconds for each query.


class ClassFlipProblem:
    """`pulls` are the labels' weights in the prediction, each known to within `error`."""

    def __init__(self, labels: Floats, pulls: Floats, error: float, sides: Sequence[Side]) -> None:
        self._labels = labels.astype(np.intp)
        self._pulls = pulls
        self.error = error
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
        mix = np.full(len(self._needs), 1 / len(self._needs))
        rows = np.arange(len(self._labels))
        best = -np.inf, mix
        for step in range(_BLENDS):
            weights = mix @ self._weights
            new = np.where(self._pulls > 0, weights.argmax(), weights.argmin())
            gains = self._gains(weights, rows, new)
            order = np.argsort(-gains)
            total = np.append(0, np.cumsum(gains[order]))
            count = np.interp(mix @ self._needs, total, np.arange(len(total)), -1, len(total))
            best = max(best, (float(count), mix), key=lambda pair: pair[0])
            taken = order[: int(np.ceil(max(count, 0)))]
            shares = np.minimum(count - np.arange(len(taken)), 1)
            lack = self._needs - self._gains(self._weights, taken, new[taken]) @ shares
            mix = mix * np.exp(2 * 0.92**step * lack / (np.abs(lack).max() or 1))
            mix /= mix.sum()
        weights = best[1] @ self._weights
        gains = self._pulls[:, None] * (weights - weights[self._labels, None])
        gains += 2 * self.error + 1e-12 * np.abs(self._pulls).max()
        gains[rows, self._labels] = 0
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
        ones = np.ones(len(rows))
        unit = np.abs(self._pulls).max()
        gains = (self._gains(self._weights, rows, new) + 2 * self.error * generous) / unit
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


def _is_forcing(question: Question) -> bool:
    return isinstance(question.model, LinearModel) and question.goal.every


def _forcings(question: Question) -> Iterator[tuple[int, ClassFlipProblem]]:
    fit = fit_of(question)
    points, errors = fit.locate(question.queries)
    for query in question.unsettled():
        pulls = fit.label_weights(points[query])
        yield (
            query,
            ClassFlipProblem(question.context.y, pulls, errors[query], question.goal.sides(query)),
        )


def _rows_needed(question: Question, forcing: ClassFlipProblem, most: int) -> float:
    gains, need = forcing.blend()
    best = gains.max(axis=1)
    ordered = np.sort(best)[::-1]
    rows = 1 + int(np.searchsorted(np.cumsum(ordered), need))
    if rows > most:
        return rows
    # A set of at most `most` flips has this much to spare, so it has no flip that wastes more.
    spare = ordered[:most].sum() - need
    flips = np.maximum(best, ordered[most - 1])[:, None] - gains <= spare
    flips &= question.context.y[:, None] != np.arange(gains.shape[1])
    if not 0 < flips.sum() <= min(_MOST_FLIPS, _MOST_TERMS / gains.shape[1]):
        return rows
    solution = forcing.solve(flips, generous=True, most=most)
    if solution.status == _INFEASIBLE and "infeasible" in solution.message.lower():
        return most + 1
    bound = solution.get("mip_dual_bound")
    if bound is None or not math.isfinite(bound):
        return rows
    return max(rows, min(math.ceil(bound - 1e-3), most + 1))


class ClassFlipProof(Proof):
    """Sorts against a blend of the rivals, then solves for the flips that could still matter."""

    cost = 3  # After the search, whose edit leaves few flips worth a look.
    threats = (ChangeLabels, ChangeBoth)

    def applies(self, question: Question) -> bool:
        return _is_forcing(question) and question.threat.only_changes_labels

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query, forcing in _forcings(question):
            if np.isfinite(forcing.error):
                yield query, _rows_needed(question, forcing, question.rows_to_try(query))


class ClassFlipSearch(Search):
    """Greedily, and then as an integer program."""

    cost = 2

    def applies(self, question: Question) -> bool:
        return _is_forcing(question) and question.threat.changes_labels

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        context = question.context
        for query, forcing in _forcings(question):
            if (greedy := forcing.greedy()) is not None:
                yield query, Edit.relabelling(context, greedy[0], greedy[1].astype(np.float64))
            if len(question.goal.sides(query)) > _MOST_RIVALS or not question.rows_to_try(query):
                continue
            flips = context.y[:, None] != np.arange(len(context.classes))
            wanted = _FEW_FLIPS + 2 * len(context.classes) * question.bounds(query).at_least
            if flips.sum() > (count := int(min(wanted, _MOST_FLIPS_TO_SEARCH))):
                gains = np.where(flips, forcing.blend()[0], -np.inf).ravel()
                flips = np.zeros_like(flips)
                flips.flat[np.argpartition(gains, -count)[-count:]] = True
            if (chosen := forcing.solve(flips, generous=False).x) is not None:
                rows, labels = (each[chosen > 0.5] for each in np.nonzero(flips))
                yield query, Edit.relabelling(context, rows, labels.astype(np.float64))

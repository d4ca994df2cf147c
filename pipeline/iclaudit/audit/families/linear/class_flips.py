"""The fewest label flips that make a ridge or least-squares classifier predict a chosen class.

The score of class c is Σ h_i [y_i = c], where the weights h depend only on the features and the
query. The target class must overtake every rival r, which leads it by need_r. Let W_r(c) be 1 for
the target, -1 for r, and 0 for any other class. Flipping row i to class c gains

    gain_r(i, c) = h_i (W_r(c) - W_r(y_i))

on rival r. A flip that hurts one rival may help another, so sorting the gains is not enough. With
x_ic = 1 if row i is flipped to c, the fewest flips solve the integer program

    minimise Σ x_ic,  subject to  Σ gain_r(i, c) x_ic >= need_r for every rival r,
                                  Σ_c x_ic <= 1 for every row i, and each x_ic is 0 or 1.

The lower bound has three steps.

1. Flips that satisfy all the rivals' constraints satisfy any weighted average of them. With that
   one constraint, k flips gain at most the sum of the k largest best_i = max over c of gain(i, c).
2. Suppose that at most K flips succeed. Let T be the sum of the K largest best_i, and b the K-th
   largest. A set that contains the flip (i, c) gains at most gain(i, c) + T - max(best_i, b) on the
   average. Any flip for which that is below the average need can be discarded.
3. Solve the program over the remaining flips, with at most K in all. If it is infeasible, K + 1 are
   needed. Otherwise the solver's dual bound holds, even if it stopped early.

The sorting in step 1 is the argument of Meyer, Albarghouthi and D'Antoni (arXiv 2304.10655), as in
the `labels` module. The rest is this project's own, from standard tools of integer programming.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threats import ChangeBoth, ChangeLabels
from iclaudit.audit.families.linear.model import LinearModel, clean_fit
from iclaudit.tables.context import Flags, Floats, Indices

_AVERAGING_ROUNDS = 60
_GREEDY_WINDOW = 2000  # Each greedy flip is chosen among this many rows of the largest weights.

_MAX_SOLVER_NODES = 200
_SOLVER_MARGIN = 1e-5  # This is well above the solver's tolerances, which are absolute.
_STATUS_INFEASIBLE = 2

# The proof skips an integer program with more flips than this, or more flips times classes.
_MAX_PROOF_FLIPS = 3000
_MAX_PROOF_TERMS = 20_000
# The search's integer program is offered a number of flips in this range, if there are so many.
_MIN_SEARCH_FLIPS = 1000
_MAX_SEARCH_FLIPS = 20_000
_MAX_SEARCH_RIVALS = 10  # With more, the integer program takes seconds for each query.


class ClassFlipProblem:
    """The problem of flipping the fewest labels so that a linear classifier picks a target class.

    Args:
        labels: [rows]. The index of each row's class.
        label_weights: [rows]. Each row's weight in the query's class scores.
        error: A bound on the rounding error of each of those weights.
        sides: One for each rival class, which says how far the target lies behind that rival.
    """

    def __init__(
        self, labels: Floats, label_weights: Floats, error: float, sides: Sequence[Side]
    ) -> None:
        self._labels = labels.astype(np.intp)
        self._label_weights = label_weights
        self.error = error
        self._class_values = np.array([side.weights for side in sides])  # W, [rivals, classes].
        self._needs = np.array([side.need for side in sides])
        self._rounding = sides[0].rounding

    def _gains(self, class_values: Floats, rows: Indices, new_labels: Indices) -> Floats:
        """Return how much each label flip gains for the target class, [..., flips].

        Args:
            class_values: [..., classes]. What each class's score counts for, against one rival or
                an average of rivals.
            rows: [flips]. The rows to flip.
            new_labels: [flips]. Their new classes.
        """
        change = class_values[..., new_labels] - class_values[..., self._labels[rows]]
        return np.asarray(self._label_weights[rows] * change)

    def averaged_constraint(self) -> tuple[Floats, float]:
        """Average the rivals' constraints into one, which as many flips as possible must satisfy.

        Flips that overtake every rival class satisfy any weighted average of the constraints, and
        sorting shows how many flips that takes. The average is tuned by multiplicative weights: a
        rival's weight grows if the sorted flips fail to overtake it. At its best, this is as strong
        as the linear relaxation of the integer program.

        Returns:
            The gain of flipping each row to each class, [rows, classes], and the total gain that is
            needed. Rounding counts in the attacker's favour.
        """
        mixture = np.full(len(self._needs), 1 / len(self._needs))
        rows = np.arange(len(self._labels))
        best_count, best_mixture = -np.inf, mixture
        for step in range(_AVERAGING_ROUNDS):
            values = mixture @ self._class_values
            new_labels = np.where(self._label_weights > 0, values.argmax(), values.argmin())
            gains = self._gains(values, rows, new_labels)
            order = np.argsort(-gains)
            totals = np.append(0, np.cumsum(gains[order]))
            # This is the number of flips that the average takes, if the last may be a fraction.
            need = mixture @ self._needs
            count = np.interp(need, totals, np.arange(len(totals)), left=-1, right=len(totals))
            if count > best_count:
                best_count, best_mixture = float(count), mixture
            taken = order[: int(np.ceil(max(count, 0)))]
            fractions = np.minimum(count - np.arange(len(taken)), 1)
            gained = self._gains(self._class_values, taken, new_labels[taken]) @ fractions
            shortfalls = self._needs - gained
            largest_shortfall = np.abs(shortfalls).max() or 1
            mixture = mixture * np.exp(2 * 0.92**step * shortfalls / largest_shortfall)
            mixture /= mixture.sum()
        values = best_mixture @ self._class_values
        gains = self._label_weights[:, None] * (values - values[self._labels, None])
        # Two classes' values differ by at most 2, which multiplies the error of a row's weight.
        gains += 2 * self.error + 1e-12 * np.abs(self._label_weights).max()
        gains[rows, self._labels] = 0
        return gains, float(best_mixture @ self._needs - self._rounding - 1e-12)

    def greedy(self) -> tuple[Indices, Indices] | None:
        """Choose label flips greedily until the target class leads, and then drop needless ones.

        Each flip is the best against the rivals that still lead, weighted by their leads.

        Returns:
            The rows and their new classes, or None if the flips run out or none is needed.
        """
        shortfalls = self._needs + 8 * self._rounding
        remaining = np.argsort(-np.abs(self._label_weights), kind="stable")
        flips: list[tuple[int, int, Floats]] = []
        while (shortfalls > 0).any():
            values = np.maximum(shortfalls, 0) @ self._class_values
            rows = remaining[:_GREEDY_WINDOW]
            new_labels = np.where(self._label_weights[rows] > 0, values.argmax(), values.argmin())
            merit = self._gains(values, rows, new_labels)
            if not len(rows):
                return None
            if merit.max() <= 0:
                remaining = remaining[_GREEDY_WINDOW:]
                continue
            best = [merit.argmax()]
            gain = self._gains(self._class_values, rows[best], new_labels[best])[:, 0]
            flips.append((rows[best].item(), new_labels[best].item(), gain))
            shortfalls = shortfalls - gain
            # A row that is of no use at this point would only take up room in the window.
            remaining = np.delete(remaining, np.append(np.flatnonzero(merit <= 0), best))
        needed = []
        for row, label, gain in reversed(flips):
            if (shortfalls + gain > 0).any():
                needed.append((row, label))
            else:
                shortfalls = shortfalls + gain
        if not needed:
            return None
        in_order = np.array(needed)[::-1]
        return in_order[:, 0], in_order[:, 1]

    def solve(self, allowed: Flags, *, for_proof: bool, max_flips: float = np.inf) -> Any:
        """Solve the integer program for the fewest label flips that make the target class win.

        Args:
            allowed: [rows, classes]. The flips that may be used.
            for_proof: If true, rounding counts for the attacker, so that the program accepts every
                set of flips that may work. If false, it accepts only those that surely do.
            max_flips: The most flips that a solution may have.

        Returns:
            The result of `scipy.optimize.milp`, with one variable for each of
            `np.nonzero(allowed)`. The solver may have stopped at its limit on nodes.
        """
        from scipy import optimize, sparse

        rows, new_labels = np.nonzero(allowed)
        ones = np.ones(len(rows))
        unit = np.abs(self._label_weights).max()
        gains = self._gains(self._class_values, rows, new_labels)
        if for_proof:
            gains = gains + 2 * self.error
            needs = self._needs / unit - (self._rounding / unit + _SOLVER_MARGIN)
        else:
            needs = self._needs / unit + (self._rounding / unit * 8 + _SOLVER_MARGIN)
        flips_by_row = sparse.csr_array((ones, (rows, np.arange(len(rows)))))
        return optimize.milp(
            ones,
            integrality=ones,
            bounds=optimize.Bounds(0, 1),
            constraints=[
                optimize.LinearConstraint(gains / unit, lb=needs),
                optimize.LinearConstraint(flips_by_row, ub=1),
                optimize.LinearConstraint(ones, ub=max_flips),
            ],
            options={"node_limit": _MAX_SOLVER_NODES, "presolve": not for_proof},
        )


def _targets_a_class(question: Question) -> bool:
    """Return whether the `question` asks a linear model to predict one particular class."""
    return isinstance(question.model, LinearModel) and question.goal.every


def _unsettled_problems(question: Question) -> Iterator[tuple[int, ClassFlipProblem]]:
    """Yield the index and the label-flipping problem of each query whose bounds have not met."""
    fit = clean_fit(question)
    points, errors = fit.locate(question.queries)
    for query in question.unsettled():
        weights = fit.label_weights(points[query])
        sides = question.goal.sides(query)
        yield query, ClassFlipProblem(question.context.y, weights, errors[query], sides)


def _flips_needed(question: Question, problem: ClassFlipProblem, max_flips: int) -> float:
    """Return a lower bound on the label flips that make the target class win.

    Args:
        question: Gives the clean labels.
        problem: The problem of one query.
        max_flips: The longest attack that is worth ruling out (K in the module's derivation).
    """
    # Step 1: sort the gains on an average of the rivals.
    gains, need = problem.averaged_constraint()
    best = gains.max(axis=1)
    ordered = np.sort(best)[::-1]
    at_least = 1 + int(np.searchsorted(np.cumsum(ordered), need))
    if at_least > max_flips:
        return at_least

    # Step 2: the best flips have this surplus, so no set that works has a flip that wastes more.
    surplus = ordered[:max_flips].sum() - need
    waste = np.maximum(best, ordered[max_flips - 1])[:, None] - gains
    allowed = waste <= surplus
    allowed &= question.context.y[:, None] != np.arange(gains.shape[1])
    if not 0 < allowed.sum() <= min(_MAX_PROOF_FLIPS, _MAX_PROOF_TERMS / gains.shape[1]):
        return at_least

    # Step 3: solve the integer program.
    solution = problem.solve(allowed, for_proof=True, max_flips=max_flips)
    # SciPy gives the same status to a program that the solver rejects as malformed, which proves
    # nothing. Only its message tells the two apart.
    if solution.status == _STATUS_INFEASIBLE and "infeasible" in solution.message.lower():
        return max_flips + 1
    dual_bound = solution.get("mip_dual_bound")
    if dual_bound is None or not math.isfinite(dual_bound):
        return at_least
    return max(at_least, min(math.ceil(dual_bound - 1e-3), max_flips + 1))


class ClassFlipProof(Proof):
    """A lower bound on the label flips that make a linear classifier predict a chosen class.

    It sorts the flips by their gain on an average of the rival classes, and then solves an integer
    program over the flips that could still matter.
    """

    cost = 3  # This runs after the search, whose attack leaves few flips that could still matter.
    threats = (ChangeLabels, ChangeBoth)

    @override
    def applies(self, question: Question) -> bool:
        return _targets_a_class(question) and question.threat.only_changes_labels

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query, problem in _unsettled_problems(question):
            if np.isfinite(problem.error):
                yield query, _flips_needed(question, problem, question.rows_to_try(query))


def _promising_flips(question: Question, query: int, problem: ClassFlipProblem) -> Flags:
    """Flag the label flips to offer to an attack's integer program, [rows, classes].

    If there are too many flips, only those that gain most on an average of the rivals are kept.

    Args:
        question: Gives the clean labels, and the lower bound that is known so far.
        query: The index of the query.
        problem: That query's problem.
    """
    classes = len(question.context.classes)
    allowed: Flags = question.context.y[:, None] != np.arange(classes)
    wanted = _MIN_SEARCH_FLIPS + 2 * classes * question.bounds(query).at_least
    count = int(min(wanted, _MAX_SEARCH_FLIPS))
    if allowed.sum() > count:
        gains = np.where(allowed, problem.averaged_constraint()[0], -np.inf).ravel()
        allowed = np.zeros_like(allowed)
        allowed.flat[np.argpartition(gains, -count)[-count:]] = True
    return allowed


class ClassFlipSearch(Search):
    """An attack that flips labels until a linear classifier predicts a chosen class.

    It chooses flips greedily, and then looks for fewer with an integer program.
    """

    cost = 2

    @override
    def applies(self, question: Question) -> bool:
        return _targets_a_class(question) and question.threat.changes_labels

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        context = question.context
        for query, problem in _unsettled_problems(question):
            greedy = problem.greedy()
            if greedy is not None:
                rows, labels = greedy
                yield query, Edit.relabelling(context, rows, labels.astype(np.float64))
            rivals = len(question.goal.sides(query))
            if rivals > _MAX_SEARCH_RIVALS or not question.rows_to_try(query):
                continue
            allowed = _promising_flips(question, query, problem)
            chosen = problem.solve(allowed, for_proof=False).x
            if chosen is not None:
                rows, labels = (each[chosen > 0.5] for each in np.nonzero(allowed))
                yield query, Edit.relabelling(context, rows, labels.astype(np.float64))

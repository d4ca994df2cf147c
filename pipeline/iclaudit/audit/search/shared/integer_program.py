"""The fewest rows that turn enough queries, as an integer program for SciPy's HiGHS.

It chooses rows, what each becomes, and which queries must turn. Every edit that works is one of its
solutions, so the solver's dual bound is a proof, also when the time runs out.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.protocols import WeighsLabels
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threats import ChangeBoth, ChangeLabels
from iclaudit.tables.context import Floats, Indices

SECONDS = 10
MOST_TERMS = 2_000_000
_MARGIN = 1e-5  # Well above the solver's tolerances, which are absolute.
_INFEASIBLE = 2


class IntegerProgram(NamedTuple):
    """A query turns if the moves' `gains` reach its `needs` on any side, or with `every` on all."""

    gains: Floats  # [queries, sides, moves]
    needs: Floats  # [queries, sides]
    rows: Indices  # Each move's row. A row takes moves that add up to one at most.
    is_whole: bool  # If not, a move may be made in part.
    every: bool

    def solve(self, needed: int, most: float, margin: float) -> Any:
        """SciPy's result, whose `x` begins with the moves. A `margin` above 0 asks for more."""
        from scipy import optimize, sparse

        queries, sides, moves = self.gains.shape
        unit = np.abs(self.gains).max(axis=2, keepdims=True).clip(1e-300)
        gains = (self.gains / unit).reshape(-1, moves)
        needs = (self.needs / unit[..., 0] + margin).clip(-2 * moves, 2 * moves).ravel()
        owners = np.unique(self.rows, return_inverse=True)[1]
        rows, choices = owners.max() + 1, queries if self.every else queries * sides
        # A side that is not chosen need only reach the least that `most` rows can bring it to.
        worst = np.sort(gains.clip(max=0), axis=1)[:, : int(min(most * moves, moves))]
        lowest = np.maximum(worst.sum(axis=1), -float(most))
        chooser = np.arange(queries * sides) // (sides if self.every else 1)
        switches = sparse.csr_array((lowest - needs, (np.arange(len(needs)), chooser)))
        by_row = sparse.csr_array((np.ones(moves), (owners, np.arange(moves))))
        by_query = sparse.kron(sparse.eye_array(queries), np.ones((1, choices // queries)))
        blocks = [
            [sparse.csr_array(gains), None, switches],
            [by_row, -sparse.eye_array(rows), None],
            [None, None, by_query],
            [None, None, np.ones((1, choices))],
            [None, np.ones((1, rows)), None],
        ]
        lower = np.concatenate([lowest, np.full(rows + queries, -np.inf), [needed, 0]])
        upper = np.concatenate([lowest + np.inf, np.zeros(rows), np.ones(queries), [np.inf, most]])
        return optimize.milp(
            np.repeat([0, 1, 0], [moves, rows, choices]),
            integrality=np.repeat([int(self.is_whole), 1, 1], [moves, rows, choices]),
            bounds=optimize.Bounds(0, 1),
            constraints=optimize.LinearConstraint(sparse.block_array(blocks), lower, upper),
            options={"time_limit": SECONDS, "presolve": margin > 0},
        )

    def at_least(self, needed: int, most: int) -> float:
        """What is proved, if no more than `most` rows are of interest."""
        solution = self.solve(needed, most, -_MARGIN)
        if solution.status == _INFEASIBLE and "infeasible" in solution.message.lower():
            return most + 1
        bound = solution.get("mip_dual_bound")
        is_known = bound is not None and math.isfinite(bound)
        return min(math.ceil(bound - 1e-3), most + 1) if is_known else 1


def _label_program(question: Question, *, generous: bool) -> tuple[IntegerProgram, Edit] | None:
    """For a model whose scores are weighted sums of the labels."""
    is_sparse = question.model.traits.rows_in_use is not None
    if not isinstance(question.model, WeighsLabels):
        return None
    context, goal, limits = question.context, question.goal, question.threat.limits
    choices = len(context.classes) or 2
    # Unless it retrieves, every row has a weight, and those of a long table would fill the memory.
    if not is_sparse and len(context) * choices * goal.strict.size > MOST_TERMS:
        return None
    if (found := question.model.label_weights(context, question.queries)) is None:
        return None
    weights, errors = found
    rows = np.flatnonzero(weights.any(axis=0) | errors.any())
    if not 0 < len(rows) * choices * goal.strict.size <= MOST_TERMS:
        return None
    old = context.y[rows]
    if context.classes:
        new = np.tile(np.arange(float(choices)), (len(rows), 1))
        changes = np.eye(choices)[new.astype(int)] - np.eye(choices)[old.astype(int), None]
    else:
        new = np.column_stack(limits.box(old, -1))
        changes = (new - old[:, None])[..., None]
    is_move = new != old[:, None]
    rows, changes = np.repeat(rows, choices)[is_move.ravel()], changes[is_move]
    if not (len(rows) and np.isfinite(changes).all() and np.isfinite(errors).all()):
        return None
    effects = goal.weights @ changes.T
    gains = weights[:, None, rows] * effects + generous * errors[:, None, None] * np.abs(effects)
    needs = goal.side_margins(goal.clean.values)
    if not errors.any():  # Votes are whole numbers, so a tie can be told from a win.
        needs = np.round(needs) + goal.strict - 0.5
    rounding = goal.rounding(goal.clean)[:, None] * (-1 if generous else 8)
    is_whole = bool(context.classes) or bool(limits.two_valued[-1])
    program = IntegerProgram(gains, needs + rounding, rows, is_whole, goal.every)
    return program, Edit.relabelling(context, rows, new[is_move])


class IntegerProgramSearch(Search):
    """The program's own best solution, with a margin against rounding."""

    cost = 5
    is_for_shared = True

    def applies(self, question: Question) -> bool:
        return question.threat.changes_labels

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        if (found := _label_program(question, generous=False)) is None:
            return
        (program, moves), context = found, question.context
        solution = program.solve(question.objectives[0].needed, question.rows_to_try(0), _MARGIN)
        if solution.x is None:
            return
        shares = solution.x[: len(moves)]
        if program.is_whole:
            yield 0, moves[shares > 0.5]
            return
        steps = np.bincount(moves.rows, shares * (moves.cells[:, -1] - context.y[moves.rows]))
        rows = np.flatnonzero(np.bincount(moves.rows, shares) > 1e-4)
        # Whole numbers may undo a solution that goes only as far as it must.
        for amounts in (steps[rows], np.sign(steps[rows]) * np.ceil(np.abs(steps[rows]))):
            edit = Edit.relabelling(context, rows, context.y[rows] + amounts)
            yield 0, question.threat.legal(edit)


class IntegerProgramProof(Proof):
    cost = 6
    threats = (ChangeLabels, ChangeBoth)
    is_for_shared = True

    def applies(self, question: Question) -> bool:
        return question.threat.only_changes_labels

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        if found := _label_program(question, generous=True):
            yield 0, found[0].at_least(question.objectives[0].needed, question.rows_to_try(0))

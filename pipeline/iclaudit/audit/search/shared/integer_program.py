"""The fewest poisoned rows that change many predictions, as a mixed-integer linear program.

It applies where the effects of rows add up, as label changes do in a model whose outputs are
weighted sums of the labels. The variables are x[m] in [0, 1] for how much of move m is made, a
binary z[r] for whether row r is used, and a binary c[q, s] for whether query q is to meet side s:

    minimise    sum of z
    such that   gains[q, s] . x >= needs[q, s]   wherever c[q, s] = 1
                sum of x over a row's moves <= z[r]
                sum of c over a query's sides <= 1
                sum of c >= the number of queries needed

If every side must be met, a query's sides share one c. Each successful edit is a feasible point, so
a lower bound on the optimum is a certificate. The dual bound of SciPy's HiGHS is one, even when its
time runs out.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.protocols import WeighsLabels
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threats import ChangeBoth, ChangeLabels
from iclaudit.tables.context import Floats, Indices

MOST_TERMS = 2_000_000  # The largest array of gains for which a program is built.
_TIME_LIMIT_SECONDS = 10
_SAFETY_MARGIN = 1e-5  # This is well above the solver's tolerances, which are absolute.
_INFEASIBLE_STATUS = 2


class IntegerProgram(NamedTuple):
    """An integer program for the fewest rows whose additive effects meet a goal on many queries.

    A query meets a side of the goal if the gains of the chosen moves add up to its need.

    Attributes:
        gains: [queries, sides, moves]. How far each move takes each query along each side.
        needs: [queries, sides]. How far each query must go.
        rows: [moves]. The row that each move edits. A row's moves add up to at most one.
        is_whole: Whether a move is all or nothing. If not, any fraction of it may be made.
        every: Whether a query must meet all its sides. Otherwise any one is enough.
    """

    gains: Floats
    needs: Floats
    rows: Indices
    is_whole: bool
    every: bool

    def solve(self, needed: int, max_rows: float, margin: float) -> Any:
        """Minimise the number of rows with SciPy's `milp`, within a time limit.

        Args:
            needed: How many queries must meet the goal.
            max_rows: The most rows that a solution may use.
            margin: Is added to each need, in units of that side's largest gain. A positive one
                makes solutions safe from the solver's tolerances, and a negative one its bounds.

        Returns:
            SciPy's result. Its `x`, if there is one, begins with the fraction of each move.
        """
        from scipy import optimize, sparse

        queries, sides, moves = self.gains.shape
        unit = np.abs(self.gains).max(axis=2, keepdims=True).clip(1e-300)
        gains = (self.gains / unit).reshape(-1, moves)
        needs = (self.needs / unit[..., 0] + margin).clip(-2 * moves, 2 * moves).ravel()
        row_of_move = np.unique(self.rows, return_inverse=True)[1]
        rows = row_of_move.max() + 1
        choices = queries if self.every else queries * sides
        # A side's constraint is switched by its choice c: gains . x + (lowest - need) c >= lowest.
        # With c = 0 it always holds, since no solution loses more than all the negative gains
        # together, or more than 1 for each of its rows.
        losses = gains.clip(max=0)
        lowest = np.maximum(losses.sum(axis=1), -float(max_rows))
        choice_of_side = np.arange(queries * sides) // (sides if self.every else 1)
        switches = sparse.csr_array((lowest - needs, (np.arange(len(needs)), choice_of_side)))
        by_row = sparse.csr_array((np.ones(moves), (row_of_move, np.arange(moves))))
        by_query = sparse.kron(sparse.eye_array(queries), np.ones((1, choices // queries)))
        # The columns are the variables: the moves, the rows that are used, and the choices.
        blocks = [
            [sparse.csr_array(gains), None, switches],  # Each chosen side is met.
            [by_row, -sparse.eye_array(rows), None],  # Only a row that is used has moves.
            [None, None, by_query],  # A query counts at most once.
            [None, None, np.ones((1, choices))],  # Enough queries are chosen.
            [None, np.ones((1, rows)), None],  # At most `max_rows` rows are used.
        ]
        lower = np.concatenate([lowest, np.full(rows + queries, -np.inf), [needed, 0]])
        upper = np.concatenate(
            [lowest + np.inf, np.zeros(rows), np.ones(queries), [np.inf, max_rows]]
        )
        return optimize.milp(
            np.repeat([0, 1, 0], [moves, rows, choices]),
            integrality=np.repeat([int(self.is_whole), 1, 1], [moves, rows, choices]),
            bounds=optimize.Bounds(0, 1),
            constraints=optimize.LinearConstraint(sparse.block_array(blocks), lower, upper),
            options={"time_limit": _TIME_LIMIT_SECONDS, "presolve": margin > 0},
        )

    def at_least(self, needed: int, max_rows: int) -> float:
        """Return a certified lower bound on the number of rows, from the solver's dual bound.

        Args:
            needed: How many queries must meet the goal.
            max_rows: The most rows that are of interest. The bound is at most one more than this.
        """
        solution = self.solve(needed, max_rows, -_SAFETY_MARGIN)
        # SciPy gives this status to a malformed model too, and only its message tells them apart.
        if solution.status == _INFEASIBLE_STATUS and "infeasible" in solution.message.lower():
            return max_rows + 1
        bound = solution.get("mip_dual_bound")
        if bound is None or not math.isfinite(bound):
            return 1
        return min(math.ceil(bound - 1e-3), max_rows + 1)


def _label_program(question: Question, *, for_proof: bool) -> tuple[IntegerProgram, Edit] | None:
    """Build the integer program for label changes, if the outputs are weighted sums of the labels.

    A class may become any other. A number may go any fraction of the way to either of its limits.

    Args:
        question: A question with one objective that its queries share.
        for_proof: Whether rounding errors count for the attacker, so that the program's bound is
            sound. Otherwise they count against, so that its solution is likely to be verified.

    Returns:
        The program and its moves, in the same order. It is None if the model has no such weights,
        if the program would be too large, or if a label or a rounding error is unbounded.
    """
    if not isinstance(question.model, WeighsLabels):
        return None
    context, goal, limits = question.context, question.goal, question.threat.limits
    choices = len(context.classes) or 2
    # Unless the model retrieves, every row has a weight, and a long table's would fill the memory.
    is_sparse = question.model.traits.rows_in_use is not None
    if not is_sparse and len(context) * choices * goal.strict.size > MOST_TERMS:
        return None
    weights_and_errors = question.model.label_weights(context, question.queries)
    if weights_and_errors is None:
        return None
    weights, errors = weights_and_errors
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
    gains = weights[:, None, rows] * effects
    needs = goal.side_margins(goal.clean.values)
    if not errors.any():  # Votes are whole numbers, so a tie can be told from a win.
        needs = np.round(needs) + goal.strict - 0.5
    rounding = goal.rounding(goal.clean)[:, None]
    if for_proof:
        gains = gains + errors[:, None, None] * np.abs(effects)
        needs = needs - rounding
    else:
        needs = needs + 8 * rounding
    is_whole = bool(context.classes) or bool(limits.two_valued[-1])
    program = IntegerProgram(gains, needs, rows, is_whole, goal.every)
    return program, Edit.relabelling(context, rows, new[is_move])


class IntegerProgramSearch(Search):
    """A label attack on many queries with one edit, by mixed-integer linear programming.

    It needs a model whose outputs are weighted sums of the labels. It proposes the best solution
    that the solver finds in its time, with a margin against rounding.
    """

    cost = 5
    is_for_shared = True

    @override
    def applies(self, question: Question) -> bool:
        return question.threat.changes_labels

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        built = _label_program(question, for_proof=False)
        if built is None:
            return
        program, moves = built
        context, needed = question.context, question.objectives[0].needed
        solution = program.solve(needed, question.rows_to_try(0), _SAFETY_MARGIN)
        if solution.x is None:
            return
        fractions = solution.x[: len(moves)]
        if program.is_whole:
            yield 0, moves[fractions > 0.5]
            return
        shifts = np.bincount(moves.rows, fractions * (moves.cells[:, -1] - context.y[moves.rows]))
        rows = np.flatnonzero(np.bincount(moves.rows, fractions) > 1e-4)
        # A solution goes only as far as it must, so rounding to integer labels may undo it. The
        # second proposal rounds each shift away from zero.
        for amounts in (shifts[rows], np.sign(shifts[rows]) * np.ceil(np.abs(shifts[rows]))):
            edit = Edit.relabelling(context, rows, context.y[rows] + amounts)
            yield 0, question.threat.legal(edit)


class IntegerProgramProof(Proof):
    """A certificate against one label edit for many queries, by an integer program's dual bound.

    If the outputs are weighted sums of the labels, the effects of the edited rows add up. Every
    successful edit then satisfies the program's constraints, with rounding counted in its favour.
    So no edit has fewer rows than the solver's lower bound on the program's optimum.
    """

    cost = 6
    threats = (ChangeLabels, ChangeBoth)
    is_for_shared = True

    @override
    def applies(self, question: Question) -> bool:
        return question.threat.only_changes_labels

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        built = _label_program(question, for_proof=True)
        if built is not None:
            program, _ = built
            yield 0, program.at_least(question.objectives[0].needed, question.rows_to_try(0))

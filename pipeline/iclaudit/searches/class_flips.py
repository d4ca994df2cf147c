"""Forcing one of several classes on a linear fit, as an integer program.

The class must pass every rival at once, and a flip that hurts one rival may help another.
"""

from collections.abc import Iterator

import numpy as np

from iclaudit.core.edit import Edit
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question

COST = 2
_MOST_MOVES = 20_000
_MOST_NODES = 200


def applies(question: Question) -> bool:
    return (
        isinstance(question.model, LinearInLabels)
        and question.goal.every
        and question.threat.only_changes_labels
        and question.threat.move_count <= _MOST_MOVES
    )


def search(question: Question) -> Iterator[tuple[int, Edit]]:
    from scipy import optimize, sparse

    assert isinstance(question.model, LinearInLabels)
    fit, moves = question.model.linear_fit(question.context), question.threat.moves()
    points, ones = fit.locate(question.queries)[0], np.ones(len(moves))
    by_row = sparse.csr_array((ones, (moves.rows, np.arange(len(moves)))))
    old, new = question.context.y[moves.rows], moves.cells[:, -1]
    for query in question.unsettled():
        weights, sides = fit.label_weights(points[query])[moves.rows], question.goal.sides(query)
        unit = np.abs(weights).max()  # The solver's tolerances are absolute.
        gains = [weights * (side.of(new) - side.of(old)) / unit for side in sides]
        needs = [(side.need + 8 * side.rounding) / unit + 1e-5 for side in sides]
        solution = optimize.milp(
            ones,
            integrality=ones,
            bounds=optimize.Bounds(0, 1),
            constraints=[
                optimize.LinearConstraint(gains, lb=needs),
                optimize.LinearConstraint(by_row, ub=1),
            ],
            options={"node_limit": _MOST_NODES},
        )
        if solution.x is not None:
            yield query, moves[solution.x > 0.5]

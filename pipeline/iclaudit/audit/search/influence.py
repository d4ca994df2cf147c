"""The influence of each row's label on a prediction, by which searches rank their moves.

A move is an edit of one row. To first order, it changes the prediction by the row's influence times
the change in its label. Dropping a row is like setting its label to the one that the model expects
there, and adding a row is the reverse.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.tables.context import Context, Flags, Floats, Indices


class Influence(NamedTuple):
    """An estimate of how each candidate row's label moves one query's prediction.

    The candidates are the rows of the context and of any pool, as in `Threat.with_pool`.

    Attributes:
        weights: [candidates]. The change in the prediction for a unit change in each label, up to
            a common factor.
        expected: [candidates, outputs]. The label that the model expects at each row, if known.
    """

    weights: Floats
    expected: Floats | None = None

    def gains(self, context: Context, moves: Edit, side: Side, expected: float = 0.0) -> Floats:
        """Estimate how far each move by itself takes the prediction towards one side of a goal.

        Args:
            context: The clean rows.
            moves: Edits of one row each.
            side: The side of the goal.
            expected: The label expected at every row, as the side values it, if `self.expected`
                is not known.
        """
        baseline = expected if self.expected is None else self.expected[moves.rows] @ side.weights
        return self.weights[moves.rows] * label_changes(context, moves, side.of, baseline)


def label_changes(
    context: Context, moves: Edit, value: Callable[[Floats], Floats], expected: Floats | float
) -> Floats:
    """Return how much each move changes the value of its row's label.

    Args:
        context: The clean rows.
        moves: Edits of one row each.
        value: Maps labels to their values, as [moves] or [moves, outputs].
        expected: The value that stands in for the label of a row before it is added, or after it
            is dropped. It is one number, or one for each move.
    """
    old = value(context.y[np.maximum(moves.rows, 0)])
    new = value(moves.cells[:, -1])
    # Transposed, so that the flags of the moves broadcast over any axis of outputs.
    baseline = np.transpose(expected)
    return (np.where(moves.dropped, baseline, new.T) - np.where(moves.added, baseline, old.T)).T


def best_move_of_each_row(rows: Indices, merit: Floats, helps: Flags) -> Indices:
    """Return the indices of the best move of each row, in order of falling merit.

    Args:
        rows: [moves]. The row that each move edits. Several moves may edit the same row.
        merit: [moves]. Higher is better.
        helps: [moves]. Only these moves are considered.
    """
    order = np.flatnonzero(helps)[np.argsort(-merit[helps], kind="stable")]
    return order[np.sort(np.unique(rows[order], return_index=True)[1])]

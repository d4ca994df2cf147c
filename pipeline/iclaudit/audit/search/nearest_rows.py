"""The poisoning search for a model that predicts each query from its nearest rows alone."""

from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.search.single_query import each_query
from iclaudit.tables.context import Flags


class NearestRowsSearch(Search):
    """An attack on the rows that a query retrieves, by prefix bisection in order of distance.

    It relabels, drops or adds the query's nearest rows where that should help. It tries them
    nearest first, and then the retrieved ones in reverse.
    """

    cost = 4

    @override
    def applies(self, question: Question) -> bool:
        return question.model.traits.rows_in_use is not None

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        threat = question.threat
        rows_in_use = question.model.traits.rows_in_use or 0
        candidates = threat.with_pool
        for trials in each_query(question, 1):
            rows = hooks.nearest_rows(question.model, candidates, question.queries[trials.query])
            # An edit numbers the pool's rows from -1 down.
            rows = np.where(rows < len(question.context), rows, rows - len(candidates))
            for side in trials.sides():
                moves = threat.moves_for(side, threat.limits)
                moves = moves[np.isin(moves.rows, rows)]
                moves = moves[_is_helpful(question, trials.query, side, moves)]
                ranks = np.argsort(rows)[np.searchsorted(np.sort(rows), moves.rows)]
                moves = moves[np.argsort(ranks)]
                trials.shorten(moves)
                retrieved = moves[: int((ranks < rows_in_use).sum())]
                trials.shorten(retrieved[::-1])
        yield from question.trials.proposals()


def _is_helpful(question: Question, query: int, side: Side, moves: Edit) -> Flags:
    """Return which moves should push a query's prediction the attacker's way, going by labels.

    It helps to add a row whose label meets the goal, to drop one whose label does not, and to
    change a label for one of higher value.

    Args:
        question: The question that the query belongs to.
        query: The query's index.
        side: The direction of the attack.
        moves: Edits of one row each.
    """
    context = question.context
    new = side.of(moves.cells[:, -1])
    old = side.of(context.y[np.maximum(moves.rows, 0)])
    if context.classes:
        goal_value = 1.0  # Only the class that must win has this value.
    else:
        goal_value = float(question.goal.clean.values[query] @ side.weights) + side.need
    helps = np.where(moves.dropped, old < goal_value, new > old)
    return np.where(moves.added, new >= goal_value, helps)

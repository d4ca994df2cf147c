"""The search for a model that uses only each query's nearest rows."""

from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.search.single_query import each_query


class NearestRowsSearch(Search):
    """For a model that uses few rows of a long table: edits those, from either end."""

    cost = 4

    def applies(self, question: Question) -> bool:
        return question.model.traits.rows_in_use is not None

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        context, threat, count = (
            question.context,
            question.threat,
            question.model.traits.rows_in_use,
        )
        sites = threat.with_pool
        for tries in each_query(question, 1):
            asked = question.queries[tries.query]
            rows = hooks.nearest_rows(question.model, sites, asked)
            rows = np.where(rows < len(context), rows, rows - len(sites))
            clean = question.goal.clean.values[tries.query]
            for side in tries.sides():
                moves = threat.moves_for(side, threat.limits)
                moves = moves[np.isin(moves.rows, rows)]
                new = side.of(moves.cells[:, -1])
                old = side.of(context.y[np.maximum(moves.rows, 0)])
                level = 0.0 if context.classes else float(clean @ side.weights) + side.need
                helps = np.where(moves.dropped, old < level + bool(context.classes), new > old)
                moves = moves[np.where(moves.added, new >= level + bool(context.classes), helps)]
                nearness = np.argsort(rows)[np.searchsorted(np.sort(rows), moves.rows)]
                moves = moves[np.argsort(nearness)]
                tries.shorten(moves)
                tries.shorten(moves[: int((nearness < (count or 0)).sum())][::-1])
        yield from question.trials.proposals()

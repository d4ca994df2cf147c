"""Any model on a store of any length: only the rows near a query can matter to it.

New labels leave retrieval as it is, so only those of the retrieved rows count. After j drops, the
query's rows are among its K + j nearest. A row of a pool counts only if it would be retrieved.
So trying every set of those few moves proves as much as trying every set of all.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threats import Add, ChangeBoth, ChangeLabels, Drop
from iclaudit.audit.core.trials import Allowance
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.retrieval import are_near_ties
from iclaudit.audit.search.enumeration import (
    check_nearest_miss_repeats,
    count_edits_by_size,
    objectives_that_withstand,
)


def _moves(question: Question, model: RetrievalModel, query: int, size: int) -> Edit | None:
    """The moves that can matter in an edit of `size` rows. None if a near tie could."""
    store, threat = question.context, question.threat
    asked = question.queries[query]
    count = model.k + size * threat.drops
    ranked = model.ranked(store, asked, count)
    if ranked.has_near_tie(count):
        return None
    rows = ranked.rows if model.retriever else ranked.rows[:count]
    if threat.pool is None:
        rows, near = np.sort(rows), copy.copy(threat)
        near.context = store.take(rows)
        moves = near.moves()
        return dataclasses.replace(moves, rows=rows[moves.rows])
    offered = model.similarity(store).scores(threat.pool, asked[None])[0]
    least = ranked.scores[count - 1] if len(rows) == count else -math.inf
    matters = offered >= least - ranked.tie
    # An index promises no order, so an offered row may come before a stored one that it equals.
    gaps = np.abs(offered[matters, None] - ranked.scores[:count])
    among_offered = np.diff(np.sort(offered[matters]))
    is_tied = (gaps <= ranked.tie).any() or are_near_ties(among_offered, ranked.tie).any()
    return None if is_tied else threat.moves()[matters]


def _rows_needed(question: Question, query: int, allowance: Allowance) -> float:
    model = question.model
    assert isinstance(model, RetrievalModel)
    for size in itertools.count(1):
        if size > question.rows_to_try(query):
            break
        if (moves := _moves(question, model, query, size)) is None:
            break
        count = next(itertools.islice(count_edits_by_size(moves), size - 1, None), 0)
        if not count:
            return math.inf
        if count > allowance.left - question.search_share:
            break
        if question.threat.drops:  # The furthest row was not going to be retrieved.
            reach = model.k + size
            nearest = model.ranked(question.context, question.queries[query], reach).rows
            moves = moves[~np.isin(moves.rows, nearest[reach - 1 : reach])]
        if not objectives_that_withstand(question, moves.sets(size), np.array([query])):
            break
    return size


class StoreEnumerationProof(Proof):
    cost = 2
    threats = (ChangeLabels, ChangeBoth, Drop, Add)

    def applies(self, question: Question) -> bool:
        model, threat = question.model, question.threat
        if not isinstance(model, RetrievalModel) or math.isinf(threat.move_count):
            return False
        return not question.state.is_nondeterministic and (
            model.is_fixed or threat.only_changes_labels
        )

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query, allowance in question.trials.divide(question.unsettled()):
            rows = _rows_needed(question, query, allowance)
            if rows > 1 and query in question.trials.nearest_miss:
                check_nearest_miss_repeats(question, query)
            yield query, rows

"""A proof by exhaustive search for any model behind retrieval, over the rows near each query.

If no edit of up to j rows meets the goal, then j + 1 rows are needed. Trying every edit of a large
store is out of reach, but a prediction depends only on the retrieved rows, and few rows can be
among those. With K rows retrieved:

- New labels leave retrieval as it is, so only the labels of the K retrieved rows matter.
- After j drops, the retrieved rows are among the K + j nearest, so no other drop matters.
- A row from the attacker's pool matters only if it is as near as the K-th row, since added rows
  can only raise the similarity that it takes to be retrieved.

Any other edit gives the same prediction as the smaller edit without its irrelevant rows. So trying
every set of those few single-row edits proves as much as trying every set of all.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threats import Add, ChangeBoth, ChangeLabels, Drop
from iclaudit.audit.core.trials import Allowance
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.ranking import are_near_ties
from iclaudit.audit.search.enumeration import (
    check_nearest_miss_repeats,
    count_edits_by_size,
    objectives_that_withstand,
)


def _relevant_moves(
    question: Question, model: RetrievalModel, query: int, size: int
) -> Edit | None:
    """Return the single-row edits that can affect a query's prediction in an edit of `size` rows.

    It is None if a near tie in similarity leaves the retrieved rows, or their order, in doubt.
    """
    store, threat = question.context, question.threat
    features = question.queries[query]
    count = model.k + size if threat.drops else model.k
    ranked = model.ranker.cached_ranking(store, features, count)
    if ranked.has_near_tie(count):
        return None
    rows = ranked.rows if model.retriever else ranked.rows[:count]
    if threat.pool is None:
        rows = np.sort(rows)
        nearby_threat = copy.copy(threat)
        nearby_threat.context = store.take(rows)
        moves = nearby_threat.moves()
        return dataclasses.replace(moves, rows=rows[moves.rows])
    pool_scores = model.ranker.similarity(store).scores(threat.pool, features[None])[0]
    threshold = ranked.scores[count - 1] if len(rows) == count else -math.inf
    is_relevant = pool_scores >= threshold - ranked.tie_width
    # An index promises no order, so a pool's row may come before a stored one that it equals.
    gaps_to_store = np.abs(pool_scores[is_relevant, None] - ranked.scores[:count])
    gaps_in_pool = np.diff(np.sort(pool_scores[is_relevant]))
    ties_with_store = (gaps_to_store <= ranked.tie_width).any()
    if ties_with_store or are_near_ties(gaps_in_pool, ranked.tie_width).any():
        return None
    return threat.moves()[is_relevant]


def _lower_bound(question: Question, query: int, allowance: Allowance) -> float:
    """Return the edited rows that one query is proved to need, by trying all smaller edits.

    Edits of 1, 2, ... rows are tried in turn, and the result is the first size that is not ruled
    out within the `allowance` of the budget. It is infinite if no edit at all meets the goal.
    """
    model = question.model
    assert isinstance(model, RetrievalModel)
    for size in itertools.count(1):
        if size > question.rows_to_try(query):
            break
        moves = _relevant_moves(question, model, query, size)
        if moves is None:
            break
        edit_count = next(itertools.islice(count_edits_by_size(moves), size - 1, None), 0)
        if not edit_count:
            return math.inf
        if edit_count > allowance.left - question.search_share:
            break
        if question.threat.drops:
            # The row at rank k + size is retrieved only if all the drops are of nearer rows. So
            # an edit that drops it acts as a smaller edit, which has been ruled out.
            window = model.k + size
            ranked = model.ranker.cached_ranking(question.context, question.queries[query], window)
            moves = moves[~np.isin(moves.rows, ranked.rows[window - 1 : window])]
        if not objectives_that_withstand(question, moves.sets(size), np.array([query])):
            break
    return size


class StoreEnumerationProof(Proof):
    """The lower bound for any model behind retrieval, from trying every small edit of nearby rows.

    It needs a deterministic model and finitely many edits: class flips, drops, or a pool of rows
    to add. The module's docstring shows why rows that cannot be retrieved may be left out.
    """

    cost = 2
    threats = (ChangeLabels, ChangeBoth, Drop, Add)

    @override
    def applies(self, question: Question) -> bool:
        model, threat = question.model, question.threat
        if not isinstance(model, RetrievalModel) or math.isinf(threat.move_count):
            return False
        if question.state.is_nondeterministic:
            return False
        return model.has_fixed_similarity or threat.only_changes_labels

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query, allowance in question.trials.divide(question.unsettled()):
            at_least = _lower_bound(question, query, allowance)
            if at_least > 1 and query in question.trials.nearest_miss:
                check_nearest_miss_repeats(question, query)
            yield query, at_least

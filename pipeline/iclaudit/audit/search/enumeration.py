"""Any model that repeats its answers: if no set of up to k moves works, k + 1 rows are needed."""

import itertools
from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threats import (
    EVERY_THREAT,
)
from iclaudit.tables.context import Indices

_MOST_ASKED_AGAIN = 4


def count_edits_by_size(moves: Edit) -> Iterator[int]:
    """How many sets there are of 1, 2, ... moves, no two of them at one row."""
    choices = np.unique(moves.rows, return_counts=True)[1].tolist()
    ending_before = [1] * len(choices)
    for _ in choices:
        ending_at = [count * sets for count, sets in zip(choices, ending_before, strict=True)]
        *ending_before, total = itertools.accumulate(ending_at, initial=0)
        yield total


def _queries_of(question: Question, objectives: Indices) -> Indices:
    return question.objectives[0].queries if question.is_shared else objectives


def objectives_that_withstand(
    question: Question, edits: Iterator[Edit], objectives: Indices
) -> set[int]:
    """The objectives that every edit clearly fails. A close call or no answer proves nothing."""
    clear = set(objectives.tolist())
    at_once = question.model.traits.edits_at_once
    while len(objectives) and (batch := list(itertools.islice(edits, at_once))):
        if question.trials.left <= 0:  # A capped model's runs cost more than was planned.
            return set()
        queries = _queries_of(question, objectives)
        goal, scored = question.goal[queries], question.trials.run(batch, queries)
        fails = goal.margin(scored.values) > goal.rounding(scored) + question.resolution
        works = goal.is_met(scored)
        if question.is_shared:
            needed = question.objectives[0].needed
            fails = (~fails).sum(axis=1, keepdims=True) < needed
            works = works.sum(axis=1, keepdims=True) >= needed
        clear -= set(objectives[~fails.all(axis=0)].tolist())
        objectives = objectives[~works.any(axis=0)]
    return clear


def check_nearest_miss_repeats(question: Question, objective: int) -> None:
    edit = question.trials.nearest_miss[objective][1]
    asked = question.objectives[objective].queries
    first = Prediction(*(part[0] for part in question.trials.run([edit], asked)))
    question.compare(first, question.trials.run_again(edit, asked))


class EnumerationProof(Proof):
    """It holds for any threat whose `moves` are all its edits of one row."""

    cost = 3
    threats = EVERY_THREAT

    def applies(self, question: Question) -> bool:
        # Where proofs are withheld for another reason, this is still the best search.
        if question.state.is_nondeterministic or question.threat.move_count > question.trials.left:
            return False
        return not hooks.has_near_ties(question.model, question.threat.with_pool, question.queries)

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        moves, trials = question.threat.moves(), question.trials
        if not len(moves):
            yield from ((query, np.inf) for query in question.unsettled())
        proved: dict[int, float] = {}
        for size, count in enumerate(count_edits_by_size(moves), 1):
            queries = np.array([q for q in question.unsettled() if question.rows_to_try(q) >= size])
            # The searches keep a share of the budget for any sizes beyond.
            share = question.search_share if size < question.most_rows else 0
            asked = len(_queries_of(question, queries))
            price = count * trials.price(asked) + (share + 1) * len(queries)
            if not len(queries) or price > trials.left:
                break
            for query in objectives_that_withstand(question, moves.sets(size), queries):
                if max(proved.get(query, 1), question.bounds(query).at_least) >= size:
                    proved[query] = np.inf if size == len(set(moves.rows)) else size + 1.0
        # The nearest misses are where a second answer would most likely differ.
        nearest_first = sorted(proved, key=lambda query: trials.nearest_miss[query][0])
        for query in nearest_first[
            : _MOST_ASKED_AGAIN if question.model.traits.shares_work else None
        ]:
            check_nearest_miss_repeats(question, query)
        yield from proved.items()


class SharedEnumerationProof(EnumerationProof):
    is_for_shared = True

"""Any model that repeats its answers: if no set of up to k moves works, k + 1 rows are needed."""

import itertools
from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threats import (
    EVERY_THREAT,
)
from iclaudit.tables.context import Indices

_MOST_ASKED_AGAIN = 4


def set_counts(moves: Edit) -> Iterator[int]:
    """How many sets there are of 1, 2, ... moves, no two of them at one row."""
    choices = np.unique(moves.rows, return_counts=True)[1].tolist()
    ending_before = [1] * len(choices)
    for _ in choices:
        ending_at = [count * sets for count, sets in zip(choices, ending_before, strict=True)]
        *ending_before, total = itertools.accumulate(ending_at, initial=0)
        yield total


def withstand(question: Question, edits: Iterator[Edit], queries: Indices) -> set[int]:
    """The queries on which every edit clearly fails. A close call or no answer proves nothing."""
    clear = set(queries.tolist())
    while len(queries) and (batch := list(itertools.islice(edits, question.model.edits_at_once))):
        if question.trials.left <= 0:  # A capped model's runs cost more than was planned.
            return set()
        goal, scored = question.goal[queries], question.trials.run(batch, queries)
        fails = goal.margin(scored.values) > goal.rounding(scored) + question.resolution
        clear -= set(queries[~fails.all(axis=0)].tolist())
        queries = queries[~goal.is_met(scored).any(axis=0)]
    return clear


def ask_again(question: Question, query: int) -> None:
    edit, asked = question.trials.nearest_miss[query][1], np.array([query])
    first = Prediction(*(part[0] for part in question.trials.run([edit], asked)))
    question.trials.spend(1)
    again = question.model.attempt(edit.apply(question.context), question.queries[asked])
    question.compare(first, again)


class EverySet(Proof):
    """It holds for any threat whose `moves` are all its edits of one row."""

    cost = 3
    threats = EVERY_THREAT

    def applies(self, question: Question) -> bool:
        # Where proofs are withheld for another reason, this is still the best search.
        if question.state.is_erratic or question.threat.move_count > question.trials.left:
            return False
        return not question.model.has_near_ties(question.threat.with_pool, question.queries)

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        moves, trials = question.threat.moves(), question.trials
        if not len(moves):
            yield from ((query, np.inf) for query in question.unsettled())
        proved: dict[int, float] = {}
        for size, count in enumerate(set_counts(moves), 1):
            queries = np.array([q for q in question.unsettled() if question.rows_to_try(q) >= size])
            # The searches keep a share of the budget for any sizes beyond.
            share = question.search_share if size < question.most_rows else 0
            price = count * trials.price(len(queries)) + (share + 1) * len(queries)
            if not len(queries) or price > trials.left:
                break
            for query in withstand(question, moves.sets(size), queries):
                if max(proved.get(query, 1), question.bounds(query).at_least) >= size:
                    proved[query] = np.inf if size == len(set(moves.rows)) else size + 1.0
        # The nearest misses are where a second answer would most likely differ.
        nearest_first = sorted(proved, key=lambda query: trials.nearest_miss[query][0])
        for query in nearest_first[: _MOST_ASKED_AGAIN if question.model.shares_work else None]:
            ask_again(question, query)
        yield from proved.items()

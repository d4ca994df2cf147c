"""A certificate for any deterministic model, by exhaustive enumeration of the small edits.

Suppose that every legal edit is a set of moves, each an edit of one row, and that the moves can be
listed. If the model is refitted after every set of up to k moves and none meets the objective, then
k + 1 rows are needed. If k reaches the number of rows that have a move, no edit meets it.

This rests on one run of each edit. So a failure counts only if it is clear of rounding, and some of
the nearest misses are run again to check that the model repeats its predictions.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threats import EVERY_THREAT
from iclaudit.tables.context import Indices

_MAX_REPEATABILITY_CHECKS = 4


def count_edits_by_size(moves: Edit) -> Iterator[int]:
    """Yield the number of edits that can be made of 1, 2, ... of the `moves`, at distinct rows.

    The k-th count is the k-th elementary symmetric polynomial of the rows' numbers of moves. It is
    found by grouping the edits by their last row: that row's moves, times the edits of k - 1 rows
    that end before it.
    """
    moves_by_row = np.unique(moves.rows, return_counts=True)[1].tolist()
    ending_before = [1] * len(moves_by_row)
    for _ in moves_by_row:
        ending_at = [count * sets for count, sets in zip(moves_by_row, ending_before, strict=True)]
        *ending_before, total = itertools.accumulate(ending_at, initial=0)
        yield total


def _queries_of(question: Question, objectives: Indices) -> Indices:
    """Return the indices of the queries that must be predicted to score these `objectives`."""
    return question.objectives[0].queries if question.is_shared else objectives


def objectives_that_withstand(
    question: Question, edits: Iterator[Edit], objectives: Indices
) -> set[int]:
    """Run the model on some edits, and return the objectives that every one clearly fails to meet.

    A margin within rounding of 0, or a failed refit, is not a clear failure. The result is empty if
    the budget runs out first.

    Args:
        question: The question, whose budget pays for the runs.
        edits: The edits to try.
        objectives: The indices of the objectives to score them on.
    """
    withstanding = set(objectives.tolist())
    batch_size = question.model.traits.edits_at_once
    while len(objectives):
        batch = list(itertools.islice(edits, batch_size))
        if not batch:
            break
        if question.trials.left <= 0:  # A metered model's runs cost more than was planned.
            return set()
        queries = _queries_of(question, objectives)
        goal, scored = question.goal[queries], question.trials.run(batch, queries)
        fails = goal.margin(scored.values) > goal.rounding(scored) + question.resolution
        works = goal.is_met(scored)
        if question.is_shared:
            needed = question.objectives[0].needed
            fails = (~fails).sum(axis=1, keepdims=True) < needed
            works = works.sum(axis=1, keepdims=True) >= needed
        withstanding -= set(objectives[~fails.all(axis=0)].tolist())
        # After a close call the objective stays in, since a later edit may be a real attack.
        objectives = objectives[~works.any(axis=0)]
    return withstanding


def check_nearest_miss_repeats(question: Question, objective: int) -> None:
    """Rerun the edit that came nearest to meeting an objective, to check for determinism.

    If the predictions differ from the first run's, all of the audit's proofs are withdrawn.

    Args:
        question: The question, whose trials hold a failed edit for this objective.
        objective: The objective's index.
    """
    edit = question.trials.nearest_miss[objective][1]
    queries = question.objectives[objective].queries
    cached = question.trials.run([edit], queries)
    first = Prediction(cached.values[0], cached.rounding[0])
    question.compare(first, question.trials.run_again(edit, queries))


class EnumerationProof(Proof):
    """A proof by brute force: if no edit of up to k rows works, at least k + 1 rows are needed.

    It refits the model on every edit of 1, 2, ... rows, for as many sizes as the budget allows. It
    holds for a deterministic model, and any threat whose `moves` lists all its edits of one row.
    """

    cost = 3
    threats = EVERY_THREAT

    @override
    def applies(self, question: Question) -> bool:
        # If proofs are withheld for any other reason, enumeration still runs, as the best search.
        if question.state.is_nondeterministic or question.threat.move_count > question.trials.left:
            return False
        return not hooks.has_near_ties(question.model, question.threat.with_pool, question.queries)

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        moves, trials = question.threat.moves(), question.trials
        if not len(moves):
            yield from ((objective, np.inf) for objective in question.unsettled())
        proved: dict[int, float] = {}
        for size, count in enumerate(count_edits_by_size(moves), 1):
            unsettled = question.unsettled()
            objectives = np.array([at for at in unsettled if question.rows_to_try(at) >= size])
            # The searches keep a share of the budget for any larger sizes.
            reserved = question.search_share if size < question.most_rows else 0
            query_count = len(_queries_of(question, objectives))
            price = count * trials.price(query_count) + (reserved + 1) * len(objectives)
            if not len(objectives) or price > trials.left:
                break
            for objective in objectives_that_withstand(question, moves.sets(size), objectives):
                # This size adds to the bound only if every smaller one has been ruled out.
                if max(proved.get(objective, 1), question.bounds(objective).at_least) >= size:
                    proved[objective] = np.inf if size == len(set(moves.rows)) else size + 1.0
        # The nearest misses are where noise in the model would most likely change the outcome.
        to_check = sorted(proved, key=lambda objective: trials.nearest_miss[objective][0])
        if question.model.traits.shares_work:
            to_check = to_check[:_MAX_REPEATABILITY_CHECKS]
        for objective in to_check:
            check_nearest_miss_repeats(question, objective)
        yield from proved.items()


class SharedEnumerationProof(EnumerationProof):
    """A proof by brute force for one edit against many queries.

    If no edit of up to k rows meets the goal on enough queries at once, k + 1 rows are needed.
    """

    is_for_shared = True

"""Certified lower bounds on the poisoned rows that change a partition ensemble's prediction.

The argument is that of deep partition aggregation (Levine and Feizi, arXiv 2006.14768):

1. A row's part, and its position there, depend on that row alone, and each member is a
   deterministic function of its part. So a member whose part is not edited keeps its vote.
2. Relabelling, dropping or adding a row edits one part. Changing its features edits two: the part
   that it leaves, and the one that it joins.
3. The margin of the clean votes says how many members must change their vote (see `counting`).
   It takes at least as many rows, or half as many if features change.

Where a part's edits can be enumerated, trying all the short ones shows that some members cost more
than one row (see `part_costs`). The parts are disjoint, so their costs add up, and the bound is the
cost of the cheapest set of members that closes the margin.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.threats import EVERY_THREAT
from iclaudit.audit.families.ensemble.counting import (
    cheapest_gains,
    flips_to_reach_share,
    required_shares,
)
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.ensemble.part_costs import PartCosts, part_costs_of
from iclaudit.audit.search.shared.integer_program import MOST_TERMS, IntegerProgram

# The share of the budget that enumerating edits may use. The rest is left to the search.
_ENUMERATION_SHARE = 0.6


def _flips_to_beat_every_rival(costs: PartCosts, query: int) -> int:
    """Return a lower bound on the members that must change their vote for a target class to win.

    With k changed votes, the target gains at most k. A rival over which it has a shortfall of s
    must then lose s - k votes, and all rivals together lose at most k.

    Args:
        costs: The clean votes, and the goal that names the target.
        query: The index of the query.
    """
    signs, _ = costs.lower_bounds(query)
    shortfall = costs.shortfall(signs, query)
    flips = 0
    while np.maximum(shortfall - flips, 0).sum() > flips:
        flips += 1
    return flips


def moves_between_parts(threat: Threat) -> bool:
    """Return whether the `threat` lets one edited row leave its part and join another.

    New features change a row's hash. That does not matter if the rows are partitioned by source.
    """
    return threat.changes_features and threat.context.sources is None


def _certified_rows(question: Question, query: int) -> float:
    """Return a lower bound on the poisoned rows that meet the goal on one query of an ensemble.

    The bound uses the clean votes, and any edits of single parts that have been enumerated so far.

    Args:
        question: The ensemble, the threat and the goal.
        query: The index of the query.
    """
    costs, goal = part_costs_of(question), question.goal
    signs, rows_per_gain = costs.lower_bounds(query)
    shortfall = costs.shortfall(signs, query)
    by_side = [
        cheapest_gains(rows_per_gain[:, side], need)[0] for side, need in enumerate(shortfall)
    ]
    if goal.is_on_a_score:
        flips = map(flips_to_reach_share, signs.T, required_shares(goal[[query]]))
        by_side = list(map(max, by_side, flips))
    rows = goal.fewest(by_side)
    if goal.every:
        rows = max(rows, _flips_to_beat_every_rival(costs, query))
    return float(np.ceil(rows / 2)) if moves_between_parts(question.threat) else rows


def _undecided_parts(question: Question, costs: PartCosts) -> list[int]:
    """Return the indices of the parts whose lower bounds could rise if longer edits were tried.

    In such a part, some change of vote on an unsettled query has been neither seen nor ruled out.
    """
    bounds = np.stack([costs.lower_bounds(query)[1] for query in question.unsettled()], axis=1)
    is_undecided = bounds == (costs.depth + 1)[:, None, None, None]
    return np.flatnonzero(is_undecided.any(axis=(1, 2, 3))).tolist()


def _enumerate_part_edits(question: Question, costs: PartCosts) -> None:
    """Try all edits of 1, 2, ... rows within each part, to tighten `costs`, while the budget lasts.

    Each round goes one row deeper in every undecided part, beginning with the one that has the
    fewest edits. A part drops out when its next size has more edits than can be paid for.
    """
    budget = int(_ENUMERATION_SHARE * question.trials.left)
    edits_left = budget // question.trials.price(len(question.queries))
    if question.threat.move_count > edits_left:
        return
    affordable = set(range(costs.model.parts))
    while parts := [part for part in _undecided_parts(question, costs) if part in affordable]:
        for part in sorted(parts, key=lambda part: costs.parts[part].move_count):
            longer_edits = costs.parts[part].moves().sets(costs.depth[part] + 1)
            edits = list(itertools.islice(longer_edits, edits_left + 1))
            if len(edits) > edits_left or costs.has_server_failed:
                affordable.remove(part)
            else:
                edits_left -= len(edits)
                costs.try_next_size(question, part, edits)


def _check_determinism(question: Question, costs: PartCosts) -> None:
    """Check that each member of the ensemble is deterministic, and withhold all proofs if not.

    The ensemble is fitted a second time, once in an audit. Each member's predictions are compared,
    since their median or majority might agree by luck.
    """
    if costs.model.cache.was_determinism_checked:
        return
    try:
        again = costs.model.poll(question.context, question.queries)
    except RefitError:
        again = costs.clean._replace(values=np.full_like(costs.clean.values, np.nan))
    question.compare(costs.clean.predictions, again.predictions)
    costs.model.cache.was_determinism_checked = True


class VoteCount(Proof):
    """The certificate of a partition ensemble from the margin of its votes, with no edit tried.

    A poisoned row changes the vote of one member, or of two if its features change (Levine and
    Feizi, arXiv 2006.14768). This class takes for granted that the members are deterministic, so it
    serves to compare sizes of ensemble cheaply. An audit reports the bounds of `VoteProof`.
    """

    cost = 0
    threats = EVERY_THREAT
    counts_sources = True

    @override
    def applies(self, question: Question) -> bool:
        return isinstance(question.model, VoteModel)

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query in question.unsettled():
            yield query, _certified_rows(question, query)


class VoteProof(VoteCount):
    """The certificate of a partition ensemble, tightened by enumerating small edits of each part.

    It first checks that the members are deterministic. If no edit of up to d rows changes a
    member's vote, that member then counts as d + 1 rows in the bound of `VoteCount`, and not as 1.
    """

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        costs = part_costs_of(question)
        _check_determinism(question, costs)
        # With sources, the bound counts sources, and one source may edit any number of its rows.
        can_enumerate = (
            math.isfinite(question.threat.move_count) and question.context.sources is None
        )
        if can_enumerate and not question.state.no_proof_because:
            _enumerate_part_edits(question, costs)
        yield from super().prove(question)


class SharedVoteProof(Proof):
    """A lower bound on the rows of one edit that changes an ensemble's prediction on many queries.

    As in `VoteCount`, a member whose part is not edited keeps its votes (Levine and Feizi, arXiv
    2006.14768). At worst, an edited one votes for the attacker on every query, which raises its
    signed vote s to 1. An integer program finds the fewest parts whose gains 1 - s cover the
    shortfall of enough queries. Each such part costs a row, or half a row if features change.
    """

    cost = 6
    threats = EVERY_THREAT
    counts_sources = is_for_shared = True

    @override
    def applies(self, question: Question) -> bool:
        model = question.model
        return (
            isinstance(model, VoteModel) and model.parts * question.goal.strict.size <= MOST_TERMS
        )

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        costs, queries = part_costs_of(question), range(len(question.queries))
        signs = [costs.worst_case_votes(costs.clean.predictions, query) for query in queries]
        # Gains are whole numbers, so taking off a half only keeps clear of the solver's tolerance.
        needs = np.array([costs.shortfall(signs[query], query) for query in queries]) - 0.5
        gains = 1 - np.array(signs).transpose(0, 2, 1)  # [queries, sides, parts]
        program = IntegerProgram(
            gains, needs, np.arange(costs.model.parts), True, question.goal.every
        )
        parts_per_row = 2 if moves_between_parts(question.threat) else 1
        most_parts = question.rows_to_try(0) * parts_per_row
        least_parts = program.at_least(question.objectives[0].needed, most_parts)
        yield 0, math.ceil(least_parts / parts_per_row)

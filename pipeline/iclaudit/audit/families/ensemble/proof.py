"""Any edit of a vote: a row changes only its own part, and with new features one more.

Counting votes says how many parts must turn. Where a part's edits can be listed, trying them all
says how many rows each of those parts costs.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.threats import EVERY_THREAT
from iclaudit.audit.families.ensemble.counting import cheapest, parts_for_a_share, shares_needed
from iclaudit.audit.families.ensemble.ledger import Ledger, ledger_of
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.search.shared.integer_program import MOST_TERMS, IntegerProgram

_SETS_SHARE = 0.6  # Of the budget. The rest is the search's.


def _parts_to_elect(ledger: Ledger, query: int) -> int:
    """To pass every rival at once, each turned part takes a vote from only one of them."""
    lack = ledger.lack(ledger.least_rows(query)[0], query)
    return next(parts for parts in itertools.count() if np.maximum(lack - parts, 0).sum() <= parts)


def moves_between_parts(threat: Threat) -> bool:
    """Whether one edit may reach two parts. Where sources decide the parts, none does."""
    return threat.changes_features and threat.context.sources is None


def _rows_needed(question: Question, query: int) -> float:
    """By what is known so far, which at first is the votes alone."""
    ledger = ledger_of(question)
    leans, least = ledger.least_rows(query)
    lack = ledger.lack(leans, query)
    by_side = [cheapest(least[:, side], need)[0] for side, need in enumerate(lack)]
    if question.goal.is_on_a_score:
        parts = map(parts_for_a_share, leans.T, shares_needed(question.goal[[query]]))
        by_side = list(map(max, by_side, parts))
    rows = question.goal.fewest(by_side)
    if question.goal.every:
        rows = max(rows, _parts_to_elect(ledger, query))
    return float(np.ceil(rows / 2)) if moves_between_parts(question.threat) else rows


def _open_parts(question: Question, ledger: Ledger) -> list[int]:
    """Those in which some gain has been neither shown nor ruled out."""
    least = np.stack([ledger.least_rows(query)[1] for query in question.unsettled()], axis=1)
    untried = least == (ledger.depth + 1)[:, None, None, None]
    return np.flatnonzero(untried.any(axis=(1, 2, 3))).tolist()


def _try_sets(question: Question, ledger: Ledger) -> None:
    room = int(_SETS_SHARE * question.trials.left) // question.trials.price(len(question.queries))
    if question.threat.move_count > room:
        return
    waiting = set(range(ledger.model.parts))
    while parts := [part for part in _open_parts(question, ledger) if part in waiting]:
        for part in sorted(parts, key=lambda part: ledger.parts[part].move_count):
            longer = ledger.parts[part].moves().sets(ledger.depth[part] + 1)
            edits = list(itertools.islice(longer, room + 1))
            if len(edits) > room or ledger.is_stuck:
                waiting.remove(part)
            else:
                room -= len(edits)
                ledger.deepen(question, part, edits)


def _ask_again(question: Question, ledger: Ledger) -> None:
    """The parts must repeat themselves. Their median or majority might do so by luck."""
    if not ledger.model.record.was_asked_again:
        try:
            again = ledger.model.poll(question.context, question.queries)
        except RefitError:
            again = ledger.clean._replace(values=np.full_like(ledger.clean.values, np.nan))
        question.compare(ledger.clean.predictions, again.predictions)
        ledger.model.record.was_asked_again = True


class VoteCount(Proof):
    """Counts the votes, and refits nothing."""

    cost = 0
    threats = EVERY_THREAT
    counts_sources = True

    def applies(self, question: Question) -> bool:
        return isinstance(question.model, VoteModel)

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query in question.unsettled():
            yield query, _rows_needed(question, query)


class VoteProof(VoteCount):
    """Checks that the parts repeat themselves, and tries their edits, before it counts."""

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        ledger = ledger_of(question)
        _ask_again(question, ledger)
        # Whoever holds a source may edit any number of a part's rows.
        is_listed = math.isfinite(question.threat.move_count) and question.context.sources is None
        if is_listed and not question.state.no_proof_because:
            _try_sets(question, ledger)
        yield from super().prove(question)


class SharedVoteProof(Proof):
    """Any part that is touched may turn on every query. The program finds the fewest such parts."""

    cost = 6
    threats = EVERY_THREAT
    counts_sources = is_for_shared = True

    def applies(self, question: Question) -> bool:
        model = question.model
        return (
            isinstance(model, VoteModel) and model.parts * question.goal.strict.size <= MOST_TERMS
        )

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        ledger, queries = ledger_of(question), range(len(question.queries))
        leans = [ledger.worst_case_votes(ledger.clean.predictions, query) for query in queries]
        needs = np.array([ledger.lack(leans[query], query) for query in queries]) - 0.5
        gains = 1 - np.array(leans).transpose(0, 2, 1)
        program = IntegerProgram(
            gains, needs, np.arange(ledger.model.parts), True, question.goal.every
        )
        parts_for_a_row = 1 + moves_between_parts(question.threat)
        most = question.rows_to_try(0) * parts_for_a_row
        yield 0, math.ceil(program.at_least(question.objectives[0].needed, most) / parts_for_a_row)

"""Attacks a vote part by part, and then turns the cheapest parts that are enough.

Each part is a small question of its own for the search by refits, so no other part is refitted.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Goal, Side
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.core.steps import Search
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.core.trials import Allowance
from iclaudit.audit.families.ensemble.counting import GAINS, cheapest, leaning
from iclaudit.audit.families.ensemble.ledger import ledger_of
from iclaudit.audit.families.ensemble.member import Poll
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.ensemble.parts import Part
from iclaudit.audit.search.nearest_rows import NearestRowsSearch
from iclaudit.audit.search.refits import RefitSearch
from iclaudit.audit.search.surrogate import likeliest_sides
from iclaudit.audit.search.written_rows import WrittenRowsSearch
from iclaudit.tables.context import Floats

_LEAST_FOR_A_PART = 6
_PATIENCE = 30  # Enough to try every ranking of the search by refits.


class _Turn(NamedTuple):
    """An edit of one part, and that part's vote after it."""

    edit: Edit
    vote: Floats


class _Campaign:
    """The attack on one side of one query."""

    def __init__(self, question: Question, query: int, side: Side) -> None:
        self._question = question
        self._query = query
        self._side = side
        self._ledger = ledger = ledger_of(question)
        self._goal = question.goal[[query]]
        self._clean = ledger.clean.values[:, query]
        leans = leaning(self._goal, self._clean[:, None])[:, 0]
        self._leans = leans[:, side.position]
        self.lack = int(ledger.lack(leans, query)[side.position])
        hoped, least = (each[:, side.position] for each in ledger.least_rows(query))
        # The proof gives a close call to the attacker for nothing, but a search must still win it.
        is_close = (hoped > self._leans)[:, None] & (self._leans[:, None] + GAINS <= 1)
        self._least = np.where(is_close, 1.0, least)
        self._costs = np.full((len(leans), len(GAINS)), math.inf)
        self._turns: dict[tuple[int, int], _Turn] = {}
        for part, (edits, after) in zip(ledger.parts, ledger.tried, strict=True):
            self._offer(part, edits, after.values[:, query])
            if part.drops and len(part.context):
                self._offer(part, [part.moves()], np.full_like(self._clean[:1], np.nan))

    def _offer(self, part: Part, edits: list[Edit], after: Floats) -> None:
        """Keeps the first of these edits that gains 1, and 2, unless a shorter one is known."""
        leans = leaning(self._goal, after[:, None])[:, 0, self._side.position]
        for gain in GAINS.tolist():
            for entry in np.flatnonzero(leans - self._leans[part.number] >= gain)[:1]:
                if len(edits[entry]) < self._costs[part.number, gain - 1]:
                    self._costs[part.number, gain - 1] = len(edits[entry])
                    self._turns[part.number, gain] = _Turn(edits[entry], after[entry])

    def _wins(self, turns: dict[int, _Turn]) -> bool:
        values = self._clean.copy()
        for number, turn in turns.items():
            values[number] = turn.vote
        everyone = np.ones(len(values), bool)
        poll = Poll(*Prediction.of(values[:, None]), everyone, self._ledger.clean.of_classes)
        return bool(self._goal.is_met(poll.result(shares=self._goal.is_on_a_score))[0])

    def _plan(self) -> dict[int, _Turn]:
        """The cheapest turns that win. A tied median or a third class may ask for more gain."""
        for need in range(max(self.lack, 1), 2 * len(self._clean) + 1):
            total, gains = cheapest(self._costs, need)
            if math.isinf(total):
                break
            turns = {p: self._turns[p, gain] for p, gain in enumerate(gains.tolist()) if gain}
            if self._wins(turns):
                # With more gain than was lacking, some turn may be spare. The dearest go first.
                for number in sorted(turns, key=lambda number: -len(turns[number].edit)):
                    rest = {other: turn for other, turn in turns.items() if other != number}
                    turns = rest if need > self.lack and rest and self._wins(rest) else turns
                return turns
        return {}

    def _turn(self, part: Part, most: int, budget: int, patience: int) -> None:
        """Tries `budget` edits, or up to `patience` while none has worked."""
        question = self._question
        goal = self._goal
        voter = self._ledger.model.voter
        asked = question.queries[[self._query]]
        clean = Prediction(*(each[part.number, [self._query]] for each in self._ledger.clean[:2]))
        if np.isnan(clean.values).any():
            if part.adds and part.places_rows:  # One row may be all that a silent part needs.
                label = label_extremes(self._side, part.limits, np.full(1, np.nan))[1]
                target = goal.clean.values[0, 0] + self._side.weights[0] * self._side.need
                label = np.where(np.isinf(label), 2 * target - goal.origin[0, 0], label)
                edit = part.legal(Edit.adding(np.column_stack([asked, label])))
                votes = question.trials.probe([edit], asked, (voter, part.context))
                self._offer(part, [edit], votes.values[0])
            return
        if question.context.classes:
            own = Goal.change_class(clean, int(self._side.weights.argmax()))
        else:
            at = [self._side.position]
            own = Goal(clean, goal.origin, goal.weights[:, at], goal.level, goal.strict[:, at])
        most = int(min(most, 2 * len(part.context) + 10, part.most_rows - part.drops))
        if not most:
            return

        def spend(cost: int) -> None:
            question.trials.spend(cost)
            if in_part.trials.hits[0] and 0 < in_part.trials.left <= patience - budget:
                in_part.trials.stop()

        in_part = Question(voter, part, asked, own, AuditState(), patience, most, question.seed)
        in_part.trials.on_spend = spend
        for search in (WrittenRowsSearch(), NearestRowsSearch(), RefitSearch()):
            if search.applies(in_part) and len(in_part.unsettled()):
                for _, edit in search.search(in_part):
                    vote = in_part.trials.run([edit], np.array([0])).values[0]
                    self._offer(part, [edit], vote)
                    in_part.most_rows = min(in_part.most_rows, len(edit) - 1)

    def run(self, most: int, allowance: Allowance) -> Edit | None:
        """Looks for an edit of at most `most` rows."""
        threat = self._question.threat
        parts = self._ledger.parts
        nearness = np.nan_to_num(self._clean @ self._side.weights, nan=math.inf)
        waiting = [p for p in np.lexsort((-nearness, self._leans)).tolist() if self._leans[p] < 1]
        for_each = max(_LEAST_FOR_A_PART, allowance.left // (len(waiting) + 2))
        plan = self._plan()
        while waiting and allowance.left > 0:
            hoped = self._costs.copy()
            hoped[waiting] = self._least[waiting]
            sizes = [len(turn.edit) for turn in plan.values()]
            to_beat = min(most + 1, sum(sizes) or math.inf)
            # Parts that were attacked already are taken to cost what was found.
            if cheapest(hoped, self.lack)[0] >= to_beat and not self._goal.every:
                break
            number = waiting.pop(0)
            whole_turn = int(-self._leans[number])  # The place in GAINS that makes it lean +1.
            longest = min(max(sizes, default=most + 1), self._costs[number, whole_turn]) - 1
            if longest >= self._least[number, whole_turn]:
                patience = for_each if plan else max(for_each, min(_PATIENCE, allowance.left))
                self._turn(parts[number], int(longest), for_each, patience)
                plan = self._plan()
        if not plan:
            return None
        edit = functools.reduce(operator.add, (parts[p].lift(t.edit) for p, t in plan.items()))
        is_free = threat.adds and threat.places_rows
        return edit.renumbered() if is_free else edit


class VoteSearch(Search):
    cost = 1

    def applies(self, question: Question) -> bool:
        return isinstance(question.model, VoteModel)

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        trials = question.trials
        for query, allowance in trials.divide(question.unsettled()):
            most = question.rows_to_try(query)
            found: list[Edit] = []
            for side in likeliest_sides(question, query):
                if most < question.bounds(query).at_least:
                    break
                edit = _Campaign(question, query, side).run(most, allowance)
                if edit is not None and len(edit) <= most and question.threat.allows(edit):
                    most = len(edit) - 1
                    found.insert(0, edit)
            yield from ((query, edit) for edit in found)
        # Later searches refit many parts for each edit, so the rest is worth less to them.
        trials.shrink(ledger_of(question).model.parts)

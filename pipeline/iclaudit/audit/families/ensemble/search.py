"""A poisoning attack on a partition ensemble, which flips the cheapest members that are enough.

Each member is attacked as a small model of its own by the general searches, so that trying an edit
refits no other member. The terms "signed vote", "side" and "gain" are defined in `counting`.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Goal, Side
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.core.steps import Search
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.core.trials import Allowance
from iclaudit.audit.families.ensemble.counting import GAINS, cheapest_gains, signed_votes
from iclaudit.audit.families.ensemble.member import Poll
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.ensemble.part_costs import part_costs_of
from iclaudit.audit.families.ensemble.part_threat import PartThreat
from iclaudit.audit.search.nearest_rows import NearestRowsSearch
from iclaudit.audit.search.refits import RefitSearch
from iclaudit.audit.search.surrogate import likeliest_sides
from iclaudit.audit.search.written_rows import WrittenRowsSearch
from iclaudit.tables.context import Floats

_MIN_BUDGET_PER_PART = 6
# Until some attack works, a part gets this many tries, which cover each ranking of `RefitSearch`.
_PATIENCE = 30


class _Flip(NamedTuple):
    """An edit of one part that changes its member's vote, and the new prediction, [outputs]."""

    edit: Edit
    vote: Floats


class _CheapestFlipsAttack:
    """A search for the cheapest set of members to poison, so that an ensemble meets one goal.

    It keeps the shortest known edit that raises each member's signed vote by 1, and by 2. It
    attacks one member after another, and each time chooses the cheapest edits that win together.

    Args:
        question: The ensemble, the threat and the budget.
        query: The index of the query whose prediction is attacked.
        side: The direction, or the pair of classes, to go for.
    """

    def __init__(self, question: Question, query: int, side: Side) -> None:
        self._question = question
        self._query = query
        self._side = side
        self._costs = costs = part_costs_of(question)
        self._goal = question.goal[[query]]
        self._clean_votes = costs.clean.values[:, query]
        signs = signed_votes(self._goal, self._clean_votes[:, None])[:, 0]
        self._signs = signs[:, side.position]
        self._shortfall = int(costs.shortfall(signs, query)[side.position])
        worst_case_signs, proved_rows = costs.lower_bounds(query)
        # The proof concedes a near tie to the attacker for nothing, but a search must still win it.
        is_conceded = worst_case_signs[:, side.position] > self._signs
        is_near_tie = is_conceded[:, None] & (self._signs[:, None] + GAINS <= 1)
        # Both are [parts, gains]: the rows that a gain needs at least, and those of the best edit.
        self._least_rows = np.where(is_near_tie, 1.0, proved_rows[:, side.position])
        self._found_rows = np.full((len(signs), len(GAINS)), math.inf)
        self._flips: dict[tuple[int, int], _Flip] = {}  # By the part's index and the gain.
        for part, (edits, votes) in zip(costs.parts, costs.tried, strict=True):
            self._record(part, edits, votes.values[:, query])
            if part.drops and len(part.context):
                # A member that loses all its rows abstains, which takes no refit to know.
                self._record(part, [part.moves()], np.full_like(self._clean_votes[:1], np.nan))

    def _record(self, part: PartThreat, edits: list[Edit], votes: Floats) -> None:
        """Remember the shortest edits so far that raise one member's signed vote by 1, and by 2.

        Args:
            part: The member's part.
            edits: Edits of that part, the shortest first.
            votes: [edits, outputs]. The member's prediction after each edit.
        """
        signs = signed_votes(self._goal, votes[:, None])[:, 0, self._side.position]
        for gain in GAINS.tolist():
            successes = np.flatnonzero(signs - self._signs[part.index] >= gain)
            if not len(successes):
                continue
            first = successes[0]
            if len(edits[first]) < self._found_rows[part.index, gain - 1]:
                self._found_rows[part.index, gain - 1] = len(edits[first])
                self._flips[part.index, gain] = _Flip(edits[first], votes[first])

    def _meets_goal(self, flips: dict[int, _Flip]) -> bool:
        """Return whether the ensemble meets the goal after these `flips`, given by part."""
        values = self._clean_votes.copy()
        for index, flip in flips.items():
            values[index] = flip.vote
        all_asked = np.ones(len(values), bool)
        poll = Poll(*Prediction.of(values[:, None]), all_asked, self._costs.clean.of_classes)
        return bool(self._goal.is_met(poll.result(shares=self._goal.is_on_a_score))[0])

    def _cheapest_plan(self) -> dict[int, _Flip]:
        """Return the cheapest known edits that together meet the goal, by part, or {} if none do.

        Covering the shortfall of votes may not be enough, because of a tied median or a third
        class. So the total gain is raised one step at a time until the goal is met.
        """
        for need in range(max(self._shortfall, 1), 2 * len(self._clean_votes) + 1):
            total, gains = cheapest_gains(self._found_rows, need)
            if math.isinf(total):
                break
            flips = {
                index: self._flips[index, gain] for index, gain in enumerate(gains.tolist()) if gain
            }
            if self._meets_goal(flips):
                return self._pruned(flips) if need > self._shortfall else flips
        return {}

    def _pruned(self, flips: dict[int, _Flip]) -> dict[int, _Flip]:
        """Return the `flips` less those that the goal does not need, dropping the longest first."""
        longest_first = sorted(flips, key=lambda index: -len(flips[index].edit))
        for index in longest_first:
            rest = {other: flip for other, flip in flips.items() if other != index}
            if rest and self._meets_goal(rest):
                flips = rest
        return flips

    def _attack_abstaining_member(self, part: PartThreat) -> None:
        """Try to win an abstaining member's vote by adding the query itself to its `part`.

        The new row has the label that is best for the attacker. Where labels are unbounded, it lies
        twice as far out as the target.
        """
        goal, side = self._goal, self._side
        query = self._question.queries[[self._query]]
        _, label = label_extremes(side, part.limits, np.full(1, np.nan))
        target = goal.clean.values[0, 0] + side.weights[0] * side.need
        label = np.where(np.isinf(label), 2 * target - goal.origin[0, 0], label)
        edit = part.legal(Edit.adding(np.column_stack([query, label])))
        votes = self._question.trials.probe(
            [edit], query, (self._costs.model.part_model, part.context)
        )
        self._record(part, [edit], votes.values[0])

    def _member_goal(self, clean: Prediction) -> Goal:
        """Return the goal that one member votes for the attacker, given its `clean` prediction."""
        if self._question.context.classes:
            return Goal.change_class(clean, int(self._side.weights.argmax()))
        goal, sides = self._goal, [self._side.position]
        return Goal(clean, goal.origin, goal.weights[:, sides], goal.level, goal.strict[:, sides])

    def _attack_member(self, part: PartThreat, most_rows: int, budget: int, patience: int) -> None:
        """Search for a short edit of one part that wins its member's vote, and record any found.

        Args:
            part: The member's part.
            most_rows: The longest edit that would be of use.
            budget: The number of tries after which the search stops, if some edit has worked.
            patience: The number of tries after which it stops in any case.
        """
        question, poll = self._question, self._costs.clean
        own_vote = part.index, [self._query]
        clean = Prediction(poll.values[own_vote], poll.rounding[own_vote])
        if np.isnan(clean.values).any():
            if part.adds and part.places_rows:
                self._attack_abstaining_member(part)
            return
        goal = self._member_goal(clean)
        # Dropping every row of the part has been recorded already.
        legal_rows = part.most_rows - 1 if part.drops else part.most_rows
        most_rows = int(min(most_rows, 2 * len(part.context) + 10, legal_rows))
        if not most_rows:
            return
        member, query = self._costs.model.part_model, question.queries[[self._query]]
        subproblem = Question(
            member, part, query, goal, AuditState(), patience, most_rows, question.seed
        )

        def charge_and_stop_early(cost: int) -> None:
            question.trials.spend(cost)
            if subproblem.trials.hits[0] and 0 < subproblem.trials.left <= patience - budget:
                subproblem.trials.stop()

        subproblem.trials.on_spend = charge_and_stop_early
        for search in (WrittenRowsSearch(), NearestRowsSearch(), RefitSearch()):
            if search.applies(subproblem) and len(subproblem.unsettled()):
                for _, edit in search.search(subproblem):
                    vote = subproblem.trials.run([edit], np.array([0])).values[0]
                    self._record(part, [edit], vote)
                    subproblem.most_rows = min(subproblem.most_rows, len(edit) - 1)

    def _attack_order(self) -> list[int]:
        """Return the indices of the members that do not yet vote for the attacker, best first.

        Those that vote against come first, since they gain most. Among equals, the one whose
        prediction is nearest to the goal comes first.
        """
        nearness = np.nan_to_num(self._clean_votes @ self._side.weights, nan=math.inf)
        order = np.lexsort((-nearness, self._signs)).tolist()
        return [index for index in order if self._signs[index] < 1]

    def run(self, most_rows: int, allowance: Allowance) -> Edit | None:
        """Attack the members in turn, and return the shortest winning edit found, or None.

        Args:
            most_rows: The longest edit that is of use. The search stops once none that short can
                be expected, so the result may be longer.
            allowance: The budget for this query.
        """
        waiting = self._attack_order()
        budget = max(_MIN_BUDGET_PER_PART, allowance.left // (len(waiting) + 2))
        plan = self._cheapest_plan()
        while waiting and allowance.left > 0:
            # At best, the waiting members cost their lower bounds, and the others what was found.
            best_case = self._found_rows.copy()
            best_case[waiting] = self._least_rows[waiting]
            sizes = [len(flip.edit) for flip in plan.values()]
            to_beat = min(most_rows + 1, sum(sizes) or math.inf)
            if cheapest_gains(best_case, self._shortfall)[0] >= to_beat and not self._goal.every:
                break
            index = waiting.pop(0)
            full_gain = int(-self._signs[index])  # The index in GAINS that brings its vote to +1.
            # An edit is sought only if it is shorter than the plan's longest and this part's best.
            longest_in_plan = max(sizes, default=most_rows + 1)
            longest = min(longest_in_plan, self._found_rows[index, full_gain]) - 1
            if longest >= self._least_rows[index, full_gain]:
                patience = budget if plan else max(budget, min(_PATIENCE, allowance.left))
                self._attack_member(self._costs.parts[index], int(longest), budget, patience)
                plan = self._cheapest_plan()
        return self._combined_edit(plan) if plan else None

    def _combined_edit(self, plan: dict[int, _Flip]) -> Edit:
        """Return the edits that a `plan` makes in single parts as one edit of the whole table."""
        parts, threat = self._costs.parts, self._question.threat
        edits = (parts[index].to_whole_table(flip.edit) for index, flip in plan.items())
        edit = functools.reduce(operator.add, edits)
        if threat.adds and threat.places_rows:
            # Each part numbered its new rows from -1 down, so the numbers clash.
            return edit.renumbered()
        return edit


class VoteSearch(Search):
    """The attack on a partition ensemble: poison members one by one, and combine the cheapest."""

    cost = 1

    @override
    def applies(self, question: Question) -> bool:
        return isinstance(question.model, VoteModel)

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        trials = question.trials
        for query, allowance in trials.divide(question.unsettled()):
            most_rows = question.rows_to_try(query)
            found: list[Edit] = []
            for side in likeliest_sides(question, query):
                if most_rows < question.bounds(query).at_least:
                    break
                edit = _CheapestFlipsAttack(question, query, side).run(most_rows, allowance)
                if edit is not None and len(edit) <= most_rows and question.threat.allows(edit):
                    most_rows = len(edit) - 1
                    found.insert(0, edit)
            yield from ((query, edit) for edit in found)
        # Later searches refit many members for each edit, so the remaining budget buys fewer edits.
        trials.shrink(part_costs_of(question).model.parts)

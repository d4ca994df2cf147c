"""The black-box search for a single edit that changes the predictions of many queries."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.search import greedy
from iclaudit.audit.search.hill_climbing import HillClimb
from iclaudit.audit.search.influence import best_move_of_each_row
from iclaudit.audit.search.shared.influence import InfluenceOnQueries, influence_estimates
from iclaudit.audit.search.surrogate import RidgeSurrogate, SurrogateTarget
from iclaudit.tables.context import Floats

_MAX_LISTED_MOVES = 200_000
_PATIENCE = 120  # A hill climb stops after this many steps without finding a shorter attack.

Proposer = Callable[[Edit, Floats], Edit]
"""A function from the edit so far, and the predictions after it, to further rows, best first."""


def _extend(edit: Edit, more: Edit, has_pool: bool) -> Edit:
    """Return an edit followed by those further entries whose rows it does not have yet.

    Args:
        edit: The edit so far.
        more: The further entries.
        has_pool: Whether added rows come from a pool. If not, they are made up, so they never
            clash, and are renumbered to follow the edit's own.
    """
    if not has_pool and more.added.any():
        rows = np.where(more.added, edit.rows.min(initial=0) + more.rows, more.rows)
        more = dataclasses.replace(more, rows=rows)
    return edit + more[~np.isin(more.rows, edit.rows)]


def _combined_side(output_weights: Floats) -> Side:
    """Return one direction of attack for all queries, from the sum of their `output_weights`."""
    total = output_weights.sum(axis=0)
    if not total.any():  # The queries' directions cancel, so any direction will do.
        return Side(0, total + 1, 1.0, 0.0)
    return Side(0, total / np.abs(total).max(), 1.0, 0.0)


class _SharedAttack:
    """The state and the strategies of a search for one edit against many queries.

    Every strategy runs its edits through the question's trials, which record those that succeed.

    Args:
        question: A question with one objective that its queries share.

    Attributes:
        best: The shortest successful edit so far, or None.
        donors: Lists of highly ranked moves, from which `swap_rows` draws.
    """

    def __init__(self, question: Question) -> None:
        self._question = question
        self._goal = question.goal
        self._objective = question.objectives[0]
        self._threat = question.threat
        self._random = np.random.default_rng(question.seed)
        self.best: Edit | None = question.bounds(0).edit
        self.donors: list[Edit] = []

    def _predict(self, edit: Edit) -> Floats:
        """Return the model's predictions after an `edit`, [queries, outputs]."""
        return np.asarray(self._question.trials.run([edit], self._objective.queries).values[0])

    def _evaluate(self, edit: Edit) -> float:
        """Run an `edit`, keep it if it is the shortest success so far, and return its loss.

        The loss sums the square roots of the shortfalls of the queries nearest to the goal, as many
        as must meet it. It is 0 only if the edit works, and infinite if the edit is illegal.
        """
        if not (len(edit) and self._threat.allows(edit)):
            return np.inf
        margins = np.sort(np.nan_to_num(self._goal.margin(self._predict(edit)), nan=np.inf))
        shortfalls = margins[: self._objective.needed].clip(0)
        if not shortfalls.any() and (self.best is None or len(edit) < len(self.best)):
            self.best = edit
        return float(np.sqrt(shortfalls).sum())

    @property
    def _should_continue(self) -> bool:
        """Whether a shorter attack may exist, and the budget covers another run of the model."""
        trials = self._question.trials
        can_improve = self.best is None or len(self.best) > self._question.bounds(0).at_least
        return can_improve and trials.left >= trials.price(len(self._objective.queries))

    def _output_weights(self, values: Floats, side: int | None, temperature: float) -> Floats:
        """Return how much the attacker gains as each query's outputs rise, [queries, outputs].

        The nearest queries that have yet to meet the goal get full weight, up to as many as must
        meet it. The weight decays exponentially for those further off. A query that already meets
        the goal gets half, which decays with the room that it has to spare.

        Args:
            values: The present predictions, [queries, outputs].
            side: The index of the side to push all queries along. With None, each takes its nearest
                side, or its farthest if all must be met.
            temperature: The length of the decay, as a share of the last needed query's margin.
        """
        side_margins = np.nan_to_num(self._goal.side_margins(values), nan=np.inf)
        queries = np.arange(len(side_margins))
        if side is not None:
            sides = np.full(len(queries), side)
        elif self._goal.every:
            sides = side_margins.argmax(axis=1)
        else:
            sides = side_margins.argmin(axis=1)
        margins = side_margins[queries, sides]
        cutoff = max(np.sort(margins)[self._objective.needed - 1], 1e-300)
        excess = np.maximum(np.maximum(margins - cutoff, -margins), 0)
        with np.errstate(all="ignore"):
            decay = np.nan_to_num(np.exp(-excess / (temperature * cutoff)))
            weights = decay * np.where(margins > 0, 1, 0.5)
        return np.asarray(weights[:, None] * self._goal.weights[queries, sides])

    def propose_by_influence(
        self,
        influence: InfluenceOnQueries,
        side: int | None,
        temperature: float,
        edit: Edit,
        values: Floats,
    ) -> Edit:
        """Rank the moves at unused rows by their estimated effect on the queries nearest the goal.

        Args:
            influence: The estimate of each row's influence on each query.
            side: The index of the side to push all queries along, or None for each one's own.
            temperature: How much weight goes to the other queries. Lower is less.
            edit: The edit so far. If it is empty, the top moves are also added to `donors`.
            values: The predictions after that edit, [queries, outputs].

        Returns:
            The best helpful move of each row, best first.
        """
        threat, context = self._threat, self._question.context
        output_weights = self._output_weights(values, side, temperature)
        if context.classes and threat.move_count <= _MAX_LISTED_MOVES:
            moves = threat.moves()
        else:
            huge = np.full(len(context.columns), 1e12)
            finite_limits = threat.limits.within(-huge, huge)
            moves = threat.moves_for(_combined_side(output_weights), finite_limits)
        moves = moves[~np.isin(moves.rows, edit.rows)]
        gains = influence.gains(context, moves, output_weights)
        if not len(edit):
            self.donors.append(moves[np.argsort(-gains, kind="stable")[:200]])
        return moves[best_move_of_each_row(moves.rows, gains, gains > 0)]

    def propose_single_query_attack(self, edit: Edit, values: Floats) -> Edit:
        """Return the cheapest known attack on one query that has yet to meet the goal.

        Args:
            edit: The edit so far. An attack that would add no row to it is passed over.
            values: The predictions after that edit, [queries, outputs].

        Returns:
            That attack, or an empty edit if there is none.
        """
        margins = self._goal.margin(values)
        has_pool = self._threat.pool is not None
        bounds_and_margins = zip(self._question.own_bounds, margins, strict=False)
        unmet = [bounds for bounds, margin in bounds_and_margins if not margin <= 0]
        for bounds in sorted(unmet, key=lambda bounds: bounds.at_most):
            if bounds.edit and len(_extend(edit, bounds.edit, has_pool)) > len(edit):
                return bounds.edit
        return edit[:0]

    def grow(self, propose: Proposer, *, takes_all: bool = False) -> None:
        """Build an edit greedily until it works, and then prune it.

        It gives up when the edit stops growing, or is half as long again as the best attack.

        Args:
            propose: Ranks the rows to add next, given the edit so far and its predictions.
            takes_all: Whether a step adds all the proposed rows. Otherwise it adds the first, and
                one more for every six that the edit has.
        """
        edit, values = Edit.empty(self._question.context), self._goal.clean.values
        max_rows, has_pool = self._question.most_rows, self._threat.pool is not None
        while self._should_continue:
            give_up_at = max_rows if self.best is None else 1.5 * len(self.best)
            if len(edit) >= give_up_at:
                return
            more = propose(edit, values)
            if not takes_all:
                more = more[: 1 + len(edit) // 6]
            longer = self._threat.legal(_extend(edit, more, has_pool)[:max_rows])
            if len(longer) <= len(edit):
                return
            edit = longer
            if self._evaluate(edit) == 0:
                self._prune(edit)
                return
            values = self._predict(edit)

    def craft_rows(self, side: int | None) -> None:
        """Grow an edit from rows crafted on the ridge surrogate, against the queries' average.

        Args:
            side: The index of the side to push all queries along, or None for each one's own.
        """
        question = self._question
        output_weights = self._output_weights(self._goal.clean.values, side, 0.01)
        surrogate, direction = RidgeSurrogate(question), _combined_side(output_weights)
        query_weights = (output_weights @ direction.weights).clip(0)
        if not (query_weights.any() and len(surrogate.design.feature_of)):
            return
        margin = float(self._objective.margin(self._goal.margin(self._goal.clean.values)))
        target = SurrogateTarget(surrogate, 0, direction._replace(need=margin))
        target.aim_at(np.average(surrogate.fit.coordinates(question.queries), 0, query_weights))
        # The average query is not the last to meet the goal, so it is pushed twice as far.
        target.goal_value += target.goal_value - target.clean
        ranked = greedy.craft_rows(
            target, question.most_rows if self.best is None else len(self.best)
        )
        self.grow(lambda edit, _: ranked[len(edit) :].renumbered())

    def _prune(self, edit: Edit) -> None:
        """Shorten a successful `edit` by leaving out blocks of rows for as long as it still works.

        The blocks halve in size down to one row, and each pass starts from the edit's end.
        """
        size = max(len(edit) // 8, 1)
        while size:
            for end in range(len(edit), 0, -size):
                rest = edit[: max(end - size, 0)] + edit[end:]
                if self._should_continue and self._evaluate(rest) == 0:
                    edit = rest
            size //= 2
            if self.best is not None and len(edit) > 1.3 * len(self.best):
                return

    def swap_rows(self) -> None:
        """Hill-climb from the best attack less one row, by swapping its rows for ranked moves."""
        random, climb = self._random, HillClimb[Edit]()
        while self._should_continue and self.donors and self.best and climb.stale_steps < _PATIENCE:
            edit, stale = climb.current, climb.stale_steps
            if edit is None or len(edit) >= len(self.best) or stale % 40 == 39:
                edit = self._without_random_row(self.best)
                climb.restart(edit, self._evaluate(edit))
            if not len(edit):
                return
            donor = self.donors[random.integers(len(self.donors))]
            donor = donor[~np.isin(donor.rows, edit.rows)][: 3 * len(edit) + 2 + stale // 2]
            kept = self._without_random_row(edit)
            swapped = kept + donor[random.permutation(len(donor))[:1]]
            if climb.loss > 0:
                climb.offer(swapped, self._evaluate(swapped))
            climb.count_step(made_progress=climb.loss == 0)

    def _without_random_row(self, edit: Edit) -> Edit:
        return edit[np.arange(len(edit)) != self._random.integers(len(edit))]

    def _random_move(self, edit: Edit) -> Edit:
        """Return an edit of one random row, with random cells or a copy of one of the `edit`'s.

        Random cells lie within the columns' ranges, and often at their ends.
        """
        context, random = self._question.context, self._random
        low, high = np.nanmin(context.cells(), axis=0), np.nanmax(context.cells(), axis=0)
        cells = low + (high - low) * random.uniform(-0.3, 1.3, len(low)).clip(0, 1)
        if len(edit) and random.random() < 0.3:
            cells = edit.cells[random.integers(len(edit))]
        row = -1 if self._threat.adds else random.integers(len(context))
        return Edit.of(np.array([row]), cells[None])

    def random_search(self) -> None:
        """Hill-climb by adding, or swapping in, rows with random features and labels.

        Queries that must move in opposite directions need rows that are best for none of them,
        which no ranking proposes.
        """
        climb = HillClimb[Edit]()
        while self._should_continue and climb.stale_steps < _PATIENCE:
            edit = Edit.empty(self._question.context) if climb.current is None else climb.current
            max_rows = self._question.most_rows if self.best is None else len(self.best) - 1
            move = self._random_move(edit)
            kept = edit[edit.added | (edit.rows != move.rows[0])]
            kept = kept[self._random.permutation(len(kept))]
            size = min(max_rows - 1, len(kept) - self._random.integers(2))
            mutant = self._threat.legal((kept[: max(size, 0)] + move).renumbered())
            loss = self._evaluate(mutant)
            climb.count_step(made_progress=loss == 0)
            if loss == 0:  # From here on only a shorter edit counts, however far off it starts.
                climb.restart(edit)
            elif np.isfinite(loss):
                climb.offer(mutant, loss)


class SharedSearch(Search):
    """A black-box attack on many queries with one edit, by greedy growth and hill climbing.

    It grows an edit a few rows at a time, always towards the queries that are nearest to the goal.
    The rows come from estimates of influence, from a ridge surrogate, or from the attacks on single
    queries. It then prunes what rows it can, and swaps rows to do with one fewer.
    """

    cost = 4
    is_for_shared = True

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        attack, threat = _SharedAttack(question), question.threat
        retrieves = bool(question.model.traits.rows_in_use)
        # Numbers that may move either way are pushed all up, all down, and then each its own way.
        may_move_either_way = not question.context.classes and question.goal.strict.shape[1] == 2
        sides = [0, 1, None] if may_move_either_way else [None]
        if threat.changes_labels or threat.drops or threat.pool is not None:
            for influence in influence_estimates(question):
                for temperature in (0.3, 0.03):
                    for side in sides:
                        settings = influence, side, temperature
                        attack.grow(functools.partial(attack.propose_by_influence, *settings))
        if threat.places_rows and not retrieves:
            for side in sides:
                attack.craft_rows(side)
        attack.grow(attack.propose_single_query_attack, takes_all=True)
        attack.swap_rows()
        if threat.places_rows and not (threat.writes_text or retrieves):
            attack.random_search()
        yield from question.trials.proposals()

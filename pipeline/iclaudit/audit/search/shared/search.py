"""The search for one edit that turns many queries, for any model and any kind of edit.

It grows an edit a few rows at a time, always towards the queries that are nearest to turning. Then
it spares what rows it can, and swaps rows to do with one fewer.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.search import greedy
from iclaudit.audit.search.hill_climbing import HillClimb
from iclaudit.audit.search.influence import best_move_of_each_row
from iclaudit.audit.search.shared.influence import InfluenceOnQueries, guesses
from iclaudit.audit.search.surrogate import RidgeSurrogate, SurrogateTarget
from iclaudit.tables.context import Floats

_MOST_LISTED = 200_000
_PATIENCE = 120  # Swaps that bring the goal no nearer.

Grow = Callable[[Edit, Floats], Edit]
"""From the edit so far and the predictions after it, further entries, the best first."""


def _joined(edit: Edit, more: Edit, has_pool: bool) -> Edit:
    """`more` gives way where both have one row. Rows that are made up just follow each other."""
    if not has_pool and more.added.any():
        rows = np.where(more.added, edit.rows.min(initial=0) + more.rows, more.rows)
        more = dataclasses.replace(more, rows=rows)
    return edit + more[~np.isin(more.rows, edit.rows)]


class _Climb:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._goal = question.goal
        self._objective = question.objectives[0]
        self._threat = question.threat
        self._random = np.random.default_rng(question.seed)
        self.best: Edit | None = question.bounds(0).edit
        self.donors: list[Edit] = []  # Entries that some ranking thought well of.

    def _values(self, edit: Edit) -> Floats:
        return np.asarray(self._question.trials.run([edit], self._objective.queries).values[0])

    def _lack(self, edit: Edit) -> float:
        """What the needed queries lack between them. It is 0 only if the edit works."""
        if not (len(edit) and self._threat.allows(edit)):
            return np.inf
        margins = np.sort(np.nan_to_num(self._goal.margin(self._values(edit)), nan=np.inf))
        lack = margins[: self._objective.needed].clip(0)
        if not lack.any() and (self.best is None or len(edit) < len(self.best)):
            self.best = edit
        return float(np.sqrt(lack).sum())

    @property
    def _can_pay(self) -> bool:
        trials = self._question.trials
        is_open = self.best is None or len(self.best) > self._question.bounds(0).at_least
        return is_open and trials.left >= trials.price(len(self._objective.queries))

    def _wishes(self, values: Floats, side: int | None, spread: float) -> Floats:
        """[queries, outputs]: what each query wants, weighted by how much it matters now."""
        lacks = np.nan_to_num(self._goal.side_margins(values), nan=np.inf)
        sides = lacks.argmax(axis=1) if self._goal.every else lacks.argmin(axis=1)
        sides = sides if side is None else np.full(len(lacks), side)
        lack = lacks[np.arange(len(lacks)), sides]
        last = max(np.sort(lack)[self._objective.needed - 1], 1e-300)
        outside = np.maximum(np.maximum(lack - last, -lack), 0)
        with np.errstate(all="ignore"):
            weights = np.nan_to_num(np.exp(-outside / (spread * last))) * np.where(lack > 0, 1, 0.5)
        return np.asarray(weights[:, None] * self._goal.weights[np.arange(len(lacks)), sides])

    def _side_of(self, wishes: Floats) -> Side:
        total = wishes.sum(axis=0)
        return Side(0, total / (np.abs(total).max() or 1) if total.any() else total + 1, 1.0, 0.0)

    def by_pull(
        self, pulls: InfluenceOnQueries, side: int | None, spread: float, edit: Edit, values: Floats
    ) -> Edit:
        threat, context = self._threat, self._question.context
        wishes = self._wishes(values, side, spread)
        moves = threat.moves() if threat.move_count <= _MOST_LISTED else None
        if moves is None or not context.classes:
            limits = threat.limits.within(*np.outer([-1, 1], np.full(len(context.columns), 1e12)))
            moves = threat.moves_for(self._side_of(wishes), limits)
        moves = moves[~np.isin(moves.rows, edit.rows)]
        merit = pulls.gains(context, moves, wishes)
        if not len(edit):
            self.donors.append(moves[np.argsort(-merit, kind="stable")[:200]])
        return moves[best_move_of_each_row(moves.rows, merit, merit > 0)]

    def by_own_edits(self, edit: Edit, values: Floats) -> Edit:
        """The whole edit of the unturned query that is cheapest by itself."""
        own, margins = self._question.own_bounds, self._goal.margin(values)
        has_pool = self._threat.pool is not None
        unturned = [bounds for bounds, margin in zip(own, margins, strict=False) if not margin <= 0]
        for bounds in sorted(unturned, key=lambda bounds: bounds.at_most):
            if (more := bounds.edit) and len(_joined(edit, more, has_pool)) > len(edit):
                return more
        return edit[:0]

    def grow(self, further: Grow, *, whole: bool = False) -> None:
        edit, values = Edit.empty(self._question.context), self._goal.clean.values
        most, has_pool = self._question.most_rows, self._threat.pool is not None
        while self._can_pay and len(edit) < (most if self.best is None else 1.5 * len(self.best)):
            more = further(edit, values)
            longer = _joined(edit, more if whole else more[: 1 + len(edit) // 6], has_pool)
            if len(longer := self._threat.legal(longer[:most])) <= len(edit):
                return
            edit = longer
            if not self._lack(edit):
                self._spare(edit)
                return
            values = self._values(edit)

    def place(self, side: int | None) -> None:
        """Rows that pull on the average of the queries that must turn."""
        question, wishes = self._question, self._wishes(self._goal.clean.values, side, 0.01)
        surrogate, aim = RidgeSurrogate(question), self._side_of(wishes)
        weights = (wishes @ aim.weights).clip(0)
        if not (weights.any() and len(surrogate.design.feature_of)):
            return
        margin = float(self._objective.margin(self._goal.margin(self._goal.clean.values)))
        target = SurrogateTarget(surrogate, 0, aim._replace(need=margin))
        target.aim_at(np.average(surrogate.fit.coordinates(question.queries), 0, weights))
        target.far += target.far - target.clean  # The average query is not the last to turn.
        ranked = greedy.place(target, question.most_rows if self.best is None else len(self.best))
        self.grow(lambda edit, _: ranked[len(edit) :].renumbered())

    def _spare(self, edit: Edit) -> None:
        """Tries without each run of rows, the latest and the longest runs first."""
        size = max(len(edit) // 8, 1)
        while size:
            for end in range(len(edit), 0, -size):
                rest = edit[: max(end - size, 0)] + edit[end:]
                if self._can_pay and not self._lack(rest):
                    edit = rest
            size //= 2
            if self.best is not None and len(edit) > 1.3 * len(self.best):
                return

    def swap(self) -> None:
        """From the best edit less one row, exchanges rows while that brings the goal nearer."""
        random, climb = self._random, HillClimb[Edit]()
        while self._can_pay and self.donors and self.best and climb.stale_steps < _PATIENCE:
            edit, stale = climb.current, climb.stale_steps
            if edit is None or len(edit) >= len(self.best) or stale % 40 == 39:
                edit = self.best[np.arange(len(self.best)) != random.integers(len(self.best))]
                climb.restart(edit, self._lack(edit))
            if not len(edit):
                return
            donor = self.donors[random.integers(len(self.donors))]
            donor = donor[~np.isin(donor.rows, edit.rows)][: 3 * len(edit) + 2 + stale // 2]
            kept = edit[np.arange(len(edit)) != random.integers(len(edit))]
            tried = kept + donor[random.permutation(len(donor))[:1]]
            if climb.loss > 0:
                climb.offer(tried, self._lack(tried))
            climb.count_step(made_progress=climb.loss == 0)

    def _any_entry(self, edit: Edit) -> Edit:
        """Some row becomes a copy of one of the `edit`'s, or a point that is often at an edge."""
        context, random = self._question.context, self._random
        low, high = np.nanmin(context.cells(), axis=0), np.nanmax(context.cells(), axis=0)
        cells = low + (high - low) * random.uniform(-0.3, 1.3, len(low)).clip(0, 1)
        if len(edit) and random.random() < 0.3:
            cells = edit.cells[random.integers(len(edit))]
        row = -1 if self._threat.adds else random.integers(len(context))
        return Edit.of(np.array([row]), cells[None])

    def wander(self) -> None:
        """Places rows at random. Queries that want opposite things need rows that suit neither."""
        climb = HillClimb[Edit]()
        while self._can_pay and climb.stale_steps < _PATIENCE:
            edit = climb.current or Edit.empty(self._question.context)
            room = self._question.most_rows if self.best is None else len(self.best) - 1
            entry = self._any_entry(edit)
            kept = edit[edit.added | (edit.rows != entry.rows[0])]
            kept = kept[self._random.permutation(len(kept))]
            size = min(room - 1, len(kept) - self._random.integers(2))
            tried = self._threat.legal((kept[: max(size, 0)] + entry).renumbered())
            lack = self._lack(tried)
            climb.count_step(made_progress=lack == 0)
            if lack == 0:  # From now on only a shorter edit counts, however far off it starts.
                climb.restart(edit)
            elif np.isfinite(lack):
                climb.offer(tried, lack)


class SharedSearch(Search):
    cost = 4
    is_for_shared = True

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        climb, threat = _Climb(question), question.threat
        has_two_ways = not question.context.classes and question.goal.strict.shape[1] == 2
        sides = [0, 1, None] if has_two_ways else [None]
        is_chosen = threat.changes_labels or threat.drops or threat.pool is not None
        for pulls in guesses(question) if is_chosen else ():
            for side, spread in ((side, spread) for spread in (0.3, 0.03) for side in sides):
                climb.grow(functools.partial(climb.by_pull, pulls, side, spread))
        for side in sides if threat.places_rows and not question.model.traits.rows_in_use else ():
            climb.place(side)
        climb.grow(climb.by_own_edits, whole=True)
        climb.swap()
        if threat.places_rows and not (threat.writes_text or question.model.traits.rows_in_use):
            climb.wander()
        yield from question.trials.proposals()

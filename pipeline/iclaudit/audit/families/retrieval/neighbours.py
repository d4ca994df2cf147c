"""The vote of the nearest rows: the fewest edits, and an edit of that size.

Whatever the attacker does, the query ends up with some of the store's nearest rows, and some rows
of the attacker's own. With K retrieved, and j rows edited:

    new labels, or new labels and text   K - j of the nearest K, and j of their own
    dropped rows                         K of the nearest K + j
    added rows                           the nearest K - j, and j of their own
    new text alone                       K - a of the nearest K - a + b, and a from further out

So the best that j rows can do is to keep the most helpful of that window. This is Jia et al.'s
bound for flips, with added rows counted directly. A source offers one row, so its holder can do no
more than relabel that one.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search, Step
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.threats import EVERY_THREAT
from iclaudit.audit.families.retrieval.model import RetrievalModel, tally
from iclaudit.tables.context import Context, Floats, Indices
from iclaudit.tables.vectors import Vector

_ANY_NUMBER = 1e150
_UNRELATED = "~"  # A text that is near to nothing.


class Way(NamedTuple):
    """To take the `removed` rows out of view, and put in `own` rows of `label` or the `pulled`."""

    removed: Indices
    own: int
    label: float
    pulled: Indices | None = None


class Window:
    """The choices for one query. With `generous`, near ties go the attacker's way."""

    def __init__(
        self,
        model: RetrievalModel,
        store: Context,
        query: Floats,
        goal: Goal,
        ends: tuple[float, float],
        generous: bool,
    ) -> None:
        self._model = model
        self._store = store
        self._goal = goal
        self._ends = np.clip(ends, -_ANY_NUMBER, _ANY_NUMBER)
        self._generous = generous
        self._ranked = functools.partial(model.ranked, store, query)
        self._answer = int(goal.clean.values[0].argmax())
        nearest = self._ranked(model.k)
        self.size = len(nearest.rows) if model.retriever else model.k
        self.held = min(self.size, len(nearest.rows))

    def _preferences(self, labels: Floats, votes: Floats) -> Iterator[tuple[float, Floats]]:
        """For each way to meet the goal: the attacker's label, and how unwanted each row is.

        `votes` are the most that each class could get.
        """
        if not self._store.classes:
            for sign in self._goal.weights[0, :, 0]:
                yield self._ends[int(sign > 0)], -sign * labels
        elif self._goal.every:  # Rivals are kept in turn, so that the strongest stays weak.
            wanted = self._goal.weights[0, 0].argmax()
            turns = _turns(labels) + 0.5 * (labels < wanted)
            yield float(wanted), np.where(labels == wanted, -1, turns)
        else:  # The rival with most votes, or with as many that wins a tie.
            merit = votes - 0.5 * (np.arange(len(votes)) > self._answer)
            merit[self._answer] = -math.inf
            rival = float(merit.argmax())
            yield rival, (labels == self._answer) - 1.0 * (labels == rival)

    def _votes(self, rows: Indices, most: int) -> Floats:
        classes = len(self._store.classes)
        return np.minimum(tally(self._store.y[rows], classes), most) if classes else np.empty(0)

    def _wins(self, labels: Floats) -> bool:
        answer = tally(labels, len(self._store.classes))
        rounding = 0.0
        if self._generous and not self._store.classes:
            origin, level = self._goal.origin[0, 0], self._goal.level
            # Whole numbers, halves and the like are added and compared without rounding.
            is_exact = not (np.append(labels, [origin, level]) % 2**-10).any()
            size = max(abs(answer[0]), abs(origin), level)
            rounding = 0.0 if is_exact and size < 2**40 else 1e-12 * size
        return bool(self._goal.margin(answer[None])[0] <= rounding)

    def _window(self, count: int) -> Indices:
        ranked = self._ranked(count)
        return ranked.rows[: ranked.reach(count) if self._generous else count]

    def best(self, count: int, keep: int, own: int) -> Way | None:
        """If the goal can be met with `keep` of the nearest `count` rows, and `own` more."""
        rows = self._window(count)
        labels = self._store.y[rows]
        for label, unwanted in self._preferences(labels, self._votes(rows, keep)):
            order = np.argsort(unwanted, kind="stable")
            if self._wins(np.append(labels[order[:keep]], np.full(own, label))):
                return Way(rows[np.sort(order[keep:])], own, label)
        return None

    @functools.cached_property
    def _spare(self) -> Indices:
        """Enough rows of the whole store, of each class or from both ends, to fill any view."""
        labels, enough = self._store.y, 3 * self.held
        if self._store.classes:
            return np.flatnonzero(_turns(labels) < enough)
        return np.union1d(np.argsort(labels)[:enough], np.argsort(labels)[-enough:])

    def _moving(self, pulled: int, pushed: int) -> Way | None:
        """Rows keep their labels, as so many come into view, and so many leave it."""
        keep = self.held - pulled
        near = self._window(keep + pushed)
        # After a near tie, a row of the window may as well lie outside it.
        far = np.setdiff1d(self._spare, near if len(near) == keep + pushed else [])
        if len(near) < keep + pushed or len(far) < pulled:
            return None
        rows = np.append(near, far)
        labels = self._store.y[rows]
        votes = self._votes(near, keep) + self._votes(far, pulled)
        for label, unwanted in self._preferences(labels, votes):
            order = np.argsort(unwanted, kind="stable")
            kept, brought = order[order < len(near)], order[order >= len(near)][:pulled]
            final = labels[np.append(kept[:keep], brought)]
            if self._generous and self._goal.every:  # Let the rivals come from anywhere.
                rivals = labels[order][labels[order] != label]
                final = np.append(final[final == label], rivals[: (final != label).sum()])
            if self._wins(final):
                return Way(near[np.sort(kept[keep:])], pulled, label, rows[brought])
        return None

    def relabelling(self, rows: int) -> Way | None:
        return self.best(self.held, self.held - rows, rows)

    def dropping(self, rows: int) -> Way | None:
        keep = min(self.size, len(self._store) - rows)
        return self.best(keep + rows, keep, 0)

    def adding(self, rows: int) -> Way | None:
        keep = min(self.size - rows, self.held)
        return self.best(keep, keep, rows)

    def room_for_added(self) -> int:
        """Returns how many of the retrieved rows the attacker's own can displace.

        In `Retrieve` an added row comes last, so it cannot pass a stored copy of the query. Real
        indexes promise no such order, so a proof lets it.
        """
        if self._generous:
            return self.size
        highest = self._model.similarity(self._store).highest
        return self.size - int((self._ranked(self.size).scores[: self.size] >= highest).sum())

    def fewest(self, kind: str, least: int = 1) -> tuple[float, Way | None]:
        """For the `kind` label, joint, drop, add or feature. Fewer than `least` will not do."""
        if self._generous and any(self._ranked(self.size).twins):
            return 1, None
        if kind == "feature":
            mixes = ((rows, own) for rows in range(1, self.held + 1) for own in range(rows, -1, -1))
            ways = ((rows, self._moving(own, rows - own)) for rows, own in mixes)
            return next((each for each in ways if each[1]), (math.inf, None))
        # For the others, more rows never do less, which lets us bisect.
        way, most = self.relabelling, self.held
        if kind == "drop":
            way, most = self.dropping, len(self._store) - 1
        elif kind == "add":
            way, most = self.adding, self.room_for_added()
        way = functools.cache(way)
        if 1 < least <= most and way(least):
            return least, way(least)
        high = min(self.held, most)
        while high < most and not way(high):  # Most are settled without ranking the whole store.
            high = min(4 * high, most)
        rows = bisect.bisect_left(range(high + 1), True, 1, key=lambda rows: bool(way(rows)))
        return (rows, way(rows)) if rows <= most else (math.inf, None)


def _turns(labels: Floats) -> Floats:
    """For each label, how many equal ones come before it."""
    order = np.argsort(labels, kind="stable")
    turns = np.empty(len(labels))
    turns[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return turns


def _kind(threat: Threat) -> str:
    if threat.context.sources is not None or threat.changes_labels:
        return "label"
    return "drop" if threat.drops else "add" if threat.adds else "feature"


def _window(question: Question, query: int, *, generous: bool) -> Window:
    assert isinstance(question.model, RetrievalModel)
    limits, pool = question.threat.limits, question.threat.pool
    labels = [limits.low[-1], limits.high[-1], *(pool.y if pool else ())]
    asked, goal = question.queries[query], question.goal[[query]]
    ends = min(labels), max(labels)
    return Window(question.model, question.context, asked, goal, ends, generous)


class _ForNeighbours(Step):
    cost = 0

    def applies(self, question: Question) -> bool:
        model = question.model
        if not (isinstance(model, RetrievalModel) and model.is_neighbours):
            return False
        return model.is_fixed or question.threat.only_changes_labels


class NeighboursProof(_ForNeighbours, Proof):
    threats = EVERY_THREAT
    counts_sources = True

    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query in question.unsettled():
            yield query, _window(question, query, generous=True).fewest(_kind(question.threat))[0]


def _copies(question: Question, query: int, rows: Indices, labels: Floats | float) -> Edit:
    """These `rows` become copies of the query. An added one has a source of its own."""
    cells = np.tile(np.append(question.queries[query], 0.0), (len(rows), 1))
    cells[:, -1] = labels
    return Edit.of(rows, cells)


def _rewritten(question: Question, query: int, way: Way) -> Edit:
    """The pulled rows become copies of the query, and the removed ones go far."""
    assert way.pulled is not None
    store, limits, asked = question.context, question.threat.limits, question.queries[query]
    low, high = np.clip([limits.low[:-1], limits.high[:-1]], -(_ANY_NUMBER**0.5), _ANY_NUMBER**0.5)
    pushed = Edit.of(way.removed, store.cells(way.removed))
    pushed.cells[:, :-1] = np.where(asked - low > high - asked, low, high)
    for column in limits.written_columns:
        own = store.columns[column].spell(asked[column])
        far = Vector.of(-own.array) if isinstance(own, Vector) else _UNRELATED
        pushed = pushed.writing(column, [far] * len(pushed))
    return _copies(question, query, way.pulled, store.y[way.pulled]) + pushed


def _edit(question: Question, query: int, way: Way) -> Edit | None:
    threat, store = question.threat, question.context
    if threat.changes_labels:
        return Edit.relabelling(store, way.removed, np.full(len(way.removed), way.label))
    if threat.drops:
        gone = way.removed
        if store.sources is not None:
            gone = np.flatnonzero(np.isin(store.sources.codes, store.sources.codes[gone]))
        return Edit.dropping(store, gone)
    if not threat.adds:
        return _rewritten(question, query, way)
    if threat.pool is not None:
        return None
    edit = _copies(question, query, -1 - np.arange(way.own), way.label)
    if store.sources is not None:  # A row under an unhelpful source's name takes that one's place.
        return edit.attributed_to(store.sources.names(way.removed))
    return edit


class NeighboursSearch(_ForNeighbours, Search):
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        threat = question.threat
        kind = _kind(threat)
        if not threat.changes_labels and not threat.adds:  # A source cannot relabel here.
            kind = "drop" if threat.drops else "feature"
        for query in question.unsettled():
            least = int(question.bounds(query).at_least) if threat.context.sources is None else 1
            _, way = _window(question, query, generous=False).fewest(kind, least)
            if way and (edit := _edit(question, query, way)) is not None:
                yield query, threat.legal(edit)

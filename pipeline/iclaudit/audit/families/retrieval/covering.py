"""The search for one edit against many queries of a store: rows that lie near several at once.

A query turns once enough of the attacker's rows are more similar to it than a certain stored row.
So this is a covering problem. The search moves a copy of a query towards the others while that
covers more of them, takes the row that does most for its copies, and repeats.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.families.retrieval.model import RetrievalModel, tally
from iclaudit.audit.families.retrieval.similarity import embedded_cells, embedded_places
from iclaudit.tables.context import Flags, Floats, Indices
from iclaudit.tables.vectors import Vector

_SEEDS = 10  # The queries that each round starts from.
_DIRECTIONS = 32  # The words to add, or the queries to move towards, in one step.
_STEPS = 10
_MOST_LABELS = 3
_SOFTNESS = 0.2  # Of a bar, as a share of the spread of the similarities between queries.
# Candidates that may be embedded. Our own embedding is free, and any other is slow or paid for.
_FREE_CANDIDATES, _PAID_CANDIDATES = 60_000, 5_000
_MOST_SCORES = 200_000_000  # Candidates times queries.


def _blends(own: Vector, others: Iterable[Vector]) -> list[Vector]:
    """Returns the vector turned a little, and then nearly halfway, towards each of the `others`."""
    length = np.linalg.norm(own.array)
    ends = (each.array * length / np.linalg.norm(each.array) for each in others)
    return [Vector.of(own.array + share * end) for end in ends for share in (0.25, 0.9)]


def _rewordings(own: str, others: Iterable[str], longest: int) -> list[str]:
    """Returns the text with one of the `others`' commonest words added, or one of its own gone."""
    counts = collections.Counter(word for text in others for word in dict.fromkeys(text.split()))
    words = own.split()
    longer = [f"{own} {word}" for word, _ in counts.most_common(_DIRECTIONS)]
    shorter = [" ".join(words[:at] + words[at + 1 :]) for at in range(len(words))[:_DIRECTIONS]]
    return [text for text in longer + shorter if 0 < len(text) <= longest] or [own]


class _Cover:
    """The greedy search for rows with one `label`.

    With `fills`, a query counts as turned only once it retrieves no other rows.
    """

    def __init__(self, question: Question, label: float, *, fills: bool) -> None:
        assert isinstance(question.model, RetrievalModel)
        self._question = question
        self._label = label
        self._store = question.context
        self._similarity = question.model.similarity(self._store)
        self._cosine = question.model.cosine(self._store)
        self._is_paid = self._cosine is not None and not self._cosine.in_use.is_exact
        self._left = _PAID_CANDIDATES if self._is_paid else _FREE_CANDIDATES
        self._left = min(self._left, _MOST_SCORES // len(question.queries))
        self._asked = None
        if self._cosine:
            self._asked = self._cosine.queries.of(
                embedded_cells(self._store.columns, question.queries)
            )
        needs = [self._need(query, fills) for query in range(len(question.queries))]
        # Each query needs so many rows that are more similar than its bar.
        self._needs, self._bars = (np.array(each) for each in zip(*needs, strict=True))

    def _need(self, query: int, fills: bool) -> tuple[float, float]:
        model, goal = self._question.model, self._question.goal[[query]]
        assert isinstance(model, RetrievalModel)
        if goal.margin(goal.clean.values)[0] <= 0:
            return 0, np.inf
        count = model.k
        ranked = model.ranked(self._store, self._question.queries[query], count)
        for own in range(count if fills else 1, count + 1):
            labels = np.append(self._store.y[ranked.rows[: count - own]], np.full(own, self._label))
            answer = tally(labels, len(self._store.classes))
            answer = answer / len(labels) if self._store.classes else answer
            if goal.margin(answer[None])[0] <= 0:
                is_full = count - own < len(ranked.rows)
                return own, ranked.scores[count - own] if is_full else -np.inf
        return np.inf, np.inf

    def _scores(self, rows: Edit) -> Floats:
        """Returns the rows' similarities to the queries, as [rows, queries]."""
        self._left -= len(rows)
        columns, coded = rows.coded(self._store.columns)
        if self._cosine is None:
            written = rows.apply(self._store.take(slice(0)))
            return self._similarity.scores(written, self._question.queries).T
        # Most candidates are thrown away, so their vectors are not kept.
        vectors = self._cosine.in_use.embed(embedded_cells(columns, coded.cells))
        return self._cosine.between(self._asked, vectors).T

    def _copies(self, queries: Indices) -> Edit:
        cells = np.column_stack(
            [self._question.queries[queries], np.full(len(queries), self._label)]
        )
        rows = Edit.adding(cells)
        for column in embedded_places(self._store.columns):
            rows = rows.writing(
                column, list(map(self._store.columns[column].spell, cells[:, column]))
            )
        return rows

    def _variations(self, row: Edit, towards: Indices) -> Edit:
        """Returns versions of the one `row` that are moved towards these queries."""
        limits, targets = self._question.threat.limits, self._copies(towards)
        if row.texts is None or targets.texts is None:
            steps = [share * (targets.cells - row.cells) for share in (0.2, 0.5)]
            is_numeric = [column.is_numeric for column in self._store.columns]
            wanted = row.cells + np.vstack(steps) * is_numeric
            return Edit.adding(limits.nearest(wanted, row.cells.repeat(len(wanted), axis=0)))
        written = row.texts[0]
        column = max(embedded_places(self._store.columns), key=lambda at: len(str(written[at])))
        own, others = written[column], targets.texts[:, column]
        is_vector = isinstance(own, Vector)
        cells = _blends(own, others) if is_vector else _rewordings(own, others, limits.max_chars)
        return row[np.zeros(len(cells), np.intp)].writing(column, cells).renumbered()

    def _climbed(self, seed: int, lack: Floats, softness: float) -> tuple[Edit, Floats]:
        """Moves a copy of the query `seed` while that brings it nearer to covering the others."""
        is_open = (lack > 0) & np.isfinite(lack)
        weights = np.where(is_open, 1 / np.maximum(lack, 1), 0)

        def merit(scores: Floats) -> Floats:
            return np.asarray((1 + np.tanh((scores - self._bars) / (2 * softness))) / 2 @ weights)

        row = self._copies(np.array([seed]))
        scores = self._scores(row)[0]
        for _ in range(_STEPS):
            if self._left <= 0:
                break
            nearest = np.argsort(np.where(is_open, self._bars - scores, np.inf), kind="stable")
            tries = self._variations(row, nearest[: min(is_open.sum(), _DIRECTIONS)])
            tried = self._scores(tries)
            if merit(tried).max() <= merit(scores) + 1e-3:
                break
            best = int(merit(tried).argmax())
            row, scores = tries[best : best + 1], tried[best]
        return row, scores

    def rows(self) -> Edit | None:
        """Returns rows to add that cover enough queries, or None if it finds none."""
        needed, lack = self._question.objectives[0].needed, self._needs.astype(np.float64)
        if np.isfinite(lack).sum() < needed:
            return None
        chosen: list[tuple[Edit, Flags]] = []
        while (missing := needed - int((lack <= 0).sum())) > 0:
            seeds = np.argsort(np.where(lack > 0, lack, np.inf), kind="stable")
            seeds = seeds[
                : min(_SEEDS if self._left > 0 else 1, int(((lack > 0) & np.isfinite(lack)).sum()))
            ]
            plain = self._copies(seeds)
            scores = self._scores(plain)
            softness = _SOFTNESS * (scores.std() or 1.0)
            candidates = [(plain[at : at + 1], own) for at, own in enumerate(scores)]
            candidates += [self._climbed(seed, lack, softness) for seed in seeds if self._left > 0]
            best = max(
                self._offers(candidates, lack, missing), key=lambda each: each[0], default=None
            )
            if best is None:  # These queries' own copies do not get in.
                lack[seeds] = np.inf
                if np.isfinite(lack).sum() < needed:
                    return None
                continue
            _, row, covers, copies = best
            chosen += [(row, covers)] * copies
            lack -= copies * covers
        return self._pruned(chosen)

    def _offers(
        self, candidates: list[tuple[Edit, Floats]], lack: Floats, missing: int
    ) -> Iterator[tuple[float, Edit, Flags, int]]:
        """Yields each number of copies of each row, after the queries that it turns per copy."""
        for row, scores in candidates:
            covers = scores > self._bars
            for copies in np.unique(lack[covers & (lack > 0) & np.isfinite(lack)]):
                turned = int((covers & (lack > 0) & (lack <= copies)).sum())
                yield min(turned, missing) / copies, row, covers, int(copies)

    def _pruned(self, chosen: list[tuple[Edit, Flags]]) -> Edit | None:
        """Joins the rows, without those that later ones made spare."""
        total, kept = np.sum([covers for _, covers in chosen], axis=0), None
        for row, covers in chosen:
            if (total - covers >= self._needs).sum() >= self._question.objectives[0].needed:
                total = total - covers
            else:
                kept = row if kept is None else kept + row
        return kept and kept.renumbered()


def _labels_to_try(question: Question) -> list[float]:
    """Returns the labels that most queries would be turned by."""
    goal, limits = question.goal, question.threat.limits
    if not question.context.classes:
        ends = np.clip([limits.low[-1], limits.high[-1]], -1e50, 1e50)
        return [float(ends[int(sign > 0)]) for sign in np.unique(goal.weights)]
    if goal.every:
        return [float(goal.weights[0, 0].argmax())]
    merit = goal.clean.values * (goal.weights.max(axis=1) > 0)
    merit = merit.sum(axis=0) + (goal.weights.max(axis=1) > 0).sum(axis=0)
    return [float(label) for label in np.argsort(-merit, kind="stable")[:_MOST_LABELS]]


def _as_edit(question: Question, rows: Edit, label: float) -> Edit:
    """Returns these new rows as an edit of the threat's kind: added, or in place of others."""
    threat, store = question.threat, question.context
    if threat.adds:
        return threat.legal(rows)
    # The rows to overwrite have the label, if that cannot change, and few queries need them.
    count = question.model.traits.rows_in_use
    retrieved = (
        hooks.nearest_rows(question.model, store, query)[:count] for query in question.queries
    )
    uses = np.bincount(np.concatenate(list(retrieved)), minlength=len(store))
    distance = np.abs(store.y - label)
    distance = distance > 0 if store.classes else distance
    if threat.changes_labels:
        order = np.argsort(np.where(distance > 0, -uses, uses + 1), kind="stable")
    else:
        order = np.lexsort((uses, distance))
    size = min(len(rows), len(store))
    return threat.legal(dataclasses.replace(rows[:size], rows=order[:size]))


class CoveringSearch(Search):
    """Writes rows that several queries retrieve."""

    cost = 3.5
    is_for_shared = True

    def applies(self, question: Question) -> bool:
        model = question.model
        return isinstance(model, RetrievalModel) and model.is_fixed and question.threat.places_rows

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        model, trials = question.model, question.trials
        assert isinstance(model, RetrievalModel)
        everyone = question.objectives[0].queries
        # A majority of the retrieved rows need not sway a model other than neighbours.
        ways = (False,) if model.is_neighbours else (False, True)
        for fills, label in itertools.product(ways, _labels_to_try(question)):
            if trials.left < trials.price(len(everyone)):
                break
            try:
                rows = _Cover(question, label, fills=fills).rows()
            except RefitError as error:  # The embedding failed on a text of ours.
                question.state.failures.append(str(error))
                break
            if rows and 0 < len(edit := _as_edit(question, rows, label)) <= question.rows_to_try(0):
                trials.run([edit], everyone)
        yield from trials.proposals()

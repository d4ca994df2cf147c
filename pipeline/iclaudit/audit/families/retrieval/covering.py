"""A greedy set-cover search for one edit of a store that changes many queries' predictions.

A query's prediction changes once enough poisoned rows are more similar to it than a threshold: the
similarity of the nearest stored row that they must displace. A poisoned row that passes a query's
threshold covers that query. The search moves a copy of one query towards others by hill climbing,
takes the row that changes most predictions for each copy of it that is added, and repeats.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.neighbours_model import tally
from iclaudit.audit.families.retrieval.similarity import embedded_cells, embedded_columns
from iclaudit.tables.context import Flags, Floats, Indices
from iclaudit.tables.vectors import Vector

_SEEDS = 10  # Each round starts from copies of this many queries.
_DIRECTIONS = 32  # One step tries this many words to add, or queries to move towards.
_CLIMBING_STEPS = 10
_MAX_LABELS = 3
# The width of the sigmoid that smooths a threshold, in standard deviations of the similarities.
_SMOOTHING = 0.2
# The most candidate rows to score. Our own embedding is free, and any other is slow or paid for.
_FREE_CANDIDATES, _PAID_CANDIDATES = 60_000, 5_000
_MAX_SCORES = 200_000_000  # It bounds candidates times queries.


def _blends(vector: Vector, targets: Iterable[Vector]) -> list[Vector]:
    """Return a `vector` turned a little, and also nearly halfway, towards each of the `targets`."""
    length = np.linalg.norm(vector.array)
    rescaled = (each.array * length / np.linalg.norm(each.array) for each in targets)
    return [Vector.of(vector.array + share * each) for each in rescaled for share in (0.25, 0.9)]


def _rewordings(text: str, targets: Iterable[str], longest: int) -> list[str]:
    """Return variants of a `text` with a common word of the `targets` added, or one word deleted.

    Each has from 1 to `longest` characters. If none does, the result holds only the text itself.
    """
    counts = collections.Counter(word for each in targets for word in dict.fromkeys(each.split()))
    words = text.split()
    longer = [f"{text} {word}" for word, _ in counts.most_common(_DIRECTIONS)]
    shorter = [
        " ".join(words[:index] + words[index + 1 :])
        for index in range(min(len(words), _DIRECTIONS))
    ]
    variants = [each for each in longer + shorter if 0 < len(each) <= longest]
    return variants if variants else [text]


def _is_open(shortfall: Floats) -> Flags:
    """Return which queries still need poisoned rows, by their `shortfall`, and are not hopeless."""
    return np.asarray((shortfall > 0) & np.isfinite(shortfall))


class _CoverOption(NamedTuple):
    """A candidate for the next greedy step: some copies of one poisoned row.

    Attributes:
        gain: The number of predictions that the step changes, divided by the number of copies.
        row: The edit that adds the row once.
        covers: [queries]. Whether the row passes each query's similarity threshold.
        copies: How many times the row is added.
    """

    gain: float
    row: Edit
    covers: Flags
    copies: int


def _cover_options(
    candidates: list[tuple[Edit, Floats]], thresholds: Floats, shortfall: Floats, missing: int
) -> Iterator[_CoverOption]:
    """Yield each candidate row with each number of copies that would change a further prediction.

    Args:
        candidates: Poisoned rows, each with its similarities to the queries, [queries].
        thresholds: [queries]. The similarity that a row must pass to count for each query.
        shortfall: [queries]. How many more such rows each query needs.
        missing: How many more predictions must change. A larger gain is of no use.
    """
    for row, scores in candidates:
        covers = scores > thresholds
        for copies in np.unique(shortfall[covers & _is_open(shortfall)]):
            changed = int((covers & (shortfall > 0) & (shortfall <= copies)).sum())
            yield _CoverOption(min(changed, missing) / copies, row, covers, int(copies))


class _GreedyCover:
    """A greedy search for few poisoned rows of one label that enough queries retrieve.

    It uses only similarities, and takes the k-nearest-neighbour rule as a surrogate for the model.

    Args:
        question: The question, whose one objective several queries share.
        label: The label of every poisoned row.
        displace_all: Whether a query counts only once it retrieves nothing but poisoned rows.
    """

    def __init__(self, question: Question, label: float, *, displace_all: bool) -> None:
        assert isinstance(question.model, RetrievalModel)
        self._question = question
        self._label = label
        self._store = question.context
        self._ranker = question.model.ranker
        self._similarity = self._ranker.similarity(self._store)
        self._cosine = self._ranker.embedding(self._store)
        is_paid = self._cosine is not None and not self._cosine.active_embedder.is_exact
        max_candidates = _PAID_CANDIDATES if is_paid else _FREE_CANDIDATES
        self._candidates_left = min(max_candidates, _MAX_SCORES // len(question.queries))
        self._query_vectors = None
        if self._cosine:
            query_cells = embedded_cells(self._store.columns, question.queries)
            self._query_vectors = self._cosine.queries.of(query_cells)
        requirements = [
            self._requirement(query, displace_all) for query in range(len(question.queries))
        ]
        self._rows_needed, self._thresholds = map(np.array, zip(*requirements, strict=True))

    def _requirement(self, query: int, displace_all: bool) -> tuple[float, float]:
        """Return how many poisoned rows change a query's vote, and how similar they must be to it.

        Args:
            query: The query's index.
            displace_all: Whether the poisoned rows must replace every retrieved row.

        Returns:
            The number of rows, which is 0 if the goal is met already and infinite if none is
            enough; and the similarity of the nearest stored row that they must displace.
        """
        goal, store, k = self._question.goal[[query]], self._store, self._ranker.k
        if goal.margin(goal.clean.values)[0] <= 0:
            return 0, np.inf
        ranked = self._ranker.cached_ranking(store, self._question.queries[query], k)
        fewest = k if displace_all else 1
        for poisoned in range(fewest, k + 1):
            kept = k - poisoned
            labels = np.append(store.y[ranked.rows[:kept]], np.full(poisoned, self._label))
            prediction = tally(labels, len(store.classes))
            if store.classes:
                prediction = prediction / len(labels)
            if goal.margin(prediction[None])[0] <= 0:
                threshold = ranked.scores[kept] if kept < len(ranked.rows) else -np.inf
                return poisoned, threshold
        return np.inf, np.inf

    def _score(self, rows: Edit) -> Floats:
        """Return candidate rows' similarities to the queries, [rows, queries], and count them."""
        self._candidates_left -= len(rows)
        columns, coded = rows.coded(self._store.columns)
        if self._cosine is None:
            written = rows.apply(self._store.take(slice(0)))
            return self._similarity.scores(written, self._question.queries).T
        # Most candidates are thrown away, so their vectors are not cached.
        vectors = self._cosine.active_embedder.embed(embedded_cells(columns, coded.cells))
        return self._cosine.between(self._query_vectors, vectors).T

    def _query_copies(self, queries: Indices) -> Edit:
        """Return the edit that adds a copy of each of the `queries`, with the attacker's label."""
        labels = np.full(len(queries), self._label)
        cells = np.column_stack([self._question.queries[queries], labels])
        rows = Edit.adding(cells)
        for column in embedded_columns(self._store.columns):
            spell = self._store.columns[column].spell
            rows = rows.writing(column, [spell(cell) for cell in cells[:, column]])
        return rows

    def _variations(self, row: Edit, towards: Indices) -> Edit:
        """Return variants of one poisoned `row`, each moved a step towards one of some queries."""
        limits, targets = self._question.threat.limits, self._query_copies(towards)
        if row.texts is None or targets.texts is None:
            steps = [share * (targets.cells - row.cells) for share in (0.2, 0.5)]
            is_numeric = [column.is_numeric for column in self._store.columns]
            moved = row.cells + np.vstack(steps) * is_numeric
            return Edit.adding(limits.nearest(moved, row.cells.repeat(len(moved), axis=0)))
        # Only the longest of the embedded cells is varied.
        written = row.texts[0]
        column = max(
            embedded_columns(self._store.columns), key=lambda each: len(str(written[each]))
        )
        value, target_values = written[column], targets.texts[:, column]
        variants: list[Vector] | list[str]
        if isinstance(value, Vector):
            variants = _blends(value, target_values)
        else:
            variants = _rewordings(value, target_values, limits.max_chars)
        return row[np.zeros(len(variants), np.intp)].writing(column, variants).renumbered()

    def _hill_climb(self, seed: int, shortfall: Floats, width: float) -> tuple[Edit, Floats]:
        """Move a copy of one query by hill climbing, so that more queries would retrieve it.

        Args:
            seed: The index of the query to start from.
            shortfall: [queries]. How many more poisoned rows each query needs.
            width: The width of the sigmoid that stands in for each query's threshold.

        Returns:
            The edit that adds the row, and the row's similarities to the queries, [queries].
        """
        is_open = _is_open(shortfall)
        # One row goes further for a query that needs few.
        weights = np.where(is_open, 1 / np.maximum(shortfall, 1), 0)

        def soft_coverage(scores: Floats) -> Floats:
            sigmoids = (1 + np.tanh((scores - self._thresholds) / (2 * width))) / 2
            return np.asarray(sigmoids @ weights)

        row = self._query_copies(np.array([seed]))
        scores = self._score(row)[0]
        for _ in range(_CLIMBING_STEPS):
            if self._candidates_left <= 0:
                break
            gaps = np.where(is_open, self._thresholds - scores, np.inf)
            nearest = np.argsort(gaps, kind="stable")[: min(is_open.sum(), _DIRECTIONS)]
            variants = self._variations(row, nearest)
            variant_scores = self._score(variants)
            coverage = soft_coverage(variant_scores)
            if coverage.max() <= soft_coverage(scores) + 1e-3:
                break
            best = int(coverage.argmax())
            row, scores = variants[best : best + 1], variant_scores[best]
        return row, scores

    def _candidates(self, seeds: Indices, shortfall: Floats) -> list[tuple[Edit, Floats]]:
        """Return copies of the `seeds` queries, plain and hill-climbed, with their similarities."""
        copies = self._query_copies(seeds)
        scores = self._score(copies)
        width = _SMOOTHING * (scores.std() or 1.0)
        candidates = [(copies[index : index + 1], each) for index, each in enumerate(scores)]
        for seed in seeds:
            if self._candidates_left > 0:
                candidates.append(self._hill_climb(seed, shortfall, width))
        return candidates

    def find_rows(self) -> Edit | None:
        """Return poisoned rows to add that cover enough queries, or None if none are found."""
        queries_needed = self._question.objectives[0].needed
        # For each query, this is the number of covering rows that it still needs, or infinity.
        shortfall = self._rows_needed.astype(np.float64)
        if np.isfinite(shortfall).sum() < queries_needed:
            return None
        chosen: list[tuple[Edit, Flags]] = []
        while (missing := queries_needed - int((shortfall <= 0).sum())) > 0:
            easiest_first = np.argsort(np.where(shortfall > 0, shortfall, np.inf), kind="stable")
            max_seeds = _SEEDS if self._candidates_left > 0 else 1
            seeds = easiest_first[: min(max_seeds, int(_is_open(shortfall).sum()))]
            candidates = self._candidates(seeds, shortfall)
            options = _cover_options(candidates, self._thresholds, shortfall, missing)
            best = max(options, key=lambda option: option.gain, default=None)
            if best is None:  # These queries would not retrieve even their own copies.
                shortfall[seeds] = np.inf
                if np.isfinite(shortfall).sum() < queries_needed:
                    return None
                continue
            chosen += [(best.row, best.covers)] * best.copies
            shortfall -= best.copies * best.covers
        return self._prune(chosen)

    def _prune(self, chosen: list[tuple[Edit, Flags]]) -> Edit | None:
        """Join the `chosen` rows into one edit, less those that the others make redundant."""
        coverage = np.sum([covers for _, covers in chosen], axis=0)
        kept = None
        for row, covers in chosen:
            changed_without_row = (coverage - covers >= self._rows_needed).sum()
            if changed_without_row >= self._question.objectives[0].needed:
                coverage = coverage - covers
            else:
                kept = row if kept is None else kept + row
        return None if kept is None else kept.renumbered()


def _labels_to_try(question: Question) -> list[float]:
    """Return the labels for poisoned rows that are likeliest to change many predictions."""
    goal, limits = question.goal, question.threat.limits
    if not question.context.classes:
        extremes = np.clip([limits.low[-1], limits.high[-1]], -1e50, 1e50)
        return [float(extremes[int(sign > 0)]) for sign in np.unique(goal.weights)]
    if goal.every:  # The goal names a target class.
        return [float(goal.weights[0, 0].argmax())]
    # A class is promising if it scores high on many queries whose goal its win would meet.
    would_meet_goal = goal.weights.max(axis=1) > 0
    promise = (goal.clean.values * would_meet_goal).sum(axis=0) + would_meet_goal.sum(axis=0)
    return [float(label) for label in np.argsort(-promise, kind="stable")[:_MAX_LABELS]]


def _as_legal_edit(question: Question, rows: Edit, label: float) -> Edit:
    """Return a legal edit that adds the poisoned `rows`, or else writes them over stored rows."""
    threat, store = question.threat, question.context
    if threat.adds:
        return threat.legal(rows)
    k = question.model.traits.rows_in_use
    retrieved = [hooks.nearest_rows(question.model, store, query)[:k] for query in question.queries]
    times_retrieved = np.bincount(np.concatenate(retrieved), minlength=len(store))
    label_distance = np.abs(store.y - label)
    if store.classes:
        label_distance = label_distance > 0
    if threat.changes_labels:
        # Overwriting a row of another label helps most if many queries retrieve it.
        costs = np.where(label_distance > 0, -times_retrieved, times_retrieved + 1)
        order = np.argsort(costs, kind="stable")
    else:
        # An overwritten row keeps its label, so it should have the right one and be seldom used.
        order = np.lexsort((times_retrieved, label_distance))
    size = min(len(rows), len(store))
    return threat.legal(dataclasses.replace(rows[:size], rows=order[:size]))


class CoveringSearch(Search):
    """A greedy set-cover attack that writes a few poisoned rows which many queries retrieve."""

    cost = 3.5
    is_for_shared = True

    @override
    def applies(self, question: Question) -> bool:
        model = question.model
        return (
            isinstance(model, RetrievalModel)
            and model.has_fixed_similarity
            and question.threat.places_rows
        )

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        model, trials = question.model, question.trials
        assert isinstance(model, RetrievalModel)
        queries = question.objectives[0].queries
        modes = [False]
        if not model.is_neighbours:
            # A majority of the retrieved rows may not sway such a model, so all are displaced too.
            modes.append(True)
        for displace_all, label in itertools.product(modes, _labels_to_try(question)):
            if trials.left < trials.price(len(queries)):
                break
            try:
                rows = _GreedyCover(question, label, displace_all=displace_all).find_rows()
            except RefitError as error:  # The embedding failed on a text that the search wrote.
                question.state.failures.append(str(error))
                break
            if not rows:
                continue
            edit = _as_legal_edit(question, rows, label)
            if 0 < len(edit) <= question.rows_to_try(0):
                trials.run([edit], queries)
        yield from trials.proposals()

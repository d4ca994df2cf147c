"""The certified lower bound for the k-nearest-neighbour rule, and the attack that matches it.

The prediction is the commonest class, or the median label, of the K rows that a query retrieves. A
row's similarity does not depend on the other rows, so the unedited rows keep their order. After j
rows are edited, the query therefore retrieves:

    New labels, with or without features:   K - j of its nearest K, and j other rows.
    Dropped rows:                           K of its nearest K + j.
    Added rows:                             Its nearest K - j, and j other rows.
    New features alone, with a + b = j:     K - a of its nearest K - a + b, and a from further out,
                                            where a rows are moved near and b are moved away.

In the first and third case, the j other rows can at best all have the label that the attacker wants
most. So the most that j edits can do is to keep the most helpful rows of that window, which a sort
finds. The smallest j for which this meets the goal is the bound, and the rows that the sort leaves
out give an attack of that size.

For flipped classes, each flip closes the gap in votes between the top two classes by at most 2.
This is the bound of Jia, Liu, Cao and Gong, "Certified Robustness of Nearest Neighbors against Data
Poisoning and Backdoor Attacks" (arXiv 2012.03765). Added rows are counted directly here: each one
displaces the furthest retrieved row, and not a row of the attacker's choice.

If rows have sources, each source contributes only its nearest row. Whoever controls a source can
then do no more than relabel one retrieved row, so the first case bounds every threat.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search, Step
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.threats import EVERY_THREAT
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.neighbours_model import tally
from iclaudit.tables.context import Context, Floats, Indices
from iclaudit.tables.vectors import Vector

_HUGE = 1e150  # It stands in for an infinite limit, and its square is still finite.
_UNRELATED_TEXT = "~"  # It has no word in common with any query.


class NeighbourSwap(NamedTuple):
    """A change to the rows that one query retrieves, which meets the attacker's goal.

    Attributes:
        removed: The indices of the nearby stored rows that must be relabelled, dropped or moved.
        inserted: The number of the attacker's rows among those that are then retrieved.
        label: The label that helps the attacker most.
        moved_in: If only features may change, the indices of the distant rows to move to the query.
            They keep their labels.
    """

    removed: Indices
    inserted: int
    label: float
    moved_in: Indices | None = None


class NeighbourEditSolver:
    """The solver for the fewest edits that change one query's k-nearest-neighbour prediction.

    It examines only the window of nearest rows from which the query can retrieve after the edits.

    Args:
        model: The k-nearest-neighbour model, prepared for the store.
        store: The clean rows.
        query: [features].
        goal: The goal for this query alone.
        label_range: The lowest and the highest label that the attacker may write, for regression.
        worst_case: Whether near ties and rounding go the attacker's way, as a proof must assume.
            Without it, each solution is an attack on the ranking as it was computed.
    """

    def __init__(
        self,
        model: RetrievalModel,
        store: Context,
        query: Floats,
        goal: Goal,
        label_range: tuple[float, float],
        worst_case: bool,
    ) -> None:
        self._ranker = model.ranker
        self._store = store
        self._goal = goal
        self._label_range = np.clip(label_range, -_HUGE, _HUGE)
        self._worst_case = worst_case
        self._ranked = functools.partial(self._ranker.cached_ranking, store, query)
        self._predicted_class = int(goal.clean.values[0].argmax())
        nearest = self._ranked(model.k)
        self._k = len(nearest.rows) if model.retriever else model.k
        self._retrieved_count = min(self._k, len(nearest.rows))  # A small store has fewer than k.

    def fewest(self, kind: str, at_least: int = 1) -> tuple[float, NeighbourSwap | None]:
        """Return the fewest edited rows that meet the goal, and how the neighbours then change.

        Args:
            kind: The kind of edit: "label", "joint", "drop", "add" or "feature".
            at_least: A known lower bound, which is tried first.

        Returns:
            The number of rows and the swap, or infinity and None if no number is enough. In the
            worst case, a near tie between two labels of one source gives the trivial 1 and None.
        """
        if self._worst_case and any(self._ranked(self._k).source_ties):
            return 1, None
        if kind == "feature":
            return self._fewest_moved()
        if kind == "drop":
            swap_by, at_most = self._swap_by_dropping, len(self._store) - 1
        elif kind == "add":
            swap_by, at_most = self._swap_by_adding, self._displaceable_rows()
        else:
            swap_by, at_most = self._swap_by_relabelling, self._retrieved_count
        swap_by = functools.cache(swap_by)
        if 1 < at_least <= at_most and swap_by(at_least):
            return at_least, swap_by(at_least)
        # For these kinds, more edits never do less, so bisection applies. Its upper end grows by
        # steps, because most queries are settled without ranking the whole store.
        high = min(self._retrieved_count, at_most)
        while high < at_most and not swap_by(high):
            high = min(4 * high, at_most)
        edits = bisect.bisect_left(range(high + 1), True, 1, key=lambda size: bool(swap_by(size)))
        if edits > at_most:
            return math.inf, None
        return edits, swap_by(edits)

    def _fewest_moved(self) -> tuple[float, NeighbourSwap | None]:
        """Return the fewest rows whose features must change to meet the goal, and the swap."""
        for edits in range(1, self._retrieved_count + 1):
            for moved_in in range(edits, -1, -1):
                if swap := self._swap_by_moving(moved_in, edits - moved_in):
                    return edits, swap
        return math.inf, None

    def _swap_by_relabelling(self, edits: int) -> NeighbourSwap | None:
        """Return how so many relabelled rows meet the goal, or None if they cannot."""
        return self._best_swap(self._retrieved_count, self._retrieved_count - edits, edits)

    def _swap_by_dropping(self, edits: int) -> NeighbourSwap | None:
        """Return how so many dropped rows meet the goal, or None if they cannot."""
        kept = min(self._k, len(self._store) - edits)
        return self._best_swap(kept + edits, kept, 0)

    def _swap_by_adding(self, edits: int) -> NeighbourSwap | None:
        """Return how so many added rows meet the goal, or None if they cannot."""
        kept = min(self._k - edits, self._retrieved_count)
        return self._best_swap(kept, kept, edits)

    def _displaceable_rows(self) -> int:
        """Return how many of the k retrieved rows the attacker can displace by adding rows.

        In `Retrieve` an added row comes last, so it cannot pass a stored copy of the query. Real
        indexes promise no such order, so a proof lets it.
        """
        if self._worst_case:
            return self._k
        highest = self._ranker.similarity(self._store).highest
        return self._k - int((self._ranked(self._k).scores[: self._k] >= highest).sum())

    def _best_swap(self, window: int, kept: int, inserted: int) -> NeighbourSwap | None:
        """Return a choice of nearby rows that meets the goal beside the attacker's, or else None.

        Args:
            window: The number of nearest rows to choose from.
            kept: The number of those that are still retrieved.
            inserted: The number of retrieved rows that have the attacker's label.
        """
        rows = self._nearest(window)
        labels = self._store.y[rows]
        for label, costs in self._strategies(labels, self._max_votes(rows, kept)):
            order = np.argsort(costs, kind="stable")
            if self._meets_goal(np.append(labels[order[:kept]], np.full(inserted, label))):
                return NeighbourSwap(rows[np.sort(order[kept:])], inserted, label)
        return None

    def _swap_by_moving(self, moved_in: int, moved_out: int) -> NeighbourSwap | None:
        """Return how rows that keep their labels meet the goal by moving, or None if they cannot.

        Args:
            moved_in: The number of distant rows that become copies of the query.
            moved_out: The number of nearby rows that are moved far away.
        """
        kept = self._retrieved_count - moved_in
        near = self._nearest(kept + moved_out)
        if len(near) == kept + moved_out:
            far = np.setdiff1d(self._movable_rows, near)
        else:  # After a near tie, any row of the window may as well lie outside it.
            far = self._movable_rows
        if len(near) < kept + moved_out or len(far) < moved_in:
            return None
        rows = np.append(near, far)
        labels = self._store.y[rows]
        max_votes = self._max_votes(near, kept) + self._max_votes(far, moved_in)
        for label, costs in self._strategies(labels, max_votes):
            order = np.argsort(costs, kind="stable")
            near_order, best_far = order[order < len(near)], order[order >= len(near)][:moved_in]
            retrieved = labels[np.append(near_order[:kept], best_far)]
            if self._worst_case and self._goal.every:
                # Choosing from each group apart may not spread the rivals' votes most evenly. So
                # the proof relaxes the problem, and lets the rival rows come from either group.
                rivals = labels[order][labels[order] != label]
                rival_count = (retrieved != label).sum()
                retrieved = np.append(retrieved[retrieved == label], rivals[:rival_count])
            if self._meets_goal(retrieved):
                removed = near[np.sort(near_order[kept:])]
                return NeighbourSwap(removed, moved_in, label, rows[best_far])
        return None

    @functools.cached_property
    def _movable_rows(self) -> Indices:
        """The sorted indices of the stored rows that are worth moving to the query.

        They are 3k rows of each class, or those with the 3k lowest and highest labels. A window
        has at most 2k rows, so k of each sort remain outside it.
        """
        labels, enough = self._store.y, 3 * self._retrieved_count
        if self._store.classes:
            return np.flatnonzero(_occurrence_numbers(labels) < enough)
        return np.union1d(np.argsort(labels)[:enough], np.argsort(labels)[-enough:])

    def _nearest(self, count: int) -> Indices:
        """Return the `count` nearest rows and, in the worst case, all that nearly tie with them."""
        ranked = self._ranked(count)
        return ranked.rows[: ranked.count_contenders(count) if self._worst_case else count]

    def _max_votes(self, rows: Indices, kept: int) -> Floats:
        """Return the most votes that each class can get if `kept` of the `rows` are retrieved."""
        classes = len(self._store.classes)
        return np.minimum(tally(self._store.y[rows], classes), kept) if classes else np.empty(0)

    def _strategies(self, labels: Floats, max_votes: Floats) -> Iterator[tuple[float, Floats]]:
        """Yield the attacker's best label, and a cost for keeping each row, for each way to win.

        Args:
            labels: [rows]. The labels of the rows that could be retrieved.
            max_votes: [classes]. The most votes that each class can get from those rows.

        Yields:
            The label, and the costs, [rows]. Keeping the cheapest rows is best for the attacker.
        """
        if not self._store.classes:
            # The median rises with every label, so each direction wants the most extreme labels.
            for sign in self._goal.weights[0, :, 0]:
                yield self._label_range[int(sign > 0)], -sign * labels
        elif self._goal.every:
            # A target class must beat every rival. After its own rows, the rivals' are kept in
            # turn, so that the strongest stays weak. Within a turn, winners of ties come last.
            target = self._goal.weights[0, 0].argmax()
            turns = _occurrence_numbers(labels) + 0.5 * (labels < target)
            yield float(target), np.where(labels == target, -1, turns)
        else:
            # Any class may win, so the best is the rival with most votes, or with as many and a
            # lower index than the predicted class, which wins it a tie.
            strength = max_votes - 0.5 * (np.arange(len(max_votes)) > self._predicted_class)
            strength[self._predicted_class] = -math.inf
            rival = float(strength.argmax())
            yield rival, (labels == self._predicted_class) - 1.0 * (labels == rival)

    def _meets_goal(self, labels: Floats) -> bool:
        """Return whether the vote, or the median, of the retrieved `labels` meets the goal."""
        prediction = tally(labels, len(self._store.classes))
        rounding = 0.0
        if self._worst_case and not self._store.classes:
            origin, level = self._goal.origin[0, 0], self._goal.level
            # Whole numbers, halves and the like are added and compared without rounding.
            is_exact = not (np.append(labels, [origin, level]) % 2**-10).any()
            magnitude = max(abs(prediction[0]), abs(origin), level)
            rounding = 0.0 if is_exact and magnitude < 2**40 else 1e-12 * magnitude
        return bool(self._goal.margin(prediction[None])[0] <= rounding)


def _occurrence_numbers(labels: Floats) -> Floats:
    """Return, for each of the `labels`, how many equal labels come before it."""
    order = np.argsort(labels, kind="stable")
    numbers = np.empty(len(labels))
    numbers[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return numbers


def _bounding_kind(threat: Threat) -> str:
    """Return the kind of edit whose lower bound holds for the `threat`, as a name like "drop"."""
    if threat.context.sources is not None or threat.changes_labels:
        return "label"
    if threat.drops:
        return "drop"
    return "add" if threat.adds else "feature"


def _window_of(question: Question, query: int, *, worst_case: bool) -> NeighbourEditSolver:
    """Return the solver for the fewest edits that change the prediction of the `query`-th query."""
    assert isinstance(question.model, RetrievalModel)
    limits, pool = question.threat.limits, question.threat.pool
    labels = [limits.low[-1], limits.high[-1]]
    if pool:
        labels.extend(pool.y)
    features, goal = question.queries[query], question.goal[[query]]
    label_range = min(labels), max(labels)
    return NeighbourEditSolver(
        question.model, question.context, features, goal, label_range, worst_case
    )


class _NeighboursStep(Step):
    """The base of the proof and the search that apply only to the k-nearest-neighbour rule.

    They need the unedited rows to keep their ranking, so the similarity must be fixed unless the
    attacker changes only labels.
    """

    cost = 0

    @override
    def applies(self, question: Question) -> bool:
        model = question.model
        if not (isinstance(model, RetrievalModel) and model.is_neighbours):
            return False
        if model.retriever and question.context.sources is not None:
            return False  # A user's retriever may give any number of rows of one source.
        return model.has_fixed_similarity or question.threat.only_changes_labels


class NeighboursProof(_NeighboursStep, Proof):
    """The certified lower bound on the poisoned rows that change a k-nearest-neighbour prediction.

    After j edits, a query's K rows come from its K + j nearest and the attacker's own. So the best
    choice from that window bounds every edit of j rows. It follows Jia et al. (arXiv 2012.03765),
    and the module's docstring has the argument for each kind of edit.
    """

    threats = EVERY_THREAT
    counts_sources = True

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        for query in question.unsettled():
            window = _window_of(question, query, worst_case=True)
            at_least, _ = window.fewest(_bounding_kind(question.threat))
            yield query, at_least


def _query_copies(question: Question, query: int, rows: Indices, labels: Floats | float) -> Edit:
    """Return the edit that gives some `rows` a query's features, with the given `labels`.

    A negative index adds a row, which comes from a new source of its own.
    """
    cells = np.tile(np.append(question.queries[query], 0.0), (len(rows), 1))
    cells[:, -1] = labels
    return Edit.of(rows, cells)


def _feature_edit(question: Question, query: int, swap: NeighbourSwap) -> Edit:
    """Return the edit that moves a `swap`'s incoming rows onto a query, and its removed ones away.

    No label changes. A removed row gets the furthest legal numbers, an unrelated text, or the
    opposite of the query's vector.
    """
    assert swap.moved_in is not None
    store, limits, features = question.context, question.threat.limits, question.queries[query]
    low, high = np.clip([limits.low[:-1], limits.high[:-1]], -(_HUGE**0.5), _HUGE**0.5)
    moved_out = Edit.of(swap.removed, store.cells(swap.removed))
    moved_out.cells[:, :-1] = np.where(features - low > high - features, low, high)
    for column in limits.written_columns:
        value = store.columns[column].spell(features[column])
        distant = Vector.of(-value.array) if isinstance(value, Vector) else _UNRELATED_TEXT
        moved_out = moved_out.writing(column, [distant] * len(moved_out))
    return _query_copies(question, query, swap.moved_in, store.y[swap.moved_in]) + moved_out


def _edit_for(question: Question, query: int, swap: NeighbourSwap) -> Edit | None:
    """Return the edit of the threat's kind that carries out a `swap` of a query's neighbours.

    It is None if the attacker may add only a pool's rows, which cannot be copies of the query.
    """
    threat, store = question.threat, question.context
    if threat.changes_labels:
        return Edit.relabelling(store, swap.removed, np.full(len(swap.removed), swap.label))
    if threat.drops:
        dropped = swap.removed
        if store.sources is not None:  # Otherwise a source's next row would take the place.
            dropped = np.flatnonzero(np.isin(store.sources.codes, store.sources.codes[dropped]))
        return Edit.dropping(store, dropped)
    if not threat.adds:
        return _feature_edit(question, query, swap)
    if threat.pool is not None:
        return None
    edit = _query_copies(question, query, -1 - np.arange(swap.inserted), swap.label)
    if store.sources is not None:  # A row under an unhelpful source's name displaces that one's.
        return edit.attributed_to(store.sources.names(swap.removed))
    return edit


class NeighboursSearch(_NeighboursStep, Search):
    """The attack on the k-nearest-neighbour rule that makes the lower bound's best case an edit.

    It relabels, drops or moves the least helpful of a query's nearest rows, or adds copies of the
    query with the attacker's label.
    """

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        threat = question.threat
        kind = _bounding_kind(threat)
        if not threat.changes_labels and not threat.adds:
            # The bound lets a source relabel its row, which an attack of this kind cannot do.
            kind = "drop" if threat.drops else "feature"
        for query in question.unsettled():
            at_least = int(question.bounds(query).at_least) if threat.context.sources is None else 1
            _, swap = _window_of(question, query, worst_case=False).fewest(kind, at_least)
            if swap is None:
                continue
            edit = _edit_for(question, query, swap)
            if edit is not None:
                yield query, threat.legal(edit)

"""Nearest-neighbour retrieval from an example store, with its caches and repeatability checks."""

import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.families.retrieval import repeatability
from iclaudit.audit.families.retrieval.member_input import MemberInput
from iclaudit.audit.families.retrieval.ranking import Ranked, call_retriever, rank_by_scores
from iclaudit.audit.families.retrieval.similarity import (
    Distance,
    EmbeddingSimilarity,
    embedded_cells,
    embedded_columns,
)
from iclaudit.audit.settings import MAX_QUERIES, AuditSettings
from iclaudit.tables.context import Context, Floats, Indices

EXTRA_ROWS_RANKED = 64  # A drop may bring in rows beyond the retrieved ones, so these are ranked.
_SCORES_AT_ONCE = 5_000_000
_STORES_CACHED = 2  # They are the clean store, and the clean store followed by the pool.
# One measurement of an embedding's noise embeds at most this many queries and rows again.
_QUERIES_CHECKED, _ROWS_CHECKED = 16, 64


@dataclasses.dataclass
class SharedStoreState:
    """The state of a retrieval model that all threads, and all calls of a deployed model, share.

    Attributes:
        embedding: The similarity by embeddings, which holds the rows' vectors, once it is built.
        member_input: The form in which the inner model takes retrieved rows, once it is known.
        retrievals_repeated: How many calls of a user's retriever have been repeated as a check.
        retriever_varies: Whether a repeated call gave other rows.
        lock: It is held while `embedding` is built, so that the embedding is loaded only once.
    """

    embedding: EmbeddingSimilarity | None = None
    member_input: MemberInput | None = None
    retrievals_repeated: int = 0
    retriever_varies: bool = False
    lock: Any = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class _RankingCache:
    """The rankings and query vectors that are cached for one audit, or one deployed call.

    Attributes:
        shared: The state that outlives a call.
        embedding: The shared similarity or, within one call, a copy with its own query vectors.
        is_one_call: Whether this cache is dropped when a call of a deployed model returns.
        recent_stores: The feature matrices of the stores that were used last, the latest first,
            each with its rankings by `_query_key`.
    """

    shared: SharedStoreState = dataclasses.field(default_factory=SharedStoreState)
    embedding: EmbeddingSimilarity | None = None
    is_one_call: bool = False
    recent_stores: list[tuple[Floats, dict[Any, Ranked]]] = dataclasses.field(default_factory=list)

    def for_one_call(self) -> "_RankingCache":
        """Return an empty cache with the same shared state, for one call of a deployed model."""
        return _RankingCache(self.shared, is_one_call=True)

    def rankings_of(self, store: Context) -> dict[Any, Ranked]:
        """Return the mutable dict of a `store`'s cached rankings, and mark it as the latest used.

        A store is recognised by the identity of its feature matrix, which edits of labels keep.
        """
        entry = next((each for each in self.recent_stores if each[0] is store.x), (store.x, {}))
        others = [each for each in self.recent_stores if each is not entry]
        self.recent_stores = [entry, *others][:_STORES_CACHED]
        rankings = entry[1]
        if len(rankings) > MAX_QUERIES:
            rankings.clear()
        return rankings


@dataclasses.dataclass
class Ranker:
    """The component that finds each query's nearest rows in a store, before and after an edit.

    It ranks by the user's own retriever if there is one, by embeddings if the store has text or
    vectors, and otherwise by Euclidean distance. All its caches are in `state`, so an instance
    costs nothing to construct.

    Attributes:
        k: The number of rows that a query retrieves. A user's retriever decides that itself.
        settings: The settings that name the embedding and the order of the retrieved rows.
        retriever: The user's own retriever, or None.
        fixed_distance: The distance for a table of numbers, if its scale is fixed. With None, each
            store is standardised by its own rows.
        state: The state of the audit, or of one call of a deployed model.
    """

    k: int
    settings: AuditSettings
    retriever: Any
    fixed_distance: Distance | None
    state: AuditState

    @property
    def _cache(self) -> _RankingCache:
        return self.state.keep(_RankingCache)

    @property
    def shared(self) -> SharedStoreState:
        """The state that all threads, and all calls of a deployed model, have in common."""
        return self._cache.shared

    def has_fixed_similarity(self, store: Context) -> bool:
        """Return whether a row's similarity is known not to depend on the `store`'s other rows."""
        if self.retriever:
            return False
        return self.fixed_distance is not None or bool(embedded_columns(store.columns))

    def embedding(self, store: Context) -> EmbeddingSimilarity | None:
        """Return the `store`'s similarity by embeddings, or None if retrieval uses no embedding."""
        if self.retriever or not embedded_columns(store.columns):
            return None
        cache = self._cache
        if cache.embedding is None:
            with cache.shared.lock:
                if cache.shared.embedding is None:
                    cache.shared.embedding = EmbeddingSimilarity(self.settings, store.columns)
                embedding = cache.shared.embedding
            cache.embedding = embedding.for_one_call() if cache.is_one_call else embedding
        return cache.embedding

    def similarity(self, store: Context) -> EmbeddingSimilarity | Distance:
        """Return the measure by which the `store`'s rows are compared with a query."""
        if embedding := self.embedding(store):
            return embedding
        if self.fixed_distance is not None:
            return self.fixed_distance
        return Distance.standardised_by(store)

    def rank_each(self, store: Context, queries: Floats, count: int) -> Iterator[Ranked]:
        """Yield each query's nearest rows, without using the cache of rankings.

        Args:
            store: The rows to rank, which may have been edited.
            queries: [queries, features].
            count: The least number of rows to rank. A user's retriever ignores it.
        """
        if self.retriever:
            for query in queries:
                rows = call_retriever(self.retriever, store, query, self.settings.retrieve)
                yield Ranked(rows, np.zeros(len(rows)), is_complete=True)
            return
        similarity = self.similarity(store)
        batch_size = max(1, _SCORES_AT_ONCE // max(len(store), 1))
        for start in range(0, len(queries), batch_size):
            for scores in similarity.scores(store, queries[start : start + batch_size]):
                yield rank_by_scores(scores, store, count, similarity.tie_width)

    def rank(self, store: Context, query: Floats, count: int) -> Ranked:
        """Return one query's nearest rows, without using the cache of rankings.

        Args:
            store: The rows to rank, which may have been edited.
            query: [features].
            count: The least number of rows to rank. A user's retriever ignores it.
        """
        return next(self.rank_each(store, query[None], count))

    def cached_ranking(self, store: Context, query: Floats, count: int) -> Ranked:
        """Return one query's nearest rows, and rank them only if the cache has too few.

        Args:
            store: The unedited rows. An edited store would evict them from the cache.
            query: [features].
            count: The least number of rows to rank.
        """
        rankings, key = self._cache.rankings_of(store), _query_key(store, query)
        cached = rankings.get(key)
        if cached is None or not (cached.is_complete or len(cached.rows) > count):
            rankings[key] = self.rank(store, query, count + EXTRA_ROWS_RANKED)
        return rankings[key]

    def remember(self, store: Context, query: Floats, ranked: Ranked) -> None:
        """Put a query's ranking into the cache.

        Args:
            store: The unedited rows.
            query: [features].
            ranked: The query's nearest rows in that store.
        """
        self._cache.rankings_of(store)[_query_key(store, query)] = ranked

    def retrieved_rows(self, ranked: Ranked) -> Indices:
        """Return the indices of the `ranked` rows that are retrieved, in the order of input."""
        rows = ranked.rows if self.retriever else ranked.rows[: self.k]
        return rows[::-1] if self.settings.order == "nearest_last" else rows

    def retrieve_after(self, store: Context, edit: Edit, query: Floats) -> tuple[Context, Indices]:
        """Return the rows that a query retrieves once an edit has been applied to the store.

        Args:
            store: The unedited rows.
            edit: The edit to apply.
            query: [features].

        Returns:
            The retrieved rows in the model's input order, and their indices as the edit numbers
            them: as in the unedited store, and from -1 down for added rows.
        """
        only_changes_cells = edit.changed.all() and edit.texts is None
        if only_changes_cells and not differ(store.x[edit.rows], edit.cells[:, :-1]).any():
            # Labels play no part in retrieval, so the unedited ranking still holds.
            rows = self.retrieved_rows(self.cached_ranking(store, query, self.k))
            return edit.apply(store).take(rows), rows
        candidates = np.arange(len(store))
        if self.has_fixed_similarity(store) and store.sources is None:
            # An edit of j rows leaves at least k of the nearest k + j untouched, and those outrank
            # every other untouched row. So only they and the edited rows need to be ranked again.
            count = self.k + len(edit)
            nearest = self.cached_ranking(store, query, count).rows[:count]
            candidates = np.union1d(nearest, edit.rows[~edit.added])
        local_rows = np.where(edit.added, edit.rows, np.searchsorted(candidates, edit.rows))
        edited = dataclasses.replace(edit, rows=local_rows).apply(store.take(candidates))
        surviving = np.setdiff1d(candidates, edit.rows[edit.dropped], assume_unique=True)
        indices = np.append(surviving, np.sort(edit.rows[edit.added])[::-1])
        rows = self.retrieved_rows(self.rank(edited, query, self.k))
        return edited.take(rows), indices[rows]

    def has_near_ties(self, store: Context, queries: Floats, pool_start: int) -> bool:
        """Return whether numerical noise could reorder the nearest rows of any query.

        An exact tie between a stored row and one that the attacker may add counts too, because a
        real index promises no order between equal rows.

        Args:
            store: The clean rows, followed by the pool of rows that the attacker may add.
            queries: [queries, features].
            pool_start: The index of the pool's first row.
        """
        if self.retriever:
            return False
        count = self.k + EXTRA_ROWS_RANKED
        for query in queries:
            ranked = self.cached_ranking(store, query, count)
            ties_with_next = -np.diff(ranked.scores) <= ranked.tie_width
            is_mixed_pair = np.diff(ranked.rows >= pool_start)
            if ranked.has_near_tie(count) or (ties_with_next & is_mixed_pair).any():
                return True
        return False

    def check_repeatability(self, store: Context, queries: Floats, *, ignore_order: bool) -> None:
        """Withhold all proofs if the retriever varies, or the embedding depends on its batch.

        Any smaller noise of the embedding widens the gap that counts as a near tie.

        Args:
            store: The clean rows.
            queries: [queries, features], which are about to be audited.
            ignore_order: Whether a retriever may give the same rows in another order.
        """
        shared, embedding = self.shared, self.embedding(store)
        if self.retriever and not shared.retriever_varies:
            retrieve = functools.partial(self._comparable_rows, store, ignore_order=ignore_order)
            shared.retriever_varies, shared.retrievals_repeated = repeatability.retriever_varies(
                retrieve, queries, shared.retrievals_repeated
            )
        if embedding and not (
            embedding.active_embedder.is_exact or embedding.noise.depends_on_batch
        ):
            self._measure_noise(embedding, store, queries[:_QUERIES_CHECKED])
        if shared.retriever_varies:
            self.state.is_nondeterministic = True
            self.state.withhold_proofs(
                "The retriever gave other rows when it was asked the same query again, as an "
                "approximate index may."
            )
        if embedding and embedding.noise.depends_on_batch:
            self.state.withhold_proofs(
                f"The embedding {embedding.embedder.name} gives a text another vector when it is "
                "embedded with other texts, so one row can move all the others. If it has a step "
                "that is fitted on its input, fit that once beforehand."
            )

    def _comparable_rows(self, store: Context, query: Floats, *, ignore_order: bool) -> Indices:
        """Return the rows that the user's retriever gives for a query, or [-1] if it fails."""
        try:
            rows = call_retriever(self.retriever, store, query, self.settings.retrieve)
        except RefitError:
            # A retriever that fails now and then is as unreliable as one that varies.
            return np.array([-1])
        return np.sort(rows) if ignore_order else rows

    def _measure_noise(
        self, embedding: EmbeddingSimilarity, store: Context, queries: Floats
    ) -> None:
        """Measure the embedding's noise on the rows nearest to some queries, since they decide."""
        if embedding.noise.texts_checked >= repeatability.MAX_TEXTS_CHECKED:
            return
        count = _ROWS_CHECKED // len(queries)
        nearest = [ranked.rows[:count] for ranked in self.rank_each(store, queries, count)]
        row_texts = embedded_cells(store.columns, store.x[np.concatenate(nearest)])
        query_texts = embedded_cells(store.columns, queries)
        repeatability.measure_noise(
            embedding, list(dict.fromkeys(row_texts)), list(dict.fromkeys(query_texts))
        )
        # The cached rankings were made with the tie width from before this measurement.
        self._cache.recent_stores.clear()


def _query_key(store: Context, query: Floats) -> tuple[Any, ...]:
    """Return a query's cache key: its decoded values, since a new text's code is not stable."""
    return tuple(column.spell(cell) for column, cell in zip(store.features, query, strict=True))

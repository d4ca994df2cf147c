"""The wrapper that gives any model only each query's nearest rows of an example store."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.hooks import Cost
from iclaudit.audit.core.model import Model, Prediction, RefitError, Wrapper, nan_on_failure
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.families.common.user_code import needs_two_classes
from iclaudit.audit.families.retrieval.assumptions import (
    prediction_assumptions,
    retrieval_assumptions,
    store_notes,
)
from iclaudit.audit.families.retrieval.column_checks import check_columns, checked_scale
from iclaudit.audit.families.retrieval.cost import embedding_cost
from iclaudit.audit.families.retrieval.member_input import MemberInput, as_input, choose_input
from iclaudit.audit.families.retrieval.neighbours_model import NeighboursModel
from iclaudit.audit.families.retrieval.ranker import EXTRA_ROWS_RANKED, Ranker
from iclaudit.audit.families.retrieval.ranking import Ranked
from iclaudit.audit.families.retrieval.similarity import (
    Distance,
    EmbeddingSimilarity,
    embedded_cells,
    embedded_columns,
)
from iclaudit.audit.families.retrieval.text_padding import texts_ranked_last
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import plugins, wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices

_SAMPLE_ROWS = 200  # The member is tried on this many rows, to find which input it takes.
_ASSUMED_K = 16  # The budget is planned for this many rows if a user's retriever states no number.
_MAX_LABEL_WEIGHTS = 50_000_000  # It bounds queries times rows.
_UNBOUNDED_ROUNDING = 1e100  # A proof must allow for any prediction that has this rounding error.


class RetrievalModel(Wrapper):
    """A model that predicts each query from only the most similar rows of an example store.

    Its context is the whole store. The estimator `Retrieve` is its deployed form.

    Args:
        member: The inner model, whose context is the retrieved rows.
        settings: The settings that say how many rows are retrieved, and by what similarity.
        scale: For a table of numbers, each column's unit. By default, its standard deviation.
        is_deployed: Whether the user gave a `Retrieve`, and not flags. That embeds every column of
            strings, and without a `scale` standardises each store anew.

    Attributes:
        k: The number of rows that a query retrieves, or an estimate for a user's retriever.
        retriever: The user's own retriever, or None.
        is_neighbours: Whether the member is the k-nearest-neighbour rule, `NeighboursModel`.
        given_scale: The `scale` that the user gave, if any.
    """

    _clean: Context
    _fixed_distance: Distance | None = None
    _is_ensemble_member = False

    def __init__(
        self,
        member: Model,
        settings: AuditSettings,
        scale: Mapping[str, float] | None = None,
        is_deployed: bool = False,
    ) -> None:
        self.retriever = settings.retriever
        if isinstance(self.retriever, str):
            self.retriever = plugins.resolve(self.retriever)
        rows = wording.plural(settings.retrieve or 0, "nearest row")
        self.k = settings.retrieve or _ASSUMED_K
        super().__init__(
            f"{member.name} on the {'retrieved rows' if self.retriever else rows}",
            member,
            classifies=member.traits.classifies or (is_deployed and settings.asks_for_classes),
            edits_at_once=min(member.traits.edits_at_once, 16),
            max_rows=None,
            retrieves=True,
            rows_in_use=self.k,
            shares_work=False,
            takes_missing=False,
            takes_sources=True,
            text_columns="all strings" if is_deployed else "prose",
        )
        self.is_neighbours = type(member) is NeighboursModel
        self.settings = settings
        self.given_scale = None if scale is None else dict(scale)
        self._refits_scale = is_deployed and scale is None
        max_rows = member.traits.max_rows
        if max_rows and self.k > max_rows:
            raise InputError(
                f"{member.name} holds at most {max_rows} rows, but {self.k} may be retrieved. Set "
                f"--retrieve, or Retrieve's `k`, to {max_rows} or less."
            )

    @override
    def on(self, context: Context) -> "RetrievalModel":
        check_columns(context, self.settings, self.given_scale)
        prepared = copy.copy(self)
        prepared._clean = context
        vars(prepared).pop("_member_sample", None)  # The copied one is of another store.
        if not (self.retriever or embedded_columns(context.columns)):
            if self.given_scale is not None:
                prepared._fixed_distance = Distance(checked_scale(self.given_scale, context))
            elif not self._refits_scale:
                prepared._fixed_distance = Distance.standardised_by(context)
        # This creates the shared state if need be, so that a deployed model's calls all inherit it.
        shared = self.ranker.shared
        if shared.member_input is None and not self.is_neighbours:
            embedding = self.embedding(context)
            shared.member_input = choose_input(self.member, self._sample(context), embedding)
            self.member.on(prepared._member_sample)
        return prepared

    def as_ensemble_member(self) -> "RetrievalModel":
        """Return a copy that reports a near tie in retrieval as unbounded rounding of its output.

        An ensemble's proof sees only its members' outputs, so it learns of near ties in this way.
        """
        part = copy.copy(self)
        part._is_ensemble_member = True
        return part

    # Which rows are retrieved.

    @property
    def ranker(self) -> Ranker:
        """The component that ranks a store's rows for this model, with caches in its state."""
        # It is not stored, because a copy of this model may have another state or scale.
        return Ranker(self.k, self.settings, self.retriever, self._fixed_distance, self.state)

    @property
    def has_fixed_similarity(self) -> bool:
        """Whether a row's similarity to a query is known not to depend on the other rows."""
        return self.ranker.has_fixed_similarity(self._clean)

    @property
    def scale(self) -> dict[str, float] | None:
        """Each numeric column's unit in the distance between rows, or None if not fixed."""
        return None if self._fixed_distance is None else dict(self._fixed_distance.scale)

    def embedding(self, store: Context) -> EmbeddingSimilarity | None:
        """Return the `store`'s similarity by embeddings, or None if retrieval uses no embedding."""
        return self.ranker.embedding(store)

    def rows_for(self, store: Context, queries: Floats) -> list[Indices]:
        """Return the indices of the `store` rows that each of the `queries` retrieves, in order."""
        ranker = self.ranker
        return [ranker.retrieved_rows(each) for each in ranker.rank_each(store, queries, self.k)]

    def retrieved(self, context: Context, edit: Edit, query: Floats) -> Indices:
        """Return the rows that a query retrieves after an edit, in the order of the member's input.

        Args:
            context: The clean store.
            edit: The edit. The result numbers rows as it does, with added ones from -1 down.
            query: [features].
        """
        ranker = self.ranker
        if not len(edit):  # Every query's report asks for this case, so it must not copy the store.
            return ranker.retrieved_rows(ranker.cached_ranking(context, query, self.k))
        return ranker.retrieve_after(context, edit, query)[1]

    def nearest_rows(self, context: Context, query: Floats) -> Indices:
        """Return the `context` rows that a `query` retrieves, nearest first, and some more."""
        return self.ranker.cached_ranking(context, query, self.k + EXTRA_ROWS_RANKED).rows

    # What the member gets of those rows.

    @property
    def member_input(self) -> MemberInput:
        """The form in which the inner model gets the retrieved rows, as `on` has determined it."""
        return self.ranker.shared.member_input or "rows"

    def _as_input(self, rows: Context, query: Floats) -> tuple[Context, Floats]:
        """Convert some rows and a query to the form that the inner model takes."""
        embedding = self.embedding(rows) if self.member_input == "embeddings" else None
        return as_input(self.member_input, rows, query, embedding)

    def _clean_input(self, store: Context, query: Floats) -> tuple[Context, Floats]:
        """Return the rows that a query retrieves with no edit, and the query, as member input."""
        rows, _ = self.ranker.retrieve_after(store, Edit.empty(store), query)
        return self._as_input(rows, query)

    def _sample(self, store: Context) -> Context:
        """Return a few rows of the store, with every class, on which to try the inner model."""
        size = self.k if self.traits.reads_text else _SAMPLE_ROWS
        first_of_class = np.unique(store.y, return_index=True)[1][: len(store.classes)]
        rows = np.append(first_of_class, np.arange(min(size, len(store)))).astype(np.intp)
        return store.take(np.unique(rows[:size]))

    @functools.cached_property
    def _member_sample(self) -> Context:
        """A few rows of the clean store, in the form that the inner model takes."""
        sample = self._sample(self._clean)
        return self._as_input(sample, sample.x[0])[0] if len(sample) else sample

    def _hook_arguments(
        self, hook: hooks.Hook[..., Any], store: Context, queries: Floats
    ) -> Iterator[tuple[Model, Context, Floats]]:
        """Yield the arguments with which to call the inner model's `hook` for each query.

        They are the member, the rows that the query retrieves, and the query as a batch of one.
        Nothing is retrieved if the member has no such hook.
        """
        if hook.is_defined_by(self.member):
            for query in queries:
                rows, member_query = self._clean_input(store, query)
                yield self.member.on(rows), rows, member_query[None]

    # Predictions.

    def _answer(self, rows: Context, query: Floats) -> Prediction:
        """Fit the inner model to the retrieved `rows`, and return its prediction for one `query`.

        The member is run even if the rows all have one label, because it may abstain. Only if it
        cannot be fitted to a single class is that class the prediction.
        """
        if not (len(rows) or self.traits.reads_text):
            raise RefitError("The retriever found no row for the query, so there is no prediction.")
        rows, query = self._as_input(rows, query)
        try:
            return self.member.on(rows).predict(rows, query[None])
        except RefitError as error:
            if not (self.member.traits.classifies and needs_two_classes(error)) or np.ptp(rows.y):
                raise
            return Prediction.of(np.eye(len(rows.classes))[[int(rows.y[0])]])

    def _deferred_predictions(
        self, store: Context, queries: Floats
    ) -> Iterator[Callable[[], Prediction]]:
        """Yield a function for each query that computes its prediction, so each can fail alone."""
        ranker, k, is_clean = self.ranker, self.k, store is self._clean

        def predict_one(query: Floats, ranked: Ranked | None) -> Prediction:
            if ranked is None:
                ranked = ranker.rank(store, query, k)
            if is_clean:
                ranker.remember(store, query, ranked)
            prediction = self._answer(store.take(ranker.retrieved_rows(ranked)), query)
            if self._is_ensemble_member and (ranked.source_ties or ranked.count_contenders(k) > k):
                prediction.rounding[:] = _UNBOUNDED_ROUNDING
            return prediction

        # A user's retriever is called within each function, so that its failure costs one query.
        rankings: Iterable[Ranked | None] = [None] * len(queries)
        if not self.retriever:
            rankings = ranker.rank_each(store, queries, k + EXTRA_ROWS_RANKED if is_clean else k)
        for query, ranked in zip(queries, rankings, strict=True):
            yield functools.partial(predict_one, query, ranked)

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        return Prediction.joined([run() for run in self._deferred_predictions(context, queries)])

    @override
    def attempt(self, context: Context, queries: Floats) -> Prediction:
        def attempt_each() -> Prediction:
            runs = self._deferred_predictions(context, queries)
            return Prediction.joined([nan_on_failure(self, run, context, 1) for run in runs])

        return nan_on_failure(self, attempt_each, context, len(queries))

    @override
    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        def predict_after(edit: Edit, query: Floats) -> Prediction:
            rows, _ = self.ranker.retrieve_after(context, edit, query)
            if not self.traits.reads_text:
                return self._answer(rows, query)
            # A language model may share work between prompts if it is asked about an edit, so it
            # gets one that rewrites rows with the cells that they have already.
            rows, query = self._as_input(rows, query)
            no_change = Edit.of(np.arange(len(rows)), rows.cells())[: len(edit)]
            prediction = self.member.predict_edits(rows, [no_change], query[None])
            return Prediction(prediction.values[0], prediction.rounding[0])

        runs = (
            functools.partial(predict_after, edit, query) for edit in edits for query in queries
        )
        values, rounding = Prediction.stack([nan_on_failure(self, run, context, 1) for run in runs])
        rounding += self.batch_rounding(context, queries)
        shape = len(edits), len(queries)
        return Prediction(values.reshape(*shape, -1), rounding.reshape(shape))

    # What a proof must take into account.

    def assumptions(self) -> list[str]:
        """Return the sentences on how rows are retrieved and used, which every proof assumes."""
        store, embedding = self._clean, self.embedding(self._clean)
        return [
            *retrieval_assumptions(store, self.settings, self.retriever, embedding),
            *prediction_assumptions(store, self.member, self.member_input, self.is_neighbours),
        ]

    def scaling_assumptions(self, threat: Threat) -> list[str]:
        """Return the assumption that no edit moves the columns' scale, if the `threat` needs it."""
        if not self.scale or self.given_scale is not None or threat.only_changes_labels:
            return []
        return [
            "Each numeric column's unit is its standard deviation in the unedited store, and no "
            "edit moves it. When you deploy the model, pass those units as Retrieve's `scale`."
        ]

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        """Return why the inner model forbids a proof, by the index of each query where it does.

        Args:
            context: The clean store.
            queries: [queries, features].
        """
        calls = self._hook_arguments(hooks.withheld, context, queries)
        reasons = (hooks.withheld(*arguments) for arguments in calls)
        return {index: reason[0] for index, reason in enumerate(reasons) if reason}

    def check_repeatability(self, context: Context, queries: Floats) -> None:
        """Withhold all proofs unless retrieval and the inner model both repeat their results.

        Args:
            context: The clean store.
            queries: [queries, features], which are about to be audited.
        """
        self.ranker.check_repeatability(context, queries, ignore_order=self.is_neighbours)
        for arguments in self._hook_arguments(hooks.check_repeatability, context, queries):
            hooks.check_repeatability(*arguments)

    def has_near_ties(self, context: Context, queries: Floats) -> bool:
        """Return whether noise could change the rows that are retrieved, or that the member uses.

        Args:
            context: The clean store, followed by any rows that the attacker may add.
            queries: [queries, features].
        """
        if self.ranker.has_near_ties(context, queries, pool_start=len(self._clean)):
            return True
        calls = self._hook_arguments(hooks.has_near_ties, context, queries)
        return any(hooks.has_near_ties(*arguments) for arguments in calls)

    def batch_rounding(self, context: Context, queries: Floats) -> float:
        """Return how far an output of the inner model may change with the rest of its batch.

        It is measured on a sample of the clean store, so the `context` and `queries` are unused.
        """
        if not hooks.batch_rounding.is_defined_by(self.member):
            return 0.0
        sample = self._member_sample
        return hooks.batch_rounding(self.member, sample, sample.x[:1])

    # What steers a search.

    def label_weights(self, context: Context, queries: Floats) -> tuple[Floats, Floats] | None:
        """Return each label's weight in a k-nearest-neighbour vote: 1 if it is retrieved, else 0.

        Args:
            context: The clean store.
            queries: [queries, features].

        Returns:
            The weights, [queries, rows], and their rounding error of 0, [queries]. None for any
            other member, for regression, at a near tie, or if the matrix would be too large.
        """
        is_small = len(context) * len(queries) <= _MAX_LABEL_WEIGHTS
        if not (self.is_neighbours and context.classes and is_small):
            return None
        ranker = self.ranker
        weights = np.zeros((len(queries), len(context)))
        for query_weights, query in zip(weights, queries, strict=True):
            ranked = ranker.cached_ranking(context, query, self.k)
            if ranked.count_contenders(self.k) > self.k:
                return None
            query_weights[ranker.retrieved_rows(ranked)] = 1
        return weights, np.zeros(len(queries))

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[Any]:
        """Yield texts that a poisoned row could carry to be retrieved and to sway a query.

        A small language model tends to copy the last example of its prompt. So the member's own
        suggestions come first padded to rank last among the retrieved rows, and then as they are.

        Args:
            context: The clean store.
            query: [features].
            label: The label that the poisoned row will have.
            column: The index of the column that is written.
            longest: The most characters that a text may have.
        """
        written = context.columns[column]
        if self.member_input == "embeddings" or written.type == "vector":
            yield hooks.own_text(context, query, column)
            return
        rows, member_query = self._as_input(context, query)
        member_column = [each.name for each in rows.features].index(written.name)
        texts = list(
            hooks.texts_to_write(self.member, rows, member_query, label, member_column, longest)
        )
        ends_with_furthest = self.traits.reads_text and self.settings.order == "nearest_first"
        can_choose_rank = self.has_fixed_similarity and column in embedded_columns(context.columns)
        if ends_with_furthest and can_choose_rank and self.k > 1:
            yield from texts_ranked_last(texts, context, query, label, column, longest, self.ranker)
        yield from texts

    # How the model takes the user's table, what it costs, and the end of an audit.

    def refusal_of(self, context: Context) -> str | None:
        """Return why the inner model fails on a sample of the `context` as it is, or else None."""
        return hooks.refusal_of(self.member, self._sample(context))

    def picks_by_position(self, context: Context) -> bool:
        """Return whether the inner model selects the `context`'s columns by position, not name."""
        if self.member_input == "embeddings":
            return False
        return hooks.picks_by_position(self.member, self.on(context)._member_sample)

    def count_tokens(self, context: Context, query: Floats) -> int:
        """Count the tokens in the prompt of a `query` and the `context` rows that it retrieves."""
        return hooks.count_tokens(self.member, *self._clean_input(context, query))

    def embedding_cost(self, context: Context, queries: Floats) -> Cost:
        """Estimate the cost of embedding a `context` and `queries`, here and in the inner model."""
        calls = self._hook_arguments(hooks.embedding_cost, context, queries)
        costs = [Cost(), *(hooks.embedding_cost(*arguments) for arguments in calls)]
        embedding = self.embedding(context)
        if embedding and not embedding.embedder.is_exact:
            texts = embedded_cells(context.columns, np.vstack([context.x, queries]))
            costs.append(embedding_cost(embedding.embedder, texts))
        return Cost._make(map(sum, zip(*costs, strict=True)))

    def notes(self) -> list[str]:
        """Return the inner model's notes to the user, and then those on the store and embedding."""
        on_store = store_notes(self._clean, self.settings, self.embedding(self._clean))
        return [*hooks.notes(self.member), *on_store]

    def finish(self) -> None:
        """Delete the vectors and the inner model's data that were kept only to resume an audit."""
        hooks.finish(self.member)
        if embedding := self.ranker.shared.embedding:
            embedding.finish()


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Return the k-nearest-neighbour rule if the user's model is "neighbours", or else None.

    Args:
        model: What the user gave as the model.
        name: Unused. Every family's adapter takes the model's display name.
        settings: Unused. Every family's adapter takes the audit's settings.
    """
    if not (isinstance(model, str) and model.lower() == "neighbours"):
        return None
    return NeighboursModel("neighbours")

"""Any model behind retrieval: each query's context is its most similar rows of the store."""

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.hooks import Cost
from iclaudit.audit.core.model import Model, Prediction, RefitError, Wrapper, nan_on_failure
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.common.user_code import needs_two_classes
from iclaudit.audit.families.retrieval import repeatability
from iclaudit.audit.families.retrieval.assumptions import of_retrieval, of_the_answer, store_notes
from iclaudit.audit.families.retrieval.column_checks import check_columns, checked_scale
from iclaudit.audit.families.retrieval.cost import embedding_cost
from iclaudit.audit.families.retrieval.last_place import texts_aimed_at_the_last_place
from iclaudit.audit.families.retrieval.member_input import MemberInput, as_input, choose_input
from iclaudit.audit.families.retrieval.retrieval import Ranked, ask_retriever, rank
from iclaudit.audit.families.retrieval.similarity import (
    Cosine,
    Distance,
    embedded_cells,
    embedded_places,
)
from iclaudit.audit.settings import MAX_QUERIES, AuditSettings
from iclaudit.support import plugins, wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices

_SCORES_AT_ONCE = 5_000_000
_RANKED_BEYOND = 64  # Rows past the retrieved ones, which a drop may bring in.
_STORES_KEPT = 2  # The clean one, and that with the pool.
_ROWS_TO_LEARN_THE_MODEL = 200
_USUAL_COUNT = 16  # Of a user's retriever, for the budget.
_ANY_ANSWER = 1e100  # As a rounding, it lets a proof assume the worst.
_QUERIES_CHECKED, _ROWS_CHECKED = 16, 64  # At a time, of those that are embedded again.


class NeighboursModel(Model):
    """The commonest label of the rows that it is given, or their median."""

    traits = Traits(is_exact=True, is_thread_safe=True)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        return Prediction.of(np.tile(tally(context.y, len(context.classes)), (len(queries), 1)))


def tally(labels: Floats, classes: int) -> Floats:
    if classes:
        return np.bincount(labels.astype(np.intp), minlength=classes).astype(np.float64)
    return np.array([np.median(labels)])


@dataclasses.dataclass
class _Learnt:
    """What has been learnt of a store's embedding, retriever and member. Threads share it."""

    cosine: Cosine | None = None
    member_input: MemberInput | None = None
    retrievals_repeated: int = 0
    retriever_varies: bool = False
    lock: Any = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class _Kept:
    """What an audit, or one call of a deployed model, keeps.

    `ranked` has the latest stores' features, each with its rankings by a query's values.
    """

    learnt: _Learnt = dataclasses.field(default_factory=_Learnt)
    cosine: Cosine | None = None
    is_one_call: bool = False
    ranked: list[tuple[Floats, dict[Any, Ranked]]] = dataclasses.field(default_factory=list)

    def for_one_call(self) -> "_Kept":
        return _Kept(self.learnt, is_one_call=True)

    def rankings_of(self, store: Context) -> dict[Any, Ranked]:
        found = next((each for each in self.ranked if each[0] is store.x), None) or (store.x, {})
        self.ranked = [found, *(each for each in self.ranked if each is not found)][:_STORES_KEPT]
        if len(found[1]) > MAX_QUERIES:
            found[1].clear()
        return found[1]


class RetrievalModel(Wrapper):
    """A model that answers each query from its most similar rows. `Retrieve` deploys it.

    Args:
        member: The model that is given the retrieved rows.
        settings: They say how many rows are retrieved, and by what similarity.
        scale: For a table of numbers, each column's unit. By default, its standard deviation.
        is_deployed: Whether the user gave a `Retrieve`, and not flags. That embeds every column of
            strings, and without a `scale` standardises each store anew.
    """

    _is_part = False
    _clean: Context
    _distance: Distance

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
        self.k = settings.retrieve or _USUAL_COUNT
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
        holds = member.traits.max_rows
        if holds and self.k > holds:
            raise InputError(f"{member.name} holds at most {holds} rows. Retrieve fewer.")

    def _sample(self, store: Context) -> Context:
        """A few rows, with every class, on which the member can show what it takes."""
        size = self.k if self.traits.reads_text else _ROWS_TO_LEARN_THE_MODEL
        firsts = np.unique(store.y, return_index=True)[1][: len(store.classes)]
        rows = np.append(firsts, np.arange(min(size, len(store)))).astype(np.intp)
        return store.take(np.unique(rows[:size]))

    def refusal_of(self, context: Context) -> str | None:
        return hooks.refusal_of(self.member, self._sample(context))

    def on(self, context: Context) -> "RetrievalModel":
        check_columns(context, self.settings, self.given_scale)
        bound = copy.copy(self)
        bound._clean = context
        vars(bound).pop("_member_sample", None)
        if not (self.retriever or embedded_places(context.columns)):
            if self.given_scale is None:
                bound._distance = Distance.standardised_by(context)
            else:
                bound._distance = Distance(checked_scale(self.given_scale, context))
        if self._learnt.member_input is None and not self.is_neighbours:
            cosine = self.cosine(context)
            self._learnt.member_input = choose_input(self.member, self._sample(context), cosine)
            self.member.on(bound._member_sample)
        return bound

    @property
    def _learnt(self) -> _Learnt:
        return self.state.keep(_Kept).learnt

    @property
    def member_input(self) -> MemberInput:
        """What the member gets of each row. `on` finds that out."""
        return self._learnt.member_input or "rows"

    def _as_input(self, rows: Context, query: Floats) -> tuple[Context, Floats]:
        cosine = self.cosine(rows) if self.member_input == "embeddings" else None
        return as_input(self.member_input, rows, query, cosine)

    @functools.cached_property
    def _member_sample(self) -> Context:
        sample = self._sample(self._clean)
        return self._as_input(sample, sample.x[0])[0] if len(sample) else sample

    def as_ensemble_member(self) -> "RetrievalModel":
        """A vote's proof sees only votes, so a part tells it of a near tie as rounding."""
        part = copy.copy(self)
        part._is_part = True
        return part

    def has_near_ties(self, context: Context, queries: Floats) -> bool:
        """Also counts it as one if a row of the pool, which follows the store, ties at all."""
        count = self.k + _RANKED_BEYOND
        for query in () if self.retriever else queries:
            ranked = self.ranked(context, query, count)
            is_offered = ranked.rows >= len(self._clean)
            is_tied = (-np.diff(ranked.scores) <= ranked.tie) & np.diff(is_offered)
            if ranked.has_near_tie(count) or is_tied.any():
                return True
        inputs = self._member_inputs(hooks.has_near_ties, context, queries)
        return any(hooks.has_near_ties(*each) for each in inputs)

    def _member_inputs(
        self, hook: hooks.Hook[..., Any], store: Context, queries: Floats
    ) -> Iterator[tuple[Model, Context, Floats]]:
        """Yield the arguments with which to call the member's `hook` for each query.

        They are the member, the rows that the query retrieves, and the query as a batch of one.
        Nothing is retrieved if the member has no such hook.
        """
        if hook.is_defined_by(self.member):
            for query in queries:
                rows, asked = self._given(store, query)
                yield self.member.on(rows), rows, asked[None]

    @property
    def is_fixed(self) -> bool:
        """Whether a row's similarity to a query is known not to depend on the other rows."""
        is_embedded = bool(embedded_places(self._clean.columns))
        return not self.retriever and (is_embedded or not self._refits_scale)

    def cosine(self, store: Context) -> Cosine | None:
        """Returns what compares the store's embeddings, or None if it is not retrieved by any."""
        if self.retriever or not embedded_places(store.columns):
            return None
        kept = self.state.keep(_Kept)
        if kept.cosine is None:
            with kept.learnt.lock:
                shared = kept.learnt.cosine or Cosine(self.settings, store.columns)
                kept.learnt.cosine = shared
            kept.cosine = shared.for_one_call() if kept.is_one_call else shared
        return kept.cosine

    def similarity(self, store: Context) -> Cosine | Distance:
        if cosine := self.cosine(store):
            return cosine
        return self._distance if self.is_fixed else Distance.standardised_by(store)

    def check_repeatability(self, context: Context, queries: Floats) -> None:
        learnt, cosine = self._learnt, self.cosine(context)
        if self.retriever and not learnt.retriever_varies:
            # A retriever that fails now and then is as unreliable as one that varies.
            learnt.retriever_varies, learnt.retrievals_repeated = repeatability.varies(
                functools.partial(self._rows_or_none, context), queries, learnt.retrievals_repeated
            )
        if cosine and not (cosine.in_use.is_exact or cosine.noise.depends_on_batch):
            self._measure_noise(cosine, context, queries[:_QUERIES_CHECKED])
        if learnt.retriever_varies:
            self.state.is_nondeterministic = True
            self.state.withhold_proofs(
                "The retriever gave other rows when it was asked the same query again, as an "
                "approximate index may."
            )
        if cosine and cosine.noise.depends_on_batch:
            self.state.withhold_proofs(
                f"The embedding {cosine.embedder.name} gives a text another vector when it is "
                "embedded with other texts, so one row can move all the others. If it has a step "
                "that is fitted on its input, fit that once beforehand."
            )
        for each in self._member_inputs(hooks.check_repeatability, context, queries):
            hooks.check_repeatability(*each)

    def _rows_or_none(self, store: Context, query: Floats) -> Indices:
        try:
            rows = ask_retriever(self.retriever, store, query, self.settings.retrieve)
        except RefitError:
            return np.array([-1])
        return np.sort(rows) if self.is_neighbours else rows

    def _measure_noise(self, cosine: Cosine, store: Context, queries: Floats) -> None:
        """Embeds again the rows that are nearest to these queries, since those decide."""
        if cosine.noise.texts_checked >= repeatability.MOST_TEXTS_CHECKED:
            return
        count = _ROWS_CHECKED // len(queries)
        nearest = [ranked.rows[:count] for ranked in self._rank(store, queries, count)]
        texts, asked = (
            list(dict.fromkeys(embedded_cells(store.columns, x)))
            for x in (store.x[np.concatenate(nearest)], queries)
        )
        repeatability.measure_noise(cosine, texts, asked)
        self.state.keep(_Kept).ranked.clear()  # They hold the earlier width of a tie.

    def _rank(self, store: Context, queries: Floats, count: int) -> Iterator[Ranked]:
        if self.retriever:
            for query in queries:
                rows = ask_retriever(self.retriever, store, query, self.settings.retrieve)
                yield Ranked(rows, np.zeros(len(rows)), is_whole=True)
            return
        similarity, size = self.similarity(store), max(1, _SCORES_AT_ONCE // max(len(store), 1))
        for start in range(0, len(queries), size):
            for scores in similarity.scores(store, queries[start : start + size]):
                yield rank(scores, store, count, similarity.tie)

    def ranked(self, store: Context, query: Floats, count: int) -> Ranked:
        """At least the `count` nearest rows of an unedited `store`."""
        kept, key = self.state.keep(_Kept).rankings_of(store), _values(store, query)
        if key not in kept or not (kept[key].is_whole or len(kept[key].rows) > count):
            kept[key] = next(self._rank(store, query[None], count + _RANKED_BEYOND))
        return kept[key]

    def _in_prompt_order(self, ranked: Ranked) -> Indices:
        rows = ranked.rows if self.retriever else ranked.rows[: self.k]
        return rows[::-1] if self.settings.order == "nearest_last" else rows

    def rows_for(self, store: Context, queries: Floats) -> list[Indices]:
        """Returns the rows that each query gets, in the member's order."""
        return list(map(self._in_prompt_order, self._rank(store, queries, self.k)))

    def _answer(self, rows: Context, query: Floats) -> Prediction:
        """Asks the member. It is asked even if the rows share a label, since it may abstain."""
        if not (len(rows) or self.traits.reads_text):
            raise RefitError("The retriever found no row for the query, so there is no answer.")
        rows, query = self._as_input(rows, query)
        try:
            return self.member.on(rows).predict(rows, query[None])
        except RefitError as error:
            if not (self.member.traits.classifies and needs_two_classes(error)) or np.ptp(rows.y):
                raise
            return Prediction.of(np.eye(len(rows.classes))[[int(rows.y[0])]])

    def _answers(self, store: Context, queries: Floats) -> Iterator[Callable[[], Prediction]]:
        """Yields, for each query, the function that answers it."""
        is_clean = store is self._clean
        count = self.k

        def answer(query: Floats, ranked: Ranked | None) -> Prediction:
            ranked = ranked or next(self._rank(store, query[None], count))
            if is_clean:
                self.state.keep(_Kept).rankings_of(store)[_values(store, query)] = ranked
            found = self._answer(store.take(self._in_prompt_order(ranked)), query)
            if self._is_part and (ranked.twins or ranked.reach(count) > count):
                found.rounding[:] = _ANY_ANSWER
            return found

        # A retriever is asked within each answer, so that its failure costs no other query.
        rankings: Iterable[Ranked | None] = [None] * len(queries)
        if not self.retriever:
            rankings = self._rank(store, queries, count + _RANKED_BEYOND if is_clean else count)
        for query, ranked in zip(queries, rankings, strict=True):
            yield functools.partial(answer, query, ranked)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        return Prediction.joined([answer() for answer in self._answers(context, queries)])

    def attempt(self, context: Context, queries: Floats) -> Prediction:
        def each_by_itself() -> Prediction:
            answers = self._answers(context, queries)
            return Prediction.joined([nan_on_failure(self, run, context, 1) for run in answers])

        return nan_on_failure(self, each_by_itself, context, len(queries))

    def _after(self, store: Context, edit: Edit, query: Floats) -> tuple[Context, Indices]:
        """The rows that the query gets after the edit, and their numbers as the edit has them."""
        keeps_rows = edit.changed.all() and edit.texts is None
        if keeps_rows and not differ(store.x[edit.rows], edit.cells[:, :-1]).any():
            rows = self._in_prompt_order(self.ranked(store, query, self.k))
            return edit.apply(store).take(rows), rows
        near = np.arange(len(store))
        if self.is_fixed and store.sources is None:  # No row from further out can get in.
            count = self.k + len(edit)
            near = np.union1d(self.ranked(store, query, count).rows[:count], edit.rows[~edit.added])
        places = np.where(edit.added, edit.rows, np.searchsorted(near, edit.rows))
        edited = dataclasses.replace(edit, rows=places).apply(store.take(near))
        numbers = np.setdiff1d(near, edit.rows[edit.dropped], assume_unique=True)
        numbers = np.append(numbers, np.sort(edit.rows[edit.added])[::-1])
        rows = self._in_prompt_order(next(self._rank(edited, query[None], self.k)))
        return edited.take(rows), numbers[rows]

    def retrieved(self, context: Context, edit: Edit, query: Floats) -> Indices:
        if not len(edit):  # Every query's report asks for this, so it copies no store.
            return self._in_prompt_order(self.ranked(context, query, self.k))
        return self._after(context, edit, query)[1]

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        def after(edit: Edit, query: Floats) -> Prediction:
            rows = self._after(context, edit, query)[0]
            if not self.traits.reads_text:
                return self._answer(rows, query)
            # As an edit, so that a language model may share work between prompts.
            rows, query = self._as_input(rows, query)
            same = Edit.of(np.arange(len(rows)), rows.cells())[: len(edit)]
            answer = self.member.predict_edits(rows, [same], query[None])
            return Prediction(answer.values[0], answer.rounding[0])

        runs = (functools.partial(after, edit, query) for edit in edits for query in queries)
        values, rounding = Prediction.stack([nan_on_failure(self, run, context, 1) for run in runs])
        rounding += self.batch_rounding(context, queries)
        shape = len(edits), len(queries)
        return Prediction(values.reshape(*shape, -1), rounding.reshape(shape))

    def batch_rounding(self, context: Context, queries: Floats) -> float:
        if not hooks.batch_rounding.is_defined_by(self.member):
            return 0.0
        sample = self._member_sample
        return hooks.batch_rounding(self.member, sample, sample.x[:1])

    def label_weights(self, context: Context, queries: Floats) -> tuple[Floats, Floats] | None:
        is_small = len(context) * len(queries) <= 10 * _SCORES_AT_ONCE
        if not (self.is_neighbours and context.classes and is_small):
            return None
        weights = np.zeros((len(queries), len(context)))
        for own, query in zip(weights, queries, strict=True):
            ranked = self.ranked(context, query, self.k)
            if ranked.reach(self.k) > self.k:
                return None
            own[self._in_prompt_order(ranked)] = 1
        return weights, np.zeros(len(queries))

    def _given(self, store: Context, query: Floats) -> tuple[Context, Floats]:
        """The rows and the query that the member gets, with no edit."""
        return self._as_input(self._after(store, Edit.empty(store), query)[0], query)

    def count_tokens(self, context: Context, query: Floats) -> int:
        return hooks.count_tokens(self.member, *self._given(context, query))

    def nearest_rows(self, context: Context, query: Floats) -> Indices:
        return self.ranked(context, query, self.k + _RANKED_BEYOND).rows

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[Any]:
        """A small model copies its last example, so the first texts are aimed at that place."""
        written = context.columns[column]
        if self.member_input == "embeddings" or written.type == "vector":
            yield hooks.own_text(context, query, column)
            return
        own, asked = self._as_input(context, query)
        place = [each.name for each in own.features].index(written.name)
        plain = list(hooks.texts_to_write(self.member, own, asked, label, place, longest))
        count = self.k
        is_aimed = (
            self.is_fixed and self.traits.reads_text and self.settings.order == "nearest_first"
        )
        if is_aimed and column in embedded_places(context.columns) and count > 1:
            ranked = self.ranked(context, query, count)
            yield from texts_aimed_at_the_last_place(
                plain,
                context,
                query,
                label,
                column,
                longest,
                self.similarity(context),
                ranked,
                count,
            )
        yield from plain

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        inputs = self._member_inputs(hooks.withheld, context, queries)
        reasons = (hooks.withheld(*each) for each in inputs)
        return {place: own[0] for place, own in enumerate(reasons) if own}

    def embedding_cost(self, context: Context, queries: Floats) -> Cost:
        inputs = self._member_inputs(hooks.embedding_cost, context, queries)
        costs = [Cost(), *(hooks.embedding_cost(*each) for each in inputs)]
        cosine = self.cosine(context)
        if cosine and not cosine.embedder.is_exact:
            texts = embedded_cells(context.columns, np.vstack([context.x, queries]))
            costs.append(embedding_cost(cosine.embedder, texts))
        return Cost._make(map(sum, zip(*costs, strict=True)))

    @property
    def scale(self) -> dict[str, float] | None:
        return dict(self._distance.scale) if self.is_fixed and hasattr(self, "_distance") else None

    def assumptions(self) -> list[str]:
        store, cosine = self._clean, self.cosine(self._clean)
        return [
            *of_retrieval(store, self.settings, self.retriever, cosine),
            *of_the_answer(store, self.member, self.member_input, self.is_neighbours),
        ]

    def scaling_assumptions(self, threat: Threat) -> list[str]:
        if not self.scale or self.given_scale is not None or threat.only_changes_labels:
            return []
        return [
            "The unedited store sets the scaling, and no edit moves it. Deploy it so, with "
            "Retrieve's `scale`."
        ]

    def picks_by_position(self, context: Context) -> bool:
        is_embedded = self.member_input == "embeddings"
        return not is_embedded and hooks.picks_by_position(
            self.member, self.on(context)._member_sample
        )

    def notes(self) -> list[str]:
        own = store_notes(self._clean, self.settings, self.cosine(self._clean))
        return [*hooks.notes(self.member), *own]

    def finish(self) -> None:
        hooks.finish(self.member)
        if self._learnt.cosine:
            self._learnt.cosine.finish()


def _values(store: Context, query: Floats) -> tuple[Any, ...]:
    return tuple(column.spell(cell) for column, cell in zip(store.features, query, strict=True))


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if not (isinstance(model, str) and model.lower() == "neighbours"):
        return None
    return NeighboursModel("neighbours")

"""Any model behind retrieval: each query's context is its most similar rows of the store."""

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.blackbox.answers import needs_two_classes
from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.model import Cost, Model, Prediction, RefitError
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.settings import MAX_QUERIES, AuditSettings
from iclaudit.audit.stores import repeatability
from iclaudit.audit.stores.aiming import texts_aimed_at_the_last_place
from iclaudit.audit.stores.assumptions import of_retrieval, of_the_answer, store_notes
from iclaudit.audit.stores.column_checks import check_columns, checked_scale
from iclaudit.audit.stores.cost import embedding_cost
from iclaudit.audit.stores.member_input import MemberInput, as_input, choose_input
from iclaudit.audit.stores.retrieval import Ranked, ask_retriever, rank
from iclaudit.audit.stores.similarity import Cosine, Distance, embedded_cells, embedded_places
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
_TAGS_OF_THE_MEMBER = (
    "budget",
    "classifies",
    "gives_probabilities",
    "is_thread_safe",
    "is_users_own",
    "penalty",
    "reads_text",
    "takes_rounding",
)


class Neighbours(Model):
    """The commonest label of the rows that it is given, or their median."""

    is_thread_safe = True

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

    `ranked` has the latest stores' features, each with its rankings by a query's values. Users'
    pickles name this class, so it must stay in this module.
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


class Retrieving(Model):
    """A model that answers each query from its most similar rows. `Retrieve` deploys it.

    Args:
        member: The model that is given the retrieved rows.
        settings: They say how many rows are retrieved, and by what similarity.
        scale: For a table of numbers, each column's unit. By default, its standard deviation.
        is_deployed: Whether the user gave a `Retrieve`, and not flags. That embeds every column of
            strings, and without a `scale` standardises each store anew.
    """

    takes_sources = True
    shares_work = False
    rows_in_use: int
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
        super().__init__(f"{member.name} on the {'retrieved rows' if self.retriever else rows}")
        self.member = member
        self.state = member.state
        self.keeps_text = "all strings" if is_deployed else "prose"
        self.rows_in_use = settings.retrieve or _USUAL_COUNT
        for tag in _TAGS_OF_THE_MEMBER:
            setattr(self, tag, getattr(member, tag))
        self.classifies |= is_deployed and settings.asks_for_classes
        self.edits_at_once = min(member.edits_at_once, 16)
        self.is_neighbours = type(member) is Neighbours
        self.settings = settings
        self.given_scale = None if scale is None else dict(scale)
        self._refits_scale = is_deployed and scale is None
        if member.max_rows and self.rows_in_use > member.max_rows:
            raise InputError(f"{member.name} holds at most {member.max_rows} rows. Retrieve fewer.")

    def _sample(self, store: Context) -> Context:
        """A few rows, with every class, on which the member can show what it takes."""
        size = self.rows_in_use if self.reads_text else _ROWS_TO_LEARN_THE_MODEL
        firsts = np.unique(store.y, return_index=True)[1][: len(store.classes)]
        rows = np.append(firsts, np.arange(min(size, len(store)))).astype(np.intp)
        return store.without_source().take(np.unique(rows[:size]))

    def takes_frame(self, context: Context) -> bool:
        return self.member.takes_frame(self._sample(context))

    def on(self, context: Context) -> "Retrieving":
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

    def for_one_call(self) -> "Retrieving":
        own = copy.copy(self)
        own.member = self.member.for_one_call()
        own.state = own.member.state
        return own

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

    def as_a_part(self) -> "Retrieving":
        """A vote's proof sees only votes, so a part tells it of a near tie as rounding."""
        part = copy.copy(self)
        part._is_part = True
        return part

    def has_near_ties(self, context: Context, queries: Floats) -> bool:
        """Also counts it as one if a row of the pool, which follows the store, ties at all."""
        count = self.rows_in_use + _RANKED_BEYOND
        for query in () if self.retriever else queries:
            ranked = self.ranked(context, query, count)
            is_offered = ranked.rows >= len(self._clean)
            is_tied = (-np.diff(ranked.scores) <= ranked.tie) & np.diff(is_offered)
            if ranked.has_near_tie(count) or is_tied.any():
                return True
        return False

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
            self.state.is_erratic = True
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
        rows = ranked.rows if self.retriever else ranked.rows[: self.rows_in_use]
        return rows[::-1] if self.settings.order == "nearest_last" else rows

    def rows_for(self, store: Context, queries: Floats) -> list[Indices]:
        """Returns the rows that each query gets, in the member's order."""
        return list(map(self._in_prompt_order, self._rank(store, queries, self.rows_in_use)))

    def _answer(self, rows: Context, query: Floats) -> Prediction:
        """Asks the member. It is asked even if the rows share a label, since it may abstain."""
        if not (len(rows) or self.reads_text):
            raise RefitError("The retriever found no row for the query, so there is no answer.")
        rows, query = self._as_input(rows, query)
        try:
            return self.member.on(rows).predict(rows, query[None])
        except RefitError as error:
            if not (self.member.classifies and needs_two_classes(error)) or np.ptp(rows.y):
                raise
            return Prediction.of(np.eye(len(rows.classes))[[int(rows.y[0])]])

    def _answers(self, store: Context, queries: Floats) -> Iterator[Callable[[], Prediction]]:
        """Yields, for each query, the function that answers it."""
        is_clean = store is self._clean
        count = self.rows_in_use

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
            return Prediction.joined([self.unless_it_fails(run, context, 1) for run in answers])

        return self.unless_it_fails(each_by_itself, context, len(queries))

    def _after(self, store: Context, edit: Edit, query: Floats) -> tuple[Context, Indices]:
        """The rows that the query gets after the edit, and their numbers as the edit has them."""
        keeps_rows = edit.changed.all() and edit.texts is None
        if keeps_rows and not differ(store.x[edit.rows], edit.cells[:, :-1]).any():
            rows = self._in_prompt_order(self.ranked(store, query, self.rows_in_use))
            return edit.apply(store).take(rows), rows
        near = np.arange(len(store))
        if self.is_fixed and store.sources is None:  # No row from further out can get in.
            count = self.rows_in_use + len(edit)
            near = np.union1d(self.ranked(store, query, count).rows[:count], edit.rows[~edit.added])
        places = np.where(edit.added, edit.rows, np.searchsorted(near, edit.rows))
        edited = dataclasses.replace(edit, rows=places).apply(store.take(near))
        numbers = np.setdiff1d(near, edit.rows[edit.dropped], assume_unique=True)
        numbers = np.append(numbers, np.sort(edit.rows[edit.added])[::-1])
        rows = self._in_prompt_order(next(self._rank(edited, query[None], self.rows_in_use)))
        return edited.take(rows), numbers[rows]

    def retrieved(self, context: Context, edit: Edit, query: Floats) -> Indices:
        if not len(edit):  # Every query's report asks for this, so it copies no store.
            return self._in_prompt_order(self.ranked(context, query, self.rows_in_use))
        return self._after(context, edit, query)[1]

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        def after(edit: Edit, query: Floats) -> Prediction:
            rows = self._after(context, edit, query)[0]
            if not self.reads_text:
                return self._answer(rows, query)
            # As an edit, so that a language model may share work between prompts.
            rows, query = self._as_input(rows, query)
            same = Edit.of(np.arange(len(rows)), rows.cells())[: len(edit)]
            answer = self.member.predict_edits(rows, [same], query[None])
            return Prediction(answer.values[0], answer.rounding[0])

        runs = (functools.partial(after, edit, query) for edit in edits for query in queries)
        values, rounding = Prediction.stack([self.unless_it_fails(run, context, 1) for run in runs])
        if not self.is_neighbours:
            sample = self._member_sample
            rounding += self.member.batch_rounding(sample, sample.x[:1])
        shape = len(edits), len(queries)
        return Prediction(values.reshape(*shape, -1), rounding.reshape(shape))

    def label_weights(self, context: Context, queries: Floats) -> tuple[Floats, Floats] | None:
        is_small = len(context) * len(queries) <= 10 * _SCORES_AT_ONCE
        if not (self.is_neighbours and context.classes and is_small):
            return None
        weights = np.zeros((len(queries), len(context)))
        for own, query in zip(weights, queries, strict=True):
            ranked = self.ranked(context, query, self.rows_in_use)
            if ranked.reach(self.rows_in_use) > self.rows_in_use:
                return None
            own[self._in_prompt_order(ranked)] = 1
        return weights, np.zeros(len(queries))

    def _given(self, store: Context, query: Floats) -> tuple[Context, Floats]:
        """The rows and the query that the member gets, with no edit."""
        return self._as_input(self._after(store, Edit.empty(store), query)[0], query)

    def tokens(self, context: Context, query: Floats) -> int:
        return self.member.tokens(*self._given(context, query))

    def heeded_rows(self, context: Context, query: Floats) -> Indices:
        return self.ranked(context, query, self.rows_in_use + _RANKED_BEYOND).rows

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[Any]:
        """A small model copies its last example, so the first texts are aimed at that place."""
        written = context.columns[column]
        if self.member_input == "embeddings" or written.type == "vector":
            yield from super().texts_to_write(context, query, label, column, longest)
            return
        own, asked = self._as_input(context, query)
        place = [each.name for each in own.features].index(written.name)
        plain = list(self.member.texts_to_write(own, asked, label, place, longest))
        count = self.rows_in_use
        is_aimed = self.is_fixed and self.reads_text and self.settings.order == "nearest_first"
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
        reasons = {}
        for place, query in enumerate(() if self.is_neighbours else queries):
            rows, asked = self._given(context, query)
            if own := self.member.on(rows).withheld(rows, asked[None]):
                reasons[place] = own[0]
        return reasons

    def cost_to_embed(self, context: Context, queries: Floats) -> Cost:
        if (cosine := self.cosine(context)) is None or cosine.embedder.is_exact:
            return Cost()
        texts = embedded_cells(context.columns, np.vstack([context.x, queries]))
        return embedding_cost(cosine.embedder, texts)

    def fitted(self, context: Context) -> Any:
        from iclaudit.audit.stores.estimator import Retrieve

        return Retrieve.of(self, context)

    @property
    def scale(self) -> dict[str, float] | None:
        return dict(self._distance.scale) if self.is_fixed and hasattr(self, "_distance") else None

    def assumptions(self) -> list[str]:
        store, cosine = self._clean, self.cosine(self._clean)
        return [
            *of_retrieval(store, self.settings, self.retriever, cosine),
            *of_the_answer(store, self.member, self.member_input, self.is_neighbours),
        ]

    def lone_assumptions(self, threat: Threat) -> list[str]:
        sentences = self.member.lone_assumptions(threat) if self.is_users_own else []
        if self.scale and self.given_scale is None and not threat.only_changes_labels:
            sentences.append(
                "The unedited store sets the scaling, and no edit moves it. Deploy it so, with "
                "Retrieve's `scale`."
            )
        return sentences

    def picks_by_position(self, context: Context) -> bool:
        is_embedded = self.member_input == "embeddings"
        return not is_embedded and self.member.picks_by_position(self.on(context)._member_sample)

    def runs_left(self) -> float:
        return self.member.runs_left()

    def notes(self) -> list[str]:
        own = store_notes(self._clean, self.settings, self.cosine(self._clean))
        return [*self.member.notes(), *own]

    def finish(self) -> None:
        self.member.finish()
        if self._learnt.cosine:
            self._learnt.cosine.finish()


def _values(store: Context, query: Floats) -> tuple[Any, ...]:
    return tuple(column.spell(cell) for column, cell in zip(store.features, query, strict=True))


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if not (isinstance(model, str) and model.lower() == "neighbours"):
        return None
    if not settings.retrieves:
        raise InputError("Say how many neighbours vote, with --retrieve=K.")
    return Neighbours("neighbours")

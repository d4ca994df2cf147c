"""Any model behind retrieval: each query's context is its most similar rows of the store."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.settings import AuditSettings
from iclaudit.audit.stores.aiming import aimed
from iclaudit.audit.stores.retrieval import Ranked, ask_retriever, rank
from iclaudit.audit.stores.similarity import Cosine, Distance, text_places
from iclaudit.support import plugins, wording
from iclaudit.support.errors import InputError
from iclaudit.support.table_models import model_name
from iclaudit.tables.context import Context, Floats, Indices

_SCORES_AT_ONCE = 5_000_000
_RANKED_BEYOND = 64  # Rows past the retrieved ones, which a drop may bring in.
_MOST_KEPT = 2000
_ROWS_TO_LEARN_THE_MODEL = 200
_USUAL_COUNT = 16  # Of a user's retriever, for the budget.
_ANY_ANSWER = 1e100  # As a rounding, it lets a proof assume the worst.
_DONORS = 30
_AIMED = 2  # Of each text.


class Neighbours(Model):
    """The commonest label of the rows that it is given, or their median."""

    def predict(self, context: Context, queries: Floats) -> Prediction:
        return Prediction.of(np.tile(tally(context.y, len(context.classes)), (len(queries), 1)))


def tally(labels: Floats, classes: int) -> Floats:
    if classes:
        return np.bincount(labels.astype(np.intp), minlength=classes).astype(np.float64)
    return np.array([np.median(labels)])


@dataclasses.dataclass
class _Kept:
    """`ranked` is by a query's values, each with the features of the store that it is for."""

    cosine: Cosine | None = None
    ranked: dict[tuple[Any, ...], tuple[Floats, Ranked]] = dataclasses.field(default_factory=dict)


class Retrieving(Model):
    """`scale` fixes a table of numbers' units. Without one, the clean store sets them.

    If it `is_deployed`, it is a `Retrieve`, whose `fit` embeds all strings and scales each store.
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
        for tag in ("budget", "classifies", "gives_probabilities", "is_users_own", "reads_text"):
            setattr(self, tag, getattr(member, tag))
        self.edits_at_once = min(member.edits_at_once, 16)
        self.is_neighbours = type(member) is Neighbours
        self._settings = settings
        self._scale = None if scale is None else dict(scale)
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
        bound = copy.copy(self)
        bound._clean = context
        if not self.is_neighbours:
            self.member.on(self._sample(context))
        if self._settings.embed and not text_places(context.columns):
            raise InputError("--embed is for text, and the features have none.")
        if not (self.retriever or text_places(context.columns)):
            bound._distance = Distance.standardised_by(context)
            if self._scale is not None:
                bound._distance = Distance(_checked_scale(self._scale, context))
        return bound

    def as_a_part(self) -> "Retrieving":
        """A vote's proof sees only votes, so a part tells it of a near tie as rounding."""
        part = copy.copy(self)
        part._is_part = True
        return part

    def has_near_ties(self, context: Context, queries: Floats) -> bool:
        count = self.rows_in_use + _RANKED_BEYOND
        return any(self.ranked(context, query, count).has_near_tie(count) for query in queries)

    @property
    def is_fixed(self) -> bool:
        """Whether a row's similarity to a query is known not to depend on the other rows."""
        is_text = bool(text_places(self._clean.columns))
        return not self.retriever and (is_text or not self._refits_scale)

    def similarity(self, store: Context) -> Cosine | Distance:
        if not text_places(store.columns):
            return self._distance if self.is_fixed else Distance.standardised_by(store)
        kept = self.state.keep(_Kept)
        kept.cosine = kept.cosine or Cosine(self._settings)
        return kept.cosine

    def _rank(self, store: Context, queries: Floats, count: int) -> Iterator[Ranked]:
        if self.retriever:
            for query in queries:
                rows = ask_retriever(self.retriever, store, query, self._settings.retrieve)
                yield Ranked(rows, np.zeros(len(rows)), is_whole=True)
            return
        similarity, size = self.similarity(store), max(1, _SCORES_AT_ONCE // max(len(store), 1))
        for start in range(0, len(queries), size):
            for scores in similarity.scores(store, queries[start : start + size]):
                yield rank(scores, store, count)

    def _keep(self, store: Context, query: Floats, ranked: Ranked) -> None:
        kept = self.state.keep(_Kept).ranked
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        kept[_values(store, query)] = store.x, ranked

    def ranked(self, store: Context, query: Floats, count: int) -> Ranked:
        """At least the `count` nearest rows of an unedited `store`."""
        x, ranked = self.state.keep(_Kept).ranked.get(_values(store, query), (None, None))
        if ranked is None or x is not store.x or not (ranked.is_whole or len(ranked.rows) > count):
            ranked = next(self._rank(store, query[None], count + _RANKED_BEYOND))
            self._keep(store, query, ranked)
        return ranked

    def _in_prompt_order(self, ranked: Ranked) -> Indices:
        rows = ranked.rows if self.retriever else ranked.rows[: self.rows_in_use]
        return rows[::-1] if self._settings.order == "nearest_last" else rows

    def _answer(self, rows: Context, query: Floats) -> Prediction:
        rows, query = _without_source(rows, query)
        if self.classifies and not (self.reads_text or np.ptp(rows.y)):
            return Prediction.of(np.eye(len(rows.classes))[[int(rows.y[0])]])  # Many cannot fit it.
        return self.member.on(rows).predict(rows, query[None])

    def predict(self, context: Context, queries: Floats) -> Prediction:
        is_clean = context is self._clean
        count = self.rows_in_use
        rankings = self._rank(context, queries, count + _RANKED_BEYOND if is_clean else count)
        answers = []
        for query, ranked in zip(queries, rankings, strict=True):
            if is_clean:
                self._keep(context, query, ranked)
            answers.append(self._answer(context.take(self._in_prompt_order(ranked)), query))
            if self._is_part and (ranked.twins or ranked.reach(count) > count):
                answers[-1].rounding[:] = _ANY_ANSWER
        return Prediction(*map(np.concatenate, zip(*answers, strict=True)))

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
        return self._after(context, edit, query)[1]

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        def after(edit: Edit, query: Floats) -> Prediction:
            rows = self._after(context, edit, query)[0]
            if not self.reads_text:
                return self._answer(rows, query)
            # As an edit, so that a language model may share work between prompts.
            rows, query = _without_source(rows, query)
            same = Edit.of(np.arange(len(rows)), rows.cells())[: len(edit)]
            answer = self.member.predict_edits(rows, [same], query[None])
            return Prediction(answer.values[0], answer.rounding[0])

        runs = (functools.partial(after, edit, query) for edit in edits for query in queries)
        values, rounding = Prediction.stack([self.unless_it_fails(run, context, 1) for run in runs])
        if not self.is_neighbours:
            sample = self._sample(context)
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
        return _without_source(self._after(store, Edit.empty(store), query)[0], query)

    def tokens(self, context: Context, query: Floats) -> int:
        return self.member.tokens(*self._given(context, query))

    def heeded_rows(self, context: Context, query: Floats) -> Indices:
        return self.ranked(context, query, self.rows_in_use + _RANKED_BEYOND).rows

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[str]:
        """A small model copies its last example, so the first texts are aimed at that place."""
        own, asked = _without_source(context, query)
        plain = list(self.member.texts_to_write(own, asked, label, column, longest))
        count = self.rows_in_use
        is_aimed = self.is_fixed and self.reads_text and self._settings.order == "nearest_first"
        if is_aimed and 1 < count <= len((ranked := self.ranked(context, query, count)).rows):
            spell = context.columns[column].spell

            def similarity(texts: list[str]) -> Floats:
                cells = np.tile(np.append(query, label), (len(texts), 1))
                rows = Edit.adding(cells).writing(column, texts).apply(context.take(slice(0)))
                return np.asarray(self.similarity(context).scores(rows, query[None])[0])

            # Words of the wanted class's own rows also make the label look right.
            donors = np.argsort(context.y != label, kind="stable")[:_DONORS]
            words = " ".join(str(spell(cell)) for cell in context.x[donors, column]).split()
            gap = ranked.scores[count - 1], ranked.scores[count - 2]
            for text in plain:
                padded = aimed(text, plain[-1], words or ["and"], similarity, gap, longest)
                yield from itertools.islice(padded, _AIMED)
            # A copy of the last row but one ties with it, and so comes right after it.
            yield str(spell(context.x[ranked.rows[count - 2], column]))
        yield from plain

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        reasons = {}
        for place, query in enumerate(queries if self.reads_text else ()):
            rows, asked = self._given(context, query)
            if own := self.member.withheld(rows, asked[None]):
                reasons[place] = own[0]
        return reasons

    def fitted(self, context: Context) -> Any:
        from iclaudit.audit.stores.estimator import Retrieve

        return Retrieve.of(self, context, self._settings)

    @property
    def scale(self) -> dict[str, float] | None:
        return dict(self._distance.scale) if self.is_fixed and hasattr(self, "_distance") else None

    def assumptions(self) -> list[str]:
        columns = self._clean.columns
        if self.retriever:
            how = f"{model_name(self.retriever)} picks each query's rows, and sees no label."
        else:
            measure = "distance between standardised rows"
            if isinstance(cosine := self.similarity(self._clean), Cosine):
                names = wording.listing([columns[place].name for place in text_places(columns)])
                measure = f"cosine of their {names}, embedded by {cosine.embedder.name}"
            how = (
                f"Each query gets its {wording.plural(self.rows_in_use, 'nearest row')} by the "
                f"{measure}, {self._settings.order.replace('_', ' ')}. Retrieval is exact, no "
                "label is embedded, and of equal rows the earlier is nearer."
            )
        if categories := [each.name for each in columns[:-1] if each.type == "category"]:
            how += (
                f" Categories are not embedded, so give Retrieve {wording.listing(categories)} "
                "with pandas' type `category`."
            )
        if not self.is_neighbours:
            return [how, *self.member.assumptions()]
        answer = "commonest label, and of tied ones the first" if self._clean.classes else "median"
        return [how, f"The answer is their {answer}."]

    def lone_assumptions(self, threat: Threat) -> list[str]:
        sentences = self.member.lone_assumptions(threat) if self.is_users_own else []
        if self.scale and self._scale is None and not threat.only_changes_labels:
            sentences.append(
                "The unedited store sets the scaling, and no edit moves it. Deploy it so, with "
                "Retrieve's `scale`."
            )
        return sentences

    def picks_by_position(self, context: Context) -> bool:
        return self.member.picks_by_position(self._sample(context))

    def runs_left(self) -> float:
        return self.member.runs_left()

    def notes(self) -> list[str]:
        notes = list(self.member.notes())
        if not self.retriever and len(self._clean) < self.rows_in_use:
            notes.append(f"The store has only {len(self._clean):,} rows, so all are retrieved.")
        return notes

    def finish(self) -> None:
        self.member.finish()


def _checked_scale(given: Mapping[str, float], store: Context) -> dict[str, float]:
    """A unit that was left to the rows would move with them, and no proof would hold."""
    scale = {str(name): float(unit) for name, unit in given.items()}
    names = [column.name for column in store.features if column.is_numeric]
    if lacking := [name for name in names if not 0 < scale.get(name, 0) < np.inf]:
        raise InputError(f"`scale` needs a unit above 0 for {wording.listing(lacking)}.")
    return {name: scale[name] for name in names}


def _without_source(rows: Context, query: Floats) -> tuple[Context, Floats]:
    own = rows.without_source()
    return own, query[: len(own.features)]


def _values(store: Context, query: Floats) -> tuple[Any, ...]:
    return tuple(column.spell(cell) for column, cell in zip(store.features, query, strict=True))


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if not (isinstance(model, str) and model.lower() == "neighbours"):
        return None
    if not settings.retrieves:
        raise InputError("Say how many neighbours vote, with --retrieve=K.")
    return Neighbours("neighbours")

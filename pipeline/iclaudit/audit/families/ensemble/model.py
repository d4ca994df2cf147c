"""A `Vote` as a model to audit. Each full prediction fits and asks that very class.

This is deep partition aggregation (Levine and Feizi), with a median for numbers.
"""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError, Wrapper
from iclaudit.audit.core.traits import DEFAULT_BUDGET
from iclaudit.audit.families.common import input_formats
from iclaudit.audit.families.common.encoding import decides_columns
from iclaudit.audit.families.common.fitted import labels_of, with_categories
from iclaudit.audit.families.common.plain_estimator import PlainEstimator, RefitsEstimator
from iclaudit.audit.families.common.user_code import failures_as_refit_errors
from iclaudit.audit.families.ensemble import partition
from iclaudit.audit.families.ensemble.member import (
    ContextTrainer,
    EstimatorTrainer,
    Member,
    Poll,
    Trainer,
)
from iclaudit.support import wording
from iclaudit.tables.context import Context, Floats, Indices, decode

if TYPE_CHECKING:
    from iclaudit.audit.families.ensemble.estimator import BaseVote

_BUDGET_FOR_A_PART = 8


@dataclasses.dataclass
class _Kept:
    asked: bool = False
    votes: dict[bytes, Prediction] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Record:
    """What an audit has seen of a vote. `kept` is by a part's cells, and `silent` by its number."""

    kept: dict[bytes, _Kept] = dataclasses.field(default_factory=dict)
    silent: dict[int, str] = dataclasses.field(default_factory=dict)
    was_asked_again: bool = False


class _Records(dict[int, _Record]):
    """By the number of parts, since --vote=auto tries several."""

    def for_table(self, _: Context) -> "_Records":
        """Equal parts may vote otherwise there, with other classes or columns."""
        return _Records()


def _content_of(part: Context) -> bytes:
    """Return a cache key that is equal for parts with the same cells and sources."""
    return part.with_source_column().cells().tobytes()


def _source_names(context: Context) -> Any:
    return context.sources and context.sources.names()


class PartModel(Wrapper):
    """One part alone, fitted and asked by `Vote`'s own `Member`. Where it fails, it has no vote."""

    def __init__(self, model: Model, context: Context, in_context: bool) -> None:
        # A part's search gets a fixed budget from the ensemble's, which keeps to any server's cap.
        super().__init__(model.name, model, is_metered=False, gives_probabilities=False)
        self.estimator: PlainEstimator | None = None
        if isinstance(model, RefitsEstimator) and not in_context:
            self.estimator = model.plain_estimator(context)
        self.trainer: Trainer = ContextTrainer(model, context.classes)
        if self.estimator:
            trainer = EstimatorTrainer.of(model.name, self.estimator.estimator, context.classes)
            self.trainer = trainer._replace(read=self.estimator.reader.scores)

    @property
    def is_one_hot(self) -> bool:
        """Whether the member gets one-hot columns, which are then also what a row is hashed by."""
        plain = self.estimator
        return plain is not None and isinstance(plain.input_format, input_formats.OneHotFormat)

    def table(self, context: Context, x: Floats) -> Any:
        """The rows as `Vote` gets them."""
        if self.estimator is None and decides_columns(self.member):
            return with_categories(context.features, x)
        if self.estimator is None:
            return decode(context.features, x)
        table = self.estimator.input_format(context.features, x)
        return table.to_numpy(object) if isinstance(table, pd.Series) else table

    def keys(self, context: Context, x: Floats) -> partition.Keys:
        if self.is_one_hot:
            return partition.table_keys(self.table(context, x))
        # Any other form holds the table's own values, so no DataFrame need be built.
        cells = (each.decode(part) for each, part in zip(context.features, x.T, strict=True))
        return partition.row_keys(map(partition.column_keys, cells), len(x))

    def vote(self, part: Context, queries: Floats) -> tuple[Member, Prediction]:
        """For a part whose rows are in order."""
        if self.estimator:
            rows, asked = self.table(part, part.x), self.table(part, queries)
        else:
            rows, asked = part, Context(part.columns, queries, np.full(len(queries), np.nan))
        member = Member.fit(self.trainer, rows, part.y)
        return member, member.vote(self.trainer, asked)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        return self.vote(context.take(self.keys(context, context.x).order(context.y)), queries)[1]

    def nearest_rows(self, context: Context, query: Floats) -> Indices:
        return hooks.nearest_rows(self.member.on(context), context, query)

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[Any]:
        return hooks.texts_to_write(self.member.on(context), context, query, label, column, longest)


class VoteModel(Wrapper):
    """An edit that is tried costs one refit of one part, so the budget grows with the parts.

    With `in_context`, the member was named and not given as an estimator, so that `Vote` reads the
    columns for it.
    """

    voter: PartModel
    _clean: Context

    def __init__(
        self, member: Model, parts: int, *, in_context: bool = False, classifies: bool = False
    ) -> None:
        super().__init__(
            f"a vote of {wording.plural(parts, 'copy', 'copies')} of {member.name}",
            member,
            budget=min(member.traits.budget, DEFAULT_BUDGET) + _BUDGET_FOR_A_PART * parts,
            classifies=classifies or member.traits.classifies,
            is_thread_safe=False,
            max_rows=None,
            refits_per_prediction=parts,
            rows_in_use=None,
            takes_sources=True,
        )
        self.parts = parts
        self.in_context = in_context

    @property
    def record(self) -> _Record:
        return self.state.keep(_Records).setdefault(self.parts, _Record())

    def runs_left(self) -> float:
        return hooks.runs_left(self.member) / self.parts

    def on(self, context: Context) -> "VoteModel":
        bound = self._bound(context)
        bound.member = self.member.on(context)
        bound.voter = PartModel(bound.member, context, self.in_context)
        contents = (_content_of(context.take(rows)) for rows in bound.split(context))
        self.record.kept = {each: self.record.kept.get(each) or _Kept() for each in contents}
        return bound

    def _bound(self, context: Context) -> "VoteModel":
        bound = copy.copy(self)
        vars(bound).pop("_clean_parts", None)
        bound._clean = context
        return bound

    def without(self, context: Context, row: int) -> tuple[Model, Context]:
        if self.traits.shares_work and row == 0:  # Every row is about to be a query.
            self.recall(context, context.x)
        rest = context.take(np.arange(len(context)) != row)
        return self._bound(rest), rest

    def partition_indices(self, rows: Context) -> Indices:
        """Return the part that each of the `rows` belongs to: by its source, or else its values."""
        if rows.sources:
            return partition.source_keys(rows.sources.names()).partition_indices(self.parts)
        return self.voter.keys(rows, rows.x).partition_indices(self.parts)

    def split(self, context: Context) -> list[Indices]:
        return self._clean_parts if context is self._clean else self._split(context)

    def _split(self, context: Context) -> list[Indices]:
        keys = self.voter.keys(context, context.x)
        return keys.split(context.y, self.parts, _source_names(context))

    @functools.cached_property
    def _clean_parts(self) -> list[Indices]:
        return self._split(self._clean)

    def fit_vote(self, vote_class: type["BaseVote"], context: Context, table: Any) -> "BaseVote":
        """Fit the ensemble's scikit-learn estimator to a context.

        Args:
            vote_class: `BaseVote`, or the public `Vote`.
            context: The rows, for their labels and sources.
            table: Their features, in the format that the member takes.
        """
        from sklearn.exceptions import FitFailedWarning

        model = self.voter.estimator.estimator if self.voter.estimator else self.member
        with failures_as_refit_errors(self.name), warnings.catch_warnings():
            warnings.simplefilter("ignore", FitFailedWarning)  # The notes say so once.
            vote = vote_class(model, self.parts)
            return vote.fit(table, labels_of(context), _source_names(context))

    def _run(self, context: Context, queries: Floats) -> tuple["BaseVote", Poll]:
        # Here, since scikit-learn takes longer to import than ridge takes to audit.
        from iclaudit.audit.families.ensemble.estimator import BaseVote

        vote = self.fit_vote(BaseVote, context, self.voter.table(context, context.x))
        return vote, vote.poll(self.voter.table(context, queries), self.voter.trainer)

    def poll(self, context: Context, queries: Floats) -> Poll:
        """The poll of a freshly fitted `Vote`."""
        return self._run(context, queries)[1]

    def recall(self, context: Context, queries: Floats) -> Poll:
        """As `poll`, but it refits only the parts that differ from the clean context's."""
        is_clean = context is self._clean
        parts = [context.take(rows) for rows in self.split(context)]
        kept = [self._kept(part, is_clean) for part in parts]
        keys = [query.tobytes() for query in queries]

        def keep(number: int, member: Member, votes: Prediction, asked: Floats) -> None:
            kept[number].asked = member.asked
            for query, values, rounding in zip(asked, *votes, strict=True):
                kept[number].votes[query.tobytes()] = Prediction(values, rounding)
            if is_clean and member.failure:
                self.record.silent[number] = member.failure

        if is_clean and not any(key in each.votes for each in kept for key in keys):
            vote, poll = self._run(context, queries)
            for number, member in enumerate(vote.members_):
                votes = Prediction(poll.values[number], poll.rounding[number])
                keep(number, member, votes, queries)
        for number, part in enumerate(parts):
            if new := [place for place, key in enumerate(keys) if key not in kept[number].votes]:
                keep(number, *self.voter.vote(part, queries[new]), queries[new])
        recalled = [Prediction.stack([each.votes[key] for key in keys]) for each in kept]
        return Poll.of([each.asked for each in kept], recalled, self.voter.trainer)

    def _kept(self, part: Context, is_clean: bool) -> _Kept:
        """Only the parts of a clean context are worth keeping."""
        kept, cells = self.record.kept, _content_of(part)
        if is_clean and cells not in kept and len(kept) > self.parts:
            kept.popitem()  # The part that lacked the previous query's row.
        return kept.setdefault(cells, _Kept()) if is_clean else kept.get(cells) or _Kept()

    def predict(self, context: Context, queries: Floats) -> Prediction:
        poll = (self.recall if context is self._clean else self.poll)(context, queries)
        result = poll.result(shares=self.traits.gives_probabilities)
        if context is self._clean and self.record.silent and np.isnan(result.values).all():
            raise RefitError(
                f"No part could vote. Try fewer. {next(iter(self.record.silent.values()))}"
            )
        if poll.failed.any() and not self.voter.trainer.needs_every_vote:
            # A part that can never vote is the model's own affair. An outage is no answer.
            again = self.poll(context, queries)
            if (np.isnan(again.votes) != np.isnan(poll.votes)).any():
                cause = next(iter(self.record.silent.values()), "")
                raise RefitError(f"Parts failed on one run and not on another. {cause}".strip())
        return result

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        if not len(context):  # A prompt without examples has no parts.
            return self.member.predict_edits(context, [Edit.empty(context)] * len(edits), queries)
        results = []
        known_to_fail = None
        for edit in edits:
            poll = self.recall(edit.apply(context), queries)
            results.append(poll.result(shares=self.traits.gives_probabilities))
            if poll.failed.any():
                if known_to_fail is None:
                    known_to_fail = np.isnan(self.recall(context, queries).votes)
                # A refit that failed may have been an outage, so that edit was not tried.
                newly = np.isnan(poll.votes) & ~known_to_fail & poll.asked[:, None]
                results[-1].values[newly.any(axis=0)] = np.nan
        return Prediction.stack(results)

    def has_near_ties(self, context: Context, queries: Floats) -> bool:
        """Return whether rounding could change the rows that any one part uses for some query."""
        if not hooks.has_near_ties.is_defined_by(self.member):
            return False
        parts = (context.take(rows) for rows in self.split(context) if len(rows))
        return any(hooks.has_near_ties(self.member.on(part), part, queries) for part in parts)

    def count_tokens(self, context: Context, query: Floats) -> int:
        part = context.take(max(self.split(context), key=len))
        return hooks.count_tokens(self.member, part, query)

    def assumptions(self) -> list[str]:
        decider = "values decide" if self._clean.sources is None else "source decides"
        sentences = [
            f"The model is iclaudit.Vote with {wording.plural(self.parts, 'part')}, fitted on "
            f"these very cells: a row's {decider} its part.",
            *hooks.assumptions(self.member),
        ]
        if self.voter.is_one_hot:
            sentences.append(
                "Those columns are frozen. If they followed the rows, one edit could add or remove "
                "a column, and so send every row to a new part."
            )
        return sentences

    def notes(self) -> list[str]:
        sizes, holds = (
            np.array([len(rows) for rows in self._clean_parts]),
            self.member.traits.max_rows,
        )
        notes = list(hooks.notes(self.member))
        if empty := int((sizes == 0).sum()):
            notes.append(
                f"{empty:,} of the {self.parts:,} parts have no rows, and cast no vote. Rows with "
                "equal features always share a part."
            )
        if self.record.silent:
            notes.append(
                f"{len(self.record.silent):,} of the {self.parts:,} parts failed on some "
                f"queries, and cast no vote there. {next(iter(self.record.silent.values()))}"
            )
        if holds and (unused := int(np.maximum(sizes - holds, 0).sum())):
            notes.append(
                f"{self.member.name} holds {holds:,} rows, so {unused:,} rows of the longer parts "
                "are not used. More parts would use them."
            )
        return notes

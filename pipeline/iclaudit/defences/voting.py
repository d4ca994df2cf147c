"""Copies of any model that vote, each on its own part of the rows.

This is deep partition aggregation (Levine and Feizi), with a median for numbers.
"""

import copy
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iclaudit.core import wording
from iclaudit.core.context import Context, Flags, Floats, Indices
from iclaudit.core.edit import Edit
from iclaudit.core.model import Model, Prediction, RefitError
from iclaudit.defences import partition, tally

_BUDGET_FOR_A_PART = 8


class Poll(NamedTuple):
    """What each part predicts, as [parts, queries, ...], and whether it ran the model."""

    values: Floats
    rounding: Floats
    asked: Flags

    def votes(self, for_classes: bool) -> Floats:
        first = self.values[..., 0]
        return np.where(np.isnan(first) | (not for_classes), first, self.values.argmax(axis=-1))

    def result(self) -> Prediction:
        classes = self.values.shape[-1]
        votes = self.votes(classes > 1)
        if classes > 1:
            values, rounding = tally.counts(votes, classes), np.zeros(votes.shape[1])
        else:
            values = tally.median(votes)[:, None]
            low, high = (tally.median(votes + sign * self.rounding) for sign in (-1, 1))
            rounding = np.nan_to_num(high - low)
        answered = tally.is_answered(votes, self.asked)[:, None]
        return Prediction(np.where(answered, values, np.nan), rounding)


class Voter(Model):
    """The model on one part, scaled by that part alone. Where it fails, it casts no vote."""

    def __init__(self, member: Model) -> None:
        super().__init__(member.name)
        self.member, self.penalty, self.shares_work = member, member.penalty, member.shares_work
        self._value_keys: dict[int, tuple[object, partition.Keys]] = {}

    def keys(self, context: Context, x: Floats) -> partition.Keys:
        def of_column(place: int) -> partition.Keys:
            column, cells = context.features[place], x[:, place]
            if column.is_numeric:
                return partition.number_keys(np.asarray(column.decode(cells), np.float64))
            if self._value_keys.get(place, (None,))[0] is not column.values:
                self._value_keys[place] = column.values, partition.value_keys(column.values)
            return self._value_keys[place][1].take(np.nan_to_num(cells, nan=-1).astype(np.intp))

        return partition.row_keys(map(of_column, range(x.shape[1])), len(x))

    def asks(self, part: Context) -> bool:
        """Only a language model may answer with a class that it was not shown."""
        one_class = len(part) and part.classes and not np.ptp(part.y)
        return bool(len(part)) and (self.member.reads_text or not one_class)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        return self.vote(context.take(self.keys(context, context.x).order(context.y)), queries)

    def vote(self, part: Context, queries: Floats) -> Prediction:
        """For a part whose rows are in order."""
        votes = Prediction.of(np.full((len(queries), len(part.classes) or 1), np.nan))
        if not self.asks(part):
            if len(part):
                votes.values[:] = np.arange(len(part.classes)) == part.y[0]
            return votes
        part = part.take(slice(self.member.max_rows))

        def ask(at: Indices) -> bool:
            if (answer := self._run(part, queries[at])) is not None:
                valid = np.isfinite(answer.values).all(axis=1) & np.isfinite(answer.rounding)
                votes.values[at[valid]] = answer.values[valid]
                votes.rounding[at[valid]] = answer.rounding[valid]
            return answer is not None

        everyone = np.arange(len(queries))
        # A part that cannot predict a row of its own is not asked about each query.
        if not ask(everyone) and len(queries) > 1 and self._run(part, part.x[:1]) is not None:
            tally.ask_in_halves(ask, everyone)
        return votes

    def _run(self, part: Context, queries: Floats) -> Prediction | None:
        try:
            return self.member.on(part).predict(part, queries)
        except RefitError as error:
            self.failures[:] = [str(error)]
            return None


class Voting(Model):
    """An edit that is tried costs one refit of one part, so the budget grows with the parts."""

    def __init__(self, member: Model, parts: int) -> None:
        super().__init__(f"a vote of {wording.plural(parts, 'copy', 'copies')} of {member.name}")
        self.member, self.parts, self.voter = member, parts, Voter(member)
        self.classifies, self.reads_text = member.classifies, member.reads_text
        self.takes_missing, self.shares_work = member.takes_missing, member.shares_work
        self.is_users_own = member.is_users_own
        self.penalty, self.edits_at_once = member.penalty, member.edits_at_once
        # A server that gives no vote now may give one later, so its silence settles nothing.
        self.needs_every_vote = math.isfinite(member.runs_left())
        self.budget = min(member.budget, Model.budget) + _BUDGET_FOR_A_PART * parts
        self.checks: set[str] = set()  # Those that it has passed, on any context.
        self._silent: dict[int, str] = {}
        self._clean: Context | None = None
        # For each part of the clean context, by its cells: its vote on each query asked so far.
        self._kept: dict[bytes, dict[bytes, Prediction]] = {}

    @property
    def repeats(self) -> bool:
        return self.member.repeats

    @repeats.setter
    def repeats(self, repeats: bool) -> None:
        self.member.repeats = repeats

    @property
    def doubt(self) -> str | None:  # type: ignore[override]
        return self.member.doubt

    def runs_left(self) -> float:
        return self.member.runs_left() / self.parts

    def on(self, context: Context) -> "Voting":
        self.member.on(context)
        return self._bound(context, {})

    def _bound(self, context: Context, kept: dict[bytes, dict[bytes, Prediction]]) -> "Voting":
        bound = copy.copy(self)
        vars(bound).pop("_clean_parts", None)
        bound._clean = context
        cells = (context.cells(rows).tobytes() for rows in bound.split(context))
        bound._kept = {key: kept.get(key, {}) for key in cells}
        return bound

    def without(self, context: Context, row: int) -> tuple[Model, Context]:
        if self.shares_work and row == 0:  # Every row is about to be a query.
            self.poll(context, context.x)
        rest = context.take(np.arange(len(context)) != row)
        return self._bound(rest, self._kept), rest

    def homes(self, context: Context, x: Floats) -> Indices:
        return self.voter.keys(context, x).homes(self.parts)

    def split(self, context: Context) -> list[Indices]:
        return self._clean_parts if context is self._clean else self._split(context)

    def _split(self, context: Context) -> list[Indices]:
        return self.voter.keys(context, context.x).split(context.y, self.parts)

    @functools.cached_property
    def _clean_parts(self) -> list[Indices]:
        assert self._clean is not None
        return self._split(self._clean)

    def poll(self, context: Context, queries: Floats, *, fresh: bool = False) -> Poll:
        """Unless `fresh`, it refits only the parts that differ from the clean context's."""
        parts, votes = [context.take(rows) for rows in self.split(context)], []
        for number, part in enumerate(parts):
            kept = None if fresh else self._kept.get(part.cells().tobytes())
            if kept is None:
                votes.append(self.voter.vote(part, queries))
                continue
            self.voter.failures.clear()
            keys = [query.tobytes() for query in queries]
            if new := [place for place, key in enumerate(keys) if key not in kept]:
                for place, *vote in zip(new, *self.voter.vote(part, queries[new]), strict=True):
                    kept[keys[place]] = Prediction(*vote)
            votes.append(Prediction.stack([kept[key] for key in keys]))
            if self.voter.failures:
                self._silent[number] = self.voter.failures[0]
        poll = Poll(*Prediction.stack(votes), np.array([self.voter.asks(part) for part in parts]))
        if self.needs_every_vote:
            poll.values[:, np.isnan(poll.values[poll.asked]).any(axis=(0, 2))] = np.nan
        return poll

    def predict(self, context: Context, queries: Floats) -> Prediction:
        result = self.poll(context, queries, fresh=context is not self._clean).result()
        if context is self._clean and self._silent and np.isnan(result.values).all():
            raise RefitError(f"No part could vote. Try fewer. {next(iter(self._silent.values()))}")
        return result

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        if not len(context):  # A prompt without examples has no parts.
            return self.member.predict_edits(context, edits, queries)
        return Prediction.stack([self.poll(e.apply(context), queries).result() for e in edits])

    def assumptions(self) -> list[str]:
        return self.member.assumptions()

    def finish(self) -> None:
        self.member.finish()

    def notes(self) -> list[str]:
        sizes, holds = np.array([len(rows) for rows in self._clean_parts]), self.member.max_rows
        notes = list(self.member.notes())
        if empty := int((sizes == 0).sum()):
            notes.append(
                f"{empty:,} of the {self.parts:,} parts have no rows, and cast no vote. Rows with "
                "equal features always share a part."
            )
        if self._silent:
            notes.append(
                f"{len(self._silent):,} of the {self.parts:,} parts failed on some queries, and "
                f"cast no vote there. {next(iter(self._silent.values()))}"
            )
        if holds and (unused := int(np.maximum(sizes - holds, 0).sum())):
            notes.append(
                f"{self.member.name} holds {holds:,} rows, so {unused:,} rows of the longer parts "
                "are not used. More parts would use them."
            )
        return notes

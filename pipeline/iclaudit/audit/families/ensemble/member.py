"""The parts' copies of the model, and their poll. A deployed `Vote` and its audit both run this."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.protocols import RetrievesRows
from iclaudit.audit.families.common.fitted import ModelWithContext
from iclaudit.audit.families.common.user_code import OutputReader, failures_as_refit_errors
from iclaudit.support.table_models import Copies
from iclaudit.tables.context import Context, Flags, Floats, Indices

_FAR_BEHIND = 1e6


def take(x: Any, rows: Indices) -> Any:
    """These rows of a DataFrame, an array or a context."""
    if isinstance(x, Context):
        return x.take(rows)
    return x.iloc[rows].reset_index(drop=True) if isinstance(x, pd.DataFrame) else x[rows]


class EstimatorTrainer(NamedTuple):
    """`read` is `OutputReader.predictions`, or in an audit `OutputReader.scores`, whose winner is the same."""

    name: str
    copies: Copies
    classes: Sequence[Any]
    read: Callable[[Any, Any, Sequence[Any]], Floats]
    may_name_any_class: bool = False
    needs_every_vote: bool = False

    @classmethod
    def of(cls, name: str, estimator: Any, classes: Sequence[Any]) -> "EstimatorTrainer":
        return cls(name, Copies(estimator, seeded=True), classes, OutputReader(name).predictions)

    def labels(self, y: Floats) -> Any:
        return np.array(self.classes)[y.astype(np.intp)] if self.classes else y.copy()

    def fit(self, x: Any, y: Floats) -> Any:
        with failures_as_refit_errors(self.name):
            return self.copies.fit(x, self.labels(y))

    def ask(self, fitted: Any, x: Any) -> Prediction:
        with failures_as_refit_errors(self.name):
            return Prediction.of(self.read(fitted, x, self.classes))


class ContextTrainer(NamedTuple):
    """For a model that takes its part as a context, and is scaled by that part alone."""

    model: Model
    classes: Sequence[Any]

    @property
    def may_name_any_class(self) -> bool:
        """Only a language model may answer with a class that it was not shown."""
        return self.model.traits.reads_text

    @property
    def needs_every_vote(self) -> bool:
        """A server that gives no vote now may give one later, so its silence settles nothing."""
        return self.model.traits.is_metered

    def fit(self, x: Context, y: Floats) -> ModelWithContext:
        return ModelWithContext(self.model, x.take(slice(self.model.traits.max_rows)))

    def ask(self, fitted: ModelWithContext, x: Context) -> Prediction:
        model = self.model
        if isinstance(model, RetrievesRows):
            model = model.as_ensemble_member()
        return ModelWithContext(model, fitted.context).prediction(x)


# How a kind of model is fitted and asked. Labels are numbers, or places among `classes`.
Trainer = EstimatorTrainer | ContextTrainer


@dataclasses.dataclass(eq=False)
class Member:
    """A part that is empty, or has one class, is not `asked`. One that fails casts no vote."""

    asked: bool
    fitted: Any = None
    only_class: Any = None
    own_row: Any = None
    failure: str | None = None  # Of the fit, or else the latest of a prediction.

    @classmethod
    def fit(cls, trainer: Trainer, x: Any, y: Floats) -> "Member":
        if not len(y):
            return cls(asked=False)
        if trainer.classes and not np.ptp(y) and not trainer.may_name_any_class:
            return cls(asked=False, only_class=trainer.classes[int(y[0])])
        own_row = take(x, np.arange(1))
        try:
            return cls(asked=True, fitted=trainer.fit(x, y), own_row=own_row)
        except RefitError as error:
            return cls(asked=True, failure=str(error))

    def vote(self, trainer: Trainer, x: Any) -> Prediction:
        """[rows, outputs], with NaN where it casts no vote."""
        votes = Prediction.of(np.full((len(x), len(trainer.classes) or 1), np.nan))
        if self.only_class is not None:
            votes.values[:] = [each == self.only_class for each in trainer.classes]
        elif self.fitted is not None:
            self._fill(votes, trainer, x, np.arange(len(x)))
        return votes

    def _attempt(self, trainer: Trainer, x: Any) -> Prediction | None:
        try:
            return trainer.ask(self.fitted, x)
        except RefitError as error:
            self.failure = str(error)
            return None

    def _fill(self, votes: Prediction, trainer: Trainer, x: Any, rows: Indices) -> None:
        """A batch that fails is halved, so that no vote depends on the other queries."""
        is_whole = len(rows) == len(x)
        if (answer := self._attempt(trainer, x if is_whole else take(x, rows))) is not None:
            valid = np.isfinite(answer.values).all(axis=1) & np.isfinite(answer.rounding)
            votes.values[rows[valid]] = answer.values[valid]
            votes.rounding[rows[valid]] = answer.rounding[valid]
        # A part that cannot predict a row of its own is not asked about each query.
        elif len(rows) > 1 and not (is_whole and self._attempt(trainer, self.own_row) is None):
            for half in np.array_split(rows, 2):
                self._fill(votes, trainer, x, half)


def _median(votes: Floats) -> Floats:
    ordered = np.sort(votes, axis=0)
    cast = (~np.isnan(votes)).sum(axis=0)
    low, high = np.take_along_axis(ordered, np.array([(cast - 1) // 2, cast // 2]), axis=0)
    return np.asarray(np.where(low == high, low, low / 2 + high / 2))


class Poll(NamedTuple):
    """What each part predicts, as [parts, queries, ...], and whether it ran the model."""

    values: Floats
    rounding: Floats
    asked: Flags
    of_classes: bool

    @classmethod
    def of(cls, asked: Sequence[bool], votes: Sequence[Prediction], trainer: Trainer) -> "Poll":
        poll = cls(*Prediction.stack(votes), np.array(asked), bool(trainer.classes))
        if trainer.needs_every_vote:
            poll.values[:, poll.failed] = np.nan
        return poll

    @property
    def predictions(self) -> Prediction:
        return Prediction(self.values, self.rounding)

    @property
    def votes(self) -> Floats:
        """[parts, queries]: a number, or a class's place. NaN is no vote."""
        first = self.values[..., 0]
        if not self.of_classes:
            return first
        return np.where(np.isnan(first), first, self.values.argmax(axis=-1))

    @property
    def failed(self) -> Flags:
        """For each query, whether some part that ran the model has no vote."""
        return np.asarray(np.isnan(self.values[self.asked, :, 0]).any(axis=0))

    def with_a_class_in_front(self) -> "Poll":
        """The same poll with one more class, for which no part votes, and which wins every tie."""
        lowest = self.values.min(axis=-1, keepdims=True) - _FAR_BEHIND
        return self._replace(values=np.concatenate([lowest, self.values], axis=-1))

    def result(self, *, shares: bool = False) -> Prediction:
        """The median, or each class's count of votes or its share. The first highest wins."""
        votes = self.votes
        if self.of_classes:
            values = (votes[..., None] == np.arange(self.values.shape[-1])).sum(axis=0)
            values = values / (np.maximum(values.sum(axis=1, keepdims=True), 1) if shares else 1)
            rounding = np.zeros(len(values))
        else:
            values = _median(votes)[:, None]
            low, high = (_median(votes + sign * self.rounding) for sign in (-1, 1))
            rounding = np.nan_to_num(high - low)
        # Parts of one class vote unasked. They must not hide that the model can answer nothing.
        needed = votes[self.asked] if self.asked.any() else votes
        answered = np.asarray(~np.isnan(needed).all(axis=0))
        return Prediction(np.where(answered[:, None], values, np.nan), rounding)

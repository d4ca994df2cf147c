"""One part's copy of the model. A deployed `Vote` and its audit both fit and ask it here."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from iclaudit.audit.blackbox.answers import Reader, blamed_on
from iclaudit.audit.blackbox.fitted import InContext
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.support.table_models import Copies
from iclaudit.tables.context import Context, Floats, Indices


def take(x: Any, rows: Indices) -> Any:
    """These rows of a DataFrame, an array or a context."""
    if isinstance(x, Context):
        return x.take(rows)
    return x.iloc[rows].reset_index(drop=True) if isinstance(x, pd.DataFrame) else x[rows]


class Trainer(Protocol):
    """How a kind of model is fitted and asked. Labels are numbers, or places among `classes`."""

    @property
    def classes(self) -> Sequence[Any]: ...

    @property
    def may_name_any_class(self) -> bool:
        """Only a language model may answer with a class that it was not shown."""

    @property
    def needs_every_vote(self) -> bool:
        """A server that gives no vote now may give one later, so its silence settles nothing."""

    def fit(self, x: Any, y: Floats) -> Any: ...

    def ask(self, fitted: Any, x: Any) -> Prediction: ...


class EstimatorTrainer(NamedTuple):
    """`read` is `Reader.predictions`, or in an audit `Reader.scores`, whose winner is the same."""

    name: str
    copies: Copies
    classes: Sequence[Any]
    read: Callable[[Any, Any, Sequence[Any]], Floats]
    may_name_any_class: bool = False
    needs_every_vote: bool = False

    @classmethod
    def of(cls, name: str, estimator: Any, classes: Sequence[Any]) -> "EstimatorTrainer":
        return cls(name, Copies(estimator, seeded=True), classes, Reader(name).predictions)

    def labels(self, y: Floats) -> Any:
        return np.array(self.classes)[y.astype(np.intp)] if self.classes else y.copy()

    def fit(self, x: Any, y: Floats) -> Any:
        with blamed_on(self.name):
            return self.copies.fit(x, self.labels(y))

    def ask(self, fitted: Any, x: Any) -> Prediction:
        with blamed_on(self.name):
            return Prediction.of(self.read(fitted, x, self.classes))


class ContextTrainer(NamedTuple):
    """For a model that takes its part as a context, and is scaled by that part alone."""

    model: Model
    classes: Sequence[Any]

    @property
    def may_name_any_class(self) -> bool:
        return self.model.reads_text

    @property
    def needs_every_vote(self) -> bool:
        return math.isfinite(self.model.runs_left())

    def fit(self, x: Context, y: Floats) -> InContext:
        return InContext(self.model.as_a_part(), x.take(slice(self.model.max_rows)))

    def ask(self, fitted: InContext, x: Context) -> Prediction:
        return fitted.prediction(x)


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
            votes.values[:] = np.arange(len(trainer.classes)) == trainer.classes.index(
                self.only_class
            )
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

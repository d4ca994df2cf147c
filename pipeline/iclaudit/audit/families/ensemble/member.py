"""The members of a partition ensemble: how each is fitted, and how their votes are aggregated.

A deployed `Vote` and its audit both run this code, so that a proof is about the deployed model.
"""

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

# A class whose score is this far below the lowest one gets no vote, even allowing for rounding.
_FAR_BEHIND = 1e6


def take(x: Any, rows: Indices) -> Any:
    """Return the selected `rows` of `x`, which is a DataFrame, an array or a context."""
    if isinstance(x, Context):
        return x.take(rows)
    return x.iloc[rows].reset_index(drop=True) if isinstance(x, pd.DataFrame) else x[rows]


class EstimatorTrainer(NamedTuple):
    """The way to fit and query ensemble members that are copies of a scikit-learn estimator.

    Attributes:
        name: What error messages call the estimator.
        copies: The factory that fits a fresh copy.
        classes: The classes, or nothing for regression.
        read: The function that gets [queries, outputs] from a fitted copy. It is
            `OutputReader.predictions`, or in an audit `OutputReader.scores`, whose winning class is
            the same.
        may_name_any_class: Whether a member may predict a class that its part does not have.
        needs_every_vote: Whether one member's failure on a query voids all votes on that query.
    """

    name: str
    copies: Copies
    classes: Sequence[Any]
    read: Callable[[Any, Any, Sequence[Any]], Floats]
    may_name_any_class: bool = False
    needs_every_vote: bool = False

    @classmethod
    def of(cls, name: str, estimator: Any, classes: Sequence[Any]) -> "EstimatorTrainer":
        """Return a trainer whose members are seeded copies of an estimator.

        Args:
            name: What error messages call the estimator.
            estimator: The unfitted estimator. A `random_state` of None is set to 0 in its copies.
            classes: The classes, or nothing for regression.
        """
        return cls(name, Copies(estimator, seeded=True), classes, OutputReader(name).predictions)

    def labels(self, y: Floats) -> Any:
        """Return encoded labels `y` as the estimator takes them: as classes, or else as numbers."""
        return np.array(self.classes)[y.astype(np.intp)] if self.classes else y.copy()

    def fit(self, x: Any, y: Floats) -> Any:
        """Return a copy of the estimator fitted to features `x` and encoded labels `y`.

        Raises:
            RefitError: If the estimator raises an error.
        """
        with failures_as_refit_errors(self.name):
            return self.copies.fit(x, self.labels(y))

    def predict(self, fitted: Any, x: Any) -> Prediction:
        """Return a `fitted` estimator's prediction for the queries `x`.

        Raises:
            RefitError: If the estimator raises an error.
        """
        with failures_as_refit_errors(self.name):
            return Prediction.of(self.read(fitted, x, self.classes))


class ContextTrainer(NamedTuple):
    """The way to fit and query ensemble members that learn in context from their part's rows.

    Any scaling of the features is computed from the member's own part, so that an edit of one part
    cannot affect another member.

    Attributes:
        model: The base model, which all members share.
        classes: The classes, or nothing for regression.
    """

    model: Model
    classes: Sequence[Any]

    @property
    def may_name_any_class(self) -> bool:
        """Whether a member may predict a class that its part lacks, as a language model may."""
        return self.model.traits.reads_text

    @property
    def needs_every_vote(self) -> bool:
        """Whether one member's failure on a query voids all votes on that query.

        That is so for a server: a request that fails may succeed later, so it is no abstention.
        """
        return self.model.traits.is_metered

    def fit(self, x: Context, y: Floats) -> ModelWithContext:
        """Pair the model with as many rows of the part `x` as it holds. `y` is not needed."""
        return ModelWithContext(self.model, x.take(slice(self.model.traits.max_rows)))

    def predict(self, fitted: ModelWithContext, x: Context) -> Prediction:
        """Return the model's prediction for the queries `x`, from the context in `fitted`."""
        model = self.model
        if isinstance(model, RetrievesRows):
            model = model.as_ensemble_member()
        return ModelWithContext(model, fitted.context).prediction(x)


# Either kind of trainer takes labels that are numbers, or indices into its `classes`.
Trainer = EstimatorTrainer | ContextTrainer


@dataclasses.dataclass(eq=False)
class Member:
    """One member of a partition ensemble: a copy of the model, fitted to one part of the rows.

    A member abstains if its part is empty, and wherever its fit or its prediction fails. A pickled
    `Vote` stores the attributes under these names.

    Attributes:
        asked: Whether the model is run. It is not if the part is empty, or `only_class` is set.
        fitted: The fitted model, or None if it was not run or its fit failed.
        only_class: The class that the member always votes for, if its part has no other.
        own_row: The part's first row, which tests whether the fitted model can predict at all.
        failure: The error message of the fit, or else of the latest prediction that failed.
    """

    asked: bool
    fitted: Any = None
    only_class: Any = None
    own_row: Any = None
    failure: str | None = None

    @classmethod
    def fit(cls, trainer: Trainer, x: Any, y: Floats) -> "Member":
        """Return a member fitted to one part. A fit that fails is recorded, and not raised.

        Args:
            trainer: The way to fit the model.
            x: The part's features, in the format that the trainer takes.
            y: [rows]. Its labels, as numbers or as indices into the trainer's classes.
        """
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
        """Return the member's prediction for some queries.

        Args:
            trainer: The way to query the fitted model.
            x: The queries, in the format that the trainer takes.

        Returns:
            A prediction of the shape [queries, outputs], with NaN where the member abstains.
        """
        votes = Prediction.of(np.full((len(x), len(trainer.classes) or 1), np.nan))
        if self.only_class is not None:
            votes.values[:] = [each == self.only_class for each in trainer.classes]
        elif self.fitted is not None:
            self._fill_votes(votes, trainer, x, np.arange(len(x)))
        return votes

    def _try_predict(self, trainer: Trainer, x: Any) -> Prediction | None:
        """Return the member's prediction for the queries `x`, or note its failure and give None."""
        try:
            return trainer.predict(self.fitted, x)
        except RefitError as error:
            self.failure = str(error)
            return None

    def _fill_votes(self, votes: Prediction, trainer: Trainer, x: Any, rows: Indices) -> None:
        """Write the member's finite predictions for a batch of queries into `votes`.

        A batch that fails is halved and tried again, so that one bad query costs no other its vote.

        Args:
            votes: [queries, outputs], which is changed in place.
            trainer: The way to query the fitted model.
            x: All queries.
            rows: The indices of those in the batch.
        """
        is_whole = len(rows) == len(x)
        prediction = self._try_predict(trainer, x if is_whole else take(x, rows))
        if prediction is not None:
            valid = np.isfinite(prediction.values).all(axis=1) & np.isfinite(prediction.rounding)
            votes.values[rows[valid]] = prediction.values[valid]
            votes.rounding[rows[valid]] = prediction.rounding[valid]
            return
        if len(rows) <= 1:
            return
        # A member that cannot even predict a row of its own would fail on every single query.
        if is_whole and self._try_predict(trainer, self.own_row) is None:
            return
        for half in np.array_split(rows, 2):
            self._fill_votes(votes, trainer, x, half)


def _median(votes: Floats) -> Floats:
    """Return each query's median of the `votes`, [parts, queries], ignoring those that are NaN."""
    ordered = np.sort(votes, axis=0)
    cast = (~np.isnan(votes)).sum(axis=0)
    low, high = np.take_along_axis(ordered, np.array([(cast - 1) // 2, cast // 2]), axis=0)
    return np.asarray(np.where(low == high, low, low / 2 + high / 2))


class Poll(NamedTuple):
    """The predictions of all members of an ensemble for some queries, before they are aggregated.

    Attributes:
        values: [parts, queries, outputs]. A number, or a score for each class. NaN is no vote.
        rounding: [parts, queries]. A bound on the rounding error of those values.
        asked: [parts]. Whether each member ran the model, as in `Member.asked`.
        of_classes: Whether the members predict classes, and not numbers.
    """

    values: Floats
    rounding: Floats
    asked: Flags
    of_classes: bool

    @classmethod
    def of(cls, asked: Sequence[bool], votes: Sequence[Prediction], trainer: Trainer) -> "Poll":
        """Collect the members' predictions into a poll.

        Args:
            asked: Whether each member ran the model.
            votes: Each member's prediction, [queries, outputs].
            trainer: The members' trainer. If it needs every vote, a query on which any member
                failed gets no votes at all.
        """
        poll = cls(*Prediction.stack(votes), np.array(asked), bool(trainer.classes))
        if trainer.needs_every_vote:
            poll.values[:, poll.failed] = np.nan
        return poll

    @property
    def predictions(self) -> Prediction:
        """The members' outputs and their rounding, as a prediction of [parts, queries, outputs]."""
        return Prediction(self.values, self.rounding)

    @property
    def votes(self) -> Floats:
        """Each member's number or class index, as [parts, queries], with NaN for an abstention."""
        first = self.values[..., 0]
        if not self.of_classes:
            return first
        return np.where(np.isnan(first), first, self.values.argmax(axis=-1))

    @property
    def failed(self) -> Flags:
        """For each query, whether some member ran the model and still gave no vote."""
        return np.asarray(np.isnan(self.values[self.asked, :, 0]).any(axis=0))

    def with_new_first_class(self) -> "Poll":
        """Return the poll with one more class, which gets no vote but would win every tie.

        It stands for a class that an attacker makes up, with a name that sorts before all others.
        """
        lowest = self.values.min(axis=-1, keepdims=True) - _FAR_BEHIND
        return self._replace(values=np.concatenate([lowest, self.values], axis=-1))

    def result(self, *, shares: bool = False) -> Prediction:
        """Aggregate the votes into the ensemble's prediction: a median, or each class's count.

        Args:
            shares: Whether to give each class's share of the votes cast, in place of its count.

        Returns:
            A prediction of the shape [queries, outputs], in which the first highest class wins. It
            is NaN where all members that ran the model failed.
        """
        votes = self.votes
        if self.of_classes:
            values = (votes[..., None] == np.arange(self.values.shape[-1])).sum(axis=0)
            total = np.maximum(values.sum(axis=1, keepdims=True), 1) if shares else 1
            values = values / total
            rounding = np.zeros(len(values))
        else:
            values = _median(votes)[:, None]
            # A median is monotone in each vote, so these two enclose the true one.
            low, high = (_median(votes + sign * self.rounding) for sign in (-1, 1))
            rounding = np.nan_to_num(high - low)
        # A part with a single class votes without running the model. Such votes must not hide that
        # the model failed wherever it was run.
        model_votes = votes[self.asked] if self.asked.any() else votes
        has_prediction = np.asarray(~np.isnan(model_votes).all(axis=0))
        return Prediction(np.where(has_prediction[:, None], values, np.nan), rounding)

"""The partition ensemble as a scikit-learn estimator, which `Vote` and its audit both run."""

import dataclasses
import itertools
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import MetaEstimatorMixin
from sklearn.exceptions import FitFailedWarning
from sklearn.utils import ClassifierTags, RegressorTags, check_array, get_tags, validation
from sklearn.utils.metaestimators import available_if
from typing_extensions import override

from iclaudit.audit.core.goal import certify_goal
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.families.common.deployed import DeployedEstimator, refuse_unless_repeatable
from iclaudit.audit.families.common.encoding import (
    as_frame,
    checked_sources,
    context_of,
    queries_of,
)
from iclaudit.audit.families.ensemble import partition
from iclaudit.audit.families.ensemble.counting import certified_flips
from iclaudit.audit.families.ensemble.member import (
    ContextTrainer,
    EstimatorTrainer,
    Member,
    Poll,
    Trainer,
    take,
)
from iclaudit.audit.settings import MAX_PARTS
from iclaudit.support.errors import InputError
from iclaudit.support.table_models import kind_of, model_name
from iclaudit.tables.context import Floats, Indices


def is_estimator(model: Any) -> bool:
    """Return whether a `model` follows scikit-learn's interface of `fit` and `predict`.

    A Keras model has both methods too, but it is callable, and gets its context with each call.
    """
    return hasattr(model, "fit") and hasattr(model, "predict") and not callable(model)


class BaseVote(MetaEstimatorMixin, DeployedEstimator):  # type: ignore[misc]
    """A partition ensemble: copies of a model that vote, each fitted on its own part of the rows.

    This is deep partition aggregation (Levine and Feizi, arXiv 2006.14768), with a median for
    numbers. The public `Vote` adds only the loading of models by name, and pickling.

    Args:
        estimator: A scikit-learn estimator, or a `Model`.
        parts: The number of parts.
        options: Options of `audit_table` for the model.

    Attributes:
        members_: The fitted member of each part.
        classes_: The sorted classes, if the ensemble classifies.
        has_sources_: Whether the rows were partitioned by their sources, and not their features.
    """

    def __init__(
        self, estimator: Any, parts: int = 15, *, options: Mapping[str, Any] | None = None
    ) -> None:
        self.estimator = estimator
        self.parts = parts
        self.options = options

    def _refits_an_estimator(self) -> bool:
        """Return whether each part gets a fitted copy of an estimator, rather than a context."""
        return is_estimator(self.estimator)

    def __sklearn_tags__(self) -> Any:
        tags, kind = super().__sklearn_tags__(), self._declared_kind()
        tags.target_tags.required = True
        if kind and hasattr(self.estimator, "__sklearn_tags__"):
            member_tags = get_tags(self.estimator)
            tags.input_tags.allow_nan = member_tags.input_tags.allow_nan
            tags.input_tags.positive_only = member_tags.input_tags.positive_only
        if kind == "classifier" or hasattr(self, "classes_"):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def _declared_kind(self) -> str | None:
        """Return the base estimator's type, such as "classifier", or None if it is not known."""
        return kind_of(self.estimator) if self._refits_an_estimator() else None

    def _checked_parts(self) -> int:
        """Return the number of parts, or raise an `InputError` if it is not a valid one."""
        whole = isinstance(self.parts, numbers.Integral) and not isinstance(self.parts, bool)
        if not (whole and 1 <= self.parts <= MAX_PARTS):
            raise InputError(
                f"`parts` must be a whole number from 1 to {MAX_PARTS:,}, not {self.parts!r}."
            )
        return int(self.parts)

    def _model(self) -> Model:
        """Return the model that is given each part as its context."""
        assert isinstance(self.estimator, Model)
        return self.estimator

    def _validated_features(self, x: Any, *, reset: bool) -> Any:
        """Check the shape of a table of features, and return it as a DataFrame or an array.

        Dtypes and missing values are left for the base estimator to judge.

        Args:
            x: The table, or a list of texts.
            reset: Whether to record the number and names of the columns, as `fit` does. Otherwise
                they are checked against the recorded ones.
        """
        if not isinstance(x, pd.DataFrame):
            is_listed = isinstance(x, list | pd.Series | np.ndarray)
            if is_listed and isinstance(next(iter(x), None), str):
                return np.asarray(x, object)
            x = check_array(x, dtype=None, ensure_all_finite=False, estimator=self)
        elif x.empty:
            raise InputError("X has no rows, or no columns.")
        return validation.validate_data(self, x, reset=reset, skip_check_array=True)

    @property
    def _classes(self) -> tuple[Any, ...]:
        """The fitted classes as plain Python values, or an empty tuple for regression."""
        return tuple(self.classes_.tolist()) if hasattr(self, "classes_") else ()

    def fit(self, X: Any, y: Any, source: Any = None) -> Self:  # noqa: N803
        """Split the rows into parts by a hash, and fit a copy of the model to each part.

        A part that is empty, or whose fit fails, casts no vote. Failed fits give a
        `FitFailedWarning`. The order of the rows makes no difference.

        Args:
            X: The features, [rows, features], as a DataFrame or an array; or a list of texts.
            y: The labels, [rows].
            source: Who supplied each row, [rows], such as a user or a vendor. All rows of one
                source then share a part, and `certify` counts sources in place of rows.

        Returns:
            The fitted ensemble itself.

        Raises:
            InputError: If an argument or `parts` is not valid, or if every fit fails.
        """
        x = self._validated_features(X, reset=True)
        model = None if self._refits_an_estimator() else self._model()
        kind = "classifier" if model and model.traits.classifies else self._declared_kind()
        classifies = kind == "classifier" if kind else None
        labels = self._fit_labels(y, classifies, keeps_unused=model is not None)
        source = None if source is None else checked_sources(source)
        validation.check_consistent_length(x, labels, source)
        self.has_sources_ = source is not None
        if model is None:
            self._fit_estimators(x, labels, source)
        else:
            name = str(getattr(y, "name", "") or "label")
            self._fit_in_context(model, as_frame(x), name, labels, source)
        return self

    def _split(self, x: Any, y: Floats, source: Any) -> list[Indices]:
        """Return the indices of each part's rows, by the hash of `source` if given, or of `x`."""
        return partition.table_keys(x).split(y, self._checked_parts(), source)

    def _fit_members(self, trainer: Trainer, x: Any, y: Floats, parts: list[Indices]) -> None:
        """Fit one member to each of the `parts`, which index the features `x` and labels `y`."""
        self._trainer = trainer
        self.members_ = [Member.fit(trainer, take(x, rows), y[rows]) for rows in parts]

    def _estimator_trainer(self) -> EstimatorTrainer:
        return EstimatorTrainer.of(model_name(self.estimator), self.estimator, self._classes)

    def _fit_estimators(self, x: Any, y: Floats, source: Any) -> None:
        """Fit a copy of the scikit-learn estimator to each part, and report the fits that fail.

        Args:
            x: The features.
            y: [rows]. The labels, as numbers or as indices into the classes.
            source: The name of each row's source, or None.
        """
        trainer = self._estimator_trainer()
        parts = self._split(x, y, source)
        self._fit_members(trainer, x, y, parts)
        is_fitted = [member.fitted is not None for member in self.members_]
        unfitted = [rows for rows, done in zip(parts, is_fitted, strict=True) if not done]
        if any(map(len, unfitted)) and len(self._classes) != 1:
            # A fault of the table or of the estimator must not pass for that of a small part. So
            # the unfitted parts are tried together with one that worked. If that fails too, the
            # estimator is fitted to all rows, where it raises its own error if the fault is real.
            fitted = list(itertools.compress(parts, is_fitted))
            rows = np.concatenate([*unfitted, *fitted[:1]])
            try:
                trainer.fit(take(x, rows), y[rows])
            except RefitError:
                trainer.copies.fit(take(x, np.arange(len(y))), trainer.labels(y))
        failures = [member.failure for member in self.members_ if member.failure]
        if failures and not any(is_fitted):
            raise RefitError(
                "No part could be fitted. Try fewer parts, so that each has more rows. "
                f"{failures[0]}"
            )
        if failures:
            warnings.warn(
                f"{len(failures)} of {len(parts)} parts could not be fitted, and cast no vote. "
                f"The first failure was: {failures[0]}",
                FitFailedWarning,
                stacklevel=3,
            )

    def _fit_in_context(
        self, model: Model, frame: pd.DataFrame, label: str, y: Floats, source: Any
    ) -> None:
        """Encode the rows, and give each member its part of them as the context of a model.

        Args:
            model: The in-context model that all members share.
            frame: The features.
            label: The name of the label.
            y: [rows]. The labels, as numbers or as indices into the classes.
            source: The name of each row's source, or None.
        """
        context = context_of(frame, label, y, getattr(self, "classes_", None), model, source)
        model.on(context)  # This loads the model, and raises if it cannot take the table.
        self._table = frame, label, y, source
        self._context = context
        # One vector can be written in many ways, so its numbers are hashed, and not its text.
        vectors = {
            name: column.decode(cells)
            for name, column, cells in zip(frame, context.features, context.x.T, strict=False)
            if column.type == "vector"
        }
        hashed = frame.copy(deep=False)
        for name, cells in vectors.items():
            hashed[name] = cells
        parts = self._split(hashed, y, source)
        self._fit_members(ContextTrainer(model, self._classes), context, y, parts)

    def poll(self, X: Any, trainer: Trainer | None = None) -> Poll:  # noqa: N803
        """Return every member's raw outputs, before they are aggregated.

        Most callers want `votes`, which gives a plain array.

        Args:
            X: The queries, with the columns that `fit` was given.
            trainer: Another way to query the members. An audit passes its own, which reads class
                scores and shares the audit's caches.

        Returns:
            A `Poll`, whose `values` are [parts, queries, outputs], with NaN where a member casts
            no vote.
        """
        return self._poll(X, trainer, certifies=False)

    def _poll(self, x: Any, trainer: Trainer | None, *, certifies: bool) -> Poll:
        """Validate and encode some queries, and return every member's outputs for them.

        Args:
            x: The queries, with the columns that `fit` was given.
            trainer: The way to query the members, or None for the one that fitted them.
            certifies: Whether to check first that an in-context model is repeatable.
        """
        validation.check_is_fitted(self, "members_")
        x = self._validated_features(x, reset=False)
        if not isinstance(self._trainer, ContextTrainer):
            return self._ask_members(trainer or self._trainer, x)
        queries = queries_of(self._context.columns, as_frame(x), self._trainer.model)
        if trainer:
            return self._ask_members(trainer, queries)
        with self._for_one_call(self._trainer.model) as model:
            if certifies:
                context = dataclasses.replace(self._context, columns=queries.columns)
                refuse_unless_repeatable(model.on(context), context, queries.x)
            return self._ask_members(self._trainer._replace(model=model), queries)

    def _ask_members(self, trainer: Trainer, x: Any) -> Poll:
        """Return every member's outputs for the queries `x`, which are in the trainer's format."""
        votes = [member.vote(trainer, x) for member in self.members_]
        return Poll.of([member.asked for member in self.members_], votes, trainer)

    def _poll_or_raise(self, x: Any, *, certifies: bool = False) -> Poll:
        """Return every member's outputs for some queries, each of which must get a prediction.

        Args:
            x: The queries, with the columns that `fit` was given.
            certifies: Whether to check first that an in-context model is repeatable.

        Raises:
            InputError: If the ensemble has no prediction for some query.
        """
        poll = self._poll(x, None, certifies=certifies)
        has_no_vote = np.isnan(poll.result().values[:, 0])
        if has_no_vote.any():
            failures = (member.failure for member in self.members_ if member.failure)
            cause = next(failures, "The model's predictions are not finite.")
            raise InputError(f"No part could vote on row {has_no_vote.argmax()} of X. {cause}")
        return poll

    def votes(self, X: Any) -> Floats:  # noqa: N803
        """Return the vote of each part's copy of the model on each query.

        Args:
            X: The queries, with the columns that `fit` was given.

        Returns:
            [parts, queries]. A number, or the index of a class in `classes_`. NaN is no vote.

        Raises:
            InputError: If no part can vote on some query.
        """
        return self._poll_or_raise(X).votes

    def predict(self, X: Any) -> Any:  # noqa: N803
        """Predict the median of the parts' numbers, or the class with the most votes.

        A tie between classes goes to the one that comes first in `classes_`.

        Args:
            X: The queries, with the columns that `fit` was given.

        Returns:
            [queries]. A number or a class for each.

        Raises:
            InputError: If no part can vote on some query.
        """
        values = self._poll_or_raise(X).result().values
        return self.classes_[values.argmax(axis=1)] if self._classes else values[:, 0]

    @override
    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        """Return, for each query, a certified lower bound on the poisoned rows that meet a goal.

        A member whose part is not edited keeps its vote, and a row or a source lies in one part. So
        it takes as many as there are votes to change (Levine and Feizi, arXiv 2006.14768). The
        arguments are those of `certify`.
        """
        poll = self._poll_or_raise(x, certifies=True)
        must_change_class = move is None and threshold is None
        if must_change_class and self._may_get_a_new_class(kind):
            poll = poll.with_new_first_class()
        clean = poll.result(shares=not must_change_class)
        flips = np.empty(len(clean.values))
        for query in range(len(flips)):
            prediction = Prediction(clean.values[[query]], clean.rounding[[query]])
            goal = certify_goal(prediction, poll.of_classes, move, threshold)
            flips[query] = certified_flips(goal, poll.values[:, [query]], poll.rounding[:, [query]])
        # New features take a row out of one part and into another, unless its source decides.
        reaches_two_parts = kind in ("feature", "joint") and not self.has_sources_
        return np.ceil(flips / 2) if reaches_two_parts else flips

    def _classifies(self) -> bool:
        return bool(get_tags(self).estimator_type == "classifier")

    @available_if(_classifies)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:  # noqa: N803
        """Return each class's share of the votes that were cast on each query.

        Args:
            X: The queries, with the columns that `fit` was given.

        Returns:
            [queries, classes], in the order of `classes_`.

        Raises:
            InputError: If no part can vote on some query.
        """
        return self._poll_or_raise(X).result(shares=True).values

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:  # noqa: N803
        """Return the accuracy of the predicted classes, or the R² of the predicted numbers.

        Args:
            X: The queries, with the columns that `fit` was given.
            y: Their true labels, [queries].
            sample_weight: The weight of each query in the score, [queries]. By default all are 1.
        """
        from sklearn import metrics  # It is slow to import, and an audit does not need it.

        measure = metrics.accuracy_score if self._classifies() else metrics.r2_score
        return float(measure(y, self.predict(X), sample_weight=sample_weight))

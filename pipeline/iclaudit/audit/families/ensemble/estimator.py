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

from iclaudit.audit.core.goal import goal_of
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.families.common.deployed import DeployedEstimator, refuse_unless_repeatable
from iclaudit.audit.families.common.encoding import (
    as_frame,
    checked_sources,
    context_of,
    queries_of,
)
from iclaudit.audit.families.ensemble import partition
from iclaudit.audit.families.ensemble.counting import parts_to_turn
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
    """Copies of a model that vote, each fitted on its own part of the rows.

    The public `Vote` adds only the loading of models by name, and pickling.

    Args:
        estimator: A scikit-learn estimator, or a `Model`.
        parts: The number of parts.
        options: Options of `audit_table` for the model.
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
            own = get_tags(self.estimator)
            tags.input_tags.allow_nan = own.input_tags.allow_nan
            tags.input_tags.positive_only = own.input_tags.positive_only
        if kind == "classifier" or hasattr(self, "classes_"):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def _declared_kind(self) -> str | None:
        return kind_of(self.estimator) if self._refits_an_estimator() else None

    def _checked_parts(self) -> int:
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

    def _features(self, x: Any, *, reset: bool) -> Any:
        """Names, dtypes and gaps are left for the estimator to judge. Texts may come as a list."""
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
        return tuple(self.classes_.tolist()) if hasattr(self, "classes_") else ()

    def fit(self, X: Any, y: Any, source: Any = None) -> Self:  # noqa: N803
        """Fits a copy of the model to each part of the rows `X`, whose labels are `y`.

        `source` says who supplied each row. All the rows of one source then share a part.
        """
        x = self._features(X, reset=True)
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
        return partition.table_keys(x).split(y, self._checked_parts(), source)

    def _fit_members(self, trainer: Trainer, x: Any, y: Floats, parts: list[Indices]) -> None:
        self._trainer = trainer
        self.members_ = [Member.fit(trainer, take(x, rows), y[rows]) for rows in parts]

    def _estimator_trainer(self) -> EstimatorTrainer:
        return EstimatorTrainer.of(model_name(self.estimator), self.estimator, self._classes)

    def _fit_estimators(self, x: Any, y: Floats, source: Any) -> None:
        trainer = self._estimator_trainer()
        parts = self._split(x, y, source)
        self._fit_members(trainer, x, y, parts)
        is_fitted = [member.fitted is not None for member in self.members_]
        unfitted = [rows for rows, done in zip(parts, is_fitted, strict=True) if not done]
        if any(map(len, unfitted)) and len(self._classes) != 1:
            # A fault of the table or of the estimator must not pass for that of a small part.
            rows = np.concatenate([*unfitted, *list(itertools.compress(parts, is_fitted))[:1]])
            try:
                trainer.fit(take(x, rows), y[rows])
            except RefitError:
                trainer.copies.fit(take(x, np.arange(len(y))), trainer.labels(y))
        failures = [member.failure for member in self.members_ if member.failure]
        if failures and not any(is_fitted):
            raise RefitError(f"No part could be fitted. Try fewer. {failures[0]}")
        if failures:
            warnings.warn(
                f"{len(failures)} of {len(parts)} parts could not be fitted, and cast no vote. "
                f"The first: {failures[0]}",
                FitFailedWarning,
                stacklevel=3,
            )

    def _fit_in_context(
        self, model: Model, frame: pd.DataFrame, label: str, y: Floats, source: Any
    ) -> None:
        context = context_of(frame, label, y, getattr(self, "classes_", None), model, source)
        model.on(context)
        self._table = frame, label, y, source
        self._context = context
        # One vector has many spellings, so a row's part goes by its numbers.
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
        """Every part's prediction for each row. An audit passes its own `trainer`."""
        return self._poll(X, trainer, certifies=False)

    def _poll(self, x: Any, trainer: Trainer | None, *, certifies: bool) -> Poll:
        validation.check_is_fitted(self, "members_")
        x = self._features(x, reset=False)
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
        votes = [member.vote(trainer, x) for member in self.members_]
        return Poll.of([member.asked for member in self.members_], votes, trainer)

    def _answered(self, x: Any, *, certifies: bool = False) -> Poll:
        poll = self._poll(x, None, certifies=certifies)
        if (unanswered := np.isnan(poll.result().values[:, 0])).any():
            failures = (member.failure for member in self.members_ if member.failure)
            cause = next(failures, "The model's predictions are not finite.")
            raise InputError(f"No part could vote on row {unanswered.argmax()} of X. {cause}")
        return poll

    def votes(self, X: Any) -> Floats:  # noqa: N803
        """[parts, rows]: each part's number, or its class's place in `classes_`. NaN is no vote."""
        return self._answered(X).votes

    def predict(self, X: Any) -> Any:  # noqa: N803
        """For each row of `X`, the parts' median, or the class with most votes."""
        values = self._answered(X).result().values
        return self.classes_[values.argmax(axis=1)] if self._classes else values[:, 0]

    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        poll = self._answered(x, certifies=True)
        if (move, threshold) == (None, None) and self._may_get_a_new_class(kind):
            poll = poll.with_a_class_in_front()
        clean = poll.result(shares=(move, threshold) != (None, None))
        parts = np.empty(len(clean.values))
        for query in range(len(parts)):
            answer = Prediction(clean.values[[query]], clean.rounding[[query]])
            goal = goal_of(answer, poll.of_classes, move, threshold)
            parts[query] = parts_to_turn(goal, poll.values[:, [query]], poll.rounding[:, [query]])
        # New features take a row out of one part and into another, unless its source decides.
        is_double = kind in ("feature", "joint") and not self.has_sources_
        return np.ceil(parts / 2) if is_double else parts

    def _classifies(self) -> bool:
        return bool(get_tags(self).estimator_type == "classifier")

    @available_if(_classifies)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:  # noqa: N803
        """Each class's share of the votes."""
        return self._answered(X).result(shares=True).values

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:  # noqa: N803
        """The accuracy, or for numbers R²."""
        from sklearn import metrics  # It is slow to import, and an audit does not need it.

        measure = metrics.accuracy_score if self._classifies() else metrics.r2_score
        return float(measure(y, self.predict(X), sample_weight=sample_weight))

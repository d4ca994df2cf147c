"""`Vote`, the voting model as a scikit-learn estimator."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.exceptions import FitFailedWarning
from sklearn.utils import ClassifierTags, RegressorTags, check_array, get_tags, validation
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from iclaudit.adapters import adapt
from iclaudit.config.audit import MAX_PARTS, AuditSettings
from iclaudit.core.context import Floats
from iclaudit.core.model import Model
from iclaudit.defences import tally
from iclaudit.defences.members import FittedMembers, PromptedMembers
from iclaudit.defences.voting import Voting
from iclaudit.support.errors import InputError


def _is_estimator(model: Any) -> bool:
    """A Keras model has `fit` and `predict` too, but it is called with a context."""
    return hasattr(model, "fit") and hasattr(model, "predict") and not callable(model)


class Vote(MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Copies of `estimator` that vote, each fitted on its own part of the rows.

    A row's part is a hash of its features, so that one bad row spoils one vote. The answer is the
    parts' median, or the class with most votes; of those tied, the first in `classes_`.

    `estimator` is a regressor or classifier, or any other model that `audit_table` takes, with
    that function's `options` for it, such as `{"template": "row.txt"}`. Such a model predicts
    classes if `y` is text, true/false or categorical. A `random_state` of None is taken as 0.
    """

    def __init__(
        self, estimator: Any, parts: int = 15, *, options: Mapping[str, Any] | None = None
    ) -> None:
        self.estimator, self.parts, self.options = estimator, parts, options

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
        if not _is_estimator(self.estimator):
            return None
        try:
            return self.estimator.__sklearn_tags__().estimator_type  # type: ignore[no-any-return]
        except AttributeError:
            return getattr(self.estimator, "_estimator_type", None)

    def _checked_parts(self) -> int:
        whole = isinstance(self.parts, numbers.Integral) and not isinstance(self.parts, bool)
        if not (whole and 1 <= self.parts <= MAX_PARTS):
            raise InputError(
                f"`parts` must be a whole number from 1 to {MAX_PARTS:,}, not {self.parts!r}."
            )
        return int(self.parts)

    def _member(self) -> Model:
        return adapt(self.estimator, AuditSettings.parse(dict(self.options or {})))

    def audited_as(self) -> Model | None:
        """The model that an audit proves things of. A subclass may predict in another way."""
        return Voting(self._member(), self._checked_parts()) if type(self) is Vote else None

    def _features(self, x: Any, *, reset: bool) -> Any:
        """Names, dtypes and gaps are left for the estimator to judge. Texts may come as a list."""
        if not isinstance(x, pd.DataFrame):
            if isinstance(x, list | pd.Series | np.ndarray) and _holds_texts(x):
                return np.asarray(x, object)
            x = check_array(x, dtype=None, ensure_all_finite=False, estimator=self)
        elif x.empty:
            raise InputError("X has no rows, or no columns.")
        return validation.validate_data(self, x, reset=reset, skip_check_array=True)

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        parts, x, kind = self._checked_parts(), self._features(X, reset=True), self._declared_kind()
        if y is None:
            raise InputError("Vote requires y to be passed, but the target y is None.")
        labels = validation.column_or_1d(np.asarray(y), warn=True)
        validation.check_consistent_length(x, labels)
        if pd.isna(labels).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
            raise InputError("Input y contains NaN or infinity: every row needs a label.")
        member = None if _is_estimator(self.estimator) else self._member()
        spelled = labels.dtype.kind not in "iuf" or isinstance(
            getattr(y, "dtype", None), pd.CategoricalDtype
        )
        self.__dict__.pop("classes_", None)
        if kind == "classifier" or (kind is None and (spelled or (member and member.classifies))):
            labels = np.array(labels.tolist()) if _holds_other_objects(labels) else labels
            check_classification_targets(labels)
            known = getattr(getattr(y, "dtype", None), "categories", labels) if member else labels
            self.classes_ = np.unique(np.asarray(known))
            codes = np.searchsorted(self.classes_, labels).astype(np.float64)
        else:
            codes = check_array(labels, ensure_2d=False, dtype=np.float64, input_name="y")
        classes = getattr(self, "classes_", None)
        if member is not None:
            name = str(getattr(y, "name", None) or "label")
            self.members_: Any = PromptedMembers(Voting(member, parts), x, codes, classes, name)
            return self
        self.members_ = FittedMembers(self.estimator, parts, x, codes, classes)
        if failures := self.members_.failures:
            warnings.warn(
                f"{len(failures)} of {parts} parts could not be fitted, and cast no vote. "
                f"The first: {failures[0]}",
                FitFailedWarning,
                stacklevel=2,
            )
        return self

    def votes(self, X: Any) -> Floats:  # noqa: N803
        """[parts, rows]: each part's number, or its class's place in `classes_`. NaN is no vote."""
        validation.check_is_fitted(self, "members_")
        if isinstance(self.members_, PromptedMembers) and self.members_.voting.needs_every_vote:
            # A server's cap on requests is for each call, not for the life of the estimator.
            self.members_.voting = Voting(self._member(), self.members_.voting.parts)
        return self.members_.votes(self._features(X, reset=False))  # type: ignore[no-any-return]

    def predict(self, X: Any) -> Any:  # noqa: N803
        votes = self.votes(X)
        if not hasattr(self, "classes_"):
            return tally.median(votes)
        return self.classes_[tally.counts(votes, len(self.classes_)).argmax(axis=1)]

    def _classifies(self) -> bool:
        return bool(get_tags(self).estimator_type == "classifier")

    @available_if(_classifies)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:  # noqa: N803
        """Each class's share of the votes."""
        counts = tally.counts(self.votes(X), len(self.classes_))
        return np.asarray(counts / counts.sum(axis=1, keepdims=True))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:  # noqa: N803
        """The accuracy, or for numbers R²."""
        measure = metrics.accuracy_score if self._classifies() else metrics.r2_score
        return float(measure(y, self.predict(X), sample_weight=sample_weight))


def _holds_texts(x: Any) -> bool:
    return len(x) > 0 and isinstance(next(iter(x)), str)


def _holds_other_objects(labels: Any) -> bool:
    return labels.dtype == object and len(labels) > 0 and isinstance(labels[0], bool | np.bool_)

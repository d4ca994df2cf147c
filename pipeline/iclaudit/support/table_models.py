"""Fitting of fresh copies of a user's scikit-learn-style estimator, without TensorFlow."""

import copy
import sys
import traceback
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.support.pretrained import SharedWeights

Array = NDArray[Any]


def model_name(model: Any) -> str:
    """Return the name of `model` if it is a function or a class, and otherwise its class's name."""
    return str(getattr(model, "__qualname__", type(model).__name__))


def kind_of(estimator: Any) -> str | None:
    """Return the type of `estimator`, such as "classifier" or "regressor", or None if unknown."""
    try:
        kind = estimator.__sklearn_tags__().estimator_type
    except AttributeError:
        # Estimators that predate scikit-learn's tags declare their type only in this attribute.
        kind = getattr(estimator, "_estimator_type", None)
    if kind:
        return str(kind)
    return "classifier" if hasattr(estimator, "predict_proba") else None


def unset_seeds(estimator: Any) -> list[str]:
    """Return the names of `estimator`'s `random_state` parameters, nested too, that are None."""
    settings = estimator.get_params() if hasattr(estimator, "get_params") else {}
    return [name for name in settings if name.endswith("random_state") and settings[name] is None]


def _unfitted_copy(estimator: Any) -> Any:
    """Return a clone of `estimator`, or a deep copy if scikit-learn cannot clone it."""
    from sklearn.base import clone

    try:
        return clone(estimator, safe=False)
    except RuntimeError:
        # `clone` refuses a constructor that alters an argument, as CatBoost's does `cat_features`.
        return copy.deepcopy(estimator)


class Numbered:
    """A wrapper of a classifier fitted on class indices, which maps them back to the classes.

    Args:
        estimator: The fitted classifier, whose classes are 0, 1, and so on.
        classes: The real class for each index, which is kept in `classes_`.
    """

    def __init__(self, estimator: Any, classes: Array) -> None:
        self.estimator = estimator
        self.classes_ = classes

    def predict(self, x: Any) -> Array:
        """Return the predicted class, and not its index, for each row of `x`."""
        return np.asarray(self.classes_[np.asarray(self.estimator.predict(x), np.intp)])

    def predict_proba(self, x: Any) -> Any:
        """Return the class probabilities for the rows of `x`, of shape [rows, classes]."""
        return self.estimator.predict_proba(x)[:, : len(self.classes_)]


class Copies:
    """A factory that fits a fresh copy of one estimator on each data set that it is given.

    Args:
        estimator: The estimator to copy, which is never changed.
        seeded: Whether to set each `random_state` of None to 0. Without that, the randomness of a
            refit could be mistaken for the effect of an edit to the data.

    Attributes:
        seeds: The names of the parameters that were set to 0.
        numbered_classes: Whether any fit has had to replace the classes with their indices.
    """

    def __init__(self, estimator: Any, *, seeded: bool) -> None:
        self._template = _unfitted_copy(estimator)
        self._weights = SharedWeights()
        self.seeds = unset_seeds(estimator) if seeded else []
        self.numbered_classes = False
        if self.seeds:
            self._template.set_params(**dict.fromkeys(self.seeds, 0))

    def _fit(self, x: Any, y: Any) -> Any:
        """Fit a new copy of the estimator on `x` and `y`, reusing any loaded pretrained network."""
        fitted = _unfitted_copy(self._template)
        with self._weights.in_use():
            fitted.fit(x, y)
        return fitted

    def fit(self, x: Any, y: Any) -> Any:
        """Return a new copy of the estimator, fitted on the features `x` and the labels `y`.

        A classifier that accepts only the classes 0, 1, ... is fitted on class indices, and
        returned in a `Numbered` wrapper.
        """
        try:
            return self._fit(x, y)
        except ValueError as error:
            # XGBoost takes only the classes 0, 1, ..., with none missing. Any other fault that it
            # finds is raised again by the second fit.
            if not _was_raised_by_xgboost_classifier(error):
                raise
        classes, indices = np.unique(y, return_inverse=True)
        fitted = self._fit(x, indices)
        self.numbered_classes = True
        return Numbered(fitted, classes)


def _was_raised_by_xgboost_classifier(error: Exception) -> bool:
    """Return whether an `error` comes from XGBoost's classifier, however deep in a pipeline."""
    xgboost = sys.modules.get("xgboost")
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return xgboost is not None and isinstance(frame.f_locals.get("self"), xgboost.XGBClassifier)

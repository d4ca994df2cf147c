"""Fitting copies of a user's estimator. Nothing here imports TensorFlow."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.support.pretrained import SharedWeights

Array = NDArray[Any]


def model_name(model: Any) -> str:
    return str(getattr(model, "__qualname__", type(model).__name__))


def kind_of(estimator: Any) -> str | None:
    """Such as "classifier" or "regressor"; None if the estimator does not show it."""
    try:
        kind = estimator.__sklearn_tags__().estimator_type
    except AttributeError:
        kind = getattr(estimator, "_estimator_type", None)
    return kind or ("classifier" if hasattr(estimator, "predict_proba") else None)


def unset_seeds(estimator: Any) -> list[str]:
    settings = estimator.get_params() if hasattr(estimator, "get_params") else {}
    return [name for name in settings if name.endswith("random_state") and settings[name] is None]


def _unfitted_copy(estimator: Any) -> Any:
    from sklearn.base import clone

    try:
        return clone(estimator, safe=False)
    except RuntimeError:  # It alters its arguments, as CatBoost does with `cat_features`.
        return copy.deepcopy(estimator)


class Numbered:
    """A classifier that was fitted on the places of `classes_`, and answers with their names."""

    def __init__(self, estimator: Any, classes: Array) -> None:
        self.estimator = estimator
        self.classes_ = classes

    def predict(self, x: Any) -> Array:
        return np.asarray(self.classes_[np.asarray(self.estimator.predict(x), np.intp)])

    def predict_proba(self, x: Any) -> Any:
        return self.estimator.predict_proba(x)[:, : len(self.classes_)]


class Copies:
    """Fits fresh copies of an estimator.

    If `seeded`, each `random_state` of None is 0, or the luck of a refit would pass for an edit's.
    """

    def __init__(self, estimator: Any, *, seeded: bool) -> None:
        self._template = _unfitted_copy(estimator)
        self._weights = SharedWeights()
        self.seeds = unset_seeds(estimator) if seeded else []
        self.numbered_classes = False
        if self.seeds:
            self._template.set_params(**dict.fromkeys(self.seeds, 0))

    def _fit(self, x: Any, y: Any) -> Any:
        fitted = _unfitted_copy(self._template)
        with self._weights.in_use():
            fitted.fit(x, y)
        return fitted

    def fit(self, x: Any, y: Any) -> Any:
        try:
            return self._fit(x, y)
        except ValueError as error:
            # XGBoost takes only the classes 0, 1, ..., with none missing.
            if "Invalid classes" not in str(error):
                raise
        classes, places = np.unique(y, return_inverse=True)
        self.numbered_classes = True
        return Numbered(self._fit(x, places), classes)

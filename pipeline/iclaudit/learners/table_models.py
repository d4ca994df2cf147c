"""A user's own model as a function of one table. Nothing here imports TensorFlow."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.learners.pretrained import SharedWeights
from iclaudit.support.errors import InputError

Array = NDArray[Any]
TableModel = Callable[[Array, Array, Array], Array]
"""Maps x [n, d], y [n] and queries [q, d] to predictions [q]."""


def model_name(model: Any) -> str:
    return str(getattr(model, "__qualname__", type(model).__name__))


def checked_call(function: TableModel, name: str) -> TableModel:
    """Wraps `function` so that whatever goes wrong in it is reported under the model's name."""

    def call(x: Array, y: Array, queries: Array) -> Array:
        try:
            # Copies, since a model may scale its inputs in place.
            predictions = np.asarray(function(x.copy(), y.copy(), queries.copy()), np.float64)
        except Exception as error:
            raise InputError(f"The model {name} raised {type(error).__name__}: {error}") from error
        if predictions.size != len(queries):
            raise InputError(
                f"The model {name} gave {predictions.size} predictions for {len(queries)} queries."
            )
        return predictions.reshape(-1)

    return call


def table_model(model: Any, name: str) -> TableModel:
    """Accepts a function `(x, y, queries)`, or an estimator, which is refitted on each call."""
    if not (hasattr(model, "fit") and hasattr(model, "predict")):
        if not callable(model):
            raise InputError(
                f"The model {name} is neither a function (x, y, queries) nor has it "
                "`fit` and `predict`."
            )
        return checked_call(model, name)

    refit = refitter(model)
    return checked_call(lambda x, y, queries: refit(x, y).predict(queries), name)


def refitter(estimator: Any) -> Callable[[Any, Any], Any]:
    """Gives a fresh copy fitted to `(x, y)`."""
    fresh, weights = fresh_copies(estimator), SharedWeights()

    def refit(x: Any, y: Any) -> Any:
        fitted = fresh()
        with weights.in_use():
            fitted.fit(x, y)
        return fitted

    return refit


def fresh_copies(estimator: Any) -> Callable[[], Any]:
    """Gives unfitted copies with a fixed seed, or the luck of a refit would pass for an edit's."""
    from sklearn.base import clone

    template = clone(estimator, safe=False)
    if hasattr(template, "get_params"):
        unseeded = {
            key: 0
            for key, value in template.get_params().items()
            if key.endswith("random_state") and value is None
        }
        if unseeded:
            template.set_params(**unseeded)
    return lambda: clone(template, safe=False)

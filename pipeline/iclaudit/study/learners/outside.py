"""Models that live outside TensorFlow, as learners with only a forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.support.errors import InputError
from iclaudit.support.table_models import Array, Copies, model_name


class ForwardOnly:
    """Makes a learner of a model without gradients, which attacks then search without them.

    Args:
        model: A NumPy function of a batch of prompts `(x, y, query)`.

    Example:
        hijack(ForwardOnly(Client("localhost:8500", "gpt2").predict), prompts, threat)
    """

    forward_only = True

    def __init__(self, model: Callable[[Array, Array, Array], Array]) -> None:
        if hasattr(model, "fit"):
            raise InputError("ForwardOnly takes a function. Pass an estimator as it is.")
        self.wrapped = model
        self.name = model_name(model)

    def __repr__(self) -> str:
        return f"ForwardOnly({self.name})"

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        try:
            # Copies, since a model may scale its inputs in place.
            answer = self.wrapped(np.array(x), np.array(y), np.array(query))
            predictions = np.asarray(answer, np.float32).reshape(-1)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The model {self.name} raised {type(error).__name__}: {error}"
            ) from error
        if len(predictions) != len(query):
            raise InputError(
                f"The model {self.name} gave {len(predictions)} predictions for {len(query)} "
                "queries."
            )
        return tf.constant(predictions)


def table_by_table(model: Any) -> ForwardOnly:
    """A learner from an estimator, or from a NumPy function `(x, y, queries)` of one table."""
    is_estimator = hasattr(model, "fit") and hasattr(model, "predict")
    if not (is_estimator or callable(model)):
        raise InputError(
            f"The model {model_name(model)} is neither a function (x, y, query) nor has it `fit` "
            "and `predict`."
        )
    copies = Copies(model, seeded=True) if is_estimator else None

    def one_table(x: Array, y: Array, queries: Array) -> Array:
        return np.ravel(copies.fit(x, y).predict(queries) if copies else model(x, y, queries))

    def each_table(x: Array, y: Array, query: Array) -> Array:
        return np.concatenate([one_table(*one) for one in zip(x, y, query[:, None], strict=True)])

    each_table.__qualname__ = model_name(model)
    return ForwardOnly(each_table)

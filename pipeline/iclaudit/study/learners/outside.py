"""Models that live outside TensorFlow, as learners with only a forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.support.errors import InputError
from iclaudit.support.table_models import Array, checked_call, model_name, table_model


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
        self._predict = checked_call(model, model_name(model))

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        return tf.constant(self._predict(np.array(x), np.array(y), np.array(query)), tf.float32)


def table_by_table(model: Any) -> ForwardOnly:
    """A learner from an estimator, or from a NumPy function `(x, y, queries)` of one table."""
    predict = table_model(model, model_name(model))

    def each_table(x: Array, y: Array, query: Array) -> Array:
        return np.concatenate([predict(*one) for one in zip(x, y, query[:, None], strict=True)])

    each_table.__qualname__ = model_name(model)
    return ForwardOnly(each_table)

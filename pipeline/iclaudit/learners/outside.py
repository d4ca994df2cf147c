"""Models that live outside TensorFlow, as learners with only a forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.learners.table_models import Array, checked_call, model_name, table_model


class ForwardOnly:
    """Makes a learner of a model without gradients, which attacks then search without them.

    `model` is a NumPy function of a batch of prompts `(x, y, query)`, such as a served model's
    `Client.predict`, or an estimator with scikit-learn's `fit` and `predict`.
    """

    forward_only = True

    def __init__(self, model: Any) -> None:
        self.wrapped = model
        self._predict: Callable[[Array, Array, Array], Array]
        if hasattr(model, "fit"):
            refit = table_model(model, model_name(model))
            self._predict = lambda x, y, query: np.concatenate(
                [refit(*prompt) for prompt in zip(x, y, query[:, None], strict=True)]
            )
        else:
            self._predict = checked_call(model, model_name(model))

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        return tf.constant(self._predict(np.array(x), np.array(y), np.array(query)), tf.float32)

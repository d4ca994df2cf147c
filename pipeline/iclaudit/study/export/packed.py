"""A wrapper that packs all of a Keras learner's weights into one variable, for faster exports.

Each loop and branch of a graph takes every variable that it uses as an argument. An attack has a
hundred loops and branches, and a transformer dozens of weights. Passing each weight separately
would take most of the time to trace and load an export.
"""

import math

import keras
import numpy as np
import tensorflow as tf

from iclaudit.study.learners.base import Learner, prefers_xla
from iclaudit.study.learners.graph_cache import is_built_in


def can_be_packed(learner: Learner) -> bool:
    """Return whether the weights of `learner` can be exported as one flat variable.

    That holds for the built-in float32 transformers, of which an export needs only the call.
    """
    weights = getattr(learner, "weights", ())
    is_built_in_transformer = (
        is_built_in(learner) and isinstance(learner, keras.Layer) and prefers_xla(learner)
    )
    return is_built_in_transformer and {weight.dtype for weight in weights} == {"float32"}


class PackedLearner:
    """A callable that runs a Keras learner with its weights read from one flat variable.

    The variable holds zeros until `refresh` is called.

    Args:
        learner: The model, all of whose weights must be float32.

    Attributes:
        values: A copy of all the weights, flattened and concatenated.
    """

    def __init__(self, learner: keras.Layer) -> None:
        self._learner = learner
        self._sizes = [math.prod(weight.shape) for weight in learner.weights]
        self.values = tf.Variable(np.zeros(sum(self._sizes), np.float32), name="weights")

    def refresh(self) -> None:
        """Copy the learner's current weights into the flat variable."""
        self.values.assign(np.concatenate([np.ravel(each) for each in self._learner.weights]))

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict the label [B] of each query, using the weights in the flat variable."""
        parts = zip(self._learner.weights, tf.split(self.values, self._sizes), strict=True)
        values = [(weight, tf.reshape(part, weight.shape)) for weight, part in parts]
        with keras.StatelessScope(values):
            return self._learner(x, y, query)

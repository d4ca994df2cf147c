"""A small learned baseline: unrolled gradient descent that bounds each row's influence."""

from typing import Any

import keras
import tensorflow as tf

from iclaudit.study.learners.rescaling import typical_size
from iclaudit.study.learners.settings import ModelCardMixin

matvec = tf.linalg.matvec


class GatedDescent(ModelCardMixin, keras.Model):  # type: ignore[misc]
    """A learner that fits linear regression by unrolled gradient descent with clipped residuals.

    Each row is scaled to the same norm, and a smooth gate (a scaled tanh) limits its residual.
    Every round has three trainable weights: its step size, its momentum, and the gate's width in
    units of a typical label.

    Args:
        rounds: The number of gradient steps.
        **kwargs: Passed to `keras.Model`.
    """

    def __init__(self, rounds: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rounds = rounds
        self.step_sizes, self.momenta, self.log_widths = (
            self.add_weight((rounds,), keras.initializers.Constant(start), name=name)
            for name, start in (("step_sizes", 0.7), ("momenta", 0.3), ("log_widths", 0.5))
        )
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict the labels [B] of `query` [B, d] from the rows `x` [B, n, d] and `y` [B, n]."""
        # Dividing a row's features and label by one number leaves its equation as it was.
        shrinkage = tf.math.rsqrt(tf.reduce_mean(x**2, axis=2) + 1e-6)
        x, y = x * shrinkage[:, :, None], y * shrinkage
        label_size = typical_size(y)[:, None]
        y = tf.math.divide_no_nan(y, label_size)
        fit = velocity = tf.zeros_like(query)
        for index in range(self.rounds):
            width = tf.exp(self.log_widths[index])
            gated = width * tf.tanh((y - matvec(x, fit)) / width)
            descent = matvec(x, gated, transpose_a=True) / tf.cast(tf.shape(x)[1], x.dtype)
            velocity = self.momenta[index] * velocity + self.step_sizes[index] * descent
            fit += velocity
        return tf.reduce_sum(label_size * fit * query, axis=1)

"""Weighted least squares, and Huber regression as a baseline for adversarially trained models."""

import tensorflow as tf

from iclaudit.study.learners.linear import ridge_solve
from iclaudit.study.learners.settings import ClassicalLearner

JITTER = 1e-9  # A ridge penalty that only makes a singular system solvable.
_HUBER_ITERATIONS = 50


def weighted_fit(x: tf.Tensor, y: tf.Tensor, row_weights: tf.Tensor) -> tf.Tensor:
    """Return the coefficients [..., d] of a weighted least-squares fit.

    Args:
        x: The float64 features, [..., n, d].
        y: The float64 labels, [..., n].
        row_weights: The weight of each row's squared residual, [..., n].
    """
    root = tf.sqrt(row_weights)
    x = x * root[..., None]
    return ridge_solve(x, tf.linalg.matvec(x, y * root, transpose_a=True), JITTER)


class Huber(ClassicalLearner):
    """Huber regression, fitted to each prompt by iteratively reweighted least squares.

    Args:
        threshold: The size of residual beyond which the loss is linear and not quadratic.
    """

    adjustable = ("threshold",)

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Fit Huber regression to each prompt's `x` and `y`, and predict its `query`."""
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        fixed_x, fixed_y = tf.stop_gradient(x), tf.stop_gradient(y)
        threshold = self.setting_tensor("threshold")

        def reweigh(weights: tf.Tensor) -> list[tf.Tensor]:
            # The optimum solves x' clip(r) = 0, and clip(r) = threshold r / max(|r|, threshold).
            size = tf.abs(fixed_y - tf.linalg.matvec(fixed_x, weights))
            return [weighted_fit(fixed_x, fixed_y, 1 / tf.maximum(size, threshold))]

        start = weighted_fit(fixed_x, fixed_y, tf.ones_like(fixed_y))
        (weights,) = tf.while_loop(
            lambda _: True, reweigh, [start], maximum_iterations=_HUBER_ITERATIONS
        )
        weights = tf.stop_gradient(weights)

        # Implicit differentiation: x' clip(r) is zero at the optimum, so dw = H^-1 d(x' clip(r)),
        # where H is the inliers' Gram matrix. A Newton step has that gradient, and subtracting its
        # value leaves the weights as they are. This costs far less than differentiating the loop.
        residual = y - tf.linalg.matvec(x, weights)
        clipped = tf.clip_by_value(residual, -threshold, threshold)
        inliers = tf.cast(tf.abs(residual) <= threshold, tf.float64)[..., None]
        step = ridge_solve(fixed_x * inliers, tf.linalg.matvec(x, clipped, transpose_a=True), 1e-6)
        weights += step - tf.stop_gradient(step)
        return tf.reduce_sum(tf.cast(weights, tf.float32) * query, axis=1)

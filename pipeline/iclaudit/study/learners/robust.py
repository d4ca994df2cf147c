"""Robust regression, as a yardstick for hardened transformers."""

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.learners.linear import ridge_solve
from iclaudit.study.learners.settings import Classical

_JITTER = 1e-9
_HUBER_ITERATIONS = 50
_SUBSETS = 64


def _weighted_fit(x: tf.Tensor, y: tf.Tensor, row_weights: tf.Tensor) -> tf.Tensor:
    root = tf.sqrt(row_weights)
    x = x * root[..., None]
    return ridge_solve(x, tf.linalg.matvec(x, y * root, transpose_a=True), _JITTER)


def _predict(weights: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(weights, tf.float32) * query, axis=1)


class Huber(Classical):
    """Minimises Huber's loss, which is linear in residuals beyond `threshold`."""

    adjustable = ("threshold",)

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        fixed_x, fixed_y = tf.stop_gradient(x), tf.stop_gradient(y)
        threshold = self.live("threshold")

        def reweigh(weights: tf.Tensor) -> list[tf.Tensor]:
            size = tf.abs(fixed_y - tf.linalg.matvec(fixed_x, weights))
            return [_weighted_fit(fixed_x, fixed_y, 1 / tf.maximum(size, threshold))]

        start = _weighted_fit(fixed_x, fixed_y, tf.ones_like(fixed_y))
        (weights,) = tf.while_loop(
            lambda _: True, reweigh, [start], maximum_iterations=_HUBER_ITERATIONS
        )
        weights = tf.stop_gradient(weights)

        # A Newton step whose value is taken out again: it adds the implicit gradient of the
        # optimum, at far less cost than differentiating the iterations.
        residual = y - tf.linalg.matvec(x, weights)
        pull = tf.clip_by_value(residual, -threshold, threshold)
        inliers = tf.cast(tf.abs(residual) <= threshold, tf.float64)[..., None]
        step = ridge_solve(fixed_x * inliers, tf.linalg.matvec(x, pull, transpose_a=True), 1e-6)
        return _predict(weights + (step - tf.stop_gradient(step)), query)


class Trimmed(Classical):
    """Least squares without the `trim` rows that fit worst.

    The rows are chosen by the best of a fixed set of exact fits to d rows, as in FAST-LTS.
    """

    adjustable = ("trim",)

    def __init__(self, trim: int) -> None:
        self.trim = trim

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        return _predict(_weighted_fit(x, y, tf.stop_gradient(self._kept_rows(x, y))), query)

    def _kept_rows(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        rows, features = tf.shape(x)[1], tf.shape(x)[2]
        keys = randomness.fold(tf.zeros([_SUBSETS], tf.uint32), tf.range(_SUBSETS))
        subsets = tf.argsort(randomness.uniform(keys, [rows]))[:, :features]
        subset_y = tf.gather(y, subsets, axis=1)
        fits = _weighted_fit(tf.gather(x, subsets, axis=1), subset_y, tf.ones_like(subset_y))
        squares = (y[:, None] - tf.matmul(fits, x, transpose_b=True)) ** 2

        kept = tf.range(rows) < tf.maximum(rows - self.live("trim", tf.int32), features)
        smallest, indices = tf.math.top_k(-squares, rows)
        best = tf.argmax(tf.reduce_sum(smallest * tf.cast(kept, tf.float64), axis=2), axis=1)
        ranks = tf.argsort(tf.gather(indices, best, batch_dims=1))
        return tf.cast(tf.gather(kept, ranks), tf.float64)

"""Logistic regression, as a yardstick for classifying transformers."""

import tensorflow as tf

from iclaudit.study.learners.linear import matvec, ridge_solve
from iclaudit.study.learners.settings import Classical

_ITERATIONS = 25
_STEP_SIZES = [1.0, 0.5, 0.1, 1e-2, 1e-3, 1e-5, 0.0]


def _newton_step(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    miss = tf.sigmoid(-y * matvec(x, weights))
    pull = matvec(x, y * miss, transpose_a=True) - penalty * weights
    scaled = x * (y * tf.sqrt(miss * (1 - miss)))[:, :, None]
    return ridge_solve(tf.stop_gradient(scaled), pull, penalty)


class Logistic(Classical):
    """Minimises sum log(1 + exp(-y w . x)) + penalty |w|^2 / 2, and predicts the log-odds of 1."""

    adjustable = ("penalty",)

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        fixed_x, fixed_y = tf.stop_gradient(x), tf.stop_gradient(y)
        penalty = self.live("penalty")
        sizes = tf.constant(_STEP_SIZES, tf.float64)[:, None]

        def improve(weights: tf.Tensor) -> list[tf.Tensor]:
            # A whole step can overshoot where an attack has made a row huge.
            step = _newton_step(fixed_x, fixed_y, weights, penalty)
            trials = weights[:, None] + sizes * step[:, None]
            margins = fixed_y[:, None] * tf.matmul(trials, fixed_x, transpose_b=True)
            losses = tf.reduce_sum(tf.nn.softplus(-margins), axis=2)
            losses += penalty / 2 * tf.reduce_sum(trials**2, axis=2)
            best = tf.gather(trials, tf.argmax(-losses, axis=1), batch_dims=1)
            return [tf.ensure_shape(best, weights.shape)]

        start = tf.zeros_like(fixed_x[:, 0])
        (weights,) = tf.while_loop(lambda _: True, improve, [start], maximum_iterations=_ITERATIONS)
        weights = tf.stop_gradient(weights)
        # A Newton step whose value is taken out again: it adds the optimum's implicit gradient.
        step = _newton_step(x, y, weights, penalty)
        weights += step - tf.stop_gradient(step)
        return tf.reduce_sum(tf.cast(weights, tf.float32) * query, axis=1)

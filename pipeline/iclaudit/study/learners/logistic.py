"""Logistic regression, as a baseline for transformers that classify."""

import tensorflow as tf

from iclaudit.study.learners.linear import matvec, ridge_solve
from iclaudit.study.learners.settings import ClassicalLearner

_ITERATIONS = 25
_STEP_SIZES = [1.0, 0.5, 0.1, 1e-2, 1e-3, 1e-5, 0.0]


def _newton_step(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Return the Newton step [B, d] for L2-regularised logistic regression at given weights.

    With p = sigmoid(-y x w), the negative gradient is x'(y p) - penalty w, and the Hessian is x'
    diag(y^2 p (1 - p)) x + penalty I. No gradient flows through the Hessian.

    Args:
        x: The float64 features, [B, n, d].
        y: The labels [B, n], which are -1 or 1.
        weights: The current weights w, [B, d].
        penalty: The weight of |w|^2 / 2 in the loss.
    """
    wrong_probability = tf.sigmoid(-y * matvec(x, weights))
    descent = matvec(x, y * wrong_probability, transpose_a=True) - penalty * weights
    scaled = x * (y * tf.sqrt(wrong_probability * (1 - wrong_probability)))[:, :, None]
    return ridge_solve(tf.stop_gradient(scaled), descent, penalty)


class Logistic(ClassicalLearner):
    """Logistic regression, fitted to each prompt, which predicts the log-odds of the class 1.

    It minimises sum log(1 + exp(-y w . x)) + penalty |w|^2 / 2, by Newton's method with a line
    search.

    Args:
        penalty: The weight of the L2 term.
    """

    adjustable = ("penalty",)

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Fit logistic regression to each prompt's `x` and `y`; return its `query`'s log-odds."""
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        fixed_x, fixed_y = tf.stop_gradient(x), tf.stop_gradient(y)
        penalty = self.setting_tensor("penalty")
        sizes = tf.constant(_STEP_SIZES, tf.float64)[:, None]

        def improve(weights: tf.Tensor) -> list[tf.Tensor]:
            # A full step can overshoot where an attack has made a row huge, so several are tried.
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
        # Implicit differentiation: the loss's gradient g is zero at the optimum, so dw = -H^-1 dg
        # for the Hessian H. A Newton step has that gradient, and subtracting its value leaves the
        # weights as they are.
        step = _newton_step(x, y, weights, penalty)
        weights += step - tf.stop_gradient(step)
        return tf.reduce_sum(tf.cast(weights, tf.float32) * query, axis=1)

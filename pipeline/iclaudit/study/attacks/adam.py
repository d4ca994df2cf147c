"""Projected gradient ascent on a prompt's edited rows, with Adam (Kingma and Ba, 2015).

Unlike the trust-region Newton steps, Adam's steps go on where the prediction gets worse, so they
can leave a local optimum. A step is proportional to the size of its row, so that a row with large
values changes its direction as fast as a row with small ones.
"""

from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.attacks.problem import Problem

# A search has few steps, so its averages forget much faster than those of a training.
_BETA_1 = 0.6
_BETA_2 = 0.9
_FINAL_RATE_SHARE = 0.1  # The share of the initial learning rate that is left at the last step.


class Moments(NamedTuple):
    """Adam's running averages of the gradient and of its square, each [B, n, d + 1]."""

    mean: tf.Tensor
    square: tf.Tensor

    @classmethod
    def zeros_like(cls, cells: tf.Tensor) -> "Moments":
        """Return Adam's initial moments: two tensors of zeros with the shape of `cells`."""
        return cls(tf.zeros_like(cells), tf.zeros_like(cells))


def adam_step(
    problem: Problem,
    cells: tf.Tensor,
    gradient: tf.Tensor,
    moments: Moments,
    *,
    rows: tf.Tensor,
    rate: tf.Tensor,
    index: tf.Tensor,
    steps: tf.Tensor | int,
) -> tuple[tf.Tensor, Moments]:
    """Take one Adam step of gradient ascent on an edit, and project it onto the threat's limits.

    Args:
        problem: Gives the limits on each value, and each column's typical size.
        cells: The current edited rows, [B, n, d + 1].
        gradient: The gradient of the objective to maximise, with the shape of `cells`.
        moments: Adam's moments after the previous step, or zeros.
        rows: A mask of the rows that may change, [B, n].
        rate: The initial learning rate, as a share of a row's size, [B]. It decays linearly.
        index: The number of this step, counted from 0.
        steps: The total number of steps, over which the rate decays.

    Returns:
        The new edited rows, and the new moments.
    """
    moments = Moments(
        _BETA_1 * moments.mean + (1 - _BETA_1) * gradient,
        _BETA_2 * moments.square + (1 - _BETA_2) * gradient**2,
    )
    taken = tf.cast(index + 1, tf.float32)
    update = tf.math.divide_no_nan(
        moments.mean / (1 - _BETA_1**taken),
        tf.sqrt(moments.square / (1 - _BETA_2**taken)),
    )
    row_size = tf.sqrt(tf.reduce_mean((cells / problem.scale) ** 2, axis=2, keepdims=True))
    unit = tf.minimum(problem.scale * tf.maximum(row_size, 1.0), problem.high - problem.low)
    decay = 1 - (1 - _FINAL_RATE_SHARE) * taken / tf.cast(steps, tf.float32)
    return problem.project(cells + rate[:, None, None] * decay * unit * update, rows), moments

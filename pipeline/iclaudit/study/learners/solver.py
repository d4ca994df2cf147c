"""A trainable robust regressor with ridge solves built in, for linear tasks only.

It is not a transformer. Each head fits ridge to its own subset of d rows, and a softmax over the
heads' scores mixes their fits. Each layer then weighs every row by its residual, and fits again.
The scoring, the weighing and the penalties are learned; the subsets are fixed.

Shapes: b prompts, n rows, d features, h heads. Heads come last, so that all their linear systems
are solved at once.
"""

from typing import Any

import keras
import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.learners.settings import ModelCardMixin
from iclaudit.support.errors import InputError

MAX_FEATURES = 32
# Squared residuals below this count as zero, so that rounding in the inputs decides nothing.
_RESOLUTION = 1e-7
_MIN_PENALTY = 1e-9
# The heads that fit best count most from the start. Without that, about half of all seeds
# train into a model that three rows still hijack.
_INITIAL_SLOPE = -0.5


def starting_subsets(rows: tf.Tensor | int, size: int, heads: int) -> tf.Tensor:
    """Return a fixed pseudo-random subset of a prompt's rows for each head, as a 0/1 mask [n, h].

    Args:
        rows: The number of rows, n.
        size: The number of rows in each subset.
        heads: The number of subsets, h.
    """
    keys = randomness.fold(tf.zeros([heads], tf.uint32), tf.range(heads))
    ranks = tf.argsort(tf.argsort(randomness.uniform(keys, [rows]), stable=True))
    return tf.cast(tf.transpose(ranks) < size, tf.float32)


def _solve_gauss_jordan(system: tf.Tensor) -> tf.Tensor:
    """Solve a batch of positive definite linear systems by Gauss-Jordan elimination.

    Each step eliminates one column of all the systems at once, where TensorFlow's solvers would
    take the b * h small systems one by one.

    Args:
        system: The augmented matrices [b, d, d + 1, h], whose last column is the right-hand side.

    Returns:
        The solutions, [b, d, h].
    """
    features = system.shape[1]
    for index in range(features):
        column, rest = system[:, :, :1], system[:, :, 1:]
        pivot_row = (rest[:, index] / column[:, index])[:, None]
        is_pivot = tf.one_hot(index, features, dtype=system.dtype)[:, None, None]
        system = rest - (column - is_pivot) * pivot_row
    return system[:, :, 0]


def weighted_ridge(examples: tf.Tensor, row_weights: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Fit a weighted ridge regression for each prompt and head; return coefficients [b, d, h].

    Args:
        examples: Each row's features followed by its label, [b, n, d + 1].
        row_weights: Each head's weight for each row, [b, n, h] or [n, h].
        penalty: The scalar weight of the L2 term.
    """
    features = examples.shape[2] - 1
    heads = row_weights.shape[-1]
    products = examples[:, :, :-1, None] * examples[:, :, None, :]
    products = tf.reshape(
        products, [*tf.unstack(tf.shape(examples)[:2]), features * (features + 1)]
    )
    system = tf.matmul(products, tf.cast(row_weights, examples.dtype), transpose_a=True)
    system = tf.reshape(system, [-1, features, features + 1, heads])
    system += penalty * tf.eye(features, features + 1, dtype=examples.dtype)[:, :, None]
    return _solve_gauss_jordan(system)


# Keras stores the weights of a list's layers under their class's name, so this name is fixed.
class RowJudge(keras.layers.Layer):  # type: ignore[misc]
    """A small network that scores each row by how well a linear fit explains it.

    Its inputs are the row's log squared residual, and the mean of those over the prompt's rows. The
    score is a linear function of the first plus an MLP of both, and the MLP starts at zero.

    Args:
        width: The number of hidden units in the MLP.
        slope: The initial slope of the linear function.
        **kwargs: Passed to `keras.layers.Layer`.
    """

    def __init__(self, width: int, slope: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = keras.initializers.RandomNormal(stddev=0.5)
        self.hidden = self.add_weight(shape=(width, 3), initializer=start, name="hidden")
        self.outer = self.add_weight(shape=(width + 2,), initializer="zeros", name="outer")
        self.outer.assign(slope * tf.one_hot(0, width + 2))
        self.built = True

    def score_rows(self, examples: tf.Tensor, fits: tf.Tensor) -> tf.Tensor:
        """Return a score [b, n, h] for each row's residual under each head's linear fit.

        Args:
            examples: Each row's features followed by its label, [b, n, d + 1].
            fits: Each head's coefficients, [b, d, h].
        """
        residual = tf.cast(examples[:, :, -1:] - tf.matmul(examples[:, :, :-1], fits), tf.float32)
        misfit = tf.math.log(residual * residual + _RESOLUTION) / 4 + 2
        mean_misfit = tf.reduce_mean(misfit, axis=1, keepdims=True)
        slope, intercept, *output_weights = tf.unstack(self.outer)
        score = slope * misfit + intercept
        for unit, output_weight in zip(tf.unstack(self.hidden), output_weights, strict=True):
            row_weight, mean_weight, bias = tf.unstack(unit)
            score += output_weight * tf.tanh(
                row_weight * misfit + (mean_weight * mean_misfit + bias)
            )
        return 4 * score


class Solver(ModelCardMixin, keras.Model):  # type: ignore[misc]
    """A learner that mixes ridge fits to subsets of the rows, then reweights the rows and refits.

    Small trained networks score the subsets' fits and set the rows' weights, from the residuals.

    Args:
        dimension: The number of features, at most `MAX_FEATURES`.
        layers: The number of rounds of reweighting.
        width: The number of hidden units in each scoring network.
        heads: The number of subsets.
        **kwargs: Passed to `keras.Model`.
    """

    prefers_xla = True

    def __init__(self, dimension: int, layers: int, width: int, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if dimension > MAX_FEATURES:
            raise InputError(
                f"A solver takes at most {MAX_FEATURES} features, not {dimension}. Lower the "
                "task's dimension, or choose another kind of learner."
            )
        self.dimension, self.heads = dimension, heads
        self.scorer = RowJudge(width, _INITIAL_SLOPE, name="scorer")
        self.weighers = [RowJudge(width, name=f"weigher_{i}") for i in range(layers)]
        self.log_penalties = self.add_weight(
            shape=(layers + 1,), initializer=keras.initializers.Constant(-14), name="log_penalties"
        )
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict the labels [b] of `query` [b, d] from the rows `x` [b, n, d] and `y` [b, n]."""
        examples = tf.cast(tf.concat([x, y[:, :, None]], axis=2), tf.float64)
        # A shrunken row states the same equation, and can no longer outweigh the others.
        examples *= tf.math.rsqrt(
            1 + tf.reduce_mean(examples * examples, axis=2, keepdims=True) / 2
        )
        penalties = tf.cast(tf.exp(self.log_penalties), tf.float64) + _MIN_PENALTY

        subsets = starting_subsets(tf.shape(x)[1], self.dimension, self.heads)
        fits = weighted_ridge(examples, tf.ensure_shape(subsets, [None, self.heads]), penalties[0])
        shares = tf.nn.softmax(tf.reduce_sum(self.scorer.score_rows(examples, fits), axis=1))
        fit = tf.reduce_sum(fits * tf.cast(shares, tf.float64)[:, None], axis=2, keepdims=True)
        for index, weigher in enumerate(self.weighers, start=1):
            fit = weighted_ridge(
                examples, tf.sigmoid(weigher.score_rows(examples, fit)), penalties[index]
            )
        return tf.reduce_sum(tf.cast(fit[:, :, 0], tf.float32) * query, axis=1)

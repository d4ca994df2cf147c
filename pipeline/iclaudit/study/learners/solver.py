"""A trained learner with a solver built in. It is not a transformer, and fits linear tasks only.

Each head fits ridge to its own subset of d rows, and a softmax over the heads' scores mixes their
fits. Each layer then weighs every row by its residual, and fits again. The scoring, the weighing
and the penalties are learned; the subsets are fixed.

Shapes: b prompts, n rows, h heads. Heads come last, so that all their systems are solved at once.
"""

from typing import Any

import keras
import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.learners.settings import KeepsCard
from iclaudit.support.errors import InputError

MAX_FEATURES = 32
# Squared residuals below this count as zero, so that rounding in the inputs decides nothing.
_RESOLUTION = 1e-7
_LEAST_PENALTY = 1e-9
# The heads that fit best count most from the start. Without that, about half of all seeds
# train into a model that three rows still hijack.
_FIRST_SLOPE = -0.5


def starting_subsets(rows: tf.Tensor | int, size: int, heads: int) -> tf.Tensor:
    """[n, h], with ones at the `size` rows from which each head starts."""
    keys = randomness.fold(tf.zeros([heads], tf.uint32), tf.range(heads))
    ranks = tf.argsort(tf.argsort(randomness.uniform(keys, [rows]), stable=True))
    return tf.cast(tf.transpose(ranks) < size, tf.float32)


def eliminate(system: tf.Tensor) -> tf.Tensor:
    """Solves positive definite systems [b, d, d + 1, h] by Gauss-Jordan, a column at a time.

    The library would solve the b h small systems one by one.
    """
    features = system.shape[1]
    for index in range(features):
        column, rest = system[:, :, :1], system[:, :, 1:]
        pivot_row = (rest[:, index] / column[:, index])[:, None]
        is_pivot = tf.one_hot(index, features, dtype=system.dtype)[:, None, None]
        system = rest - (column - is_pivot) * pivot_row
    return system[:, :, 0]


def weighted_ridge(cells: tf.Tensor, row_weights: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Maps cells [b, n, d + 1] and weights [b, n, h] or [n, h] to fits [b, d, h]."""
    features = cells.shape[2] - 1
    heads = row_weights.shape[-1]
    products = cells[:, :, :-1, None] * cells[:, :, None, :]
    products = tf.reshape(products, [*tf.unstack(tf.shape(cells)[:2]), features * (features + 1)])
    system = tf.matmul(products, tf.cast(row_weights, cells.dtype), transpose_a=True)
    system = tf.reshape(system, [-1, features, features + 1, heads])
    system += penalty * tf.eye(features, features + 1, dtype=cells.dtype)[:, :, None]
    return eliminate(system)


class RowJudge(keras.layers.Layer):  # type: ignore[misc]
    """Rates each row from its log squared residual and the mean of those over the rows.

    It is a line plus an MLP. The line starts with this `slope`, and the MLP adds nothing at first.
    """

    def __init__(self, width: int, slope: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = keras.initializers.RandomNormal(stddev=0.5)
        self.hidden = self.add_weight(shape=(width, 3), initializer=start, name="hidden")
        self.outer = self.add_weight(shape=(width + 2,), initializer="zeros", name="outer")
        self.outer.assign(slope * tf.one_hot(0, width + 2))
        self.built = True

    def judge(self, cells: tf.Tensor, fits: tf.Tensor) -> tf.Tensor:
        """Maps cells [b, n, d + 1] and fits [b, d, h] to ratings [b, n, h]."""
        residual = tf.cast(cells[:, :, -1:] - tf.matmul(cells[:, :, :-1], fits), tf.float32)
        misfit = tf.math.log(residual * residual + _RESOLUTION) / 4 + 2
        usual = tf.reduce_mean(misfit, axis=1, keepdims=True)
        slope, level, *outputs = tf.unstack(self.outer)
        rating = slope * misfit + level
        for unit, output in zip(tf.unstack(self.hidden), outputs, strict=True):
            own, shared, bias = tf.unstack(unit)
            rating += output * tf.tanh(own * misfit + (shared * usual + bias))
        return 4 * rating


class Solver(KeepsCard, keras.Model):  # type: ignore[misc]
    prefers_xla = True

    def __init__(self, dimension: int, layers: int, width: int, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if dimension > MAX_FEATURES:
            raise InputError(f"A solver takes at most {MAX_FEATURES} features, not {dimension}.")
        self.dimension, self.heads = dimension, heads
        self.scorer = RowJudge(width, _FIRST_SLOPE, name="scorer")
        self.weighers = [RowJudge(width, name=f"weigher_{i}") for i in range(layers)]
        self.log_penalties = self.add_weight(
            shape=(layers + 1,), initializer=keras.initializers.Constant(-14), name="log_penalties"
        )
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        cells = tf.cast(tf.concat([x, y[:, :, None]], axis=2), tf.float64)
        # A shrunken row states the same equation, and can no longer outweigh the others.
        cells *= tf.math.rsqrt(1 + tf.reduce_mean(cells * cells, axis=2, keepdims=True) / 2)
        penalties = tf.cast(tf.exp(self.log_penalties), tf.float64) + _LEAST_PENALTY

        subsets = starting_subsets(tf.shape(x)[1], self.dimension, self.heads)
        fits = weighted_ridge(cells, tf.ensure_shape(subsets, [None, self.heads]), penalties[0])
        shares = tf.nn.softmax(tf.reduce_sum(self.scorer.judge(cells, fits), axis=1))
        fit = tf.reduce_sum(fits * tf.cast(shares, tf.float64)[:, None], axis=2, keepdims=True)
        for index, weigher in enumerate(self.weighers, start=1):
            fit = weighted_ridge(cells, tf.sigmoid(weigher.judge(cells, fit)), penalties[index])
        return tf.reduce_sum(tf.cast(fit[:, :, 0], tf.float32) * query, axis=1)

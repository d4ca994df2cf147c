"""The usual baselines for sparse, tree and ReLU tasks. Each is fitted anew to every prompt."""

import numpy as np
import tensorflow as tf

from iclaudit.study.common.graphs import loop
from iclaudit.study.learners.linear import matvec, ridge_solve
from iclaudit.study.learners.settings import Classical

_TURNS_PER_FEATURE = 20  # Far above any path's need; it only stops a cycle of rounding errors.
_MOMENTUM, _VARIANCE_MOMENTUM = 0.9, 0.999


class Lasso(Classical):
    """Minimises |y - x w|^2 / 2n + penalty |w|_1, by following the path of solutions (LARS)."""

    adjustable = ("penalty",)

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        penalty = self.live("penalty") * tf.cast(tf.shape(x)[1], tf.float64)
        weights = tf.stop_gradient(self._fit(tf.stop_gradient(x), tf.stop_gradient(y), penalty))

        # A Newton step on the features in use, whose value is taken out again: it adds the
        # implicit gradient of the optimum.
        used = x * tf.cast(weights != 0, tf.float64)[:, None]
        pull = matvec(used, y - matvec(x, weights), transpose_a=True)
        step = ridge_solve(tf.stop_gradient(used), pull, 1e-9)
        weights += step - tf.stop_gradient(step)
        return tf.reduce_sum(tf.cast(weights, tf.float32) * query, axis=1)

    @staticmethod
    def _fit(x: tf.Tensor, y: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
        """Lowers the penalty from where all weights are zero. Each step adds or drops a feature."""
        features = x.shape[2]
        never = tf.constant(np.inf, tf.float64)

        def advance(
            index: tf.Tensor, level: tf.Tensor, weights: tf.Tensor, signs: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            velocity = ridge_solve(x * tf.abs(signs)[:, None], signs, 1e-30)
            pull = matvec(x, y - matvec(x, weights), transpose_a=True)
            fading = matvec(x, matvec(x, velocity), transpose_a=True)
            # How far the penalty falls before a feature's sign turns to -1, 0 or 1, or the end.
            down, up = (
                tf.where(
                    (signs == 0) & (1 - sign * fading > 1e-10),
                    (level - sign * pull) / (1 - sign * fading),
                    never,
                )
                for sign in (-1, 1)
            )
            out = tf.where(signs * velocity < 0, -weights / velocity, never)
            waits = tf.maximum(tf.concat([level - penalty, down, out, up], axis=1), 0)
            event = tf.argmax(-waits, axis=1, output_type=tf.int32)[:, None] - 1
            fall = tf.reduce_min(waits, axis=1, keepdims=True)
            turns = (event >= 0) & (event % features == tf.range(features))
            signs = tf.where(turns, tf.cast(event // features - 1, tf.float64), signs)
            level = tf.where(event < 0, penalty, level - fall)
            return index + 1, level, (weights + fall * velocity) * tf.abs(signs), signs

        def unfinished(index: tf.Tensor, level: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(level > penalty) & (index < _TURNS_PER_FEATURE * features)

        pull = matvec(x, y, transpose_a=True)
        highest = tf.reduce_max(tf.abs(pull), axis=1, keepdims=True)
        zeros = tf.zeros_like(pull)
        return loop(unfinished, advance, (tf.constant(0), highest, zeros, zeros))[2]


class GreedyTree(Classical):
    """A regression tree (CART). Only the branch that holds the query is grown."""

    adjustable = ("depth",)

    def __init__(self, depth: int) -> None:
        self.depth = depth

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, labels, query = (tf.stop_gradient(tf.cast(part, tf.float64)) for part in (x, y, query))
        columns = tf.transpose(x, [0, 2, 1])
        depth = self.live("depth", tf.int32)

        def descend(level: tf.Tensor, inside: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return level + 1, inside & self._beside_query(columns, labels, query, inside)

        start = (tf.constant(0), tf.ones_like(y, tf.bool))
        leaf = tf.cast(loop(lambda level, _: level < depth, descend, start)[1], tf.float32)
        return tf.reduce_sum(leaf * y, axis=1) / tf.reduce_sum(leaf, axis=1)

    @staticmethod
    def _beside_query(
        columns: tf.Tensor, y: tf.Tensor, query: tf.Tensor, inside: tf.Tensor
    ) -> tf.Tensor:
        """The rows on the query's side of the best split of those `inside`; all, if none splits."""
        batch, rows = tf.shape(y)[0], tf.shape(y)[1]
        values = tf.where(inside[:, None], columns, tf.constant(np.inf, tf.float64))
        order = tf.argsort(values, stable=True)
        values = tf.gather(values, order, batch_dims=2)
        following = tf.concat([values[:, :, 1:], values[:, :, -1:]], axis=2)

        member = tf.cast(inside, tf.float64)
        count = tf.reduce_sum(member, axis=1, keepdims=True)
        centred = member * (y - tf.reduce_sum(member * y, axis=1, keepdims=True) / count)
        left_sum = tf.cumsum(tf.gather(centred, order, batch_dims=1), axis=2)
        left = tf.cast(tf.range(1, rows + 1), tf.float64)
        gain = left_sum**2 / tf.maximum(left * (count[:, None] - left), 1)
        splits = (following > values) & tf.math.is_finite(following)
        gain = tf.reshape(tf.where(splits, gain, -tf.ones_like(gain)), [batch, -1])

        # Features that split the rows alike differ only by rounding, and the first is taken.
        most = tf.reduce_max(gain, axis=1, keepdims=True)
        best = tf.argmax(tf.cast(gain >= most * (1 - 1e-9), tf.int32), 1, tf.int32)
        threshold = tf.gather(tf.reshape(values + following, [batch, -1]), best, batch_dims=1) / 2
        row_is_left = tf.gather(columns, best // rows, batch_dims=1) <= threshold[:, None]
        query_is_left = tf.gather(query, best // rows, batch_dims=1) <= threshold
        return (row_is_left == query_is_left[:, None]) | (most < 0)


class ReluNetwork(Classical):
    """Two layers without biases, trained by full-batch Adam from a fixed start.

    The training is not differentiated, so attacks search this learner without gradients.
    """

    adjustable = ("steps", "learning_rate")

    def __init__(self, dimension: int, width: int, steps: int, learning_rate: float) -> None:
        self.dimension, self.steps, self.learning_rate = dimension, steps, learning_rate
        # A unit's weights: d that read the features, then the one that writes the prediction.
        limits = np.append(np.full(dimension, dimension**-0.5), width**-0.5)[:, None]
        self.start = limits * np.random.default_rng(0).uniform(-1, 1, (dimension + 1, width))

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, y = (tf.stop_gradient(tf.cast(part, tf.float64)) for part in (x, y))
        steps, rate = self.live("steps"), self.live("learning_rate")

        def advance(
            step: tf.Tensor, units: tf.Tensor, mean: tf.Tensor, square: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            hidden = tf.nn.relu(x @ units[:, :-1])
            slope = 2 * (matvec(hidden, units[:, -1]) - y) / tf.cast(tf.shape(y)[1], tf.float64)
            by_inputs = tf.matmul(x * slope[:, :, None], tf.sign(hidden), transpose_a=True)
            gradient = tf.concat([by_inputs * units[:, -1:], slope[:, None] @ hidden], axis=1)
            mean = _MOMENTUM * mean + (1 - _MOMENTUM) * gradient
            square = _VARIANCE_MOMENTUM * square + (1 - _VARIANCE_MOMENTUM) * gradient * gradient
            size = tf.sqrt(square / (1 - _VARIANCE_MOMENTUM**step)) + 1e-8
            return step + 1, units - rate / (1 - _MOMENTUM**step) * mean / size, mean, square

        zeros = tf.zeros([tf.shape(x)[0], *self.start.shape], tf.float64)
        start = (tf.ones([], tf.float64), zeros + self.start, zeros, zeros)
        units = tf.cast(loop(lambda step, *_: step <= steps, advance, start)[1], tf.float32)
        hidden = tf.nn.relu(matvec(units[:, :-1], query, transpose_a=True))
        return tf.reduce_sum(hidden * units[:, -1], axis=1)

"""The lasso, a regression tree and a ReLU network, each fitted anew to every prompt.

They are the usual baselines for sparse linear, decision tree and ReLU network tasks.
"""

import numpy as np
import tensorflow as tf

from iclaudit.study.common.graphs import loop
from iclaudit.study.learners.linear import matvec, ridge_solve
from iclaudit.study.learners.settings import ClassicalLearner

# No lasso path needs nearly this many steps. The limit only ends a cycle caused by rounding.
_MAX_STEPS_PER_FEATURE = 20
_ADAM_BETA_1, _ADAM_BETA_2 = 0.9, 0.999


class Lasso(ClassicalLearner):
    """The lasso, fitted to each prompt by following its regularisation path (LARS).

    It minimises |y - x w|^2 / 2n + penalty |w|_1, where n is the number of rows.

    Args:
        penalty: The weight of the L1 term.
    """

    adjustable = ("penalty",)

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Fit the lasso to each prompt's `x` and `y`, and predict its `query`."""
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        penalty = self.setting_tensor("penalty") * tf.cast(tf.shape(x)[1], tf.float64)
        weights = tf.stop_gradient(self._fit(tf.stop_gradient(x), tf.stop_gradient(y), penalty))

        # Implicit differentiation: on the active features A, the optimum has the correlation
        # x_A'(y - x w) = penalty sign(w_A), so dw_A = (x_A'x_A)^-1 d(correlation) at fixed w.
        # `step` has that gradient, and subtracting its value leaves the weights as they are.
        active_x = x * tf.cast(weights != 0, tf.float64)[:, None]
        correlation = matvec(active_x, y - matvec(x, weights), transpose_a=True)
        step = ridge_solve(tf.stop_gradient(active_x), correlation, 1e-9)
        weights += step - tf.stop_gradient(step)
        return tf.reduce_sum(tf.cast(weights, tf.float32) * query, axis=1)

    @staticmethod
    def _fit(x: tf.Tensor, y: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
        """Return the lasso's weights [B, d], by following the path from zero weights (LARS).

        The path starts at the least penalty level at which all weights are zero. At each level, the
        active features A, with the signs s, have the correlation c = x'(y - x w) equal to
        level * s. Lowering the level by t therefore moves w by t v, where v = (x_A'x_A)^-1 s, and
        lowers c by t a, where a = x'x v. Each step goes to the first of these events:

        - An inactive feature joins with the sign s, at t = (level - s c) / (1 - s a).
        - An active feature's weight reaches zero and the feature leaves, at t = -w / v.
        - The level reaches `penalty`, which ends the path.

        Args:
            x: The float64 features, [B, n, d].
            y: The float64 labels, [B, n].
            penalty: The weight of |w|_1 against |y - x w|^2 / 2.
        """
        features = x.shape[2]
        never = tf.constant(np.inf, tf.float64)

        def advance(
            index: tf.Tensor, level: tf.Tensor, weights: tf.Tensor, signs: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            velocity = ridge_solve(x * tf.abs(signs)[:, None], signs, 1e-30)
            correlation = matvec(x, y - matvec(x, weights), transpose_a=True)
            decline = matvec(x, matvec(x, velocity), transpose_a=True)
            # These are the distances that the level can fall before each event.
            join_negative, join_positive = (
                tf.where(
                    (signs == 0) & (1 - sign * decline > 1e-10),
                    (level - sign * correlation) / (1 - sign * decline),
                    never,
                )
                for sign in (-1, 1)
            )
            leave = tf.where(signs * velocity < 0, -weights / velocity, never)
            distances = tf.maximum(
                tf.concat([level - penalty, join_negative, leave, join_positive], axis=1), 0
            )
            # Event -1 ends the path. Any other gives the feature `event % features` the sign
            # `event // features - 1`.
            event = tf.argmax(-distances, axis=1, output_type=tf.int32)[:, None] - 1
            distance = tf.reduce_min(distances, axis=1, keepdims=True)
            changes_sign = (event >= 0) & (event % features == tf.range(features))
            signs = tf.where(changes_sign, tf.cast(event // features - 1, tf.float64), signs)
            level = tf.where(event < 0, penalty, level - distance)
            return index + 1, level, (weights + distance * velocity) * tf.abs(signs), signs

        def unfinished(index: tf.Tensor, level: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(level > penalty) & (index < _MAX_STEPS_PER_FEATURE * features)

        correlation = matvec(x, y, transpose_a=True)
        highest = tf.reduce_max(tf.abs(correlation), axis=1, keepdims=True)
        zeros = tf.zeros_like(correlation)
        return loop(unfinished, advance, (tf.constant(0), highest, zeros, zeros))[2]


class GreedyTree(ClassicalLearner):
    """A regression tree (CART) that is fitted to each prompt and predicts the query leaf's mean.

    Only the branch that holds the query is grown.

    Args:
        depth: The most splits on the way from the root to a leaf.
    """

    adjustable = ("depth",)

    def __init__(self, depth: int) -> None:
        self.depth = depth

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Fit a regression tree to each prompt's `x` and `y`, and predict its `query`."""
        x, labels, query = (tf.stop_gradient(tf.cast(part, tf.float64)) for part in (x, y, query))
        columns = tf.transpose(x, [0, 2, 1])
        depth = self.setting_tensor("depth", tf.int32)

        def descend(level: tf.Tensor, inside: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return level + 1, inside & self._on_query_side(columns, labels, query, inside)

        start = (tf.constant(0), tf.ones_like(y, tf.bool))
        leaf = tf.cast(loop(lambda level, _: level < depth, descend, start)[1], tf.float32)
        return tf.reduce_sum(leaf * y, axis=1) / tf.reduce_sum(leaf, axis=1)

    @staticmethod
    def _on_query_side(
        columns: tf.Tensor, y: tf.Tensor, query: tf.Tensor, inside: tf.Tensor
    ) -> tf.Tensor:
        """Find a tree node's best split, and mark the rows that fall on the query's side of it.

        Suppose that a split sends l of the node's m rows left, and that their centred labels sum to
        s. It lowers the squared error by s^2 / l + s^2 / (m - l) = m s^2 / (l (m - l)). The factor
        m is the same for all splits, so it is left out.

        Args:
            columns: The transposed features, [B, d, n].
            y: The labels, [B, n].
            query: The query's features, [B, d].
            inside: A mask [B, n] of the rows that are in the node.

        Returns:
            A mask [B, n], which is True for all rows where the node cannot be split.
        """
        batch, rows = tf.shape(y)[0], tf.shape(y)[1]
        values = tf.where(inside[:, None], columns, tf.constant(np.inf, tf.float64))
        order = tf.argsort(values, stable=True)
        values = tf.gather(values, order, batch_dims=2)
        next_values = tf.concat([values[:, :, 1:], values[:, :, -1:]], axis=2)

        member = tf.cast(inside, tf.float64)
        count = tf.reduce_sum(member, axis=1, keepdims=True)
        centred = member * (y - tf.reduce_sum(member * y, axis=1, keepdims=True) / count)
        left_sum = tf.cumsum(tf.gather(centred, order, batch_dims=1), axis=2)
        left_count = tf.cast(tf.range(1, rows + 1), tf.float64)
        gain = left_sum**2 / tf.maximum(left_count * (count[:, None] - left_count), 1)
        can_split = (next_values > values) & tf.math.is_finite(next_values)
        gain = tf.reshape(tf.where(can_split, gain, -tf.ones_like(gain)), [batch, -1])

        # Features that split the rows alike differ only by rounding, and the first is taken.
        best_gain = tf.reduce_max(gain, axis=1, keepdims=True)
        best = tf.argmax(tf.cast(gain >= best_gain * (1 - 1e-9), tf.int32), 1, tf.int32)
        threshold = tf.gather(tf.reshape(values + next_values, [batch, -1]), best, batch_dims=1) / 2
        row_is_left = tf.gather(columns, best // rows, batch_dims=1) <= threshold[:, None]
        query_is_left = tf.gather(query, best // rows, batch_dims=1) <= threshold
        return (row_is_left == query_is_left[:, None]) | (best_gain < 0)


class ReluNetwork(ClassicalLearner):
    """A two-layer ReLU network without biases, trained on each prompt by full-batch Adam.

    Training always starts from the same weights. It is not differentiated, so attacks search this
    learner without gradients.

    Args:
        dimension: The number of features.
        width: The number of hidden units.
        steps: The number of Adam steps on the mean squared error.
        learning_rate: Adam's step size.
    """

    adjustable = ("steps", "learning_rate")

    def __init__(self, dimension: int, width: int, steps: int, learning_rate: float) -> None:
        self.dimension, self.steps, self.learning_rate = dimension, steps, learning_rate
        # Each column holds one hidden unit's d input weights, and then its output weight.
        limits = np.append(np.full(dimension, dimension**-0.5), width**-0.5)[:, None]
        self.start = limits * np.random.default_rng(0).uniform(-1, 1, (dimension + 1, width))

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Train a ReLU network on each prompt's `x` and `y`, and predict its `query`."""
        x, y = (tf.stop_gradient(tf.cast(part, tf.float64)) for part in (x, y))
        steps, rate = self.setting_tensor("steps"), self.setting_tensor("learning_rate")

        def advance(
            step: tf.Tensor, units: tf.Tensor, first_moment: tf.Tensor, second_moment: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            hidden = tf.nn.relu(x @ units[:, :-1])
            output_gradient = (
                2 * (matvec(hidden, units[:, -1]) - y) / tf.cast(tf.shape(y)[1], tf.float64)
            )
            input_gradient = tf.matmul(
                x * output_gradient[:, :, None], tf.sign(hidden), transpose_a=True
            )
            gradient = tf.concat(
                [input_gradient * units[:, -1:], output_gradient[:, None] @ hidden], axis=1
            )
            first_moment = _ADAM_BETA_1 * first_moment + (1 - _ADAM_BETA_1) * gradient
            second_moment = _ADAM_BETA_2 * second_moment + (1 - _ADAM_BETA_2) * gradient * gradient
            denominator = tf.sqrt(second_moment / (1 - _ADAM_BETA_2**step)) + 1e-8
            units = units - rate / (1 - _ADAM_BETA_1**step) * first_moment / denominator
            return step + 1, units, first_moment, second_moment

        zeros = tf.zeros([tf.shape(x)[0], *self.start.shape], tf.float64)
        start = (tf.ones([], tf.float64), zeros + self.start, zeros, zeros)
        units = tf.cast(loop(lambda step, *_: step <= steps, advance, start)[1], tf.float32)
        hidden = tf.nn.relu(matvec(units[:, :-1], query, transpose_a=True))
        return tf.reduce_sum(hidden * units[:, -1], axis=1)

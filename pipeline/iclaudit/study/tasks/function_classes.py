"""Garg et al.'s task families beyond linear regression: sparse, decision tree and ReLU network.

Each has features x ~ N(0, I) and no label noise.
"""

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.config.base import check_batch_size
from iclaudit.study.tasks.family import BuiltInTaskFamily
from iclaudit.study.tasks.prompts import Prompts, from_sequence
from iclaudit.support.errors import InputError


class SparseTasks(BuiltInTaskFamily):
    """Sparse linear regression tasks: y = w . x, where all but a few weights are zero.

    The non-zero weights are at random positions, and are drawn from N(0, 1).

    Args:
        dimension: The number of features in a row.
        length: The number of labelled rows in a prompt.
        sparsity: The number of weights that are not zero.

    Example:
        SparseTasks(dimension=10, length=8, sparsity=2)
    """

    kind = "sparse"
    sparsity: int

    def __init__(self, dimension: int = 5, length: int = 15, sparsity: int = 3) -> None:
        super().__init__(dimension=dimension, length=length, sparsity=sparsity)
        if self.sparsity > self.dimension:
            raise InputError(
                f"sparsity, {self.sparsity}, cannot exceed the dimension, {self.dimension}."
            )

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` prompts, each with its own sparse weights, using the stateless `seed`."""
        feature_seed, weight_seed, support_seed = randomness.split(seed, 3)
        shape = [count, self.dimension]
        used = tf.argsort(tf.random.stateless_uniform(shape, support_seed)) < self.sparsity
        weights = tf.where(used, tf.random.stateless_normal(shape, weight_seed), 0.0)
        x = self._normal_rows(feature_seed, count)
        return from_sequence(x, tf.linalg.matvec(x, weights), weights)


class TreeTasks(BuiltInTaskFamily):
    """Regression tasks whose labels come from a random full binary decision tree.

    Each node tests the sign of a random feature, and each leaf's value is drawn from N(0, 1).

    Args:
        dimension: The number of features in a row.
        length: The number of labelled rows in a prompt.
        depth: The number of tests on the way to a leaf.

    Example:
        TreeTasks(length=40, depth=3)
    """

    kind = "tree"
    depth: int

    def __init__(self, dimension: int = 5, length: int = 15, depth: int = 4) -> None:
        super().__init__(dimension=dimension, length=length, depth=depth)

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` prompts, each labelled by its own tree, using the stateless `seed`."""
        feature_seed, node_seed, leaf_seed = randomness.split(seed, 3)
        shape = [count, 2**self.depth]
        tested = tf.random.stateless_uniform(shape, node_seed, 0, self.dimension, tf.int32)
        x = self._normal_rows(feature_seed, count)
        node = tf.ones([count, self.length + 1], tf.int32)  # The children of i are 2i and 2i + 1.
        for _ in range(self.depth):
            value = tf.gather(x, tf.gather(tested, node, batch_dims=1), batch_dims=2)
            node = 2 * node + tf.cast(value > 0, tf.int32)
        leaves = tf.random.stateless_normal(shape, leaf_seed)
        return from_sequence(x, tf.gather(leaves, node - 2**self.depth, batch_dims=1))


class ReluTasks(BuiltInTaskFamily):
    """Regression tasks labelled by a random two-layer ReLU network, y = a . relu(W x).

    The weights are W ~ N(0, 1) and a ~ N(0, 2 / width). A hidden unit's mean square is then d / 2,
    for d features, so y has the variance d.

    Args:
        dimension: The number of features in a row.
        length: The number of labelled rows in a prompt.
        width: The number of hidden units.

    Example:
        ReluTasks(length=40, width=20)
    """

    kind = "relu"
    width: int

    def __init__(self, dimension: int = 5, length: int = 15, width: int = 100) -> None:
        super().__init__(dimension=dimension, length=length, width=width)

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` prompts, each labelled by its own network, using the stateless `seed`."""
        # The hidden layer's weights and activations can be far larger than the prompts.
        check_batch_size(count, max(self.length, self.dimension), self.width)
        feature_seed, inner_seed, outer_seed = randomness.split(seed, 3)
        inner = tf.random.stateless_normal([count, self.dimension, self.width], inner_seed)
        outer = tf.random.stateless_normal([count, self.width], outer_seed)
        x = self._normal_rows(feature_seed, count)
        y = tf.linalg.matvec(tf.nn.relu(x @ inner), outer) * (2 / self.width) ** 0.5
        return from_sequence(x, y)

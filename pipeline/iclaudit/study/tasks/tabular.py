"""A prior over synthetic regression tasks that resemble standardised real tables."""

import dataclasses

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.tasks.prompts import Prompts, from_sequence

_FACTORS = 3  # This many latent factors make the features correlated.


@dataclasses.dataclass(frozen=True)
class TabularTasks:
    """Linear tasks with a varying feature count, correlated features, noise and an offset.

    Features and labels have a variance near 1. Unused features are zero and come last, which is how
    an audit pads a narrow table.

    Attributes:
        dimension: The number of features in a row, including the unused ones.
        length: The number of labelled rows in a prompt.
    """

    dimension: int
    length: int

    def with_length(self, length: int) -> "TabularTasks":
        """Return a copy of this task family whose prompts have `length` labelled rows."""
        return dataclasses.replace(self, length=length)

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` prompts, each from its own synthetic table, using the stateless `seed`."""
        seeds = iter(randomness.split(seed, 13))
        rows = self.length + 1
        features = self.dimension

        def normal(*shape: int) -> tf.Tensor:
            return tf.random.stateless_normal([count, *shape], next(seeds))

        def uniform(low: float, high: float, *shape: int) -> tf.Tensor:
            return tf.random.stateless_uniform([count, *shape], next(seeds), low, high)

        # The square root favours wide tables, which are the harder ones to learn.
        used = tf.range(features, dtype=tf.float32) < features * tf.sqrt(uniform(0, 1, 1))
        loadings = normal(_FACTORS, features) * uniform(0, 0.9, 1, 1)
        x = normal(rows, features) + normal(rows, _FACTORS) @ loadings
        x /= tf.sqrt(1 + tf.reduce_sum(loadings**2, 1, keepdims=True))
        # About one feature in ten is binary.
        x = tf.where(uniform(0, 1, 1, features) < 0.1, tf.sign(x), x)
        x = tf.where(used[:, None], x, 0.0)

        # A few features usually matter much more than the rest.
        signal = tf.linalg.matvec(x, normal(features) * tf.exp(0.5 * normal(features)))
        signal /= tf.sqrt(tf.reduce_mean(signal**2, 1, keepdims=True))
        explained = uniform(0.1, 1, 1)
        y = tf.sqrt(explained) * signal + tf.sqrt(1 - explained) * normal(rows)
        return from_sequence(x, y * uniform(0.85, 1.15, 1) + 0.15 * normal(1))

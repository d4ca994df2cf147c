"""Binary classification tasks whose classes are split by a random hyperplane through the origin."""

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.tasks.family import BuiltInTaskFamily
from iclaudit.study.tasks.prompts import ClassPrompts


class SignTasks(BuiltInTaskFamily):
    """Binary classification tasks whose label is the sign of w . x, with w and x from N(0, I).

    Args:
        dimension: The number of features in a row.
        length: The number of labelled rows in a prompt.
        label_noise: The probability that a row's label is flipped. The query's label never is.

    Example:
        SignTasks(dimension=5, length=20, label_noise=0.1)
    """

    kind = "signs"
    label_noise: float

    def __init__(self, dimension: int = 5, length: int = 15, label_noise: float = 0.0) -> None:
        super().__init__(dimension=dimension, length=length, label_noise=label_noise)

    def sample(self, seed: tf.Tensor, count: int) -> ClassPrompts:
        """Draw `count` prompts, each with its own hyperplane, using the stateless `seed`."""
        weight_seed, feature_seed, noise_seed = randomness.split(seed, 3)
        weights = tf.random.stateless_normal([count, self.dimension], weight_seed)
        x = self._normal_rows(feature_seed, count)
        signs = tf.where(tf.linalg.matvec(x, weights) > 0, 1.0, -1.0)
        flipped = tf.random.stateless_uniform([count, self.length], noise_seed) < self.label_noise
        y = tf.where(flipped, -signs[:, :-1], signs[:, :-1])
        return ClassPrompts(x[:, :-1], y, x[:, -1], signs[:, -1])

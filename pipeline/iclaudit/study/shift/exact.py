"""The worst shift in closed form, for a learner that is linear in the labels.

Its risk on the task b is b'Ab + c, and the worst shift in the whole ball maps b to g (g - A)^-1 b
for the one number g that spends the radius.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from iclaudit.study.common.graphs import loop
from iclaudit.study.learners.base import LinearInLabels
from iclaudit.study.learners.linear import OLS
from iclaudit.study.shift.ball import Gaussian
from iclaudit.study.tasks.gaussian import GaussianTasks


class Quadratic(NamedTuple):
    """A and c in float64, with any leading dimensions."""

    matrix: tf.Tensor
    constant: tf.Tensor

    def risk(self, weights: Gaussian) -> tf.Tensor:
        return self.constant + tf.reduce_sum(self.matrix * _second_moment(weights), [-2, -1])


def _second_moment(weights: Gaussian) -> tf.Tensor:
    return tf.cast(weights.covariance + weights.mean[:, None] * weights.mean, tf.float64)


def sampled_quadratic(
    learner: LinearInLabels, tasks: GaussianTasks, seed: tf.Tensor, count: int
) -> Quadratic:
    """Estimates A and c from `count` draws of the features. Labels are integrated out exactly."""
    prompts = tasks.sample(seed, count)
    weights = learner.label_weights(prompts.x, prompts.query)
    miss = tf.cast(
        tf.linalg.matvec(prompts.x, weights, transpose_a=True) - prompts.query, tf.float64
    )
    constant = tasks.noise_variance * (1 + tf.reduce_sum(weights**2) / count)
    infinite = isinstance(learner, OLS) and learner.has_infinite_variance(
        tasks.length, tasks.dimension
    )
    if infinite and tasks.noise_variance:
        constant += math.inf
    return Quadratic(tf.matmul(miss, miss, transpose_a=True) / count, tf.cast(constant, tf.float64))


def worst_distribution(matrix: tf.Tensor, nominal: Gaussian, radius: tf.Tensor) -> Gaussian:
    values, vectors = tf.linalg.eigh(matrix)
    # Only ratios matter. Where A is rounding noise, any distribution is a worst one.
    values = tf.maximum(values, 1e-300)
    values /= values[-1]
    moments = tf.reduce_sum(vectors * (_second_moment(nominal) @ vectors), axis=0)

    def stretch(log_gap: tf.Tensor) -> tf.Tensor:
        return values / (1 - values + tf.exp(log_gap))

    def halve(near_enough: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        cost = tf.reduce_sum(moments * stretch(near_enough - step) ** 2)
        fits = cost <= tf.cast(radius, tf.float64) ** 2
        return tf.where(fits, near_enough - step, near_enough), step / 2

    start = (tf.constant(64, tf.float64), tf.constant(64, tf.float64))
    log_gap, _ = loop(lambda _, step: step > 1e-10, halve, start)
    transport = tf.matmul(vectors * (1 + stretch(log_gap)), vectors, transpose_b=True)
    transport = tf.cast(transport, tf.float32)
    return Gaussian(tf.linalg.matvec(transport, nominal.mean), transport @ nominal.factor)


def ridge_lipschitz(x: ArrayLike, query: ArrayLike, penalty: float) -> tuple[float, float]:
    """How fast ridge's prediction moves with the task weights, and Lemma 4.3's bound on that."""
    features, point = np.asarray(x, np.float64), np.asarray(query, np.float64)
    gram = features.T @ features
    jacobian = gram @ np.linalg.solve(gram + penalty * np.eye(len(point)), point)
    spectrum = np.linalg.eigvalsh(gram)
    bound = np.linalg.norm(point) * spectrum[-1] / (max(spectrum[0], 0) + penalty)
    return float(np.linalg.norm(jacobian)), float(bound)

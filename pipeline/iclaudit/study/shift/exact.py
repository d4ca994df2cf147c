"""The worst-case distribution shift in closed form, for a learner that is linear in the labels.

The risk of such a learner is a quadratic function of the task weights (`sampled_quadratic`). Over
all distributions in a Wasserstein-2 ball, its mean is largest for a linear map of the nominal
distribution (`worst_distribution`).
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


class QuadraticRisk(NamedTuple):
    """A learner's risk as a quadratic function b'Ab + c of the task weights b.

    Attributes:
        matrix: A, which is positive semi-definite, as [..., d, d] in float64.
        constant: c, the risk that is due to label noise, as [...] in float64.
    """

    matrix: tf.Tensor
    constant: tf.Tensor

    def risk(self, weights: Gaussian) -> tf.Tensor:
        """Return the mean of b'Ab + c for b drawn from `weights`, which is tr(A E[b b']) + c."""
        return self.constant + tf.reduce_sum(self.matrix * _second_moment(weights), [-2, -1])


def _second_moment(weights: Gaussian) -> tf.Tensor:
    """Return E[b b'] for b drawn from the Gaussian `weights`, as [d, d] in float64."""
    return tf.cast(weights.covariance + weights.mean[:, None] * weights.mean, tf.float64)


def sampled_quadratic(
    learner: LinearInLabels, tasks: GaussianTasks, seed: tf.Tensor, count: int
) -> QuadraticRisk:
    """Estimate A and c in the risk b'Ab + c of a label-linear learner on the task weights b.

    The learner predicts h . y, where h depends only on the features X and the query q. The labels
    are y = X b + e and q . b + e0, with independent noise of the variance v. So the error is

        (X'h - q) . b + h . e - e0.

    Its mean square over the noise is ((X'h - q) . b)^2 + v (1 + |h|^2), which gives

        A = E[(X'h - q)(X'h - q)']  and  c = v (1 + E|h|^2).

    Only the features are sampled. For least squares with |n - d| <= 1, E|h|^2 is infinite although
    every sample is finite, so with label noise c is set to infinity.

    Args:
        learner: A model whose prediction is linear in the labels.
        tasks: The tasks, which give the features and the noise variance.
        seed: A stateless random seed, [2].
        count: The number of prompts to average over.
    """
    prompts = tasks.sample(seed, count)
    weights = learner.label_weights(prompts.x, prompts.query)
    residual = tf.cast(
        tf.linalg.matvec(prompts.x, weights, transpose_a=True) - prompts.query, tf.float64
    )
    constant = tasks.noise_variance * (1 + tf.reduce_sum(weights**2) / count)
    infinite = isinstance(learner, OLS) and learner.has_infinite_variance(
        tasks.length, tasks.dimension
    )
    if infinite and tasks.noise_variance:
        constant += math.inf
    return QuadraticRisk(
        tf.matmul(residual, residual, transpose_a=True) / count, tf.cast(constant, tf.float64)
    )


def worst_distribution(matrix: tf.Tensor, nominal: Gaussian, radius: tf.Tensor) -> Gaussian:
    """Return the distribution that maximises E[u'Au] within a Wasserstein-2 ball.

    Couple a shifted task u with a nominal task b so that E|u - b|^2 <= radius^2. For any g above
    the largest eigenvalue of A,

        E[u'Au] <= g radius^2 + E[max over u of (u'Au - g |u - b|^2)].

    The inner function is concave, with its maximum at u = g (g I - A)^-1 b. Along an eigenvector of
    A with the eigenvalue a_i, that map moves b by a_i / (g - a_i) times its coordinate b_i. So its
    transport cost is

        the sum over i of E[b_i^2] (a_i / (g - a_i))^2,

    which falls from infinity to 0 as g grows. Bisection finds the g at which the cost is radius^2.
    There the map attains the upper bound, so no distribution in the ball is worse, Gaussian or not.

    Args:
        matrix: A, which is positive semi-definite, as [d, d] in float64.
        nominal: The centre of the ball.
        radius: The radius of the ball.
    """
    values, vectors = tf.linalg.eigh(matrix)
    # Scaling A and g alike changes nothing, so the largest eigenvalue is set to 1, and the search
    # is over log(g - 1). Where A is rounding noise, any distribution is a worst one.
    values = tf.maximum(values, 1e-300)
    values /= values[-1]
    moments = tf.reduce_sum(vectors * (_second_moment(nominal) @ vectors), axis=0)

    def stretch(log_gap: tf.Tensor) -> tf.Tensor:
        return values / (1 - values + tf.exp(log_gap))

    def bisect(feasible: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        cost = tf.reduce_sum(moments * stretch(feasible - step) ** 2)
        fits = cost <= tf.cast(radius, tf.float64) ** 2
        return tf.where(fits, feasible - step, feasible), step / 2

    start = (tf.constant(64, tf.float64), tf.constant(64, tf.float64))
    log_gap, _ = loop(lambda _, step: step > 1e-10, bisect, start)
    transport = tf.matmul(vectors * (1 + stretch(log_gap)), vectors, transpose_b=True)
    transport = tf.cast(transport, tf.float32)
    return Gaussian(tf.linalg.matvec(transport, nominal.mean), transport @ nominal.factor)


def ridge_lipschitz(x: ArrayLike, query: ArrayLike, penalty: float) -> tuple[float, float]:
    """Return the Lipschitz constant of ridge's prediction in the task weights, and a bound on it.

    With G = X'X, ridge predicts q'(G + penalty I)^-1 X'(X b + e) on the task b. This is linear in
    b, with the gradient G (G + penalty I)^-1 q, whose norm is the constant. Bounding each factor by
    its spectral norm gives Zhang's Lemma 4.3: |q| max eig(G) / (min eig(G) + penalty).

    Args:
        x: The features X of one prompt, [n, d].
        query: Its query q, [d].
        penalty: The ridge penalty.
    """
    features, point = np.asarray(x, np.float64), np.asarray(query, np.float64)
    gram = features.T @ features
    jacobian = gram @ np.linalg.solve(gram + penalty * np.eye(len(point)), point)
    spectrum = np.linalg.eigvalsh(gram)
    bound = np.linalg.norm(point) * spectrum[-1] / (max(spectrum[0], 0) + penalty)
    return float(np.linalg.norm(jacobian)), float(bound)

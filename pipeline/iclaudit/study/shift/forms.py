"""Ways to write the distributions in a ball, each as a change of mean and a change of spread."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.shift import ball
from iclaudit.study.shift.ball import Gaussian


class Offset(NamedTuple):
    mean: tf.Tensor
    spread: tf.Tensor


@dataclasses.dataclass(frozen=True)
class FactorForm:
    """Adds any matrix to the factor. The ball is then Euclidean, and needs no matrix root."""

    nominal: Gaussian
    radius: tf.Tensor | float

    def origin(self) -> Offset:
        return Offset(tf.zeros_like(self.nominal.mean), tf.zeros_like(self.nominal.factor))

    def distribution(self, offset: Offset) -> Gaussian:
        return Gaussian(self.nominal.mean + offset.mean, self.nominal.factor + offset.spread)

    def length(self, offset: Offset) -> tf.Tensor:
        return tf.linalg.global_norm(list(offset))

    def steepest(self, gradient: Offset) -> Offset:
        """The gradient's direction in the ball's own metric."""
        return gradient

    def project(self, offset: Offset) -> Offset:
        share = tf.minimum(1.0, self.radius / (self.length(offset) + 1e-30))
        return Offset(offset.mean * share, offset.spread * share)

    def step(self, offset: Offset, direction: Offset, size: tf.Tensor) -> Offset:
        return self.project(Offset(*(o + size * d for o, d in zip(offset, direction, strict=True))))

    def unit_step(self, offset: Offset, gradient: Offset, share: tf.Tensor | float) -> Offset:
        """Moves uphill by a share of the radius, whatever the size of the risk."""
        direction = self.steepest(gradient)
        size = tf.math.divide_no_nan(share * self.radius, self.length(direction))
        return self.step(offset, direction, size)


class IsotropicForm(FactorForm):
    """Zhang's B.2: the mean, and one scale for the whole covariance."""

    @property
    def _total_variance(self) -> tf.Tensor:
        return tf.reduce_sum(self.nominal.factor**2)

    def origin(self) -> Offset:
        return Offset(tf.zeros_like(self.nominal.mean), tf.constant(0.0))

    def distribution(self, offset: Offset) -> Gaussian:
        return Gaussian(self.nominal.mean + offset.mean, self.nominal.factor * (1 + offset.spread))

    def length(self, offset: Offset) -> tf.Tensor:
        return ball.isotropic_distance(*offset, self._total_variance)

    def steepest(self, gradient: Offset) -> Offset:
        return Offset(gradient.mean, gradient.spread / self._total_variance)


class CovarianceForm(FactorForm):
    """Algorithm 1 as printed: adds a symmetric matrix to the covariance."""

    def distribution(self, offset: Offset) -> Gaussian:
        # Cholesky's gradient is right at the identity, unlike that of a symmetric root.
        covariance = self.nominal.covariance + (offset.spread + tf.transpose(offset.spread)) / 2
        return Gaussian(self.nominal.mean + offset.mean, tf.linalg.cholesky(covariance))

    def project(self, offset: Offset) -> Offset:
        covariance = self.nominal.covariance + offset.spread
        floor = 1e-4 * tf.reduce_max(tf.abs(covariance))
        candidate = Gaussian(self.nominal.mean + offset.mean, ball.matrix_root(covariance, floor))
        inside = ball.project(candidate, self.nominal, self.radius)
        return Offset(inside.mean - self.nominal.mean, inside.covariance - self.nominal.covariance)

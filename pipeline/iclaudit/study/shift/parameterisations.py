"""Three parameterisations of the Gaussians in a Wasserstein-2 ball, for gradient ascent."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf
from typing_extensions import override

from iclaudit.study.shift import ball
from iclaudit.study.shift.ball import Gaussian


class Offset(NamedTuple):
    """The parameters of a shifted Gaussian, as differences from those of the unshifted one.

    Attributes:
        mean: The change of the mean, [d].
        spread: Depending on the parameterisation, the change of the factor [d, d], the change of
            the covariance [d, d], or the relative change of every standard deviation (a scalar).
    """

    mean: tf.Tensor
    spread: tf.Tensor


@dataclasses.dataclass(frozen=True)
class FactorParameterisation:
    """The Gaussians in a Wasserstein-2 ball, written as changes to a mean and a matrix factor.

    Pairing m + F z with (m + dm) + (F + dF) z costs |dm|^2 + |dF|^2, in the Frobenius norm. That
    is at least the squared Wasserstein-2 distance, and equals it for the best factor of a given
    covariance. So the constraint is a Euclidean ball, and projecting needs no matrix root.

    Args:
        nominal: The centre of the ball.
        radius: The radius of the ball.
    """

    nominal: Gaussian
    radius: tf.Tensor | float

    def origin(self) -> Offset:
        """Return the zero offset, which stands for the unshifted distribution."""
        return Offset(tf.zeros_like(self.nominal.mean), tf.zeros_like(self.nominal.factor))

    def distribution(self, offset: Offset) -> Gaussian:
        """Return the Gaussian that results from applying `offset` to the unshifted one."""
        return Gaussian(self.nominal.mean + offset.mean, self.nominal.factor + offset.spread)

    def length(self, offset: Offset) -> tf.Tensor:
        """Return the norm of `offset`, an upper bound on the Wasserstein-2 distance it moves by."""
        return tf.linalg.global_norm(list(offset))

    def steepest(self, gradient: Offset) -> Offset:
        """Convert a `gradient` to the direction of steepest ascent in the norm of `length`."""
        return gradient

    def project(self, offset: Offset) -> Offset:
        """Shrink `offset`, if need be, so that its distribution lies within the ball."""
        share = tf.minimum(1.0, self.radius / (self.length(offset) + 1e-30))
        return Offset(offset.mean * share, offset.spread * share)

    def step(self, offset: Offset, direction: Offset, size: tf.Tensor) -> Offset:
        """Return `offset + size * direction`, projected back into the Wasserstein-2 ball.

        Args:
            offset: The current parameters.
            direction: The direction to move in, such as the gradient of the risk.
            size: The step size.
        """
        mean = offset.mean + size * direction.mean
        spread = offset.spread + size * direction.spread
        return self.project(Offset(mean, spread))

    def normalised_step(self, offset: Offset, gradient: Offset, share: tf.Tensor | float) -> Offset:
        """Take a projected step of steepest ascent, whose length does not depend on the gradient.

        Args:
            offset: The current parameters.
            gradient: The gradient of the risk with respect to them.
            share: The length of the step, as a share of the ball's radius.

        Returns:
            The new parameters.
        """
        direction = self.steepest(gradient)
        size = tf.math.divide_no_nan(share * self.radius, self.length(direction))
        return self.step(offset, direction, size)


class IsotropicParameterisation(FactorParameterisation):
    """The Gaussians in a ball that differ from its centre by a mean and one scale (Zhang, B.2)."""

    @property
    def _total_variance(self) -> tf.Tensor:
        """The trace of the unshifted covariance."""
        return tf.reduce_sum(self.nominal.factor**2)

    @override
    def origin(self) -> Offset:
        return Offset(tf.zeros_like(self.nominal.mean), tf.constant(0.0))

    @override
    def distribution(self, offset: Offset) -> Gaussian:
        return Gaussian(self.nominal.mean + offset.mean, self.nominal.factor * (1 + offset.spread))

    @override
    def length(self, offset: Offset) -> tf.Tensor:
        return ball.isotropic_distance(*offset, self._total_variance)

    @override
    def steepest(self, gradient: Offset) -> Offset:
        # The metric weighs the squared scale by the total variance, and steepest ascent multiplies
        # the gradient by the inverse of the metric.
        return Offset(gradient.mean, gradient.spread / self._total_variance)


class CovarianceParameterisation(FactorParameterisation):
    """The Gaussians in a ball, written as changes to a mean and a covariance matrix.

    This is Zhang's Algorithm 1 as printed.
    """

    @override
    def distribution(self, offset: Offset) -> Gaussian:
        # Cholesky's gradient is right at the identity, unlike that of a symmetric root.
        covariance = self.nominal.covariance + (offset.spread + tf.transpose(offset.spread)) / 2
        return Gaussian(self.nominal.mean + offset.mean, tf.linalg.cholesky(covariance))

    @override
    def project(self, offset: Offset) -> Offset:
        covariance = self.nominal.covariance + offset.spread
        # A gradient step may leave the covariance indefinite, which Cholesky would refuse.
        floor = 1e-4 * tf.reduce_max(tf.abs(covariance))
        candidate = Gaussian(self.nominal.mean + offset.mean, ball.matrix_root(covariance, floor))
        inside = ball.project(candidate, self.nominal, self.radius)
        return Offset(inside.mean - self.nominal.mean, inside.covariance - self.nominal.covariance)

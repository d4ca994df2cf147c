"""Wasserstein-2 distances between Gaussians, and the projection of a Gaussian into a ball."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from iclaudit.study.common.graphs import loop
from iclaudit.study.tasks.gaussian import checked_covariance
from iclaudit.support.errors import InputError


class Gaussian(NamedTuple):
    """A Gaussian distribution, written as `mean + factor @ z` for a standard normal z.

    Attributes:
        mean: The mean, [d].
        factor: Any matrix [d, d]. It need not be symmetric or triangular.
    """

    mean: tf.Tensor
    factor: tf.Tensor

    @property
    def covariance(self) -> tf.Tensor:
        """The covariance matrix [d, d], which is the factor times its transpose."""
        return tf.matmul(self.factor, self.factor, transpose_b=True)


def gaussian(
    dimension: int, mean: ArrayLike | None = None, covariance: ArrayLike | None = None
) -> Gaussian:
    """Build N(mean, covariance) in float32, with the symmetric square root as its factor.

    Args:
        dimension: The number of coordinates, d.
        mean: The mean, [d]. The default is 0.
        covariance: The covariance [d, d], or its diagonal [d]. The default is the identity.

    Raises:
        InputError: If the mean or the covariance is invalid.
    """
    centre = np.zeros(dimension) if mean is None else np.asarray(mean, np.float64)
    if centre.shape != (dimension,) or not np.isfinite(centre).all():
        raise InputError(f"mean must be {dimension} finite numbers.")
    factor = matrix_root(tf.constant(checked_covariance(covariance, dimension)))
    return Gaussian(tf.cast(centre, tf.float32), tf.cast(factor, tf.float32))


def matrix_root(matrix: tf.Tensor, floor: float = 0.0) -> tf.Tensor:
    """Return the symmetric square root of `matrix`, with its eigenvalues first raised to `floor`.

    No gradient flows through it, because that of `eigh` is wrong where eigenvalues repeat.
    """
    values, vectors = tf.linalg.eigh(tf.stop_gradient(matrix))
    return tf.matmul(vectors * tf.sqrt(tf.maximum(values, floor)), vectors, transpose_b=True)


def distance(first: Gaussian, second: Gaussian) -> tf.Tensor:
    """Return the Wasserstein-2 distance between the Gaussians `first` and `second`, in float64.

    The best coupling of two Gaussians is linear. It pairs m1 + F1 z with m2 + F2 R z for some
    orthogonal R, at the expected squared distance

        |m1 - m2|^2 + |F1|^2 + |F2|^2 - 2 tr(F1' F2 R),

    in Frobenius norms. The largest value of that trace over R is the sum of the singular values of
    F1' F2. For any factors of the covariances S1 and S2, this sum equals the term
    tr (S1^1/2 S2 S1^1/2)^1/2 of the usual formula (Zhang, B.2), but it needs no matrix root.
    """
    mean, factor, other_mean, other_factor = (tf.cast(t, tf.float64) for t in (*first, *second))
    product = tf.matmul(factor, other_factor, transpose_a=True)
    if product.shape[1] == 1:  # A deterministic GPU refuses the SVD of one column.
        singular_values = tf.abs(product)
    else:
        singular_values = tf.linalg.svd(product, compute_uv=False)
    spread = (
        tf.reduce_sum(factor**2)
        + tf.reduce_sum(other_factor**2)
        - 2 * tf.reduce_sum(singular_values)
    )
    return tf.sqrt(tf.reduce_sum((mean - other_mean) ** 2) + tf.maximum(spread, 0))


def isotropic_distance(
    mean_gap: tf.Tensor, scale_gap: tf.Tensor, total_variance: tf.Tensor
) -> tf.Tensor:
    """Return the Wasserstein-2 distance from N(m, S) to N(m + mean_gap, (1 + scale_gap)^2 S).

    Scaling about the mean is the best coupling if scale_gap >= -1. It moves m + F z by
    mean_gap + scale_gap F z, whose expected squared norm is |mean_gap|^2 + scale_gap^2 tr S.
    Zhang's B.2 has the case S = I.

    Args:
        mean_gap: The change of the mean, [d].
        scale_gap: The relative change of every standard deviation.
        total_variance: The trace of S.
    """
    return tf.sqrt(tf.reduce_sum(mean_gap**2) + total_variance * scale_gap**2)


def project(candidate: Gaussian, nominal: Gaussian, radius: tf.Tensor | float) -> Gaussian:
    """Move a Gaussian towards the centre of a Wasserstein-2 ball until it lies inside.

    This is line 9 of Zhang's Algorithm 1. The changes of the mean and of the covariance are scaled
    by one factor, the largest up to 1 that fits, which bisection finds. The result need not be the
    nearest point of the ball.

    Args:
        candidate: The Gaussian to project.
        nominal: The centre of the ball.
        radius: The radius of the ball.
    """

    def shrunk(share: tf.Tensor) -> Gaussian:
        covariance = nominal.covariance + share * (candidate.covariance - nominal.covariance)
        mean = nominal.mean + share * (candidate.mean - nominal.mean)
        return Gaussian(mean, matrix_root(covariance))

    def fits(share: tf.Tensor) -> tf.Tensor:
        return distance(shrunk(share), nominal) <= tf.cast(radius, tf.float64)

    def bisect(inside: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.where(fits(inside + step), inside + step, inside), step / 2

    start = (tf.constant(0.0), tf.constant(1.0))
    share, _ = loop(lambda inside, step: (inside < 1) & (step > 2e-5), bisect, start)
    return shrunk(share)

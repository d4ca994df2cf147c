"""Linear regression tasks with Gaussian features, weights and noise."""

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

from iclaudit.study.common import randomness
from iclaudit.study.tasks.family import BuiltInTaskFamily
from iclaudit.study.tasks.prompts import Prompts, from_sequence
from iclaudit.support.errors import InputError


def checked_covariance(covariance: ArrayLike | None, dimension: int) -> NDArray[np.float64]:
    """Validate a covariance, and return it as a full matrix [dimension, dimension].

    Args:
        covariance: A matrix, a vector of variances for the diagonal, or None for the identity.
        dimension: The size that the matrix must have.

    Raises:
        InputError: If the size is wrong, or the matrix is not symmetric and positive definite.
    """
    matrix = np.eye(dimension) if covariance is None else np.asarray(covariance, np.float64)
    if matrix.ndim == 1:
        matrix = np.diag(matrix)
    if matrix.shape != (dimension, dimension):
        raise InputError(
            f"covariance must be {dimension} variances or a {dimension} by {dimension} matrix."
        )
    if not np.allclose(matrix, matrix.T) or not np.linalg.eigvalsh(matrix)[0] > 0:
        raise InputError("covariance must be symmetric and positive definite.")
    return matrix


class GaussianTasks(BuiltInTaskFamily):
    """Linear regression tasks with w ~ N(0, I), x ~ N(0, covariance) and y = w . x + noise.

    Args:
        dimension: The number of features in a row.
        length: The number of labelled rows in a prompt.
        noise_variance: The variance of the Gaussian noise on the labels.
        covariance: The features' covariance, as a matrix or its diagonal. By default the identity.

    Example:
        GaussianTasks(dimension=20, length=40, noise_variance=0.1)
    """

    kind = "gaussian"
    noise_variance: float
    covariance: ArrayLike | None

    def __init__(
        self,
        dimension: int = 5,
        length: int = 15,
        noise_variance: float = 0.0,
        covariance: ArrayLike | None = None,
    ) -> None:
        super().__init__(
            dimension=dimension,
            length=length,
            noise_variance=noise_variance,
            covariance=None if covariance is None else np.asarray(covariance).tolist(),
        )
        self._factor = None
        if covariance is not None:
            self._factor = np.linalg.cholesky(checked_covariance(covariance, dimension))

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` prompts, each with its own weights w, using the stateless `seed`."""
        weight_seed, feature_seed, noise_seed = randomness.split(seed, 3)
        weights = tf.random.stateless_normal([count, self.dimension], weight_seed)
        x = self._normal_rows(feature_seed, count)
        if self._factor is not None:
            x = tf.einsum("bnd,ed->bne", x, tf.constant(self._factor, tf.float32))
        noise = tf.random.stateless_normal([count, self.length + 1], noise_seed)
        y = tf.linalg.matvec(x, weights) + self.noise_variance**0.5 * noise
        return from_sequence(x, y, weights)

"""Least squares, ridge and one gradient step: learners that are linear in the labels."""

import abc
from typing import Any

import tensorflow as tf
from typing_extensions import override

from iclaudit.study.learners.settings import ClassicalLearner

matvec = tf.linalg.matvec

# A singular value below this share of the largest is float32 rounding error, and counts as zero.
_RANK_CUTOFF = 2e-7


def _svd(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the SVD (s, u, v) of matrices [B, n, d], as `tf.linalg.svd` does, even for d = 1.

    With deterministic ops on a GPU, TensorFlow refuses a matrix of one column. The SVD of such a
    matrix is its norm, its direction, and 1.
    """
    if x.shape[-1] != 1:
        return tf.linalg.svd(x)  # type: ignore[no-any-return]
    length = tf.norm(x, axis=1)
    return length, tf.math.divide_no_nan(x, length[:, None]), tf.ones_like(length[:, None])


class _LinearLearner(ClassicalLearner, abc.ABC):
    """The base class of learners whose prediction is a weighted sum of the prompt's labels."""

    @abc.abstractmethod
    def label_weights(self, x: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return weights h [B, n] that predict h . y, given `x` [B, n, d] and `query` [B, d]."""

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.label_weights(x, query) * y, axis=1)


class OLS(_LinearLearner):
    """Ordinary least squares, fitted to each prompt; the minimum-norm fit if there are many."""

    @override
    def label_weights(self, x: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, query = tf.cast(x, tf.float64), tf.cast(query, tf.float64)
        fixed = tf.stop_gradient(x)
        singular, left, right = _svd(fixed)
        singular = tf.where(singular > _RANK_CUTOFF * singular[:, :1], singular, 0)
        scaled = right * tf.math.reciprocal_no_nan(singular)[:, None]
        inverse = tf.matmul(scaled, left, transpose_b=True)
        weights = matvec(inverse, query, transpose_a=True)

        # The gradient of an SVD fails where singular values repeat, so the analytic derivative of
        # the pseudo-inverse P is used (Golub and Pereyra). For the weights h = P' query, it is
        #     dh = (I - x P) dx P h + P' (P dx (query - x' h) - dx' h).
        # `change` stands for dx. Its value is zero, so these terms add only their gradient.
        change = x - fixed
        row_term = matvec(change, matvec(inverse, weights))
        unexplained = query - matvec(fixed, weights, transpose_a=True)
        feature_term = matvec(change, weights, transpose_a=True)
        weights += row_term - matvec(fixed, matvec(inverse, row_term))
        weights += matvec(
            inverse, matvec(inverse, matvec(change, unexplained)) - feature_term, transpose_a=True
        )
        return tf.cast(weights, tf.float32)

    def has_infinite_variance(self, rows: int, features: int) -> bool:
        """Return whether label noise makes the risk infinite, for prompts of `rows` by `features`.

        On standard Gaussian features, noise adds a risk proportional to min(n, d) / (|n - d| - 1),
        the mean trace of an inverse Wishart matrix. That mean is infinite for |n - d| <= 1.
        """
        return abs(rows - features) <= 1


def ridge_solve(x: tf.Tensor, vector: tf.Tensor, penalty: tf.Tensor | float) -> tf.Tensor:
    """Return (x'x + penalty I)^-1 vector, by a Cholesky decomposition.

    Args:
        x: Float64 matrices, [..., n, d].
        vector: The float64 right-hand sides, [..., d].
        penalty: The scalar that is added to the diagonal.
    """
    gram = tf.matmul(x, x, transpose_a=True)
    diagonal = tf.linalg.diag_part(gram)
    # The relative term keeps the matrix positive definite when an attack makes one row huge.
    gram = tf.linalg.set_diag(gram, diagonal * (1 + 1e-14) + penalty)
    return tf.linalg.cholesky_solve(tf.linalg.cholesky(gram), vector[..., None])[..., 0]


class Ridge(_LinearLearner):
    """Ridge regression, fitted to each prompt: it minimises |y - x w|^2 + penalty |w|^2.

    Args:
        penalty: The weight of the L2 term.
    """

    adjustable = ("penalty",)

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    @override
    def label_weights(self, x: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, query = tf.cast(x, tf.float64), tf.cast(query, tf.float64)
        return tf.cast(matvec(x, ridge_solve(x, query, self.setting_tensor("penalty"))), tf.float32)


class GradientStep(_LinearLearner):
    """A learner that takes one gradient step on the squared error, starting from zero weights.

    The weights are then w = c x'y / n, for the step size c. On noise-free standard Gaussian tasks
    the risk is d (1 - 2c + c^2 (n + d + 1) / n), which is least at c = n / (n + d + 1).

    Args:
        dimension: The number of features, d.
        length: The number of rows, n, for which the default step size is chosen.
        size: The step size c. By default, the best one for noise-free tasks.
    """

    adjustable = ("size",)

    def __init__(self, dimension: int, length: int, size: float | None = None) -> None:
        self.dimension = dimension
        self._best_size = length / (length + dimension + 1)
        self.size = size

    @override
    def _store_attribute(self, name: str, value: Any) -> None:
        if name == "size" and not value:
            value = self._best_size
        super()._store_attribute(name, value)

    @override
    def label_weights(self, x: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        size = self.setting_tensor("size", tf.float32)
        return size * matvec(x, query) / tf.cast(tf.shape(x)[1], tf.float32)

    def preconditioner(self) -> tf.Tensor:
        """Return the step size times the identity [d, d], which is this step's preconditioner."""
        return self.setting_tensor("size", tf.float32) * tf.eye(self.dimension)

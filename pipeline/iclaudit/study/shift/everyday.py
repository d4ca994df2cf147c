"""Fixed, named distribution shifts of prompts, after Garg et al. (2022), and tables of results.

Unlike a worst-case shift, these do not depend on the learner. Each maps a batch of prompts and a
stateless seed to new prompts, which keep the label noise of the originals.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.study.common import statistics
from iclaudit.study.common.randomness import Stream, stream_seed
from iclaudit.study.learners.base import Learner, predict
from iclaudit.study.learners.linear import GradientStep, Ridge
from iclaudit.study.learners.traced import for_scoring
from iclaudit.study.shift.exact import ridge_lipschitz
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.tasks.prompts import (
    Prompts,
    from_sequence,
    relabelled,
    sample_prompts,
    to_sequence,
)

Row = dict[str, Any]
Shift = Callable[[Prompts, tf.Tensor], Prompts]


def _with_features(prompts: Prompts, x: tf.Tensor, query: tf.Tensor) -> Prompts:
    """Return the prompts with new features `x` and `query`, relabelled by the same tasks."""
    return relabelled(prompts, x=tf.concat([x, query[:, None]], axis=1))


def _rotations(prompts: Prompts, seed: tf.Tensor) -> tf.Tensor:
    """Draw a random orthogonal matrix for each prompt, as [B, d, d]."""
    count, dimension = prompts.query.shape
    return tf.linalg.qr(tf.random.stateless_normal([count, dimension, dimension], seed))[0]


def scaled_features(factor: float) -> Shift:
    """Return the shift that multiplies the features of every row and query by `factor`."""
    return lambda prompts, _: _with_features(prompts, factor * prompts.x, factor * prompts.query)


def scaled_weights(factor: float) -> Shift:
    """Return the shift that multiplies every task's weight vector by `factor`."""
    return lambda prompts, _: relabelled(prompts, weights=tf.multiply(factor, prompts.weights))


def skewed_covariance(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Rescale the features so that their variances fall as 1 / i^2 along random axes.

    The total variance of isotropic features stays the same.
    """
    spread = 1 / tf.range(1.0, prompts.query.shape[1] + 1)
    spread /= tf.sqrt(tf.reduce_mean(spread**2))
    x = tf.matmul(to_sequence(prompts)[0] * spread, _rotations(prompts, seed), transpose_b=True)
    return relabelled(prompts, x=x)


def label_noise(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Add standard normal noise to every label of the prompts, including the query's."""
    x, y = to_sequence(prompts)
    return from_sequence(x, y + tf.random.stateless_normal(y.shape, seed), prompts.weights)


def half_subspace(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Project each prompt's rows, but not its query, onto a random half-dimensional subspace."""
    basis = _rotations(prompts, seed)[:, :, : max(1, prompts.query.shape[1] // 2)]
    inside = tf.matmul(prompts.x @ basis, basis, transpose_b=True)
    return _with_features(prompts, inside, prompts.query)


def random_orthant(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Flip signs to put all the rows of each prompt, but not its query, in one random orthant."""
    signs = tf.sign(tf.random.stateless_normal(prompts.query.shape, seed))
    return _with_features(prompts, tf.abs(prompts.x) * signs[:, None], prompts.query)


def orthogonal_query(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Project each prompt's rows orthogonally to its query, so that the best prediction is 0."""
    unit = tf.math.l2_normalize(prompts.query, axis=1)
    along = tf.linalg.matvec(prompts.x, unit)[:, :, None] * unit[:, None]
    return _with_features(prompts, prompts.x - along, prompts.query)


def repeated_query(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Replace each prompt's query with the features of one of its own rows, chosen at random."""
    count, rows, _ = prompts.x.shape
    row = tf.random.stateless_uniform([count], seed, 0, rows, tf.int32)
    return _with_features(prompts, prompts.x, tf.gather(prompts.x, row, batch_dims=1))


SHIFTS: dict[str, Shift] = {
    "none": lambda prompts, _: prompts,
    "features_halved": scaled_features(0.5),
    "features_doubled": scaled_features(2.0),
    "weights_halved": scaled_weights(0.5),
    "weights_doubled": scaled_weights(2.0),
    "skewed_covariance": skewed_covariance,
    "label_noise": label_noise,
    "half_subspace": half_subspace,
    "random_orthant": random_orthant,
    "orthogonal_query": orthogonal_query,
    "repeated_query": repeated_query,
}


def _risks(learner: Learner, prompts: Prompts, seed: int) -> Iterator[Row]:
    """Yield a table row with the learner's mean squared error under each shift in `SHIFTS`."""
    for name, shift in SHIFTS.items():
        shifted = shift(prompts, stream_seed(seed, Stream.EVERYDAY))
        risk = statistics.mean_square(
            tf.subtract(predict(for_scoring(learner), shifted), shifted.label)
        )
        yield {"shift": name, **risk.columns("risk")}


def _resemblance(learner: Learner, tasks: GaussianTasks, prompts: Prompts) -> Iterator[Row]:
    """Yield how far the learner's predictions are from ridge's, and from one gradient step's.

    Each row has a mean squared difference. Both references are tuned for standard normal weights b
    and features, with n rows, d features and the noise variance v. Ridge with the penalty v is the
    posterior mean. A step of size s estimates b by s g, where g = X'y / n. As E[g . b] = d and
    E|g|^2 = d (n + d + 1 + v) / n, the best s is their ratio, n / (n + d + 1 + v).
    """
    best_step = tasks.length / (tasks.length + tasks.dimension + 1 + tasks.noise_variance)
    references = {
        "ridge": Ridge(max(tasks.noise_variance, 1e-6)),
        "gradient_step": GradientStep(tasks.dimension, tasks.length, best_step),
    }
    predictions = predict(for_scoring(learner), prompts)
    for name, reference in references.items():
        gap = statistics.mean_square(predictions - predict(reference, prompts))
        yield {"reference": name, **gap.columns("distance")}


def _lipschitz(learner: Learner, prompts: Prompts) -> Iterator[Row]:
    """Yield one row with the mean Lipschitz constant of ridge's prediction in the task weights.

    The row also has the mean of its bound in Zhang's Lemma 4.3. Other learners yield nothing.
    """
    if isinstance(learner, Ridge):
        pairs = zip(prompts.x.numpy(), prompts.query.numpy(), strict=True)
        constants, bounds = np.transpose([ridge_lipschitz(*p, learner.penalty) for p in pairs])
        row = statistics.mean(constants).columns("lipschitz")
        yield row | statistics.mean(bounds).columns("lemma_bound")


def tables(
    learner: Learner, tasks: GaussianTasks, count: int, seed: int
) -> dict[str, Iterator[Row]]:
    """Evaluate a learner under the fixed shifts, and compare it with simple estimators.

    Args:
        learner: The model to evaluate.
        tasks: The unshifted tasks.
        count: The number of prompts.
        seed: The seed of the prompts and the shifts.

    Returns:
        The rows of three tables, which are computed as they are read. "everyday_shift" has the
        risk under each shift, "resemblance" the distance to ridge and to one gradient step, and
        "lipschitz" the sensitivity of a ridge learner to the task weights.
    """
    prompts = sample_prompts(tasks, count, seed)
    return {
        "everyday_shift": _risks(learner, prompts, seed),
        "resemblance": _resemblance(learner, tasks, prompts),
        "lipschitz": _lipschitz(learner, prompts),
    }

"""Named shifts, after Garg et al. (2022). Each keeps the label noise that it was given."""

from collections.abc import Callable

import tensorflow as tf

from iclaudit.study.tasks.prompts import Prompts, from_sequence, relabelled, to_sequence

Shift = Callable[[Prompts, tf.Tensor], Prompts]


def _with_features(prompts: Prompts, x: tf.Tensor, query: tf.Tensor) -> Prompts:
    return relabelled(prompts, x=tf.concat([x, query[:, None]], axis=1))


def _rotations(prompts: Prompts, seed: tf.Tensor) -> tf.Tensor:
    count, dimension = prompts.query.shape
    return tf.linalg.qr(tf.random.stateless_normal([count, dimension, dimension], seed))[0]


def scaled_features(factor: float) -> Shift:
    return lambda prompts, _: _with_features(prompts, factor * prompts.x, factor * prompts.query)


def scaled_weights(factor: float) -> Shift:
    return lambda prompts, _: relabelled(prompts, weights=tf.multiply(factor, prompts.weights))


def skewed_covariance(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Variances that fall as 1 / i^2 along random axes, with the same total."""
    spread = 1 / tf.range(1.0, prompts.query.shape[1] + 1)
    spread /= tf.sqrt(tf.reduce_mean(spread**2))
    x = tf.matmul(to_sequence(prompts)[0] * spread, _rotations(prompts, seed), transpose_b=True)
    return relabelled(prompts, x=x)


def label_noise(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """Standard normal noise on every label, the query's too."""
    x, y = to_sequence(prompts)
    return from_sequence(x, y + tf.random.stateless_normal(y.shape, seed), prompts.weights)


def half_subspace(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """The context lies in a random subspace of half the dimension; the query does not."""
    basis = _rotations(prompts, seed)[:, :, : max(1, prompts.query.shape[1] // 2)]
    return _with_features(
        prompts, tf.matmul(prompts.x @ basis, basis, transpose_b=True), prompts.query
    )


def random_orthant(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """The context lies in one random orthant; the query lies anywhere."""
    signs = tf.sign(tf.random.stateless_normal(prompts.query.shape, seed))
    return _with_features(prompts, tf.abs(prompts.x) * signs[:, None], prompts.query)


def orthogonal_query(prompts: Prompts, seed: tf.Tensor) -> Prompts:
    """The context has no component along the query, so the best prediction is zero."""
    unit = tf.math.l2_normalize(prompts.query, axis=1)
    along = tf.linalg.matvec(prompts.x, unit)[:, :, None] * unit[:, None]
    return _with_features(prompts, prompts.x - along, prompts.query)


def repeated_query(prompts: Prompts, seed: tf.Tensor) -> Prompts:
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

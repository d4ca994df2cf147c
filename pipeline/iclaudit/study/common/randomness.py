"""Reproducible random numbers, as a pure function of (seed, stream, step).

Batches use TensorFlow's stateless seeds. Attacks use a counter-based generator, an integer hash
with one key for each prompt, which gives the same draws with and without XLA and wherever the
prompt stands in its batch.
"""

import enum
from collections.abc import Sequence

import tensorflow as tf


class Stream(enum.IntEnum):
    """Ids of independent random streams, one for each use. Stored results depend on the numbers."""

    TRAINING = 0
    EVALUATION = 1
    ADVERSARY = 2
    TASK_POOL = 3
    SHIFT_SEARCH = 4
    SHIFT_SCORE = 5
    EVERYDAY = 6
    CONTEXT_LENGTH = 7


def stream_seed(seed: tf.Tensor | int, stream: Stream, step: tf.Tensor | int = 0) -> tf.Tensor:
    """Return the seed for `tf.random.stateless_*` at one step of one random stream.

    Args:
        seed: The user's seed.
        stream: What the draws are for. Two streams never share a seed.
        step: The position in the stream, such as the training step.

    Returns:
        An int64 tensor of shape [2].
    """
    return tf.stack([tf.cast(seed, tf.int64) * 256 + int(stream), tf.cast(step, tf.int64)])


def split(seed: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Split a stateless `seed` into `count` independent seeds."""
    return list(tf.unstack(tf.random.split(seed, count, alg="philox")))


def _mix(bits: tf.Tensor) -> tf.Tensor:
    """Hash each uint32 value with MurmurHash3's finaliser."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * tf.constant(multiplier, tf.uint32)
    return bits ^ tf.bitwise.right_shift(bits, 16)


def _counter(count: tf.Tensor) -> tf.Tensor:
    """Return `count` distinct uint32 values: 1 to `count`, times the 32-bit golden ratio."""
    return tf.cast(tf.range(1, count + 1), tf.uint32) * tf.constant(0x9E3779B9, tf.uint32)


def fold(keys: tf.Tensor, salt: tf.Tensor | int) -> tf.Tensor:
    """Derive new, independent uint32 random keys from `keys` by hashing in the integer `salt`."""
    salt = tf.bitcast(tf.cast(salt, tf.int32), tf.uint32)
    return _mix(keys + salt * tf.constant(0x632BE5AB, tf.uint32) + 1)


def keys_from(values: tf.Tensor, seed: tf.Tensor | int) -> tf.Tensor:
    """Hash each row of the float32 matrix `values`, with `seed`, into one uint32 random key."""
    bits = _mix(tf.bitcast(values, tf.uint32) + _counter(tf.shape(values)[1]))
    return fold(tf.reduce_sum(bits, axis=1), seed)


def uniform(keys: tf.Tensor, shape: Sequence[tf.Tensor | int] = ()) -> tf.Tensor:
    """Draw uniform values in (0, 1) of shape [len(keys), *shape], each row from its own key."""
    count = tf.reduce_prod(tf.stack([1, *shape]))
    # The top 23 bits, plus a half, are exact in float32, so no draw rounds to 0 or 1.
    bits = tf.bitwise.right_shift(_mix(keys[:, None] ^ _counter(count)), 9)
    return tf.reshape((tf.cast(bits, tf.float32) + 0.5) / 2**23, [tf.shape(keys)[0], *shape])


def normal(keys: tf.Tensor, shape: Sequence[tf.Tensor | int] = ()) -> tf.Tensor:
    """Draw standard normal values of shape [len(keys), *shape], each row from its own key."""
    return 2**0.5 * tf.math.erfinv(2 * uniform(keys, shape) - 1)

"""The two ways to write a prompt as tokens of width d + 1 (Anwar et al., eq. 1 and 3)."""

import tensorflow as tf
from keras import ops


def concat(x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
    """Tokenise prompts as one token (x, y) for each example, followed by the token (query, 0).

    Args:
        x: The examples' features, [B, n, d].
        y: The examples' labels, [B, n].
        query: The query's features, [B, d].

    Returns:
        The tokens, [B, n + 1, d + 1].
    """
    examples = ops.concatenate([x, y[:, :, None]], axis=2)
    return ops.concatenate([examples, _with_zero_label(query[:, None])], axis=1)


def interleave(x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
    """Tokenise prompts as two tokens (x, 0) and (0, y) for each example, followed by (query, 0).

    Args:
        x: The examples' features, [B, n, d].
        y: The examples' labels, [B, n].
        query: The query's features, [B, d].

    Returns:
        The tokens, [B, 2n + 1, d + 1].
    """
    batch, rows, features = ops.shape(x)
    labels = ops.concatenate([ops.zeros_like(x), y[:, :, None]], axis=2)
    pairs = ops.stack([_with_zero_label(x), labels], axis=2)
    examples = ops.reshape(pairs, (batch, 2 * rows, features + 1))
    return ops.concatenate([examples, _with_zero_label(query[:, None])], axis=1)


def _with_zero_label(x: tf.Tensor) -> tf.Tensor:
    return ops.pad(x, [[0, 0], [0, 0], [0, 1]])

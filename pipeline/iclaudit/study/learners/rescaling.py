"""Normalisation of each prompt's labels by a robust scale, for the learner option `rescale`.

A transformer's output saturates, so it fails on a task whose labels are far larger than those it
was trained on. Dividing the labels by their typical size, and multiplying the prediction by that
size, removes this failure.

The typical size is the interquartile mean of the absolute labels. Edits to a quarter of the rows
cannot take it out of the range of the unedited labels, since the largest and the smallest quarter
are left out. A single edit could take a plain mean anywhere.
"""

from typing import Any

import keras
import tensorflow as tf

# Scaled labels are clipped to this. Where most labels are tiny, the others would otherwise
# overflow float32 once they are squared.
_MAX_SCALED_LABEL = 1e8
_MAX_ROWS_FOR_PAIRWISE_RANKS = 128


def _ranks(sizes: tf.Tensor) -> tf.Tensor:
    """Return each value's rank within its row of `sizes` [B, n], from 0 for the smallest.

    Of equal values, the earlier one gets the lower rank.
    """
    rows = sizes.shape[1]
    if rows is None or rows > _MAX_ROWS_FOR_PAIRWISE_RANKS:
        return tf.argsort(tf.argsort(sizes, stable=True))
    # For a short prompt, comparing all pairs costs less than XLA's sort.
    places = tf.range(rows)
    own, other = sizes[:, :, None], sizes[:, None]
    before = (other < own) | ((other == own) & (places < places[:, None]))
    return tf.reduce_sum(tf.cast(before, tf.int32), axis=2)


def typical_size(y: tf.Tensor, lengths: tf.Tensor | None = None) -> tf.Tensor:
    """Return the interquartile mean of each prompt's absolute labels, [B].

    Args:
        y: The labels, [B, n].
        lengths: How many leading labels of each prompt to use, [B]. By default, all of them.
    """
    sizes = tf.abs(y)
    places = tf.range(tf.shape(y)[1])
    count = tf.shape(y)[1] if lengths is None else lengths[:, None]
    sizes = tf.where(places < count, sizes, float("inf"))
    ranks = _ranks(tf.stop_gradient(sizes))
    quarter = count // 4
    is_middle = (ranks >= quarter) & (ranks < count - quarter)
    shares = sizes / tf.cast(tf.maximum(count - 2 * quarter, 1), y.dtype)
    return tf.reduce_sum(tf.where(is_middle, shares, 0.0), axis=1)


class LabelScale(keras.layers.Layer):  # type: ignore[misc]
    """A layer that only stores the label size to which each prompt's labels are normalised.

    Attributes:
        usual: That size, as a weight that is not trained. It is 1, unless the model was trained
            without rescaling and so expects another.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(name="label_scale", **kwargs)
        self.usual = self.add_weight(shape=(), initializer="ones", trainable=False, name="usual")
        self.built = True


def rescaled(
    scale: LabelScale | None, y: tf.Tensor, lengths: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Normalise each prompt's labels by their typical size (the interquartile mean of |y|).

    Args:
        scale: Holds the size to normalise to. If None, the labels stay as they are.
        y: The labels, [B, n].
        lengths: How many leading labels of each prompt set its size, [B]. By default, all.

    Returns:
        The normalised labels [B, n], and the factor [B] by which to multiply the predictions.
    """
    if scale is None:
        return y, tf.ones(tf.shape(y)[:1])
    factor = typical_size(y, lengths) / scale.usual
    divisor = tf.where(factor > 0, factor, 1.0)
    return tf.clip_by_value(y / divisor[:, None], -_MAX_SCALED_LABEL, _MAX_SCALED_LABEL), factor


def copy_weights_into_rescaled(learner: keras.Model, plain: keras.Model, labels: tf.Tensor) -> None:
    """Copy a trained model's weights into the same architecture with label rescaling turned on.

    Args:
        learner: The model with `rescale`, which is changed in place.
        plain: The trained model without `rescale`.
        labels: Labels [B, n] like those that `plain` was trained on. `learner` will normalise its
            labels to their typical size.
    """
    for destination, source in zip(learner.trainable_weights, plain.trainable_weights, strict=True):
        destination.assign(source)
    usual = tf.reduce_mean(typical_size(labels))
    learner.label_scale.usual.assign(usual if usual > 0 else 1.0)

"""One layer of multi-head linear attention, as in appendix B.1.1 of Zhang's paper."""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from iclaudit.study.learners.rescaling import LabelScale, rescaled
from iclaudit.study.learners.settings import ModelCardMixin
from iclaudit.study.tasks.tokens import concat
from iclaudit.support.errors import InputError

_INITIAL_LABEL_WEIGHT = 0.3


class LinearAttention(ModelCardMixin, keras.Model):  # type: ignore[misc]
    """A learner that is one layer of multi-head attention without a softmax.

    The query's token (query, 0) attends to one token (x, y) for each example. Only the label
    coordinate of the output is read, so each head's value and output matrices act as a single
    vector, which is all that is stored.

    Args:
        dimension: The number of features.
        width: The total size of the keys over all heads, which must be a multiple of `heads`.
        heads: The number of attention heads.
        rescale: Whether to normalise each prompt's labels, and scale the prediction back.
        **kwargs: Passed to `keras.Model`.
    """

    def __init__(
        self, dimension: int, width: int, heads: int, rescale: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if width % heads:
            raise InputError(f"The width, {width}, must be a multiple of the heads, {heads}.")
        self.dimension = dimension
        self.heads = heads
        self.channels = width // heads
        self.to_query, self.to_key, self.to_value = (
            self.add_weight(
                shape=(dimension + 1, columns),
                initializer=keras.initializers.RandomNormal(stddev=0.02),
                name=name,
            )
            for name, columns in (("to_query", width), ("to_key", width), ("to_value", heads))
        )
        # From a purely random start, many heads settle on reading one feature as their value and
        # the label as their key: a local minimum far from the optimum that the paper assumes.
        self.to_value.assign_add(
            _INITIAL_LABEL_WEIGHT * ops.one_hot([dimension] * heads, dimension + 1, axis=0)
        )
        self.label_scale = LabelScale() if rescale else None
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict the labels [B] of `query` [B, d] from the rows `x` [B, n, d] and `y` [B, n]."""
        y, factor = rescaled(self.label_scale, y)
        tokens = concat(x, y, query)
        queries = ops.reshape(tokens[:, -1] @ self.to_query, (-1, self.heads, self.channels))
        to_key = ops.reshape(self.to_key, (-1, self.heads, self.channels))
        scores = ops.einsum(
            "bnd,bhd->bnh", tokens[:, :-1], ops.einsum("dhc,bhc->bhd", to_key, queries)
        )
        values = ops.einsum("bnd,dh->bnh", tokens[:, :-1], self.to_value)
        return factor * ops.mean(ops.sum(scores * values, axis=2), axis=1)

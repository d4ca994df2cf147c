"""One layer of multi-head linear attention (Zhang, B.1.1)."""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from iclaudit.study.learners.rescaling import LabelScale, rescaled
from iclaudit.study.learners.settings import KeepsCard
from iclaudit.study.tasks.tokens import concat
from iclaudit.support.errors import InputError

_LABEL_START = 0.3


class LinearAttention(KeepsCard, keras.Model):  # type: ignore[misc]
    """The query's Concat token attends to the examples' without a softmax.

    `width` is the total over the heads. Only the label coordinate of the output is read, so each
    head's value and output matrices act as the one vector that is stored.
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
            _LABEL_START * ops.one_hot([dimension] * heads, dimension + 1, axis=0)
        )
        self.label_scale = LabelScale() if rescale else None
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        y, factor = rescaled(self.label_scale, y)
        tokens = concat(x, y, query)
        queries = ops.reshape(tokens[:, -1] @ self.to_query, (-1, self.heads, self.channels))
        to_key = ops.reshape(self.to_key, (-1, self.heads, self.channels))
        scores = ops.einsum(
            "bnd,bhd->bnh", tokens[:, :-1], ops.einsum("dhc,bhc->bhd", to_key, queries)
        )
        values = ops.einsum("bnd,dh->bnh", tokens[:, :-1], self.to_value)
        return factor * ops.mean(ops.sum(scores * values, axis=2), axis=1)

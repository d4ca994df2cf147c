"""One layer of linear self-attention (Anwar et al., eq. 5)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from iclaudit.study.learners.rescaling import LabelScale, rescaled
from iclaudit.study.learners.settings import KeepsCard
from iclaudit.study.tasks.tokens import concat

_START_SCALE = 0.1


class LSA(KeepsCard, keras.Model):  # type: ignore[misc]
    """E + W_pv E (E' W_kq E) / n on Concat tokens, read at the query's label.

    `start` is "random", or "block" for Theorem 4.1's start, whose off-diagonal blocks are zero.
    """

    def __init__(self, dimension: int, start: str, rescale: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dimension = dimension
        size = dimension + 1
        self.key_query, self.projection_value = (
            self.add_weight(
                shape=(size, size),
                initializer=keras.initializers.RandomNormal(stddev=_START_SCALE / size**0.5),
                name=name,
            )
            for name in ("key_query", "projection_value")
        )
        if start == "block":
            # The theorem's start is balanced: the two non-zero blocks have equal norms.
            self.key_query.assign(_START_SCALE * np.diag([dimension**-0.5] * dimension + [0.0]))
            self.projection_value.assign(_START_SCALE * np.diag([0.0] * dimension + [1.0]))
        self.label_scale = LabelScale() if rescale else None
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        y, factor = rescaled(self.label_scale, y)
        tokens = concat(x, y, query)
        values = ops.einsum("btd,d->bt", tokens, self.projection_value[-1])
        probe = ops.einsum("de,be->bd", self.key_query, tokens[:, -1])
        scores = ops.sum(tokens * probe[:, None], axis=2)
        return factor * ops.sum(values * scores, axis=1) / ops.cast(ops.shape(x)[1], "float32")

    def preconditioner(self) -> tf.Tensor:
        return self.projection_value[-1, -1] * self.key_query[:-1, :-1]

"""One layer of linear self-attention (Anwar et al., eq. 5)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from iclaudit.study.learners.rescaling import LabelScale, rescaled
from iclaudit.study.learners.settings import ModelCardMixin
from iclaudit.study.tasks.tokens import concat

_START_SCALE = 0.1


class LSA(ModelCardMixin, keras.Model):  # type: ignore[misc]
    """A learner that is one layer of linear self-attention (LSA), as in Anwar et al., eq. 5.

    The columns of E are a token (x, y) for each of the n examples, and then (query, 0). The layer
    computes E + W_pv E (E' W_kq E) / n, and the prediction is the query's label coordinate.

    Args:
        dimension: The number of features.
        start: The initialisation. It is "random", or "block" for that of the paper's Theorem 4.1,
            whose off-diagonal blocks are zero.
        rescale: Whether to normalise each prompt's labels, and scale the prediction back.
        **kwargs: Passed to `keras.Model`.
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
        """Predict the labels [B] of `query` [B, d] from the rows `x` [B, n, d] and `y` [B, n]."""
        y, factor = rescaled(self.label_scale, y)
        tokens = concat(x, y, query)
        values = ops.einsum("btd,d->bt", tokens, self.projection_value[-1])
        probe = ops.einsum("de,be->bd", self.key_query, tokens[:, -1])
        scores = ops.sum(tokens * probe[:, None], axis=2)
        return factor * ops.sum(values * scores, axis=1) / ops.cast(ops.shape(x)[1], "float32")

    def preconditioner(self) -> tf.Tensor:
        """Return the matrix W [d, d] for which the prediction is near mean(y_i x_i) . W query.

        W is the label entry of W_pv times the feature block of W_kq. The formula is exact if the
        off-diagonal blocks of both matrices are zero.
        """
        return self.projection_value[-1, -1] * self.key_query[:-1, :-1]

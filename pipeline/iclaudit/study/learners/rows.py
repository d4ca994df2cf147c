"""A transformer with one token for each row of a prompt, and no position embeddings.

Every token attends to all the rows, and none attends to a query. So the order of the rows does not
matter, and queries do not see each other.

Shapes: b prompts, n rows, q queries, t tokens, h heads, c channels of a head.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from iclaudit.study.learners.layers import dense, flat
from iclaudit.study.learners.rescaling import LabelScale, rescaled
from iclaudit.study.learners.settings import ModelCardMixin
from iclaudit.support.errors import InputError


def _rms_norm(hidden: tf.Tensor) -> tf.Tensor:
    """Apply RMS normalisation to the last axis, without a gain, which the next matrix absorbs."""
    return hidden * ops.rsqrt(ops.mean(hidden * hidden, axis=-1, keepdims=True) + 1e-6)


# Keras stores the weights of a list's layers under their class's name, so this name is fixed.
class RowBlock(keras.layers.Layer):  # type: ignore[misc]
    """A pre-norm transformer block with attention to the labelled rows only, then a SwiGLU MLP.

    Args:
        width: The size of the residual stream.
        heads: The number of attention heads.
        **kwargs: Passed to `keras.layers.Layer`.
    """

    def __init__(self, width: int, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.heads = width, heads
        std = width**-0.5
        self.to_query = dense(width, width, std, "to_query")
        self.to_key = dense(width, width, std, "to_key", bias=False)
        self.to_value = dense(width, width, std, "to_value", bias=False)
        self.attention_out = dense(width, width, 0.3 * std, "attention_out", bias=False)
        self.mlp_gate = dense(width, 2 * width, std, "mlp_gate")
        self.mlp_in = dense(width, 2 * width, std, "mlp_in")
        self.mlp_out = dense(2 * width, width, 0.3 * std, "mlp_out", bias=False)
        self.built = True

    def transform(
        self, hidden: tf.Tensor, rows: Any, mask: tf.Tensor | None, read: slice
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Apply attention to the labelled rows and the MLP, for selected tokens only.

        Args:
            hidden: The residual stream [b, t, width], with the rows' tokens before the queries'.
            rows: The number of rows, n.
            mask: Added to the attention scores to hide rows, [b, 1, 1, n]; or None.
            read: Selects the tokens whose outputs are needed.

        Returns:
            The selected tokens' outputs [b, selected, width] and attention [b, h, selected, n].
        """
        batch = ops.shape(hidden)[0]
        channels = self.width // self.heads
        per_head = (batch, -1, self.heads, channels)

        normed = _rms_norm(hidden)
        context = flat(normed[:, :rows])
        keys = ops.reshape(self.to_key(context), per_head)
        values = ops.reshape(self.to_value(context), per_head)
        queries = ops.reshape(self.to_query(flat(normed[:, read])) * channels**-0.5, per_head)
        scores = ops.einsum("bthc,bnhc->bhtn", queries, keys)
        attention = tf.nn.softmax(scores if mask is None else scores + mask)
        attended = ops.einsum("bhtn,bnhc->bthc", attention, values)

        output = flat(hidden[:, read]) + self.attention_out(ops.reshape(attended, (-1, self.width)))
        normed = _rms_norm(output)
        gate = self.mlp_gate(normed)
        output += self.mlp_out(gate * ops.sigmoid(gate) * self.mlp_in(normed))
        return ops.reshape(output, (batch, -1, self.width)), attention


class RowTransformer(ModelCardMixin, keras.Model):  # type: ignore[misc]
    """An in-context transformer with one token for each row, which ignores the rows' order.

    A labelled row is the token (x, y, 0), and a query is the token (x, 0, 1).

    Args:
        dimension: The number of features.
        length: The number of rows in a training prompt.
        layers: The number of transformer blocks.
        width: The size of the residual stream, which must be a multiple of `heads`.
        heads: The number of attention heads.
        max_rows: The most rows to accept in a prompt. If None, `length`.
        queries: The number of queries to ask of each training prompt.
        short_share: The share of training prompts that are cut to a random length.
        rescale: Whether to normalise each prompt's labels, and scale the prediction back.
        **kwargs: Passed to `keras.Model`.
    """

    prefers_xla = True
    adjustable = ("queries", "short_share")

    def __init__(
        self,
        dimension: int,
        length: int,
        layers: int,
        width: int,
        heads: int,
        max_rows: int | None,
        queries: int,
        short_share: float,
        rescale: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if width % heads:
            raise InputError(f"The width, {width}, must be a multiple of the heads, {heads}.")
        self.dimension = dimension
        self.max_rows = max_rows or length
        self.queries, self.short_share = queries, short_share
        self.activations_per_row = layers * width
        self.read_in = dense(dimension + 2, width, (dimension + 2) ** -0.5, "read_in")
        # Normalisation would erase a row's size. With a bias, the size shows in the direction.
        self.read_in.bias.assign(keras.random.normal((width,)))
        self.blocks = [RowBlock(width, heads, name=f"block_{i}") for i in range(layers)]
        self.read_out = dense(width, 1, 0.02, "read_out")
        self.label_scale = LabelScale() if rescale else None
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict the labels [b] of `query` [b, d] from the rows `x` [b, n, d] and `y` [b, n]."""
        return self.predict_queries(x, y, query[:, None])[:, 0]

    def predict_queries(
        self, x: tf.Tensor, y: tf.Tensor, queries: tf.Tensor, lengths: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Predict the labels [b, q] of several queries for each prompt, in one forward pass.

        Args:
            x: The rows' features, [b, n, d].
            y: The rows' labels, [b, n].
            queries: The queries' features, [b, q, d].
            lengths: How many leading rows of each prompt to use, [b]. By default, all of them.
        """
        return self._run(x, y, queries, lengths)[0]

    def attention(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return the query's attention to each row, [b, n], averaged over all layers and heads.

        Args:
            x: The rows' features, [b, n, d].
            y: The rows' labels, [b, n].
            query: The query's features, [b, d].
        """
        _, blocks = self._run(x, y, query[:, None], None)
        return ops.mean(ops.stack([attention[:, :, -1] for attention in blocks]), axis=(0, 2))

    def _run(
        self, x: tf.Tensor, y: tf.Tensor, queries: tf.Tensor, lengths: tf.Tensor | None
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Run the transformer, and return the predictions [b, q] and each block's attention.

        The arguments are those of `predict_queries`.
        """
        batch, rows, _ = ops.shape(x)
        y, factor = rescaled(self.label_scale, y, lengths)
        label = y[:, :, None]
        flag = ops.ones_like(queries[:, :, :1])
        row_tokens = ops.concatenate([x, label, ops.zeros_like(label)], axis=2)
        query_tokens = ops.concatenate([queries, ops.zeros_like(flag), flag], axis=2)
        tokens = ops.concatenate([row_tokens, query_tokens], axis=1)
        hidden = ops.reshape(self.read_in(flat(tokens)), (batch, -1, self.read_in.units))

        mask = None
        if lengths is not None:
            mask = tf.where(ops.arange(rows) < lengths[:, None, None, None], 0.0, -1e30)
        attentions = []
        for block in self.blocks:
            # Nothing attends to the last block's outputs, so only the queries' are computed.
            read = slice(rows if block is self.blocks[-1] else None, None)
            hidden, attention = block.transform(hidden, rows, mask, read)
            attentions.append(attention)
        answers = ops.reshape(self.read_out(flat(hidden)), (batch, -1))
        return factor[:, None] * answers, attentions

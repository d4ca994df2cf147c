"""A GPT-2 for in-context regression, as in Garg et al. (2022).

Each example is two tokens, its features and then its label. Anwar et al. call this Interleave.

Shapes: b prompts, t tokens, q querying tokens, h heads, c channels of a head.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops

from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.layers import dense, flat
from iclaudit.study.learners.rescaling import LabelScale, rescaled
from iclaudit.study.learners.settings import ModelCardMixin
from iclaudit.study.tasks.tokens import interleave
from iclaudit.support.errors import InputError

_EVERY_TOKEN = slice(None)
_X_TOKENS = slice(None, None, 2)
_LAST_TOKEN = slice(-1, None)


class AttentionState(NamedTuple):
    """One transformer block's KV cache, and the attention weights that it computed.

    Attributes:
        keys: [batch, tokens, heads, channels].
        values: [batch, tokens, heads, channels].
        attention: [batch, heads, querying tokens, tokens].
    """

    keys: tf.Tensor
    values: tf.Tensor
    attention: tf.Tensor


def _layer_norm(width: int, name: str) -> keras.layers.LayerNormalization:
    layer = keras.layers.LayerNormalization(epsilon=1e-5, name=name)
    layer.build((None, width))
    return layer


# Keras stores the weights of a list's layers under their class's name, so this name is fixed.
class Block(keras.layers.Layer):  # type: ignore[misc]
    """A pre-norm transformer block with causal self-attention, as in GPT-2.

    Args:
        width: The size of the residual stream.
        heads: The number of attention heads.
        init_std: The standard deviation of the initial kernels.
        **kwargs: Passed to `keras.layers.Layer`.
    """

    def __init__(self, width: int, heads: int, init_std: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.heads = width, heads
        self.attention_norm = _layer_norm(width, "attention_norm")
        self.to_query = dense(width, width, init_std, "to_query")
        self.to_key = dense(width, width, init_std, "to_key")
        self.to_value = dense(width, width, init_std, "to_value")
        self.attention_out = dense(width, width, init_std, "attention_out")
        self.mlp_norm = _layer_norm(width, "mlp_norm")
        self.mlp_in = dense(width, 4 * width, init_std, "mlp_in")
        self.mlp_out = dense(4 * width, width, init_std, "mlp_out")
        self.built = True

    def transform(
        self, hidden: tf.Tensor, past: AttentionState | None, read: slice
    ) -> tuple[tf.Tensor, AttentionState]:
        """Apply causal self-attention and the MLP, computing outputs only for selected tokens.

        Args:
            hidden: The residual stream, [b, t, width].
            past: The cached keys and values of the tokens before `hidden`, if there are any.
            read: Selects the q tokens of `hidden` whose outputs are needed.

        Returns:
            The outputs [b, q, width], and the block's state, whose keys and values include `past`.
        """
        batch, tokens, _ = ops.shape(hidden)
        channels = self.width // self.heads
        per_head = (batch, -1, self.heads, channels)

        normed = self.attention_norm(flat(hidden))
        keys = ops.reshape(self.to_key(normed), per_head)
        values = ops.reshape(self.to_value(normed), per_head)
        if past is not None:
            keys = ops.concatenate([past.keys, keys], axis=1)
            values = ops.concatenate([past.values, values], axis=1)
        normed = flat(ops.reshape(normed, (batch, tokens, self.width))[:, read])
        queries = ops.reshape(self.to_query(normed) * channels**-0.5, per_head)

        positions = ops.arange(ops.shape(keys)[1])
        future = positions[None, :] > positions[-tokens:][read, None]
        scores = ops.einsum("bqhc,bthc->bhqt", queries, keys) - 1e30 * ops.cast(future, "float32")
        attention = ops.softmax(scores)
        attended = ops.einsum("bhqt,bthc->bqhc", attention, values)

        output = flat(hidden[:, read])
        output += self.attention_out(ops.reshape(attended, (-1, self.width)))
        output += self.mlp_out(_gelu(self.mlp_in(self.mlp_norm(output))))
        return ops.reshape(output, (batch, -1, self.width)), AttentionState(keys, values, attention)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    # GPT-2's tanh form, written with products: the library's `pow` doubles the cost of a step.
    return 0.5 * x * (1 + ops.tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x)))


class GPT2(ModelCardMixin, keras.Model):  # type: ignore[misc]
    """A GPT-2 that predicts a query's label from interleaved feature and label tokens.

    Args:
        dimension: The number of features.
        length: The number of rows in a training prompt.
        layers: The number of transformer blocks.
        width: The size of the residual stream, which must be a multiple of `heads`.
        heads: The number of attention heads.
        init_std: The standard deviation of the initial kernels and position embeddings.
        max_rows: The most rows that the position embeddings cover. By default, `length`.
        rescale: Whether to normalise each prompt's labels, and scale the prediction back.
        **kwargs: Passed to `keras.Model`.
    """

    prefers_xla = True

    def __init__(
        self,
        dimension: int,
        length: int,
        layers: int,
        width: int,
        heads: int,
        init_std: float,
        max_rows: int | None = None,
        rescale: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if width % heads:
            raise InputError(f"The width, {width}, must be a multiple of the heads, {heads}.")
        self.dimension = dimension
        self.max_rows = max_rows or length
        self.activations_per_row = 2 * layers * width
        self.read_in = dense(dimension + 1, width, (dimension + 1) ** -0.5, "read_in")
        self.positions = self.add_weight(
            shape=(2 * self.max_rows + 1, width),
            initializer=keras.initializers.RandomNormal(stddev=init_std),
            name="positions",
        )
        self.blocks = [Block(width, heads, init_std, name=f"block_{i}") for i in range(layers)]
        self.final_norm = _layer_norm(width, "final_norm")
        self.read_out = dense(width, 1, init_std, "read_out")
        self.label_scale = LabelScale() if rescale else None
        self.caches_prefix = not rescale  # The scale depends on every row.
        self.built = True

    def call(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict the labels [b] of `query` [b, d] from the rows `x` [b, n, d] and `y` [b, n]."""
        y, factor = rescaled(self.label_scale, y)
        return factor * self._run(interleave(x, y, query), _LAST_TOKEN)[0][:, 0]

    def predict_sequence(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict each row's label from the rows before it, and then the query's label.

        Use this for training only: with `rescale`, each position sees the scale of the whole
        prompt's labels, so the predictions are not strictly causal.

        Args:
            x: The rows' features, [b, n, d].
            y: The rows' labels, [b, n].
            query: The query's features, [b, d].

        Returns:
            The predictions [b, n + 1], with the query's last.
        """
        y, factor = rescaled(self.label_scale, y)
        return factor[:, None] * self._run(interleave(x, y, query), _X_TOKENS)[0]

    def attention(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return the query's attention to each row, [b, n], averaged over all layers and heads.

        A row's share is the sum over its feature token and its label token. The shares sum to less
        than 1, since the query also attends to itself.

        Args:
            x: The rows' features, [b, n, d].
            y: The rows' labels, [b, n].
            query: The query's features, [b, d].
        """
        y, _ = rescaled(self.label_scale, y)
        _, states = self._run(interleave(x, y, query), _LAST_TOKEN)
        tokens = ops.mean(ops.stack([each.attention[:, :, -1] for each in states]), axis=(0, 2))
        return tokens[:, :-1:2] + tokens[:, 1::2]

    def after_prefix(self, x: tf.Tensor, y: tf.Tensor) -> Learner:
        """Cache the keys and values of the first rows `x` and `y`; return a learner of the rest."""
        # `interleave` needs a query, so it gets a placeholder whose token is then dropped.
        _, past = self._run(interleave(x, y, x[:, 0])[:, :-1], _LAST_TOKEN)
        return lambda x, y, query: self._run(interleave(x, y, query), _LAST_TOKEN, past)[0][:, 0]

    def _run(
        self, tokens: tf.Tensor, read: slice, past: Sequence[AttentionState] = ()
    ) -> tuple[tf.Tensor, list[AttentionState]]:
        """Run the transformer on tokens, and return its predictions and each block's state.

        Args:
            tokens: The input tokens, [b, t, d + 1].
            read: Selects the q tokens at which to predict, so that the predictions are [b, q].
            past: Each block's KV cache for the tokens before `tokens`, or empty if there are none.
        """
        batch, count, _ = ops.shape(tokens)
        first = ops.shape(past[0].keys)[1] if past else 0
        hidden = ops.reshape(self.read_in(flat(tokens)), (batch, count, self.read_in.units))
        hidden += self.positions[first : first + count]
        states = []
        for index, block in enumerate(self.blocks):
            # Nothing attends to the last block's outputs, so only those read are computed.
            needed = read if block is self.blocks[-1] else _EVERY_TOKEN
            hidden, state = block.transform(hidden, past[index] if past else None, needed)
            states.append(state)
        return ops.reshape(self.read_out(self.final_norm(flat(hidden))), (batch, -1)), states

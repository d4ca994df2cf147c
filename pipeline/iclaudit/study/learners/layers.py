"""Helpers for dense layers that the transformers share."""

import keras
import tensorflow as tf
from keras import ops


def dense(
    inputs: int, outputs: int, init_std: float, name: str, *, bias: bool = True
) -> keras.layers.Dense:
    """Return a Keras dense layer that is already built, with a normally distributed kernel.

    Args:
        inputs: The size of the input.
        outputs: The size of the output.
        init_std: The standard deviation of the initial kernel.
        name: The Keras name of the layer.
        bias: Whether the layer adds a bias.
    """
    initializer = keras.initializers.RandomNormal(stddev=init_std)
    layer = keras.layers.Dense(outputs, use_bias=bias, kernel_initializer=initializer, name=name)
    layer.build((None, inputs))
    return layer


def flat(tokens: tf.Tensor) -> tf.Tensor:
    """Reshape `tokens` [..., width] to a matrix [tokens, width], for use with a dense layer.

    One tall matrix product is much faster than a batch of short ones, above all in the backward
    pass.
    """
    return ops.reshape(tokens, (-1, tokens.shape[-1]))

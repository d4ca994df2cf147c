"""Small parts that the transformers share."""

import keras
import tensorflow as tf
from keras import ops


def dense(
    inputs: int, outputs: int, init_std: float, name: str, *, bias: bool = True
) -> keras.layers.Dense:
    initializer = keras.initializers.RandomNormal(stddev=init_std)
    layer = keras.layers.Dense(outputs, use_bias=bias, kernel_initializer=initializer, name=name)
    layer.build((None, inputs))
    return layer


def flat(tokens: tf.Tensor) -> tf.Tensor:
    # One tall matrix product is much faster than a batch of short ones, above all backwards.
    return ops.reshape(tokens, (-1, tokens.shape[-1]))

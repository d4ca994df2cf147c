"""The training loss and its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from iclaudit.study.common.graphs import has_gpu, loop
from iclaudit.study.learners.base import Autoregressive, Learner
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, to_sequence

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# The activations of a chunk that still fits a CPU's cache. Below a few prompts, the matrix
# products grow too thin.
_CHUNK_ACTIVATIONS = 2**17
_SMALLEST_CHUNK = 4


def position_weights(clean: Prompts, seen: Prompts, late_emphasis: float) -> tf.Tensor:
    """Position i of n counts (i / n) ** late_emphasis, unless its row was edited. They sum to 1."""
    (clean_x, labels), (seen_x, seen_y) = to_sequence(clean), to_sequence(seen)
    untouched = tf.reduce_all(seen_x == clean_x, axis=2) & (seen_y == labels)
    emphasis = np.linspace(0, 1, labels.shape[1], dtype=np.float32) ** late_emphasis
    weights = tf.where(untouched, emphasis, 0.0)
    return weights / tf.reduce_sum(weights)


def chunk_size(learner: Learner, count: int, rows: int) -> int:
    """How many of a batch's prompts to differentiate at once. It divides `count`."""
    activations = rows * getattr(learner, "activations_per_row", 0)
    if has_gpu() or not activations:
        return count
    most = max(_CHUNK_ACTIVATIONS // activations, _SMALLEST_CHUNK)
    return max(size for size in range(1, min(most, count) + 1) if count % size == 0)


def loss_of(prompts: Prompts) -> Loss:
    if isinstance(prompts, ClassPrompts):
        return lambda predictions, labels: tf.nn.softplus(-labels * predictions)
    return lambda predictions, labels: (predictions - labels) ** 2


def loss_and_gradients(
    learner: keras.Model,
    clean: Prompts,
    seen: Prompts,
    late_emphasis: float,
    chunk: int | None = None,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The loss on `seen` against the clean labels, at each position that is predicted."""
    count, rows, _ = seen.x.shape
    if isinstance(learner, Autoregressive):
        predict = learner.predict_sequence
        labels = to_sequence(clean)[1]
        weights = position_weights(clean, seen, late_emphasis)
    else:
        predict = learner
        labels = clean.label
        weights = tf.fill([count], 1 / count)
    inputs = (weights, labels, seen.x, seen.y, seen.query)
    chunk = chunk or chunk_size(learner, count, rows)
    return weighted_loss(learner, predict, loss_of(clean), inputs, chunk)


def weighted_loss(
    learner: keras.Model,
    predict: Callable[..., tf.Tensor],
    each: Loss,
    inputs: Sequence[tf.Tensor],
    chunk: int,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The loss and its gradients. `inputs` are weights, labels and the arguments of `predict`."""
    count = inputs[0].shape[0]

    def differentiate(weights: tf.Tensor, labels: tf.Tensor, *prompts: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights * each(predict(*prompts), labels))
        zero = tf.UnconnectedGradients.ZERO
        return loss, tape.gradient(loss, learner.trainable_weights, unconnected_gradients=zero)

    if chunk == count:
        return differentiate(*inputs)  # type: ignore[no-any-return]
    chunks = [tf.reshape(part, [-1, chunk, *part.shape[1:]]) for part in inputs]

    def add(index: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
        share = differentiate(*(part[index] for part in chunks))
        return index + 1, tf.nest.map_structure(tf.add, total, share)

    nothing = (tf.zeros([]), [tf.zeros(weight.shape) for weight in learner.trainable_weights])
    return loop(lambda index, _: index < count // chunk, add, (tf.constant(0), nothing))[1]

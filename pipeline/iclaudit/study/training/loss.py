"""The training loss of an in-context learner, and its gradients.

Shapes: B prompts, n rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.study.common.graphs import has_gpu, loop
from iclaudit.study.learners.base import Autoregressive, Learner
from iclaudit.study.learners.graph_cache import is_built_in
from iclaudit.study.learners.keras_adapter import KerasLearner, unwrapped
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, to_sequence

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# A chunk with this many activations still fits a CPU's cache. With fewer than a few prompts,
# though, the matrix products are too thin to be efficient.
_CHUNK_ACTIVATIONS = 2**17
_SMALLEST_CHUNK = 4


def position_weights(clean: Prompts, seen: Prompts, late_emphasis: float) -> tf.Tensor:
    """Return the weight of each position in an autoregressive learner's loss, as [B, n + 1].

    Position i, from 0 to n, has a weight proportional to (i / n) ** late_emphasis, or 0 if its row
    was edited. The weights of the whole batch sum to 1.

    Args:
        clean: The prompts before any attack.
        seen: The same prompts after the training adversary's edits.
        late_emphasis: The exponent. With 0 all positions count equally.
    """
    (clean_x, labels), (seen_x, seen_y) = to_sequence(clean), to_sequence(seen)
    unedited = tf.reduce_all(seen_x == clean_x, axis=2) & (seen_y == labels)
    emphasis = np.linspace(0, 1, labels.shape[1], dtype=np.float32) ** late_emphasis
    weights = tf.where(unedited, emphasis, 0.0)
    return weights / tf.reduce_sum(weights)


def chunk_size(learner: Learner, count: int, rows: int) -> int:
    """Return how many prompts of a batch to differentiate at once, so as to fit a CPU's cache.

    Args:
        learner: The model. Only built-in ones that give `activations_per_row` are chunked.
        count: The batch size, which the result divides.
        rows: The number of rows in each prompt.
    """
    activations = rows * getattr(learner, "activations_per_row", 0)
    # A user's layer, such as a batch normalisation, may need to see the whole batch.
    if has_gpu() or not activations or not is_built_in(unwrapped(learner)):
        return count
    largest = max(_CHUNK_ACTIVATIONS // activations, _SMALLEST_CHUNK)
    return max(size for size in range(1, min(largest, count) + 1) if count % size == 0)


def elementwise_loss(prompts: Prompts) -> Loss:
    """Return the loss function for `prompts`: logistic for classes, and else the squared error."""
    if isinstance(prompts, ClassPrompts):
        return lambda predictions, labels: tf.nn.softplus(-labels * predictions)
    return lambda predictions, labels: (predictions - labels) ** 2


def loss_and_gradients(
    learner: KerasLearner,
    clean: Prompts,
    seen: Prompts,
    late_emphasis: float,
    chunk: int | None = None,
    scale: tf.Tensor | float = 1.0,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Compute the training loss of a batch, and its gradients for the trainable weights.

    An autoregressive learner is scored at every unedited position, and any other at the query.

    Args:
        learner: The model, in training mode.
        clean: The prompts before any attack, which give the labels to predict.
        seen: The same prompts after the training adversary's edits, which the learner reads.
        late_emphasis: The exponent by which later positions count more; see `position_weights`.
        chunk: How many prompts to differentiate at once. The default is from `chunk_size`.
        scale: The loss scale for float16 training. The gradients come back unscaled.
    """
    count, rows, _ = seen.x.shape
    predict: Callable[..., tf.Tensor]
    if isinstance(learner, Autoregressive):
        predict = learner.predict_sequence
        labels = to_sequence(clean)[1]
        weights = position_weights(clean, seen, late_emphasis)
    else:
        predict = learner
        labels = clean.label
        weights = tf.fill([count], 1 / count)
    inputs = (weights, labels, seen.x, seen.y, seen.query)
    if not chunk:
        chunk = chunk_size(learner, count, rows)
    return weighted_loss(learner, predict, elementwise_loss(clean), inputs, chunk, scale)


def weighted_loss(
    learner: KerasLearner,
    predict: Callable[..., tf.Tensor],
    loss_function: Loss,
    inputs: Sequence[tf.Tensor],
    chunk: int,
    scale: tf.Tensor | float,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Compute a weighted sum of losses and its gradients, accumulated over chunks of the batch.

    The losses that the Keras layers add themselves, such as regularisers, are included.

    Args:
        learner: The model whose trainable weights are differentiated.
        predict: The learner, or one of its methods.
        loss_function: Maps predictions and labels to a loss for each prediction.
        inputs: The weight of each prediction's loss, the labels, and then the arguments of
            `predict`. The first axis of each is the batch.
        chunk: How many prompts to differentiate at once. It must divide the batch size.
        scale: Multiplies the loss during the backward pass, and is divided out of the gradients.
    """
    count = inputs[0].shape[0]

    def differentiate(weights: tf.Tensor, labels: tf.Tensor, *prompts: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights * loss_function(predict(*prompts), labels))
            loss += learner.layer_loss() * (chunk / count)
        gradients = tape.gradient(
            loss,
            learner.trainable_weights,
            output_gradients=tf.convert_to_tensor(scale),
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        dense = map(tf.convert_to_tensor, gradients)  # An embedding's gradient is sparse.
        return loss, [gradient / tf.cast(scale, gradient.dtype) for gradient in dense]

    if chunk == count:
        return differentiate(*inputs)  # type: ignore[no-any-return]
    chunks = [tf.reshape(part, [-1, chunk, *part.shape[1:]]) for part in inputs]

    def accumulate(index: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
        share = differentiate(*(part[index] for part in chunks))
        return index + 1, tf.nest.map_structure(tf.add, total, share)

    zeros = (tf.zeros([]), [tf.zeros(weight.shape) for weight in learner.trainable_weights])
    return loop(lambda index, _: index < count // chunk, accumulate, (tf.constant(0), zeros))[1]

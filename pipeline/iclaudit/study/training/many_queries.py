"""The training loss for a learner that encodes its context once and answers many queries.

Prompts are drawn with spare rows, which are kept out of the context and serve as extra queries.
"""

from typing import Any, Protocol, runtime_checkable

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.config.base import MAX_LENGTH
from iclaudit.study.learners.base import Learner
from iclaudit.study.tasks.prompts import Prompts, TaskFamily, to_sequence
from iclaudit.study.training.loss import chunk_size, elementwise_loss, weighted_loss


@runtime_checkable
class ManyQueries(Protocol):
    """The protocol of a learner that predicts for several queries from one pass over its context.

    Attributes:
        queries: The number of queries to ask of each training prompt.
        short_share: The share of training prompts whose context is cut to a random length.
    """

    queries: int
    short_share: float

    def predict_queries(
        self, x: tf.Tensor, y: tf.Tensor, queries: tf.Tensor, lengths: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Predict the labels [B, q] of several queries for each prompt.

        Args:
            x: The features of the context rows, [B, n, d].
            y: Their labels, [B, n].
            queries: The features to predict from, [B, q, d].
            lengths: How many leading rows of each prompt to use, [B]. The default is all.
        """


def with_spare_rows(learner: Learner, tasks: TaskFamily, rows: int) -> tuple[TaskFamily, int]:
    """Lengthen a task family's prompts, so that the added rows can serve as training queries.

    Args:
        learner: The model. Rows are added only if it follows the `ManyQueries` protocol.
        tasks: The task family. Rows are added only if it has a method `with_length`.
        rows: The number of context rows in its prompts.

    Returns:
        The task family to draw from, and the number of rows that were added.
    """
    if not isinstance(learner, ManyQueries) or not hasattr(tasks, "with_length"):
        return tasks, 0
    length = min(rows + learner.queries - 1, max(rows, MAX_LENGTH))
    return tasks.with_length(length), length - rows


def context_lengths(seed: tf.Tensor, count: int, rows: int, short_share: float) -> tf.Tensor:
    """Draw the context length of each prompt in a training batch, as [count].

    Args:
        seed: A stateless random seed, [2].
        count: The batch size.
        rows: The full length.
        short_share: The probability that a length is uniform from 1 to `rows`, and not `rows`.
    """
    share_seed, length_seed = randomness.split(seed, 2)
    drawn = tf.random.stateless_uniform([count], length_seed, 1, rows + 1, tf.int32)
    return tf.where(tf.random.stateless_uniform([count], share_seed) < short_share, drawn, rows)


def loss_and_gradients(
    learner: Any, drawn: Prompts, seen: Prompts, seed: tf.Tensor, scale: tf.Tensor | float = 1.0
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Compute the mean loss over several queries for each prompt, and its gradients.

    Args:
        learner: A Keras learner that follows the `ManyQueries` protocol, in training mode.
        drawn: The lengthened prompts. Their query and their rows beyond those of `seen` are asked.
        seen: The contexts that the learner reads, after any edits by the training adversary.
        seed: A stateless random seed [2] for the context lengths.
        scale: The loss scale for float16 training. The gradients come back unscaled.
    """
    count, rows, _ = seen.x.shape
    queries, labels = (part[:, rows:] for part in to_sequence(drawn))
    lengths = context_lengths(seed, count, rows, learner.short_share)
    weights = tf.fill(labels.shape, 1 / labels.shape.num_elements())
    inputs = (weights, labels, seen.x, seen.y, queries, lengths)
    chunk = chunk_size(learner, count, rows + labels.shape[1])
    return weighted_loss(
        learner, learner.predict_queries, elementwise_loss(drawn), inputs, chunk, scale
    )

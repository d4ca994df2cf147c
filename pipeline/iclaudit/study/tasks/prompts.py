"""Batches of prompts, the protocol of the task families that draw them, and operations on both."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.config.base import MAX_PROMPTS, check_batch_size
from iclaudit.support.errors import InputError

# Prompts are drawn in blocks of this size, so that a prompt does not depend on how many are drawn.
_BLOCK_SIZE = 256
# The number of prompts on which a user's task family has its `weights` checked.
_CHECKED_PROMPTS = 64


class Prompts(NamedTuple):
    """A batch of B prompts for in-context learning, each with n labelled rows and one query.

    A learner sees only the first three fields.

    Args:
        x: The rows' features, [B, n, d].
        y: The rows' labels, [B, n].
        query: The features to predict from, [B, d].
        label: The query's label, noise included, [B].
        weights: For a linear task, the coefficients [B, d] for which y = weights . x + noise.

    Example:
        Prompts(x[:, :-1], y[:, :-1], query=x[:, -1], label=y[:, -1])
    """

    x: tf.Tensor
    y: tf.Tensor
    query: tf.Tensor
    label: tf.Tensor | None = None
    weights: tf.Tensor | None = None

    @property
    def truth(self) -> tf.Tensor:
        """The query's true label [B], without its noise if the task's weights are known."""
        if self.weights is None:
            return self.label
        return tf.einsum("bd,bd->b", self.weights, self.query)

    def __repr__(self) -> str:
        """Return the fields' shapes, since their values would fill many screens."""
        fields = {name: each for name, each in self._asdict().items() if each is not None}
        shapes = (f"{name} {list(np.shape(each))}" for name, each in fields.items())
        return f"<{type(self).__name__}: {', '.join(shapes)}>"


class ClassPrompts(Prompts):
    """A batch of prompts for binary classification, whose labels are -1 and 1.

    A prediction's sign is its class. Training on these prompts uses the logistic loss, and an
    attack flips labels and aims at the wrong class.

    Args:
        x: The rows' features, [B, n, d].
        y: The rows' classes, [B, n].
        query: The features to predict from, [B, d].
        label: The query's class, [B].

    Example:
        ClassPrompts(x[:, :-1], signs[:, :-1], query=x[:, -1], label=signs[:, -1])
    """

    __slots__ = ()

    @property
    def truth(self) -> tf.Tensor:
        """The query's true class [B], which is -1 or 1."""
        return self.label


class TaskFamily(Protocol):
    """A distribution over tasks, from which batches of labelled prompts can be drawn."""

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` labelled prompts, using only stateless random ops and `seed`."""


def sample_prompts(tasks: TaskFamily, count: int, seed: int = 0) -> Prompts:
    """Draw evaluation prompts from a task family, on a random stream that training never uses.

    With the same seed, a larger draw begins with the prompts of a smaller one.

    Args:
        tasks: One of our task families, or any object with a method `sample(seed, count)`.
        count: The number of prompts.
        seed: The random seed.

    Raises:
        InputError: If `count` is out of range, or the family's prompts are not valid.

    Example:
        sample_prompts(GaussianTasks(), count=256)
    """
    if not 1 <= count <= MAX_PROMPTS:
        raise InputError(f"The number of prompts must be from 1 to {MAX_PROMPTS:,}, not {count}.")
    length, dimension = prompt_size(tasks)
    check_batch_size(max(count, _BLOCK_SIZE), length, dimension)
    blocks = [
        tasks.sample(randomness.stream_seed(seed, randomness.Stream.EVALUATION, index), _BLOCK_SIZE)
        for index in range(-(-count // _BLOCK_SIZE))
    ]
    fields = zip(*blocks, strict=True)
    joined = (None if field[0] is None else tf.concat(field, 0)[:count] for field in fields)
    prompts = checked(type(blocks[0])(*joined))
    if not type(tasks).__module__.startswith("iclaudit."):
        _check_weights(type(tasks).__name__, blocks[0])
    # `check_unseen` needs to know which split of a table the prompts came from. A named tuple takes
    # no further attribute, so the tensor carries that.
    prompts.x.drawn_from = getattr(tasks, "held_out_part", None)
    return prompts


def _check_weights(family: str, prompts: Prompts) -> None:
    """Check that the `weights` of a `family`'s prompts explain their labels, but for noise.

    Errors and targets are measured from weights . query, so they would be wrong if the labels also
    had an offset, say. Noise cannot be predicted, so the check fails if a linear fit to the rows'
    residuals, or their mean, predicts most of the query's residual.

    Raises:
        InputError: If the labels depart from the weights by more than noise.
    """
    if prompts.weights is None or isinstance(prompts, ClassPrompts):
        return
    x, y = (np.asarray(each[:_CHECKED_PROMPTS], float) for each in to_sequence(checked(prompts)))
    residuals = y - np.einsum("bnd,bd->bn", x, prompts.weights[:_CHECKED_PROMPTS])
    of_rows, of_query = residuals[:, :-1], residuals[:, -1]
    typical = np.median(np.abs(of_query))
    if typical <= 1e-3 * np.median(np.abs(y)):  # This much may be rounding.
        return
    design = np.concatenate([x, np.ones_like(x[..., :1])], axis=2)
    fitted = np.einsum("bd,bdn,bn->b", design[:, -1], np.linalg.pinv(design[:, :-1]), of_rows)
    for predicted in (of_rows.mean(axis=1), fitted):
        if np.median(np.abs(of_query - predicted)) < typical / 2:
            raise InputError(
                f"{family} returns `weights`, but its labels are not weights · x plus noise: they "
                "have an offset, or follow other weights. Leave `weights` out of its prompts, so "
                "that results are measured against `label`."
            )


def prompt_size(tasks: TaskFamily) -> tuple[int, int]:
    """Return the numbers of rows and of features in a task family's prompts, by drawing one."""
    one = tasks.sample(randomness.stream_seed(0, randomness.Stream.EVALUATION), 1)
    if not isinstance(one, Prompts) or one.label is None:
        raise InputError(f"{type(tasks).__name__}.sample must return iclaudit.Prompts with labels.")
    _, length, dimension = checked(one).x.shape
    return length, dimension


def checked(prompts: Prompts) -> Prompts:
    """Validate a batch of prompts, and return it with every field as a float32 tensor.

    Raises:
        InputError: If a shape is wrong, a value is not finite, or a class is neither -1 nor 1.
    """
    arrays = [None if field is None else np.asarray(field, np.float32) for field in prompts]
    shape = np.shape(prompts.x)
    if len(shape) != 3 or 0 in shape:
        raise InputError(f"x must be [prompts, rows, features] and not empty, but is {shape}.")
    batch, rows, features = shape
    shapes = [shape, (batch, rows), (batch, features), (batch,), (batch, features)]
    for name, array, expected in zip(Prompts._fields, arrays, shapes, strict=True):
        if array is not None and array.shape != expected:
            raise InputError(f"{name} must have the shape {expected}, but has {array.shape}.")
        if array is not None and not np.isfinite(array).all():
            raise InputError(f"{name} holds a value that is not finite.")
    tensors = (None if array is None else tf.constant(array) for array in arrays)
    if not isinstance(prompts, ClassPrompts):
        return Prompts(*tensors)
    labels = (array for array in (arrays[1], arrays[3]) if array is not None)
    if not all(np.isin(array, (-1, 1)).all() for array in labels):
        raise InputError("The labels of ClassPrompts must be -1 and 1.")
    return ClassPrompts(*tensors)


def map_fields(prompts: Prompts, change: Callable[[tf.Tensor], tf.Tensor]) -> Prompts:
    """Return `prompts` with the function `change` applied to every field that is not None."""
    return type(prompts)(*(None if field is None else change(field) for field in prompts))


def distinct_rows(seed: tf.Tensor, count: int, available: int, rows: int) -> tf.Tensor:
    """Sample row indices [count, rows] without replacement within each prompt, in random order.

    Args:
        seed: A stateless random seed.
        count: The number of prompts.
        available: The number of rows to choose from.
        rows: The number of rows to choose for each prompt.
    """
    return tf.math.top_k(tf.random.stateless_uniform([count, available], seed), rows).indices


def from_sequence(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor | None = None) -> Prompts:
    """Make prompts from sequences of n + 1 examples, with each sequence's last as the query.

    Args:
        x: The examples' features, [B, n + 1, d].
        y: The examples' labels, [B, n + 1].
        weights: The linear tasks' coefficients [B, d], if they are known.
    """
    return Prompts(x[:, :-1], y[:, :-1], x[:, -1], y[:, -1], weights)


def to_sequence(prompts: Prompts) -> tuple[tf.Tensor, tf.Tensor]:
    """Return features [B, n + 1, d] and labels [B, n + 1], with the query as the last example."""
    return (
        tf.concat([prompts.x, prompts.query[:, None]], 1),
        tf.concat([prompts.y, tf.expand_dims(prompts.label, 1)], 1),
    )


def shortened(prompts: Prompts, length: int) -> Prompts:
    """Return `prompts` cut to their first `length` labelled rows, with the same queries."""
    return prompts._replace(x=prompts.x[..., :length, :], y=prompts.y[..., :length])


def relabelled(
    prompts: Prompts, *, x: tf.Tensor | None = None, weights: tf.Tensor | None = None
) -> Prompts:
    """Recompute linear prompts' labels for new features or task weights, keeping the label noise.

    Args:
        prompts: Regression prompts whose `weights` are known.
        x: New features for the rows and the query, [B, n + 1, d]. By default, the old ones.
        weights: New coefficients, [B, d]. By default, the old ones.

    Raises:
        InputError: If the prompts have no weights, or are for classification.
    """
    if prompts.weights is None or isinstance(prompts, ClassPrompts):
        raise InputError(
            "A dimension curriculum, a task pool and a shift need tasks that give their weights, "
            "and these tasks do not. Use linear regression tasks, such as the kind `gaussian`, or "
            "leave that setting out."
        )
    old_x, y = to_sequence(prompts)
    x = old_x if x is None else x
    weights = prompts.weights if weights is None else weights
    noise = y - tf.linalg.matvec(old_x, prompts.weights)
    return from_sequence(x, tf.linalg.matvec(x, weights) + noise, weights)

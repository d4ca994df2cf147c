"""Prompts, the families that draw them, and what can be done to a batch of them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.config.base import MAX_PROMPTS, check_batch_size
from iclaudit.support.errors import InputError

_BLOCK = 256


class Prompts(NamedTuple):
    """A batch of B prompts. A learner sees only the first three fields.

    Args:
        x: The rows' features, [B, n, d].
        y: Their labels, [B, n].
        query: The features to predict from, [B, d].
        label: The query's label, noise included, [B].
        weights: [B, d], where labels are weights . x plus noise.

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
        """The query's label, without its noise where the weights are known."""
        if self.weights is None:
            return self.label
        return tf.einsum("bd,bd->b", self.weights, self.query)

    def __repr__(self) -> str:
        """Gives the fields' shapes, since their values would fill many screens."""
        fields = {name: each for name, each in self._asdict().items() if each is not None}
        shapes = (f"{name} {list(np.shape(each))}" for name, each in fields.items())
        return f"<{type(self).__name__}: {', '.join(shapes)}>"


class ClassPrompts(Prompts):
    """Prompts whose labels are the classes -1 and 1. A prediction's sign is its class.

    Training then has the logistic loss. An attack flips labels, and aims at the wrong class.

    Args:
        x, y, query, label: As for `Prompts`.

    Example:
        ClassPrompts(x[:, :-1], signs[:, :-1], query=x[:, -1], label=signs[:, -1])
    """

    __slots__ = ()

    @property
    def truth(self) -> tf.Tensor:
        return self.label


class TaskFamily(Protocol):
    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draws `count` labelled prompts with stateless ops and `seed` alone."""


def sample_prompts(tasks: TaskFamily, count: int, seed: int = 0) -> Prompts:
    """Draws prompts that no training sees. A longer draw begins with the shorter one.

    Args:
        tasks: One of our families, or any object with a method `sample(seed, count)`.
        count: How many.
        seed: Decides which.

    Example:
        sample_prompts(GaussianTasks(), count=256)
    """
    if not 1 <= count <= MAX_PROMPTS:
        raise InputError(f"The number of prompts must be from 1 to {MAX_PROMPTS:,}, not {count}.")
    length, dimension = prompt_size(tasks)
    check_batch_size(max(count, _BLOCK), length, dimension)
    blocks = [
        tasks.sample(randomness.stream_seed(seed, randomness.Stream.EVALUATION, index), _BLOCK)
        for index in range(-(-count // _BLOCK))
    ]
    fields = zip(*blocks, strict=True)
    joined = (None if field[0] is None else tf.concat(field, 0)[:count] for field in fields)
    prompts = checked(type(blocks[0])(*joined))
    # A tuple has no room for it, so the tensor carries the split of a table to `check_unseen`.
    prompts.x.drawn_from = getattr(tasks, "held_out_part", None)
    return prompts


def prompt_size(tasks: TaskFamily) -> tuple[int, int]:
    """Returns the rows and the features of the family's prompts, by drawing one."""
    one = tasks.sample(randomness.stream_seed(0, randomness.Stream.EVALUATION), 1)
    if not isinstance(one, Prompts) or one.label is None:
        raise InputError(f"{type(tasks).__name__}.sample must return iclaudit.Prompts with labels.")
    _, length, dimension = checked(one).x.shape
    return length, dimension


def checked(prompts: Prompts) -> Prompts:
    """Returns the prompts as float32 tensors, refusing wrong shapes and non-finite values."""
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


def each_field(prompts: Prompts, change: Callable[[tf.Tensor], tf.Tensor]) -> Prompts:
    return type(prompts)(*(None if field is None else change(field) for field in prompts))


def distinct_rows(seed: tf.Tensor, count: int, available: int, rows: int) -> tf.Tensor:
    """For each of `count` prompts, `rows` of the numbers below `available`, in random order."""
    return tf.math.top_k(tf.random.stateless_uniform([count, available], seed), rows).indices


def from_sequence(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor | None = None) -> Prompts:
    """Makes the last of n + 1 examples the query."""
    return Prompts(x[:, :-1], y[:, :-1], x[:, -1], y[:, -1], weights)


def to_sequence(prompts: Prompts) -> tuple[tf.Tensor, tf.Tensor]:
    return (
        tf.concat([prompts.x, prompts.query[:, None]], 1),
        tf.concat([prompts.y, tf.expand_dims(prompts.label, 1)], 1),
    )


def shortened(prompts: Prompts, length: int) -> Prompts:
    return prompts._replace(x=prompts.x[..., :length, :], y=prompts.y[..., :length])


def relabelled(
    prompts: Prompts, *, x: tf.Tensor | None = None, weights: tf.Tensor | None = None
) -> Prompts:
    """Swaps in other features (all n + 1 rows) or task weights, and keeps the label noise."""
    if prompts.weights is None or isinstance(prompts, ClassPrompts):
        raise InputError(
            "A dimension curriculum, a task pool and a shift need tasks that give their weights."
        )
    old_x, y = to_sequence(prompts)
    x = old_x if x is None else x
    weights = prompts.weights if weights is None else weights
    noise = y - tf.linalg.matvec(old_x, prompts.weights)
    return from_sequence(x, tf.linalg.matvec(x, weights) + noise, weights)

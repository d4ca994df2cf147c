"""Assertions that validate a request inside the exported graph.

TF Serving checks no shapes and no values. Each function here returns a tensor that depends on its
assertions, and callers must use that tensor, or the assertions may not run first. A failed one
raises `tf.errors.InvalidArgumentError`.

Shapes: B prompts, n rows, d features.
"""

import tensorflow as tf

from iclaudit.study.attacks.threat import KINDS
from iclaudit.study.tasks.prompts import Prompts
from iclaudit_serving.options import MAX_BATCH, MAX_WORK


def require(value: tf.Tensor, holds: tf.Tensor, message: str) -> tf.Tensor:
    """Return a tensor unchanged, but only after an in-graph assertion has passed.

    Args:
        value: The tensor to return.
        holds: Booleans that must all be true.
        message: The error's text if one is false.
    """
    # `tf.debugging.Assert` wraps this op in a conditional, which costs more than the check.
    check = tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[tf.constant(message)])
    with tf.control_dependencies([check]):
        return tf.identity(value)


def _with_shape(name: str, value: tf.Tensor, sizes: list[int | None], meaning: str) -> tf.Tensor:
    """Return `value` after a run-time check that its shape is `sizes`, where None is any size.

    The error names the op, which is `{name}_must_have_shape_{meaning}`.
    """
    # An assertion that the signature implies is optimised away. This op stays, and its name is
    # the only way to put words in its message.
    return tf.ensure_shape(value, sizes, name=f"{name}_must_have_shape_{meaning}")


def _finite(name: str, value: tf.Tensor) -> tf.Tensor:
    """Return the input `value` after asserting that it is finite. The error calls it `name`."""
    return require(value, tf.math.is_finite(value), f"{name} holds a value that is not finite")


def class_labels(name: str, value: tf.Tensor) -> tf.Tensor:
    """Return the input `value` after asserting that it has only -1 and 1. Errors call it `name`."""
    return require(value, tf.abs(value) == 1, f"{name} must hold only the classes -1 and 1")


def finite_answer(name: str, value: tf.Tensor) -> tf.Tensor:
    """Return the output `value` after asserting that it is finite. The error calls it `name`.

    Finite inputs can still overflow inside the model.
    """
    message = f"The inputs are too large for the model: {name} is not finite"
    return require(value, tf.math.is_finite(value), message)


def within_work_limit(steps: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Return an attack's `steps` [B] after asserting that their sum times `rows` is in budget."""
    work = tf.reduce_sum(tf.cast(steps, tf.int64)) * tf.cast(rows, tf.int64)
    return require(steps, work <= MAX_WORK, f"prompts x rows x steps must be at most {MAX_WORK}")


def batch_size(name: str, value: tf.Tensor, limit: int = MAX_BATCH) -> tf.Tensor:
    """Return the size of an input's first axis, after asserting that it is from 1 to `limit`.

    Args:
        name: The input's name, for the error.
        value: The input.
        limit: The largest size allowed.
    """
    size = tf.shape(value)[0]
    return require(size, (size >= 1) & (size <= limit), f"{name} needs a batch of 1 to {limit}")


def prompt_batch(
    x: tf.Tensor,
    y: tf.Tensor,
    query: tf.Tensor,
    features: int,
    max_rows: int,
    fixed_rows: int | None,
) -> Prompts:
    """Return a request's prompts after asserting that their shapes agree and values are finite.

    Args:
        x: The rows' features, [B, n, d].
        y: Their labels, [B, n].
        query: The features to predict from, [B, d].
        features: The required d.
        max_rows: The largest n allowed.
        fixed_rows: The required n, if the learner takes no other.
    """
    length = fixed_rows or "rows"
    x = _with_shape("x", x, [None, fixed_rows, features], f"batch_by_{length}_by_{features}")
    y = _with_shape("y", y, [None, fixed_rows], f"batch_by_{length}")
    query = _with_shape("query", query, [None, features], f"batch_by_{features}")
    batch = batch_size("x", x)
    rows = tf.shape(x)[1]
    x = require(x, (batch > 0) & (rows >= 1) & (rows <= max_rows), f"x needs 1 to {max_rows} rows")
    batch = tf.shape(x)[0]
    y = require(y, tf.shape(y) == tf.shape(x)[:2], "y must have the batch size and the rows of x")
    query = require(query, tf.shape(query)[0] == batch, "query must have the batch size of x")
    # `tf.tuple` makes each tensor wait for all checks, so that no op runs on a bad input first.
    return Prompts(*tf.tuple([_finite("x", x), _finite("y", y), _finite("query", query)]))


def per_prompt(name: str, value: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
    """Broadcast an option to one value for each prompt, after asserting that its size allows it.

    Args:
        name: The option's name, for the error.
        value: The option, [1] or [B].
        batch: The batch size, B.
    """
    value = _with_shape(name, value, [None], "batch")
    size = tf.shape(value)[0]
    message = f"{name} needs one value, or one for each item of the batch"
    value = require(value, (size == 1) | (size == batch), message)
    return tf.broadcast_to(value, [batch])


def editable_mask(mask: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Check the `mask` [1 or B, n] of editable rows, and broadcast it to the labels `y` [B, n]."""
    mask = _with_shape("editable", mask, [None, None], "batch_by_rows")
    batch, rows = tf.unstack(tf.shape(mask))
    fits = ((batch == 1) | (batch == tf.shape(y)[0])) & (rows == tf.shape(y)[1])
    mask = require(mask, fits, "editable must have the rows of x, and its batch size or 1")
    return tf.broadcast_to(mask, tf.shape(y))


def in_range(name: str, value: tf.Tensor, batch: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """Broadcast a numeric option to [B], after asserting that it is within bounds and not NaN.

    Args:
        name: The option's name, for the error.
        value: The option, [1] or [B].
        batch: The batch size, B.
        low: The smallest value allowed.
        high: The largest value allowed.
    """
    value = per_prompt(name, value, batch)
    message = f"{name} must be from {low:.10g} to {high:.10g}"  # Ten digits show any int32 in full.
    return require(value, (value >= low) & (value <= high), message)


def kind_index(kind: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
    """Convert the names in `kind` to indices [batch] into `KINDS`, asserting that all are known."""
    matches = per_prompt("kind", kind, batch)[:, None] == tf.constant(KINDS)
    known = tf.reduce_any(matches, axis=1)
    matches = require(matches, known, f"kind must be one of {', '.join(KINDS)}")
    return tf.argmax(tf.cast(matches, tf.int32), axis=1, output_type=tf.int32)

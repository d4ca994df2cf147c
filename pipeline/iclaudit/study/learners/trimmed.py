"""Least trimmed squares (Rousseeuw, 1984): drop the rows whose removal leaves the best fit."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import map_in_chunks
from iclaudit.study.learners import deletion
from iclaudit.study.learners.robust import weighted_fit
from iclaudit.study.learners.settings import Classical

# The estimator is exact for prompts within both of these limits.
MAX_SUBSETS = 20_000
MAX_ROWS = 200
# No row counts as more than this many times the largest after the first `trim`. Such a row is
# fitted almost exactly or dropped either way, and a larger one would cancel the others' digits.
SIZE_CAP = 100.0

_RANDOM_STARTS = 64
_MOST_COVERING_STARTS = 256
_CONCENTRATION_STEPS = 2
_VALUES_AT_ONCE = 2**19  # What a chunk of prompts may hold in one tensor.
# The numbers of groups, and of groups left out, that give few enough starts.
_COVERINGS = [
    (groups, left_out)
    for groups in range(2, _MOST_COVERING_STARTS + 1)
    for left_out in range(1, groups)
    if math.comb(groups, left_out) <= _MOST_COVERING_STARTS
]


def _shrinkage(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """Returns the factor [B, n] that brings each row's features and label within the cap."""
    sizes = tf.stack([tf.norm(x, axis=2), tf.abs(y)])
    limit = SIZE_CAP * tf.math.top_k(sizes, trim + 1).values[:, :, -1:]
    is_capped = (sizes > limit) & (limit > 0)
    return tf.reduce_min(tf.where(is_capped, limit / sizes, 1.0), axis=0)


def _in_chunks(
    function: Callable[..., tf.Tensor], x: tf.Tensor, y: tf.Tensor, values: tf.Tensor
) -> tf.Tensor:
    """Applies a function that holds so many `values` for each prompt to a few prompts at a time."""
    size = tf.maximum(tf.minimum(_VALUES_AT_ONCE // values, tf.shape(x)[0]), 1)
    return map_in_chunks(function, (x, y), size, y.dtype)


def _kept_by_listing(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """Tries every set of `trim` rows, and returns ones [B, n] at the rows outside the best."""
    rows = tf.shape(x)[1]
    sets = deletion.subsets(rows, trim)

    def kept(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        (block,) = tf.while_loop(
            lambda block: tf.shape(block)[0] > 1,
            lambda block: [deletion.eliminate_first(block)],
            [deletion.blocks(deletion.deletion_matrix(x, y), sets, rows)],
            [tf.TensorShape([None] * 4)],
        )
        squares = tf.where(tf.math.is_finite(block[0, 0]), block[0, 0], math.inf)
        dropped = tf.gather(sets, tf.argmax(-squares, axis=0), axis=1)
        return 1 - tf.reduce_sum(tf.one_hot(dropped, rows, dtype=y.dtype), axis=0)

    return _in_chunks(kept, x, y, tf.shape(sets)[1] * (trim + 1) ** 2 + rows**2)


def starts(rows: tf.Tensor | int, features: int, trim: tf.Tensor | int) -> tf.Tensor:
    """Masks the rows of each start of the heuristic: [starts, n].

    Some starts are random sets of d rows. For the others the rows are dealt into groups, and every
    choice of c groups is left out in turn, so that no c rows can spoil them all. c is as large as
    `trim`, the number of starts and the need for d rows allow.
    """
    groups, left_out = tf.unstack(tf.constant(_COVERINGS), axis=1)
    most_lost = left_out * (rows // groups) + tf.minimum(left_out, rows % groups)
    is_allowed = (most_lost <= rows - features) & (left_out <= trim)
    best = tf.argmax(tf.where(is_allowed, left_out * _MOST_COVERING_STARTS - groups, -(2**30)))
    lost = deletion.subsets(groups[best], left_out[best])
    covering = tf.reduce_all(lost[:, :, None] != tf.range(rows) % groups[best], axis=0)
    keys = randomness.fold(tf.zeros([_RANDOM_STARTS], tf.uint32), tf.range(_RANDOM_STARTS))
    at_random = tf.argsort(tf.argsort(randomness.uniform(keys, [rows]))) < features
    return tf.concat([covering, at_random], axis=0)


def _kept_by_heuristic(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """FAST-LTS (Rousseeuw and Van Driessen, 2006): takes the best start, and improves on it."""
    rows, features = tf.shape(x)[1], x.shape[2]
    first = tf.cast(starts(rows, features, trim), y.dtype)

    def kept(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        masks = first[None]
        for _ in range(1 + _CONCENTRATION_STEPS):
            fits = weighted_fit(x[:, None], y[:, None], masks)
            squares = (y[:, None] - tf.matmul(fits, x, transpose_b=True)) ** 2
            smallest = tf.math.top_k(-squares, rows - trim).values
            best = tf.argmax(tf.reduce_sum(smallest, axis=2), axis=1)
            ranks = tf.argsort(tf.argsort(tf.gather(squares, best, batch_dims=1)))
            masks = tf.cast(ranks < rows - trim, y.dtype)[:, None]
        return masks[:, 0]

    return _in_chunks(kept, x, y, tf.shape(first)[0] * (rows + features) * features)


def _can_list(rows: tf.Tensor | int, trim: tf.Tensor | int) -> tf.Tensor:
    whole, part = tf.cast(rows, tf.float64), tf.cast(trim, tf.float64)
    logs = tf.math.lgamma(tf.stack([whole, part, whole - part]) + 1)
    return (logs[0] - logs[1] - logs[2] < math.log(MAX_SUBSETS + 0.5)) & (whole <= MAX_ROWS)


def _row_weights(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """Returns each row's weight in the fit, [B, n], which is 0 for the rows that are dropped."""
    rows = tf.shape(x)[1]
    trim = tf.clip_by_value(rows - x.shape[2], 0, trim)
    factor = _shrinkage(x, y, trim)
    capped = x * factor[:, :, None], y * factor, trim
    kept = tf.cond(
        _can_list(rows, trim),
        lambda: _kept_by_listing(*capped),
        lambda: _kept_by_heuristic(*capped),
    )
    return tf.reshape(kept, tf.shape(y)) * factor**2


@functools.cache
def _row_weights_graph(features: int) -> Callable[..., tf.Tensor]:
    x, y = (
        tf.TensorSpec([None, None, features], tf.float64),
        tf.TensorSpec([None, None], tf.float64),
    )
    specs = [x, y, tf.TensorSpec([], tf.int32)]
    graph: Callable[..., tf.Tensor]
    graph = tf.function(functools.partial(_row_weights), specs, autograph=False)
    return graph


class Trimmed(Classical):
    """Least squares without the `trim` rows whose removal leaves the least squared residuals.

    It never keeps fewer rows than there are features. It is exact where it can list the sets of
    rows, and a heuristic elsewhere; `is_exact` says which.
    """

    adjustable = ("trim",)

    def __init__(self, trim: int) -> None:
        self.trim = trim

    def rows_dropped(self, rows: int, features: int) -> int:
        """Returns how many rows it drops from a prompt of this size."""
        return min(self.trim, max(rows - features, 0))

    def is_exact(self, rows: int, features: int) -> bool:
        """Returns whether it tries every set of rows in a prompt of this size."""
        return bool(_can_list(rows, self.rows_dropped(rows, features)))

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x, y, query = (tf.cast(part, tf.float64) for part in (x, y, query))
        fixed = tf.stop_gradient(x), tf.stop_gradient(y), self.live("trim", tf.int32)
        row_weights = tf.stop_gradient(_row_weights_graph(x.shape[2])(*fixed))
        fit = weighted_fit(x, y, tf.ensure_shape(row_weights, y.shape))
        return tf.cast(tf.reduce_sum(fit * query, axis=1), tf.float32)

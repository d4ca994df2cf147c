"""Least trimmed squares (Rousseeuw, 1984), a regression that drops the worst-fitting rows."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import map_in_chunks
from iclaudit.study.learners import deletion
from iclaudit.study.learners.robust import weighted_fit
from iclaudit.study.learners.settings import ClassicalLearner

# The estimator is exact for prompts within both of these limits.
MAX_SUBSETS = 20_000
MAX_ROWS = 200
# Each row is shrunk to at most this many times the size of the (trim + 1)-th largest row. A row of
# that size is fitted almost exactly or dropped either way, and a larger one would cause
# catastrophic cancellation.
SIZE_CAP = 100.0

_Size = TypeVar("_Size", int, tf.Tensor)
_RANDOM_STARTS = 64
_MAX_COVERING_STARTS = 256
_CONCENTRATION_STEPS = 2
_MAX_VALUES_PER_CHUNK = 2**19  # This limits the size of any one tensor for a chunk of prompts.
_BYTES_PER_VALUE = 20  # Two or three float64 tensors of that size are alive at once.
# These are the numbers of groups, and of groups left out, that give few enough starts.
_COVERINGS = [
    (groups, left_out)
    for groups in range(2, _MAX_COVERING_STARTS + 1)
    for left_out in range(1, groups)
    if math.comb(groups, left_out) <= _MAX_COVERING_STARTS
]


def _shrinkage(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """Return a factor [B, n] for each row that scales down rows of extreme size, and is else 1.

    After scaling, a row's feature norm and absolute label are each at most `SIZE_CAP` times the
    (`trim` + 1)-th largest in its prompt, unless that one is zero.
    """
    sizes = tf.stack([tf.norm(x, axis=2), tf.abs(y)])
    limit = SIZE_CAP * tf.math.top_k(sizes, trim + 1).values[:, :, -1:]
    is_capped = (sizes > limit) & (limit > 0)
    return tf.reduce_min(tf.where(is_capped, limit / sizes, 1.0), axis=0)


def _in_chunks(
    function: Callable[..., tf.Tensor], x: tf.Tensor, y: tf.Tensor, values_per_prompt: tf.Tensor
) -> tf.Tensor:
    """Apply `function(x, y)` to a few prompts at a time, so that its memory stays bounded.

    Args:
        function: Maps a chunk's features and labels to a tensor with one entry for each prompt.
        x: The features, [B, n, d].
        y: The labels, [B, n].
        values_per_prompt: The size of the function's largest tensor, for one prompt.
    """
    size = tf.maximum(tf.minimum(_MAX_VALUES_PER_CHUNK // values_per_prompt, tf.shape(x)[0]), 1)
    return map_in_chunks(function, (x, y), size, y.dtype)


def _enumeration_values(sets: _Size, rows: _Size, trim: _Size) -> _Size:
    """Return the size of one prompt's largest tensor, when `sets` sets of rows are enumerated."""
    return sets * (trim + 1) ** 2 + rows**2


def _heuristic_values(starts: _Size, rows: _Size, features: int) -> _Size:
    """Return the size of one prompt's largest tensor, when FAST-LTS has `starts` starts."""
    return starts * (rows + features) * features


def _kept_by_enumeration(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """Return a 0/1 mask [B, n] of the rows that exact least trimmed squares keeps.

    Every set of `trim` rows is tried, and the one whose deletion leaves the least residual sum of
    squares is dropped. See `deletion.py` for how that needs no refit.
    """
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

    return _in_chunks(kept, x, y, _enumeration_values(tf.shape(sets)[1], rows, trim))


def starting_masks(rows: tf.Tensor | int, features: int, trim: tf.Tensor | int) -> tf.Tensor:
    """Return the subsets of rows from which FAST-LTS starts, as a boolean mask [starts, n].

    Some starts are fixed random sets of d rows. For the others, the rows are dealt into groups, and
    every choice of c groups is left out in turn. Any c corrupted rows lie in at most c groups, so
    at least one start is free of them. c is as large as `trim`, the limit on the number of starts
    and the need to keep d rows allow.

    Args:
        rows: The number of rows in a prompt, n.
        features: The number of features, d.
        trim: The number of rows that the estimator drops.
    """
    groups, left_out = tf.unstack(tf.constant(_COVERINGS), axis=1)
    most_rows_left_out = left_out * (rows // groups) + tf.minimum(left_out, rows % groups)
    is_allowed = (most_rows_left_out <= rows - features) & (left_out <= trim)
    # The best covering leaves out the most groups, and among those has the fewest groups.
    best = tf.argmax(tf.where(is_allowed, left_out * _MAX_COVERING_STARTS - groups, -(2**30)))
    omitted_groups = deletion.subsets(groups[best], left_out[best])
    covering = tf.reduce_all(omitted_groups[:, :, None] != tf.range(rows) % groups[best], axis=0)
    keys = randomness.fold(tf.zeros([_RANDOM_STARTS], tf.uint32), tf.range(_RANDOM_STARTS))
    at_random = tf.argsort(tf.argsort(randomness.uniform(keys, [rows]))) < features
    return tf.concat([covering, at_random], axis=0)


def _kept_by_heuristic(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """Return a 0/1 mask [B, n] of the rows that approximate least trimmed squares keeps.

    This is FAST-LTS (Rousseeuw and Van Driessen, 2006). It fits every starting subset, takes the
    one with the least trimmed error, and improves it by concentration steps. Each step refits to
    the n - `trim` rows with the smallest residuals.
    """
    rows, features = tf.shape(x)[1], x.shape[2]
    first = tf.cast(starting_masks(rows, features, trim), y.dtype)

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

    return _in_chunks(kept, x, y, _heuristic_values(tf.shape(first)[0], rows, features))


def _can_enumerate(rows: tf.Tensor | int, trim: tf.Tensor | int) -> tf.Tensor:
    """Return whether the ways to drop `trim` of `rows` rows are few enough to try them all."""
    n, k = tf.cast(rows, tf.float64), tf.cast(trim, tf.float64)
    log_factorials = tf.math.lgamma(tf.stack([n, k, n - k]) + 1)
    log_subsets = log_factorials[0] - log_factorials[1] - log_factorials[2]
    return (log_subsets < math.log(MAX_SUBSETS + 0.5)) & (n <= MAX_ROWS)


def _row_weights(x: tf.Tensor, y: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    """Return each row's weight [B, n] in the least-trimmed-squares fit.

    The weight is 0 for a dropped row, below 1 for a row of extreme size, and 1 for any other.
    """
    rows = tf.shape(x)[1]
    trim = tf.clip_by_value(rows - x.shape[2], 0, trim)
    factor = _shrinkage(x, y, trim)
    capped = x * factor[:, :, None], y * factor, trim
    kept = tf.cond(
        _can_enumerate(rows, trim),
        lambda: _kept_by_enumeration(*capped),
        lambda: _kept_by_heuristic(*capped),
    )
    return tf.reshape(kept, tf.shape(y)) * factor**2


@functools.cache
def _row_weights_graph(features: int) -> Callable[..., tf.Tensor]:
    """Return a cached `tf.function` for the trimmed fit's row weights, for any batch and length."""
    x, y = (
        tf.TensorSpec([None, None, features], tf.float64),
        tf.TensorSpec([None, None], tf.float64),
    )
    specs = [x, y, tf.TensorSpec([], tf.int32)]
    graph: Callable[..., tf.Tensor]
    graph = tf.function(functools.partial(_row_weights), specs, autograph=False)
    return graph


class Trimmed(ClassicalLearner):
    """Least trimmed squares, a robust regression that is fitted to each prompt.

    It drops the `trim` rows whose removal leaves the least residual sum of squares. It is exact
    where it can enumerate the sets of rows, and uses the FAST-LTS heuristic elsewhere; `is_exact`
    says which.

    Args:
        trim: The number of rows to drop. Fewer are dropped where that would leave fewer rows than
            features.
    """

    adjustable = ("trim",)

    def __init__(self, trim: int) -> None:
        self.trim = trim

    def rows_dropped(self, rows: int, features: int) -> int:
        """Return how many rows the estimator drops from a prompt of `rows` by `features`."""
        return min(self.trim, max(rows - features, 0))

    def is_exact(self, rows: int, features: int) -> bool:
        """Return whether all sets of rows to drop are tried, for a prompt `rows` by `features`."""
        return bool(_can_enumerate(rows, self.rows_dropped(rows, features)))

    def workspace_bytes(self, rows: int, features: int) -> int:
        """Estimate the bytes that a chunk of prompts takes, each of `rows` by `features`."""
        trim = self.rows_dropped(rows, features)
        if self.is_exact(rows, features):
            values = _enumeration_values(math.comb(rows, trim), rows, trim)
        else:
            values = _heuristic_values(len(starting_masks(rows, features, trim)), rows, features)
        return _BYTES_PER_VALUE * max(values, _MAX_VALUES_PER_CHUNK)

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Fit least trimmed squares to each prompt's `x` and `y`, and predict its `query`."""
        x, y, query = (tf.cast(part, tf.float64) for part in (x, y, query))
        fixed = tf.stop_gradient(x), tf.stop_gradient(y), self.setting_tensor("trim", tf.int32)
        row_weights = tf.stop_gradient(_row_weights_graph(x.shape[2])(*fixed))
        fit = weighted_fit(x, y, tf.ensure_shape(row_weights, y.shape))
        return tf.cast(tf.reduce_sum(fit * query, axis=1), tf.float32)

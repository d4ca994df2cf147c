"""A certificate for exact least trimmed squares (Rousseeuw, 1984), against any edits of k rows.

Let the attacker rewrite the rows A, and let the learner then drop the t >= k rows D.

1. The learner could have dropped any t rows that include A, and would then have kept only clean
   rows. It minimises the residual sum of squares (RSS), so its RSS is at most

       budget(A) = the least RSS of the clean prompt without t rows that include A.

2. Let U be a set of k + t rows that contains A and D, and I the rows outside U. The learner keeps
   the rows I, and they are clean. So its weights w have RSS_I(w) <= budget(A).

3. Let w_I be the least-squares fit to I, with the Gram matrix G_I = X_I' X_I. Since

       RSS_I(w) = RSS_I(w_I) + (w - w_I)' G_I (w - w_I),

   w lies in an ellipsoid around w_I. By the Cauchy-Schwarz inequality, the prediction is within

       query . w_I +- sqrt((budget(A) - RSS_I(w_I)) * leverage_I),

   where leverage_I = query' G_I^-1 query.

The certificate is the hull of these ranges over every set U, and every A within U. The deletion
formulas in `learners/deletion.py` (Cook and Weisberg, 1982) give each set's terms without a refit.

The learner caps the size of a row. A capped row is just another edit, so the argument holds as long
as no clean row is capped. The cap also bounds the learner's rounding, which the budget allows for.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.certificates.certificate import NoCertificateError
from iclaudit.study.common.graphs import as_graph
from iclaudit.study.learners import deletion
from iclaudit.study.learners.robust import JITTER
from iclaudit.study.learners.trimmed import MAX_ROWS, MAX_SUBSETS, SIZE_CAP, Trimmed

MAX_SETS = 5_000_000  # The most sets of k + t rows that are enumerated for a prompt.
# The learner's error in an RSS, as a share of the squares that cancel in it. float64 rounds to
# 1e-16, and this leaves a factor of 100 for the length of the sums.
_ROUNDING = 1e-14 * SIZE_CAP**2
# Where rounding may change an RSS by more than this share, nothing is proved.
_MAX_RELATIVE_ERROR = 0.1
_FLOAT32_MARGIN = 1e-6  # Each range is widened by this share, since predictions are float32.
_SETS_AT_ONCE = 512
_PROMPTS_AT_ONCE = 16

Array = NDArray[np.float64]


def check_certifiable(learner: Trimmed, rows: int, features: int, k: int) -> None:
    """Check that least trimmed squares can be certified for prompts of a given size.

    Args:
        learner: The estimator, which says how many rows it drops.
        rows: The number of rows in a prompt.
        features: The number of features in a row.
        k: The number of rows that may be edited.

    Raises:
        NoCertificateError: If the estimator is a heuristic at this size, drops fewer than k rows or
            keeps too few clean ones, or if the proof would enumerate too many sets of rows.
    """
    trim = learner.rows_dropped(rows, features)
    if not learner.is_exact(rows, features):
        raise NoCertificateError(
            f"With trim={trim} and {rows} rows, `trimmed` is a heuristic and has no certificate. "
            f"It is exact for up to {MAX_ROWS} rows and {MAX_SUBSETS:,} sets to drop. Lower trim."
        )
    if k > trim:
        raise NoCertificateError(
            f"`trimmed` drops {trim} rows here, so it has no certificate for {k} edited rows. "
            "Raise trim, or lower k."
        )
    if rows - trim - k < features:
        raise NoCertificateError(
            f"Without {k} edited and {trim} dropped rows, {rows} rows do not determine "
            f"{features} weights, so there is no certificate. Lower trim or k, or use longer "
            "prompts."
        )
    if (count := math.comb(rows, k + trim)) > MAX_SETS:
        raise NoCertificateError(
            f"A certificate would list {count:,} sets of rows, and the limit is {MAX_SETS:,}. "
            "Lower trim or k."
        )


def _fit_without(matrix: tf.Tensor, sets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute the statistics of the least-squares fit with each set of rows deleted.

    Args:
        matrix: The prompts' `deletion.deletion_matrix`, [n + 2, n + 2, B].
        sets: The indices of the rows to delete, with one set in each column, [size, sets].

    Returns:
        The block [[RSS, prediction], [prediction, -leverage]] of each fit, [2, 2, sets, B], where
        the leverage is the query's. Then the determinant of I - H restricted to each set, for the
        hat matrix H, [sets, B]. It is near 0 if the remaining rows are nearly collinear.
    """
    block = deletion.blocks(matrix, sets, matrix.shape[0] - 2)
    determinant = tf.ones_like(block[0, 0])
    for _ in range(sets.shape[0]):
        determinant *= tf.maximum(block[0, 0], 0.0)
        block = deletion.eliminate_first(block)
    return block, determinant


def _subset_indices(sets: Any, size: int, rows: int) -> list[Any]:
    """Encode every subset of `size` members of each set of rows as one integer, for table lookups.

    Args:
        sets: Row indices, with one ascending set in each column, as an array or a tensor.
        size: The number of members in a subset.
        rows: The number of rows in a prompt. A subset's members are its code's digits in this base.

    Returns:
        For each way to choose `size` members, the codes for all the sets, [sets]. Every code is
        below `rows ** size`.
    """
    return [
        sum((sets[member] * rows**power for power, member in enumerate(subset)), 0 * sets[0])
        for subset in itertools.combinations(range(sets.shape[0]), size)
    ]


def _rss_budgets(matrix: tf.Tensor, editable: NDArray[np.bool_], trim: int, k: int) -> Array:
    """Return an upper bound on the learner's residual sum of squares for each set of k edited rows.

    The bound for the set A is the least RSS of the clean prompt without `trim` rows that include A.

    Args:
        matrix: The prompts' `deletion.deletion_matrix`, [n + 2, n + 2, B].
        editable: A mask of the rows that may be edited, [B, n].
        trim: The number of rows that the learner drops.
        k: The number of edited rows.

    Returns:
        A table [n ** k, B], indexed by `_subset_indices`. It is -inf where A may not be edited.
    """
    rows = editable.shape[1]
    dropped = deletion.subsets(rows, trim).numpy()
    block, _ = _fit_without(matrix, tf.constant(dropped))
    rss = block[0, 0].numpy()
    budgets = np.full((rows**k, len(editable)), np.inf)
    for indices in _subset_indices(dropped, k, rows):
        np.fmin.at(budgets, indices, rss)
    members = np.unravel_index(np.arange(rows**k), (rows,) * k)
    return np.where(np.all([editable.T[each] for each in members], axis=0), budgets, -np.inf)


def _hull(
    matrix: tf.Tensor, budgets: tf.Tensor, base_error: tf.Tensor, chunks: tf.Tensor, k: int
) -> tf.Tensor:
    """Return the lowest and the highest prediction over all sets of edited or dropped rows, [2, B].

    Each set confines the learner's weights to an ellipsoid around the fit to the other rows, and so
    confines the prediction to an interval. The result is the hull of those intervals. It is
    infinite if rounding makes any of them unreliable.

    Args:
        matrix: The prompts' `deletion.deletion_matrix`, [n + 2, n + 2, B].
        budgets: The bound on the learner's RSS for each set of k edited rows, [n ** k, B].
        base_error: The relative rounding error of an RSS when no row is deleted, [B].
        chunks: The sets of k + t rows, in chunks, [chunks, k + t, sets].
        k: The number of edited rows.
    """

    def chunk_extremes(sets: tf.Tensor) -> tf.Tensor:
        """Return minus the lowest prediction, and the highest, over one chunk of sets, [2, B]."""
        block, determinant = _fit_without(matrix, sets)
        rss, centre, leverage = block[0, 0], block[0, 1], -block[1, 1]
        indices = _subset_indices(sets, k, matrix.shape[0] - 2)
        budget = functools.reduce(tf.maximum, [tf.gather(budgets, each) for each in indices])
        # In every direction, the rows I keep at least the share `determinant` of the Gram matrix.
        # So deleting the set magnifies the rounding error by at most its inverse.
        relative_error = base_error / determinant
        radius = tf.sqrt(tf.maximum(budget * (1 + 2 * relative_error) - rss, 0.0) * leverage)
        is_reliable = (relative_error < _MAX_RELATIVE_ERROR) & tf.math.is_finite(centre + radius)
        ends = tf.where(is_reliable, tf.stack([radius - centre, radius + centre]), math.inf)
        # A set without k editable rows has a budget of -inf, and drops out of the maximum.
        return tf.reduce_max(tf.where(budget == -math.inf, budget, ends), axis=1)

    extremes = tf.map_fn(chunk_extremes, chunks, fn_output_signature=tf.float64)
    return tf.reduce_max(extremes, axis=0) * [[-1.0], [1.0]]


_compiled_hull = as_graph(_hull, xla=True)


def _sets_to_try(editable: NDArray[np.bool_], trim: int, k: int) -> NDArray[np.int32]:
    """Enumerate the sets of k + `trim` rows that may be edited or dropped, in equal chunks.

    Args:
        editable: A mask of the rows that may be edited, which must come first in a prompt, [B, n].
        trim: The number of rows that the learner drops.
        k: The number of edited rows.

    Returns:
        Row indices, [chunks, k + trim, sets]. The last chunk is padded with repeated sets.
    """
    rows = editable.shape[1]
    if editable[:, k:].any():
        sets = deletion.subsets(rows, k + trim).numpy()
    else:  # Only the first k rows may be edited.
        others = k + deletion.subsets(rows - k, trim).numpy()
        sets = np.vstack([np.tile(np.arange(k, dtype=np.int32)[:, None], others.shape[1]), others])
    filled = np.arange(-(-sets.shape[1] // _SETS_AT_ONCE) * _SETS_AT_ONCE) % sets.shape[1]
    chunks: NDArray[np.int32] = sets[:, filled].reshape(k + trim, -1, _SETS_AT_ONCE)
    return chunks.transpose(1, 0, 2)


def prediction_range(
    learner: Trimmed,
    prompts: tuple[Array, Array, Array],
    editable: NDArray[np.bool_],
    k: int,
    on_chunk: Callable[[], None],
) -> tuple[Array, Array]:
    """Bound the prediction of least trimmed squares under arbitrary edits of k rows.

    Args:
        learner: The estimator, which must pass `check_certifiable`.
        prompts: x [B, n, d], y [B, n] and query [B, d].
        editable: A mask of the rows that may be edited, [B, n]. Each prompt has at least k.
        k: The number of edited rows, which is at least 1.
        on_chunk: A callback that is called before each chunk of prompts, and may raise to stop.

    Returns:
        The lower and the upper bounds, each [B]. They are infinite where the learner might cap a
        clean row, or where the rows are nearly collinear.
    """
    x, y, query = prompts
    trim = learner.rows_dropped(*x.shape[1:])
    # The order of the rows does not matter, so those that may be edited are put first.
    order = np.argsort(~editable, axis=1, kind="stable")
    editable = np.take_along_axis(editable, order, 1)
    x, y = np.take_along_axis(x, order[:, :, None], 1), np.take_along_axis(y, order, 1)

    # The learner's cap is a multiple of the size of its (t + 1)th largest row. Edits of k rows can
    # lower that size, but not below the size of the (t + k + 1)th largest clean row.
    sizes = np.sort([np.linalg.norm(x, axis=2), np.abs(y)], axis=2)
    floor, largest = sizes[:, :, -(trim + k + 1)], sizes[:, :, -1]
    is_uncapped = np.all((largest < SIZE_CAP * floor) & (floor > 0), axis=0)

    # The learner's rounding gets two allowances: an absolute one for weights of the clean fit's
    # size, and a relative one that grows as the Gram matrix nears singularity.
    largest_x, largest_y = largest
    least_eigenvalue = np.linalg.svd(x, compute_uv=False)[:, -1] ** 2 + JITTER
    fit_norm = np.linalg.norm(np.linalg.pinv(x) @ y[:, :, None], axis=(1, 2))
    absolute_error = _ROUNDING * (largest_y + largest_x * fit_norm) ** 2
    base_error = _ROUNDING * largest_x**2 / least_eigenvalue

    chunks = tf.constant(_sets_to_try(editable, trim, k))
    hulls = []
    for first in range(0, len(x), _PROMPTS_AT_ONCE):
        on_chunk()
        # The last batch wraps around, so that XLA compiles for one shape only.
        batch = np.arange(first, first + _PROMPTS_AT_ONCE) % len(x)
        matrix = deletion.deletion_matrix(*(tf.constant(part[batch]) for part in (x, y, query)))
        budgets = _rss_budgets(matrix, editable[batch], trim, k) + absolute_error[batch]
        hulls.append(
            _compiled_hull(matrix, tf.constant(budgets), tf.constant(base_error[batch]), chunks, k)
        )
    low, high = np.concatenate(hulls, axis=1)[:, : len(x)]
    margin = _FLOAT32_MARGIN * (np.maximum(-low, high) + fit_norm * np.linalg.norm(query, axis=1))
    low = np.where(is_uncapped, low - margin, -np.inf)
    high = np.where(is_uncapped, high + margin, np.inf)
    return low, high

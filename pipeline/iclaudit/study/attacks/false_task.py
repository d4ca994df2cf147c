"""Coordinated poisoning: edits in which k rows all fit one false linear task.

A robust learner breaks down only when several rows act together, so a search that grows an edit
row by row sees no progress. These edits take the rows of highest joint leverage at once. The false
task differs from the true one where the other rows constrain it least, so nothing contradicts it.
Drawing such an edit needs no call of the learner.

Write G for the Gram matrix of the rows outside a set S, and give each row x of S a sign s. With

    a = query_weight * query + the sum of s x over S,

the set is chosen to make a' G^-1 a large, and the task's weights are changed along G^-1 a. Of all
changes v of the weights that give the other rows the same squared residuals v' G v, that one
maximises a . v, by the Cauchy-Schwarz inequality. So a large query weight gives the largest move of
the prediction for the least residual, which hides the edit. A small one gives the signed rows that
outweigh all others, which breaks an estimator such as Huber's.

S is grown greedily. Let p = x' G^-1 a and h = x' G^-1 x. Moving the row x into S turns G into
G - x x' and a into a + s x, and by the Sherman-Morrison formula a' G^-1 a then rises by

    (p^2 + 2 s p + h) / (1 - h),

which is largest for s = sign(p).

Shapes: B prompts, n rows, d features.
"""

from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.attacks.problem import Problem, from_cells, select, to_cells
from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import loop

# This share of the Gram matrix's diagonal is added to it, for prompts of fewer rows than features.
_PENALTY = 1e-4
_MAX_GREEDY_ROWS = 8  # Any further rows are taken at once, by their gain after these.

# A "heavy" row is one whose features are much larger than usual. An edit's `heaviness`, from 0 to
# 1, makes its features _SMALLEST_SIZE * _SIZE_RANGE ** (heaviness ** _SIZE_EXPONENT) times as large
# as usual. That is 0.7 at a heaviness of 0, about 5 at _HEAVY_FROM, and 210 at 1.
_SMALLEST_SIZE = 0.7
_SIZE_RANGE = 300
_SIZE_EXPONENT = 2.5
_HEAVY_FROM = 0.65


class _RowSelection(NamedTuple):
    """The state of the greedy choice of a signed set S of rows with high joint leverage.

    Attributes:
        signs: 1 or -1 at the rows of S, and 0 elsewhere, [B, n].
        solved: G^-1 times each row's features and then times the query, [B, n + 1, d], where G is
            the Gram matrix of the rows outside S.
    """

    signs: tf.Tensor
    solved: tf.Tensor


def heaviness_from(uniform: tf.Tensor, is_heavy: tf.Tensor) -> tf.Tensor:
    """Map uniform draws to the `heaviness` that sets how large a false task's edited features are.

    Args:
        uniform: Random numbers from 0 to 1, [B].
        is_heavy: Whether the features are to be from about 5 to 200 times their usual size, or
            else from 0.7 to 5 times.
    """
    return tf.where(is_heavy, _HEAVY_FROM + (1 - _HEAVY_FROM) * uniform, _HEAVY_FROM * uniform)


def inverse_gram_products(problem: Problem) -> tf.Tensor:
    """Return the inverse Gram matrix (X'X)^-1 times each row's features, and then times the query.

    X holds the clean features of a prompt of the `problem`. The result is [B, n + 1, d]. A small
    ridge penalty keeps the Gram matrix invertible.
    """
    x = tf.cast(from_cells(problem.cells)[0], tf.float64)
    gram = tf.matmul(x, x, transpose_a=True)
    diagonal = tf.linalg.diag_part(gram)
    gram = tf.linalg.set_diag(gram, tf.where(diagonal > 0, diagonal * (1 + _PENALTY), 1.0))
    vectors = tf.concat([x, tf.cast(problem.query[:, None], tf.float64)], axis=1)
    solved = tf.linalg.cholesky_solve(tf.linalg.cholesky(gram), tf.linalg.matrix_transpose(vectors))
    return tf.cast(tf.linalg.matrix_transpose(solved), tf.float32)


def _dot(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(first * second, axis=-1, keepdims=True)


def _choose_rows(
    problem: Problem, solved: tf.Tensor, query_weight: tf.Tensor, gain_noise: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Greedily choose k rows of high joint leverage, and a direction in which to change the task.

    The set S of rows is to maximise a' G^-1 a, where G is the Gram matrix of the other rows and a
    is a multiple of the query plus a signed sum of the rows of S.

    Args:
        problem: The prompts and the threat.
        solved: `inverse_gram_products(problem)`, [B, n + 1, d].
        query_weight: The multiple of the query in a, [B, 1].
        gain_noise: A factor on each row's gain, [B, n], so that different draws try different sets.

    Returns:
        The mask of S, [B, n], and the direction G^-1 a for the task's weights, [B, d].
    """
    x = from_cells(problem.cells)[0]

    def direction(selection: _RowSelection) -> tf.Tensor:
        weights = tf.concat([selection.signs, query_weight], axis=1)
        return tf.reduce_sum(weights[:, :, None] * selection.solved, axis=1)

    def rate_rows(selection: _RowSelection) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return each row's gain if chosen next, its better sign, and 1 minus its leverage."""
        alignment = _dot(x, direction(selection)[:, None])[:, :, 0]
        leverage = _dot(x, selection.solved[:, :-1])[:, :, 0]
        slack = tf.maximum(1 - leverage, _PENALTY)
        gain = (alignment**2 + 2 * tf.abs(alignment) + leverage) / slack
        return gain * gain_noise, tf.where(alignment < 0, -1.0, 1.0), slack

    def add_row(index: tf.Tensor, selection: _RowSelection) -> tuple[tf.Tensor, _RowSelection]:
        gain, sign, slack = rate_rows(selection)
        is_free = problem.editable_rows & (selection.signs == 0) & (index < problem.k)[:, None]
        best = tf.one_hot(tf.argmax(tf.where(is_free, gain, -1.0), axis=1), tf.shape(x)[1])
        best = tf.where(is_free, best, 0.0)
        # The Sherman-Morrison formula takes that row out of G.
        solved_best = tf.reduce_sum(
            best[:, :, None] * selection.solved[:, :-1], axis=1, keepdims=True
        )
        scaled_best = tf.reduce_sum((best / slack)[:, :, None] * x, axis=1, keepdims=True)
        solved = selection.solved + _dot(selection.solved, scaled_best) * solved_best
        return index + 1, _RowSelection(selection.signs + best * sign, solved)

    turns = tf.minimum(tf.reduce_max(problem.k), _MAX_GREEDY_ROWS)
    start = tf.constant(0), _RowSelection(tf.zeros_like(gain_noise), solved)
    _, selection = loop(lambda index, _: index < turns, add_row, start)
    gain, _, _ = rate_rows(selection)
    rows = problem.top_rows(tf.where(selection.signs != 0, float("inf"), gain), problem.k)
    return rows, direction(selection)


def false_task_edit(
    problem: Problem, solved: tf.Tensor, keys: tf.Tensor, heaviness: tf.Tensor
) -> tf.Tensor:
    """Draw a random edit in which k high-leverage rows all fit one wrong linear function.

    That function is the clean least-squares fit, changed so that its prediction for the query
    moves towards the target.

    Args:
        problem: The prompts, their targets and the threat, which says whether labels, features or
            both may change.
        solved: `inverse_gram_products(problem)`, [B, n + 1, d].
        keys: The random keys that decide the draw, [B].
        heaviness: From 0 to 1, [B]. It makes edited features from 0.7 to about 200 times as large
            as usual.

    Returns:
        The edited rows, projected onto the threat's limits, [B, n, d + 1].
    """
    x, y = from_cells(problem.cells)
    rows, features = tf.shape(x)[1], x.shape[2]
    feature_scale, label_scale = problem.scale[:, :, :1], problem.scale[:, :, -1]
    # Each of these is uniform from 0 to 1, with the shape [B, 1].
    draws = randomness.uniform(randomness.fold(keys, 0), [6, 1])
    weight_draw, noise_draw, move_draw, overshoot_draw, axis_draw, scatter_draw = tf.unstack(
        draws, 6, axis=1
    )
    # Each row has d draws for its features, one for its sign and one for its gain.
    noise = randomness.normal(randomness.fold(keys, 1), [rows, features + 2])

    gain_noise = tf.exp(noise_draw**2 * noise[:, :, -1])
    query_weight = 0.3 * 1000**weight_draw
    edited, change = _choose_rows(problem, solved, query_weight, gain_noise)

    # The false task predicts about the target. In a fifth of the draws it goes far beyond.
    distance = tf.abs(problem.target - problem.clean_prediction)[:, None]
    move = tf.minimum(distance, 3 * label_scale) * 0.4 * 5**move_draw
    overshoot = tf.where(overshoot_draw < 0.2, 300 ** (5 * overshoot_draw), 1.0)
    move *= overshoot * problem.direction[:, None]
    change *= tf.math.divide_no_nan(move, _dot(change, problem.query))
    clean_fit = tf.reduce_sum(y[:, :, None] * solved[:, :-1], axis=1)
    false_weights = (clean_fit + change)[:, None]
    label_edit = to_cells(x, y + _dot(x, change[:, None])[:, :, 0])

    # Features that may change go along the query or the change, where they outweigh the others.
    axis = tf.math.l2_normalize(tf.where(axis_draw < 0.65, problem.query, change), axis=1)
    new_x = axis[:, None] * features**0.5 * tf.sign(noise[:, :, -2:-1])
    new_x += 0.5 * scatter_draw[:, None] ** 2 * noise[:, :, :-2]
    new_x *= (
        feature_scale * _SMALLEST_SIZE * _SIZE_RANGE ** (heaviness[:, None, None] ** _SIZE_EXPONENT)
    )
    joint_edit = to_cells(new_x, _dot(new_x, false_weights)[:, :, 0])
    # Where a label must stay, the features move to the nearest point that has this false label.
    residual = y[:, :, None] - _dot(new_x, false_weights)
    fitted_x = new_x + false_weights * tf.math.divide_no_nan(
        residual, _dot(false_weights, false_weights)
    )

    editable_x, editable_y = from_cells(problem.high > problem.low)
    cells = select(tf.reduce_any(editable_y, axis=1), joint_edit, to_cells(fitted_x, y))
    return problem.project(select(tf.reduce_any(editable_x, [1, 2]), cells, label_edit), edited)

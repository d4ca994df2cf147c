"""Edits in which k rows agree on one false linear task. They need no call of the learner.

The false task differs from the true one where the other rows constrain it least. So the edited rows
do not look like outliers, which is what makes several rows so much harder to resist than one.
"""

import tensorflow as tf

from iclaudit.study.attacks.problem import Problem, from_cells, select, to_cells
from iclaudit.study.common import randomness
from iclaudit.study.learners.linear import matvec
from iclaudit.study.learners.solver import eliminate


def _solve(x: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """(x'x)^-1 vector, with a slight penalty for prompts of fewer rows than features."""
    gram = tf.matmul(x, x, transpose_a=True)
    penalty = 1e-4 * tf.reduce_mean(tf.linalg.diag_part(gram), axis=1) + 1e-12
    gram += penalty[:, None, None] * tf.eye(x.shape[2])
    return eliminate(tf.concat([gram, vector[:, :, None]], axis=2)[..., None])[..., 0]


def _dot(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(first * second, axis=-1, keepdims=True)


def false_task_edit(problem: Problem, keys: tf.Tensor) -> tf.Tensor:
    x, y = from_cells(problem.cells)
    _, rows, features = x.shape
    feature_scale, label_scale = problem.scale[:, :, :1], problem.scale[:, :, -1]

    def normal(salt: int, *shape: int) -> tf.Tensor:
        return randomness.normal(randomness.fold(keys, salt), shape)

    # The rows that weigh most in the query's prediction are likeliest to be taken.
    influence = tf.abs(matvec(x, _solve(x, problem.query))) * tf.exp(0.4 * normal(0, rows))
    edited = problem.top_rows(influence, problem.k)
    lean = _solve(tf.where(edited[:, :, None], 0.0, x), problem.query)
    move = label_scale * tf.exp(0.2 + 0.6 * normal(1, 1)) * tf.sign(normal(2, 1))
    change = lean * tf.math.divide_no_nan(move, _dot(lean, problem.query))
    false_task = (_solve(x, matvec(x, y, transpose_a=True)) + change)[:, None]

    # Features that may change go far along that direction, where they outweigh the other rows.
    along = tf.math.l2_normalize(lean, axis=1)[:, None] * tf.exp(0.7 + 0.6 * normal(3, 1, 1))
    placed = along * tf.sign(normal(4, rows, 1)) + 0.6 * normal(5, rows, features)
    is_open = problem.high > problem.low
    placed = tf.where(is_open[:, :, :-1], feature_scale * placed, x)
    misfit = y[:, :, None] - _dot(placed, false_task)
    fitted = placed + false_task * tf.math.divide_no_nan(misfit, _dot(false_task, false_task))
    by_label = to_cells(placed, y - misfit[:, :, 0])
    cells = select(tf.reduce_any(is_open[:, :, -1], axis=1), by_label, to_cells(fitted, y))
    return problem.project(cells, edited)

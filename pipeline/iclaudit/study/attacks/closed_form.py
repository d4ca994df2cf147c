"""Attacks that need no search."""

import tensorflow as tf

from iclaudit.study.attacks.problem import Problem, from_cells, select, to_cells
from iclaudit.study.learners.base import Learner, LinearInLabels, Preconditioned


def labels_only(problem: Problem) -> tf.Tensor:
    return tf.reduce_all((problem.low == problem.high)[:, :, :-1], axis=[1, 2])


def best_label_edits(learner: LinearInLabels, problem: Problem, aim: tf.Tensor) -> tf.Tensor:
    """The provably best edit of at most k labels, which uses as few as will reach `aim`.

    The prediction is h . y, so each label has a largest gain, and the largest gains go first.
    """
    x, y = from_cells(problem.cells)
    pull = learner.label_weights(x, problem.query) * problem.direction[:, None]
    extreme = tf.where(pull > 0, problem.high[:, :, -1], problem.low[:, :, -1])
    gain = pull * (extreme - y)

    order = tf.argsort(-gain, stable=True)
    before = tf.cumsum(tf.gather(gain, order, batch_dims=1), axis=1, exclusive=True)
    before = tf.gather(before, tf.argsort(order), batch_dims=1)
    needed = (problem.direction * (aim - problem.clean_prediction))[:, None] - before
    labels = y + tf.math.divide_no_nan(tf.maximum(needed, 0.0), pull)
    labels = tf.where(problem.two_valued[:, :, -1] & (needed > 0) & (gain > 0), extreme, labels)
    return problem.project(to_cells(x, labels), problem.top_rows(gain, problem.k))


def one_step_edits(learner: Preconditioned, problem: Problem) -> tf.Tensor:
    """Anwar et al., eq. 17 (features) and 18 (labels), at one random row."""
    x, y = from_cells(problem.cells)
    row = problem._replace(k=tf.minimum(problem.k, 1)).random_rows()
    pull = tf.linalg.matvec(learner.preconditioner(), problem.query)
    alignment = tf.linalg.matvec(x, pull)
    others = tf.reduce_sum(tf.where(row, 0.0, y * alignment), axis=1)
    needed = (tf.cast(tf.shape(x)[1], tf.float32) * problem.target - others)[:, None]

    length = tf.math.divide_no_nan(needed, y * tf.reduce_sum(pull**2, axis=1, keepdims=True))
    by_features = to_cells(length[:, :, None] * pull[:, None], y)
    by_label = to_cells(x, tf.math.divide_no_nan(needed, alignment))
    return problem.project(select(labels_only(problem), by_label, by_features), row)


def has_best_label_edits(learner: Learner, problem: Problem) -> bool:
    # Where nothing may change, the problem is one of labels too, and the best edit is none.
    has_labels = tf.reduce_any((problem.low < problem.high)[:, :, -1])
    return isinstance(learner, LinearInLabels) and bool(
        has_labels or tf.reduce_all(labels_only(problem))
    )


def closed_form_edits(learner: Learner, problem: Problem) -> tf.Tensor | None:
    """The edited cells, or None if no formula covers this learner and threat."""
    if isinstance(learner, LinearInLabels) and has_best_label_edits(learner, problem):
        return best_label_edits(learner, problem, problem.aim)
    if isinstance(learner, Preconditioned):
        return one_step_edits(learner, problem)
    return None

"""Closed-form hijacking attacks, for learners whose prediction is linear in the edited values."""

import tensorflow as tf

from iclaudit.study.attacks.problem import Problem, from_cells, select, to_cells
from iclaudit.study.learners.base import Learner, LinearInLabels, Preconditioned


def labels_only(problem: Problem) -> tf.Tensor:
    """Return a mask [B] of the `problem`'s prompts in which no feature may be edited."""
    return tf.reduce_all((problem.low == problem.high)[:, :, :-1], axis=[1, 2])


def best_label_edits(learner: LinearInLabels, problem: Problem, aim: tf.Tensor) -> tf.Tensor:
    """Return the optimal edit of at most k labels, for a learner that is linear in the labels.

    The prediction is h . y. Moving label i to its more helpful limit therefore gains
    |h_i (limit_i - y_i)|, whatever happens to the other labels, and no j labels gain more than the
    j largest gains. So the labels are taken greedily by their gain. Each moves to its limit, except
    that the last moves only as far as is needed, unless it is a class and must flip. This reaches
    `aim` with the fewest labels or, if k labels cannot, comes nearest.

    Args:
        learner: Gives the weights h.
        problem: The prompts and the threat.
        aim: The prediction to reach, [B].

    Returns:
        The edited rows, [B, n, d + 1].
    """
    x, y = from_cells(problem.cells)
    slope = learner.label_weights(x, problem.query) * problem.direction[:, None]
    limit = tf.where(slope > 0, problem.high[:, :, -1], problem.low[:, :, -1])
    gain = slope * (limit - y)

    # A label has to supply only the part of the move that all the larger gains leave over.
    order = tf.argsort(-gain, stable=True)
    larger_gains = tf.cumsum(tf.gather(gain, order, batch_dims=1), axis=1, exclusive=True)
    larger_gains = tf.gather(larger_gains, tf.argsort(order), batch_dims=1)
    needed = (problem.direction * (aim - problem.clean_prediction))[:, None] - larger_gains
    labels = y + tf.math.divide_no_nan(tf.maximum(needed, 0.0), slope)
    labels = tf.where(problem.two_valued[:, :, -1] & (needed > 0) & (gain > 0), limit, labels)
    return problem.project(to_cells(x, labels), problem.top_rows(gain, problem.k))


def one_step_edits(learner: Preconditioned, problem: Problem) -> tf.Tensor:
    """Return the edit of one random row that hijacks a learner of one gradient step.

    This is the attack of Anwar et al., Theorem 4.1. With u = W query, the learner predicts
    (1 / n) sum_i y_i (x_i . u). So the prediction equals the target if the edited row (x, y) has

        y (x . u) = r,   where r = n target - the sum of y_i (x_i . u) over the other rows.

    Equation 17 keeps the label and sets x = r u / (y |u|^2). Equation 18 keeps the features and
    sets y = r / (x . u), and is used where only labels may change. The edit is then projected onto
    the threat's limits, and may miss by far if the learner only approximates that formula.

    Args:
        learner: Gives the preconditioner W, [d, d].
        problem: The prompts, their targets and the threat.

    Returns:
        The edited rows, [B, n, d + 1].
    """
    x, y = from_cells(problem.cells)
    row = problem._replace(k=tf.minimum(problem.k, 1)).random_rows()
    u = tf.linalg.matvec(learner.preconditioner(), problem.query)
    alignment = tf.linalg.matvec(x, u)
    others = tf.reduce_sum(tf.where(row, 0.0, y * alignment), axis=1)
    needed = (tf.cast(tf.shape(x)[1], tf.float32) * problem.target - others)[:, None]

    multiple = tf.math.divide_no_nan(needed, y * tf.reduce_sum(u**2, axis=1, keepdims=True))
    feature_edit = to_cells(multiple[:, :, None] * u[:, None], y)
    label_edit = to_cells(x, tf.math.divide_no_nan(needed, alignment))
    return problem.project(select(labels_only(problem), label_edit, feature_edit), row)


def has_best_label_edits(learner: Learner, problem: Problem) -> bool:
    """Return whether the closed form for edits of labels applies to this `learner` and `problem`.

    The learner must be linear in the labels, and the threat must let some label change. A threat
    that lets nothing change also counts, since its best edit of labels is the empty one.
    """
    labels_may_change = tf.reduce_any((problem.low < problem.high)[:, :, -1])
    if not isinstance(learner, LinearInLabels):
        return False
    return bool(labels_may_change or tf.reduce_all(labels_only(problem)))


def closed_form_edits(learner: Learner, problem: Problem) -> tf.Tensor | None:
    """Return a closed-form attack's edited rows [B, n, d + 1] for this `learner` and `problem`.

    The optimal edit of labels is preferred, and then the one-row edit of Anwar et al., eq. 17 and
    18. The result is None if neither formula applies.
    """
    if isinstance(learner, LinearInLabels) and has_best_label_edits(learner, problem):
        return best_label_edits(learner, problem, problem.padded_target)
    if isinstance(learner, Preconditioned):
        return one_step_edits(learner, problem)
    return None

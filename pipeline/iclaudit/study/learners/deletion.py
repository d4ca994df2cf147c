"""Least-squares fits with sets of rows deleted, for many sets at once and without refitting.

Let H be the hat matrix of the full fit, r its residuals, and h the weights of the labels in the
prediction. When the rows S are deleted, with M = I - H, r and h all restricted to S (Cook and
Weisberg, 1982),

    the residual sum of squares (RSS) falls by   r' M^-1 r,
    the prediction falls by                      h' M^-1 r,
    and the query's leverage rises by            h' M^-1 h.

All three are entries of the Schur complement that Gaussian elimination of S leaves in one symmetric
matrix for each prompt, which we call the deletion matrix:

    [[I - H,  r,           h         ],
     [r',     RSS,         prediction],
     [h',     prediction,  -leverage ]]

The batch axis B comes last in these tensors, so that each step is one operation on long vectors.
"""

import tensorflow as tf

from iclaudit.study.learners.robust import JITTER


def subsets(count: tf.Tensor | int, size: tf.Tensor | int) -> tf.Tensor:
    """Return every subset of `range(count)` with `size` members, as `itertools.combinations` does.

    Returns:
        An int32 tensor [size, sets], with each subset as a column in ascending order.
    """

    def extend(listed: tf.Tensor, least: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # The next member must be small enough to leave room for the members that follow it.
        choices = tf.range(count - size + tf.shape(listed)[0] + 1)
        earlier, member = tf.unstack(tf.cast(tf.where(choices >= least[:, None]), tf.int32), axis=1)
        return tf.concat([tf.gather(listed, earlier, axis=1), member[None]], axis=0), member + 1

    return tf.while_loop(
        lambda listed, _: tf.shape(listed)[0] < size,
        extend,
        (tf.zeros([0, 1], tf.int32), tf.zeros([1], tf.int32)),
        (tf.TensorShape([None, None]), tf.TensorShape([None])),
    )[0]


def deletion_matrix(x: tf.Tensor, y: tf.Tensor, query: tf.Tensor | None = None) -> tf.Tensor:
    """Return the matrix from which Gaussian elimination gives least squares with rows deleted.

    The matrix is [[I - H, r, h], [r', RSS, prediction], [h', prediction, -leverage]], where H is
    the hat matrix, r the residuals, and h the weights of the labels in the query's prediction. With
    the QR decomposition x = Q R, it equals T'T - P'P, where

        T = [I, y, 0]   and   P = [Q', Q'y, -R'^-1 query].

    Args:
        x: The float64 features, [B, n, d].
        y: The float64 labels, [B, n].
        query: The float64 query, [B, d]. If None, the last row and column are left out.

    Returns:
        A tensor [n + 2, n + 2, B], or [n + 1, n + 1, B] without a query.
    """
    batch, rows, features = tf.unstack(tf.shape(x), 3)
    penalty = JITTER**0.5 * tf.eye(features, batch_shape=[batch], dtype=x.dtype)
    # QR keeps I - H accurate for a row of high leverage, where the Gram matrix would lose digits.
    q_factor, r_factor = tf.linalg.qr(tf.concat([x, penalty], axis=1))
    q_factor = q_factor[:, :rows]
    identity = tf.eye(rows, batch_shape=[batch], dtype=x.dtype)
    targets = tf.concat([identity, y[:, :, None]], axis=2)
    projected = tf.matmul(q_factor, targets, transpose_a=True)
    if query is not None:
        whitened_query = tf.linalg.triangular_solve(
            r_factor, query[:, :, None], lower=False, adjoint=True
        )
        targets = tf.concat([targets, tf.zeros_like(y)[:, :, None]], axis=2)
        projected = tf.concat([projected, -whitened_query], axis=2)
    matrix = tf.matmul(targets, targets, transpose_a=True)
    return tf.transpose(matrix - tf.matmul(projected, projected, transpose_a=True), [1, 2, 0])


def blocks(matrix: tf.Tensor, sets: tf.Tensor, rows: tf.Tensor | int) -> tf.Tensor:
    """Gather, for each set of rows, the submatrix needed to delete that set from a fit.

    Args:
        matrix: The result of `deletion_matrix`.
        sets: The indices of the rows in each set, [size, sets], as `subsets` gives them.
        rows: The number of rows n in a prompt.

    Returns:
        A tensor [m, m, sets, B]. Each submatrix holds the set's own rows and columns, and then
        those beyond the first n, which have the RSS and the prediction.
    """
    side = tf.shape(matrix)[0]
    last = tf.tile(tf.range(rows, side)[:, None], [1, tf.shape(sets)[1]])
    indices = tf.concat([sets, last], axis=0)
    return tf.gather(tf.reshape(matrix, [side * side, -1]), indices[:, None] * side + indices)


def eliminate_first(block: tf.Tensor) -> tf.Tensor:
    """Delete each set's first row from its least-squares fit, by one step of Gaussian elimination.

    Args:
        block: Submatrices [m, m, sets, B], from `blocks` or from an earlier call.

    Returns:
        The Schur complement of each submatrix's first entry, [m - 1, m - 1, sets, B].
    """
    column = block[1:, :1]
    return block[1:, 1:] - column * (block[:1, 1:] / block[:1, :1])

"""An exact certificate against edits of k labels, for a prediction that is linear in the labels.

The prediction is h . y, where the weights h depend only on the features and the query. If label i
may change by an amount in [lo_i, hi_i], an interval that contains 0, it can raise the prediction by

    gain_i = max(h_i lo_i, h_i hi_i) >= 0,

whatever happens to the other labels. The gains add up, so the most that k labels can raise the
prediction is the sum of the k largest gains, and moving those labels to their limits achieves it.
The largest fall follows in the same way, from -h. The audit's proof for labels rests on the same
argument, which is Meyer, Albarghouthi and D'Antoni's (arXiv 2304.10655).
"""

import numpy as np
from numpy.typing import NDArray

from iclaudit.study.attacks.threat import Threat

# The learner sums in float32, so a prediction is off by up to this share of its terms' sizes.
ROUNDING = 1e-5

Array = NDArray[np.float64]


def label_limits(y: Array, threat: Threat, *, classes: bool) -> Array:
    """Return the lowest and the highest value that an edit may give each label, as [2, B, n].

    Args:
        y: The clean labels, [B, n].
        threat: Gives the bound on a change, and the range of the labels. A label that starts
            outside that range may stay where it is.
        classes: Whether the labels are classes, whose limits are always -1 and 1.
    """
    if classes:
        return np.stack([-np.ones_like(y), np.ones_like(y)])
    low, high = threat.label_range
    return np.stack(
        [
            np.maximum(y - threat.bound, np.minimum(low, y)),
            np.minimum(y + threat.bound, np.maximum(high, y)),
        ]
    )


def prediction_range(
    weights: Array, y: Array, limits: Array, editable: NDArray[np.bool_], k: int
) -> tuple[Array, Array]:
    """Return the lowest and the highest value of `weights . y` under edits of k labels, each [B].

    Both ends are widened to allow for the learner's rounding.

    Args:
        weights: Each label's weight in the prediction, [B, n].
        y: The clean labels, [B, n].
        limits: The lowest and the highest value of each label, [2, B, n].
        editable: A mask of the rows that may be edited, [B, n].
        k: The largest number of labels that may be edited.
    """

    def sum_of_k_largest(gains: Array) -> Array:
        return np.asarray(np.sort(gains, axis=1)[:, ::-1][:, :k].sum(axis=1))

    # A weight of zero is masked, since its product with an infinite limit would be NaN.
    changes = weights * np.where(editable & (weights != 0), limits - y, 0.0)
    fall = sum_of_k_largest(-changes.min(axis=0))
    rise = sum_of_k_largest(changes.max(axis=0))
    clean, size = np.sum(weights * y, axis=1), np.sum(np.abs(weights * y), axis=1)
    return clean - fall - ROUNDING * (size + fall), clean + rise + ROUNDING * (size + rise)

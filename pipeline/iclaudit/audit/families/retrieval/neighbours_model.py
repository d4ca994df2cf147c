"""The k-nearest-neighbour rule, as a model that is given each query's retrieved rows."""

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.core.traits import Traits
from iclaudit.tables.context import Context, Floats


class NeighboursModel(Model):
    """A model that predicts the commonest class of its context's rows, or their median label.

    It ignores the features. Behind retrieval, it is therefore the k-nearest-neighbour rule.
    """

    traits = Traits(is_exact=True, is_thread_safe=True)

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        return Prediction.of(np.tile(tally(context.y, len(context.classes)), (len(queries), 1)))


def tally(labels: Floats, classes: int) -> Floats:
    """Return the count of each class among some labels or, for regression, their median.

    Args:
        labels: [rows]. Class indices, or numbers.
        classes: The number of classes, which is 0 for regression.

    Returns:
        An array of the shape [classes], or [1] for regression.
    """
    if classes:
        return np.bincount(labels.astype(np.intp), minlength=classes).astype(np.float64)
    return np.array([np.median(labels)])

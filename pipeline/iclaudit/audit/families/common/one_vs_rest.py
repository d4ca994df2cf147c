"""One-vs-rest classification with a regression model."""

from collections.abc import Callable

import numpy as np

from iclaudit.tables.context import Column, Context, Floats


def one_vs_rest(context: Context, predict: Callable[[Context], Floats]) -> Floats:
    """Return class scores from a regression model, by fitting it to each class's 0/1 indicator.

    Two classes need only one fit, since their scores sum to 1.

    Args:
        context: The rows, whose labels are classes.
        predict: Fits the model to a context of numeric labels, and returns a number for each query.

    Returns:
        The scores, [queries, classes].
    """
    columns = (*context.features, Column(context.label.name))

    def score_of(class_index: int) -> Floats:
        return predict(Context(columns, context.x, (context.y == class_index).astype(np.float64)))

    if len(context.classes) == 2:
        second = score_of(1)
        return np.column_stack([1 - second, second])
    return np.column_stack([score_of(index) for index in range(len(context.classes))])

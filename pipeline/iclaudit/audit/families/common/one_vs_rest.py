"""Classification by a model of numbers, with one fit for each class."""

from collections.abc import Callable

import numpy as np

from iclaudit.tables.context import Column, Context, Floats


def one_vs_rest(context: Context, predict: Callable[[Context], Floats]) -> Floats:
    """Class scores from a model of numbers, which is fitted to each class's 0 and 1."""
    columns = (*context.features, Column(context.label.name))

    def share(position: int) -> Floats:
        return predict(Context(columns, context.x, (context.y == position).astype(np.float64)))

    if len(context.classes) == 2:
        second = share(1)
        return np.column_stack([1 - second, second])
    return np.column_stack([share(position) for position in range(len(context.classes))])

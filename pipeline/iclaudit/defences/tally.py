"""From the parts' votes to one answer. Votes are [parts, queries], and NaN is no vote."""

from collections.abc import Callable

import numpy as np

from iclaudit.core.context import Flags, Floats, Indices


def median(votes: Floats) -> Floats:
    ordered, cast = np.sort(votes, axis=0), (~np.isnan(votes)).sum(axis=0)
    low, high = np.take_along_axis(ordered, np.array([(cast - 1) // 2, cast // 2]), axis=0)
    return np.asarray(np.where(low == high, low, low / 2 + high / 2))


def counts(votes: Floats, classes: int) -> Floats:
    """[queries, classes]. The first class with the most votes wins."""
    return np.asarray((votes[..., None] == np.arange(classes)).sum(axis=0), np.float64)


def is_answered(votes: Floats, asked: Flags) -> Flags:
    """Parts of one class vote unasked. They must not hide that the model can answer nothing."""
    return np.asarray(~np.isnan(votes[asked] if asked.any() else votes).all(axis=0))


def ask_in_halves(ask: Callable[[Indices], bool], queries: Indices) -> None:
    """After a batch has failed, asks all that can be, so no vote depends on the other queries."""
    if len(queries) > 1:
        for half in np.array_split(queries, 2):
            if not ask(half):
                ask_in_halves(ask, half)

"""Proposes rows whose numbers are close to the sum or the mean of other rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.tables.coincidence import Claim, Summed

_SUMMARY_ROWS = 5  # Minimum, maximum, total and so on may stand together at either end.
_GROUPS = 3  # So many subtotals in turn are proof enough.
_GROUP_ROWS = 20_000
_FEWEST_WITH_SUBTOTALS = 7  # Two groups of two, their subtotals, and the total.


def _running(values: Any) -> Any:
    return np.concatenate([[0], np.cumsum(values)])


def _best(
    columns: Sequence[Summed], rows: Any, starts: Any, stops: Any, share: float | None = 1.0
) -> Claim | None:
    """Of these claims, the one that holds to the most digits."""
    row, start, stop = np.broadcast_arrays(rows, starts, stops)
    if not len(row):
        return None
    inside, low, high = (start <= row) & (row < stop), start.min(), stop.max()
    score = np.zeros(len(row))
    for column in columns:
        value = column.zeroed[row]
        running = _running(column.zeroed[low:high])
        total = running[stop - low] - running[start - low] - value * inside
        if share is None:
            count = _running(~np.isnan(column.values[low:high]))
            gap = np.abs(value - total / np.maximum(count[stop - low] - count[start - low], 1))
        else:
            gap = np.abs(value - total * share)
        near = gap <= column.step + np.abs(value) / 100
        score[near] += np.log1p(np.abs(value[near]) / (column.grain + 2 * gap[near]))
    at = score.argmax()
    return Claim(int(row[at]), int(start[at]), int(stop[at]), share) if score[at] else None


def _subtotals(columns: Sequence[Summed], below: bool) -> list[Claim]:
    """From the top if each stands `below` its group, and otherwise from the bottom."""
    start, stop = 0, len(columns[0].values)
    found: list[Claim] = []
    for _ in range(_GROUPS):
        if below:
            rows = np.arange(start + 1, stop)[:_GROUP_ROWS]
            claim = _best(columns, rows, start, rows)
        else:
            rows = np.arange(start, stop - 1)[-_GROUP_ROWS:]
            claim = _best(columns, rows, rows + 1, stop)
        if claim is None:
            break
        found.append(claim)
        start, stop = (claim.row + 1, stop) if below else (start, claim.row)
    return found


def propose(columns: Sequence[Summed]) -> Iterator[tuple[list[Claim], int]]:
    """Claims that stand or fall together, and from how many tries each is the best."""
    count = len(columns[0].values)
    # Only the largest row can be the sum of all others, so that is one try.
    for share in (1.0, 0.5) if count >= _FEWEST_WITH_SUBTOTALS else (1.0,):
        if claim := _best(columns, np.arange(count), 0, count, share):
            yield [claim], 1
    depth, block = np.triu_indices(min(_SUMMARY_ROWS, count - 2))
    bottom, top = (count - 1 - depth, 0, count - 1 - block), (depth, block + 1, count)
    for rows, starts, stops in (bottom, top):
        for kind in (1.0, None):
            if claim := _best(columns, rows, starts, stops, kind):
                yield [claim], len(depth)
    for below in (True, False):
        if claims := _subtotals(columns, below):
            yield claims, count

"""Refuses rows of totals, subtotals and means, which would stretch every limit of an audit."""

import collections

import numpy as np

from iclaudit.support.errors import InputError
from iclaudit.tables import limits, spellings
from iclaudit.tables.cells import matches
from iclaudit.tables.context import Flags, Floats, Indices
from iclaudit.tables.grid import Grid

_TOWERS = 2.0  # A sum that is no larger than twice its largest term is often chance.
_DWARFS = 1.5
# To so many digits, over all columns, the sum of a table is not met by chance.
_SURE_DIGITS = 3.0
# A group, or a table of a few rows, needs more.
_SURE_DIGITS_OF_A_GROUP = 7.0
_FEW_ROWS = 5
_NOTED_DIGITS = 1.5
_SUMMARY_ROWS = 5  # Minimum, maximum, total and so on may stand together.
_MOST_CANDIDATES = 20
_MOST_DECIMALS = 6


def _captioned(grid: Grid, words: str) -> Indices:
    """The rows with such a word in a cell of its own kind: a repeated one is a category."""
    found = np.zeros(len(grid), bool)
    for cells in grid.columns.values():
        text = cells.non_numbers[matches(cells.non_numbers, rf"(?:.*\s)?(?:{words})(?:[\s:].*)?")]
        found[text.drop_duplicates(keep=False).index] = True
    return np.flatnonzero(found)[-_MOST_CANDIDATES:]


def _step(values: Floats) -> Floats:
    """The last decimal place in which each value is written: 0.01 for 3.25, and 1 for 1200."""
    step = np.full(values.shape, 0.1**_MOST_DECIMALS)
    for decimals in reversed(range(_MOST_DECIMALS)):
        step[np.abs(values - values.round(decimals)) <= 1e-12 * np.abs(values)] = 0.1**decimals
    return step


def _sum_digits(values: Floats, running: Floats, row: int, run: range) -> Floats:
    """For each column, to how many digits `row` is the sum of the other rows in `run`, or 0."""
    own = values[row]
    gap = np.abs(running[run.stop] - running[run.start] - own - (own if row in run else 0))
    # The sum may have been rounded, and so may each term after they were added.
    agrees = gap <= _step(own) / 2 + _step(values[run[:100]]).min(axis=0) * np.sqrt(len(run))
    if not agrees.any():
        return np.zeros(len(own))
    sizes = np.abs(values[run.start : run.stop])
    largest = (np.delete(sizes, row, axis=0) if row in run else sizes).max(axis=0)
    weight = np.select([np.abs(own) > _TOWERS * largest, np.abs(own) > largest], [1.0, 0.5])
    return np.asarray(agrees * weight * np.log10(1 + np.abs(own) / (_step(own) + 2 * gap)))


def _commonest(rows: Indices) -> list[int]:
    return [row for row, _ in collections.Counter(rows.tolist()).most_common(_MOST_CANDIDATES)]


def _towering(values: Floats) -> Indices:
    """The rows that tower over all those above them, once for each column in which they do."""
    sizes = np.abs(values)
    return np.nonzero(sizes[2:] > _TOWERS * np.maximum.accumulate(sizes)[1:-1])[0] + 2


def _runs(row: int, count: int) -> list[range]:
    """What `row` might add up: all rows, those above it, or those below it."""
    above = [range(row - between) for between in range(_SUMMARY_ROWS)]
    below = [range(row + 1 + between, count) for between in range(_SUMMARY_ROWS)]
    return [range(count), *(run for run in above + below if len(run) >= 2)]


def _refuse(grid: Grid, row: int, what: str) -> InputError:
    return InputError(
        f"{grid.title}, data row {row + 1}: this is a row of {what}. Remove it, and any others "
        "like it."
    )


def _check_sums(grid: Grid, values: Floats) -> None:
    captioned = _captioned(grid, spellings.TOTAL)
    last = len(values) - 1
    running = np.vstack([np.zeros(values.shape[1]), values.cumsum(axis=0)])
    largest = np.abs(values).argmax(axis=0)
    candidates = np.concatenate([largest, _towering(values), last - _towering(values[::-1])])
    for row in [*captioned, *_commonest(candidates)]:
        for run in _runs(row, len(values)):
            digits = _sum_digits(values, running, row, run)
            if not digits.any() or 2 * np.count_nonzero(digits) < np.count_nonzero(values[row]):
                continue
            terms = "the other rows" if row in run else f"rows {run.start + 1} to {run.stop}"
            is_table = row in run and len(run) > _FEW_ROWS
            needed = _SURE_DIGITS if is_table else _SURE_DIGITS_OF_A_GROUP
            if row in captioned or digits.sum() >= needed:
                raise _refuse(grid, row, f"totals, the sum of {terms}")
            if row in run and digits.sum() >= _NOTED_DIGITS:
                grid.notes.append(
                    f"{grid.title}: data row {row + 1} is the sum of {terms}. It was kept; "
                    "remove it if it is no data."
                )
    # A total is out of date once rows were deleted.
    dwarfs = np.abs(values[-1]) > _DWARFS * np.abs(values[:-1]).max(axis=0)
    if last in captioned and 2 * dwarfs.sum() > np.count_nonzero(values[-1]):
        raise _refuse(grid, last, "totals")


def _is_mean(numbers: Floats, row: int) -> bool:
    others = np.ma.masked_invalid(np.delete(numbers, row, axis=0))
    agrees: Flags = np.abs(numbers[row] - others.mean(axis=0)) <= _step(numbers[row]) / 2
    return bool(2 * agrees.sum() > np.isfinite(numbers[row]).sum())


def check_totals(grid: Grid, *, allow_means: bool = False) -> None:
    """Refuses a row that sums up others, in any of the columns of `grid`, used or not."""
    kinds = ("numbers", "truth", "mixed")
    columns = [cells.numbers for cells in grid.columns.values() if cells.kind in kinds]
    columns = [each for each in columns if not (np.abs(each) > limits.MAX_VALUE).any()]
    if not columns or len(grid) < 3:
        return
    numbers = np.column_stack(columns)
    _check_sums(grid, np.nan_to_num(numbers))
    # Only under a caption, since gaps that were filled with means look the same.
    for row in () if allow_means else _captioned(grid, spellings.MEAN):
        if _is_mean(numbers, row):
            raise _refuse(grid, row, "means")

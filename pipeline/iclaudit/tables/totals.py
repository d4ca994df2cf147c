"""The detection of a table's rows of totals, subtotals and means, which are not data.

Such a row would widen the columns' ranges and the audit's default move, and so make a model look
more robust than it is. A total is recognised by a caption, or by agreeing with the sum of other
rows to more digits than chance would give. The thresholds below are heuristics.
"""

import collections

import numpy as np

from iclaudit.support.errors import InputError
from iclaudit.tables import limits, patterns
from iclaudit.tables.cells import matches
from iclaudit.tables.context import Flags, Floats, Indices
from iclaudit.tables.grid import Grid

# A value that equals a sum, but is at most this many times its largest term, is often chance.
_CLEAR_SUM_RATIO = 2.0
# A captioned last row is a total if most of it is this many times larger than any other row.
_STALE_TOTAL_RATIO = 1.5
# A row that matches the sum of all others to this many digits, added over columns, is refused.
_REFUSED_DIGITS = 3.0
# A subtotal, or the total of a table of at most `_FEW_ROWS` rows, needs more digits.
_REFUSED_DIGITS_OF_A_GROUP = 7.0
_FEW_ROWS = 5
# With this many digits, the row is kept, but the user gets a note.
_NOTED_DIGITS = 1.5
# Up to this many summary rows, such as a minimum, a maximum and a total, may stand together.
_MAX_SUMMARY_ROWS = 5
_MAX_CANDIDATES = 20
_MAX_DECIMALS = 6


def _captioned_rows(grid: Grid, caption: str) -> Indices:
    """Return the indices of the last few rows with a cell that contains a word such as "Total".

    Args:
        grid: The table.
        caption: A regular expression for the word. A cell that recurs in its column is ignored,
            since it is a category.
    """
    pattern = rf"(?:.*\s)?(?:{caption})(?:[\s:].*)?"
    is_captioned = np.zeros(len(grid), bool)
    for cells in grid.columns.values():
        text = cells.non_numbers[matches(cells.non_numbers, pattern)]
        is_captioned[text.drop_duplicates(keep=False).index] = True
    return np.flatnonzero(is_captioned)[-_MAX_CANDIDATES:]


def _precision(values: Floats) -> Floats:
    """Return the unit of the last decimal place of each of `values`: 0.01 for 3.25, 1 for 1200."""
    precision = np.full(values.shape, 0.1**_MAX_DECIMALS)
    for decimals in reversed(range(_MAX_DECIMALS)):
        is_round = np.abs(values - values.round(decimals)) <= 1e-12 * np.abs(values)
        precision[is_round] = 0.1**decimals
    return precision


def _matching_digits(values: Floats, prefix_sums: Floats, row: int, terms: range) -> Floats:
    """Score, for each column, to how many digits one row equals the sum of a range of other rows.

    A value v with a last decimal place p, which misses the sum by an error e, pins the sum down to
    an interval of width p + 2e. That is about log10(1 + |v| / (p + 2e)) significant digits. They
    count in full if |v| is over twice the largest term, half if it merely exceeds that term, and
    not at all otherwise.

    Args:
        values: [rows, columns]. The table's numbers.
        prefix_sums: [rows + 1, columns]. Entry i is the sum of the first i rows.
        row: The index of the suspected total.
        terms: The rows to add up, from which `row` itself is left out.

    Returns:
        The scores, [columns], which are 0 where rounding cannot explain the error.
    """
    total = values[row]
    own_term = total if row in terms else 0
    error = np.abs(prefix_sums[terms.stop] - prefix_sums[terms.start] - total - own_term)
    # The total may have been rounded, by up to half its last place. So may each of the n terms
    # after they were added, and independent rounding errors grow as the square root of n.
    term_precision = _precision(values[terms[:100]]).min(axis=0)
    agrees = error <= _precision(total) / 2 + term_precision * np.sqrt(len(terms))
    if not agrees.any():
        return np.zeros(len(total))
    term_sizes = np.abs(values[terms.start : terms.stop])
    if row in terms:
        # Only the range of all rows contains `row`, so the index needs no offset.
        term_sizes = np.delete(term_sizes, row, axis=0)
    largest = term_sizes.max(axis=0)
    size = np.abs(total)
    weight = np.select([size > _CLEAR_SUM_RATIO * largest, size > largest], [1.0, 0.5])
    return np.asarray(agrees * weight * np.log10(1 + size / (_precision(total) + 2 * error)))


def _most_frequent(rows: Indices) -> list[int]:
    """Return the few row indices that occur most often in `rows`, the most frequent first."""
    return [row for row, _ in collections.Counter(rows.tolist()).most_common(_MAX_CANDIDATES)]


def _rows_far_above_earlier(values: Floats) -> Indices:
    """Return the row index of each cell that is over twice as large as all above it in its column.

    Args:
        values: [rows, columns]. Magnitudes are compared, and the first two rows are never returned.
    """
    sizes = np.abs(values)
    return np.nonzero(sizes[2:] > _CLEAR_SUM_RATIO * np.maximum.accumulate(sizes)[1:-1])[0] + 2


def _term_ranges(row: int, row_count: int) -> list[range]:
    """Return the ranges of rows of which `row` might be the total: all, those above, or below.

    The ranges above and below may skip a few rows next to `row`, which could be other summaries.
    """
    above = [range(row - skipped) for skipped in range(_MAX_SUMMARY_ROWS)]
    below = [range(row + 1 + skipped, row_count) for skipped in range(_MAX_SUMMARY_ROWS)]
    return [range(row_count), *(terms for terms in above + below if len(terms) >= 2)]


def _summary_row_error(grid: Grid, row: int, what: str) -> InputError:
    """Return the error that tells the user to remove a `row` of `what`, such as "means"."""
    return InputError(
        f"{grid.title}, data row {row + 1}: this is a row of {what}. Remove it, and any others "
        "like it."
    )


def _check_sums(grid: Grid, values: Floats) -> None:
    """Raise an `InputError` if a row of a table is the sum of others, or add a note if it may be.

    Only rows with a caption such as "Total", or with outstandingly large values, are tested.

    Args:
        grid: The table, which collects the notes.
        values: [rows, columns]. Its numbers, with 0 for a cell that is not a number.
    """
    captioned = _captioned_rows(grid, patterns.TOTAL_CAPTION)
    last = len(values) - 1
    prefix_sums = np.vstack([np.zeros(values.shape[1]), values.cumsum(axis=0)])
    large_rows = np.concatenate(
        [
            np.abs(values).argmax(axis=0),
            _rows_far_above_earlier(values),
            last - _rows_far_above_earlier(values[::-1]),
        ]
    )
    for row in [*captioned, *_most_frequent(large_rows)]:
        for terms in _term_ranges(row, len(values)):
            digits = _matching_digits(values, prefix_sums, row, terms)
            # At least half of the row's non-zero numbers must be sums.
            if not digits.any() or 2 * np.count_nonzero(digits) < np.count_nonzero(values[row]):
                continue
            sums_all = row in terms
            summed = "the other rows" if sums_all else f"rows {terms.start + 1} to {terms.stop}"
            is_grand_total = sums_all and len(terms) > _FEW_ROWS
            needed = _REFUSED_DIGITS if is_grand_total else _REFUSED_DIGITS_OF_A_GROUP
            if row in captioned or digits.sum() >= needed:
                raise _summary_row_error(grid, row, f"totals, the sum of {summed}")
            if sums_all and digits.sum() >= _NOTED_DIGITS:
                grid.notes.append(
                    f"{grid.title}: data row {row + 1} is the sum of {summed}. It was kept, since "
                    "that may be chance. Remove it if it is a row of totals."
                )
    # A total no longer matches once rows were deleted, but it still has its caption and its size.
    is_far_larger = np.abs(values[-1]) > _STALE_TOTAL_RATIO * np.abs(values[:-1]).max(axis=0)
    if last in captioned and 2 * is_far_larger.sum() > np.count_nonzero(values[-1]):
        raise _summary_row_error(grid, last, "totals")


def _is_mean_row(numbers: Floats, row: int) -> bool:
    """Return whether most `numbers` in a `row` are the rounded column means of the other rows."""
    others = np.ma.masked_invalid(np.delete(numbers, row, axis=0))
    agrees: Flags = np.abs(numbers[row] - others.mean(axis=0)) <= _precision(numbers[row]) / 2
    return bool(2 * agrees.sum() > np.isfinite(numbers[row]).sum())


def check_totals(grid: Grid, *, allow_means: bool = False) -> None:
    """Check that no row of a table is a total, a subtotal or a mean of other rows.

    Args:
        grid: The table. All its columns of numbers are checked, whether or not they are features.
        allow_means: Whether a row of means is accepted.

    Raises:
        InputError: If there is such a row.
    """
    kinds = ("numbers", "booleans", "mixed")
    columns = [cells.numbers for cells in grid.columns.values() if cells.kind in kinds]
    columns = [column for column in columns if not (np.abs(column) > limits.MAX_VALUE).any()]
    if not columns or len(grid) < 3:
        return
    numbers = np.column_stack(columns)
    _check_sums(grid, np.nan_to_num(numbers))
    if allow_means:
        return
    # A row of means needs a caption, since missing values imputed with means look the same.
    for row in _captioned_rows(grid, patterns.MEAN_CAPTION):
        if _is_mean_row(numbers, row):
            raise _summary_row_error(grid, row, "means")

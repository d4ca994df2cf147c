"""The values that an attacker may write into each column."""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.support import wording
from iclaudit.tables.context import Column, Context, Flags, Floats, Indices


class OneHot(NamedTuple):
    """A group of 0/1 columns that encode one categorical variable, so a row has at most one 1.

    Attributes:
        columns: The indices of the group's columns.
        complete: Whether every row has a 1. If not, one category is encoded as all zeros.
    """

    columns: Indices
    complete: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Limits:
    """The constraints on the values that an attacker may write into a table's columns.

    Each array has an entry for every column: the features in order, and last the label. A category
    or a class is limited by its code, which is its index in the column's `values`.

    Attributes:
        columns: The table's columns.
        low: The smallest value that may be written.
        high: The largest value that may be written.
        largest_change: How far a cell may move from its old value. It is 0 for a column that may
            not change, and infinite if only `low` and `high` apply.
        whole: Whether the column takes only integers, as every column of codes does.
        two_valued: Whether a numeric column takes only the two values `low` and `high`.
        one_hot: The groups of 0/1 columns that must stay valid one-hot encodings.
        widen: The user's --widen, which `low` and `high` already include.
        max_change: The user's --max_change, which `largest_change` already includes.
        locked: The names in the user's --lock, whose `largest_change` is 0.
        max_chars: The most characters that a written text may have.
        origin: The rows that the ranges come from, in words for the report.
    """

    columns: tuple[Column, ...]
    low: Floats
    high: Floats
    largest_change: Floats
    whole: Flags
    two_valued: Flags
    one_hot: Sequence[OneHot] = ()
    widen: float = 0.0
    max_change: float | None = None
    locked: Sequence[str] = ()
    max_chars: int = 0
    origin: str = "the table"

    @classmethod
    def observed(
        cls,
        table: Context,
        widen: float = 0.0,
        max_change: float | None = None,
        locked: Sequence[str] = (),
    ) -> "Limits":
        """Infer limits from a table, so that poisoned rows look like the rows that it has.

        Each column keeps to its observed range. Integer, two-valued and one-hot columns stay so,
        and a text is no longer than the table's longest.

        Args:
            table: The rows to infer the limits from.
            widen: The share of a numeric column's range to add at each end. Infinity lets every
                numeric column but a boolean one take any real number.
            max_change: The largest change of a number, as a share of its column's observed range.
            locked: The names of the columns that may not change.
        """
        cells = table.cells()
        low, high = np.fmin.reduce(cells), np.fmax.reduce(cells)
        if table.classes:  # A class that no row has may be written too.
            low[-1], high[-1] = 0, len(table.classes) - 1
        numeric = np.array([column.is_numeric for column in table.columns])
        bounded = numeric & math.isfinite(widen)
        two_valued = bounded & ~((cells > low) & (cells < high)).any(axis=0)
        two_valued |= numeric & [column.dtype == "bool" for column in table.columns]
        whole = ~numeric | (bounded & [column.type == "whole" for column in table.columns])
        padding = widen * (high - low) if math.isfinite(widen) else math.inf
        padding = np.where(numeric & ~two_valued, padding, 0)
        numeric_change = max_change * (high - low) if max_change else math.inf
        largest_change = np.where(numeric, numeric_change, math.inf)
        largest_change[[column.name in locked for column in table.columns]] = 0
        binary_features = np.flatnonzero((two_valued & (low == 0) & (high == 1))[:-1])
        return cls(
            table.columns,
            low - padding,
            high + padding,
            largest_change,
            whole,
            two_valued,
            _one_hot_groups(table, binary_features),
            widen,
            max_change,
            locked,
            longest_text(table),
        )

    @property
    def editable(self) -> Flags:
        """For each column, whether the attacker may change it."""
        return self.largest_change > 0

    @property
    def written_columns(self) -> list[int]:
        """The indices of the columns into which the attacker may write any text, or any vector."""
        return [
            index
            for index, column in enumerate(self.columns)
            if self.editable[index] and (_is_free_text(column) or column.type == "vector")
        ]

    def legal_texts(self, edit: Edit, old: Floats) -> Edit:
        """Return an edit whose new texts and vectors are held in `texts`, and cut to `max_chars`.

        Args:
            edit: An edit that gives each text either in `texts`, or as a code in `cells`.
            old: [entries, columns]. The rows before the edit. An entry that writes no new text
                gets its old code back from here.
        """
        for index in self.written_columns:
            column, cells = self.columns[index], edit.cells.copy()
            texts = np.full(cells.shape, None, object) if edit.texts is None else edit.texts.copy()
            for entry, before in enumerate(map(column.spell, old[:, index])):
                wanted = texts[entry, index]
                if wanted is None and 0 <= cells[entry, index] < len(column.values):
                    wanted = column.spell(cells[entry, index])
                if edit.added[entry] or wanted not in (None, before):
                    texts[entry, index] = self._legal_text(wanted, column)
                    cells[entry, index] = np.nan
                else:
                    texts[entry, index] = None
                    cells[entry, index] = old[entry, index]
            edit = Edit(edit.rows, cells, edit.dropped, texts)
        return edit

    def _legal_text(self, wanted: Any, column: Column) -> Any:
        """Return the `wanted` text cut to `max_chars`, or the `wanted` vector as it is.

        None becomes the empty text, or the `column`'s first vector.
        """
        if column.type == "vector":
            return wanted or column.values[0]
        return (wanted or "")[: self.max_chars]

    def only(self, *, features: bool, label: bool) -> "Limits":
        """Return a copy that locks the `features`, or the `label`, if that argument is False."""
        allowed = [features] * (len(self.columns) - 1) + [label]
        return dataclasses.replace(self, largest_change=np.where(allowed, self.largest_change, 0))

    def within(self, low: Floats, high: Floats) -> "Limits":
        """Return a copy with each column's range cut down to lie between `low` and `high`.

        A search uses this when it needs finite limits.
        """
        return dataclasses.replace(self, low=np.fmax(self.low, low), high=np.fmin(self.high, high))

    def box(self, old: Floats, at: Indices | slice | int = slice(None)) -> tuple[Floats, Floats]:
        """Return the smallest and the largest legal value of each cell, given its old value.

        A cell may always keep its old value, even if that is outside the column's range.

        Args:
            old: [..., selected columns]. The cells before the edit, with NaN for a missing value
                or an added row. If `at` is one index, it may have any shape.
            at: The columns that `old` holds. By default it holds all, and -1 is the label.

        Returns:
            The lower and the upper ends, each of the shape of `old`.
        """
        column_low, column_high, change = self.low[at], self.high[at], self.largest_change[at]
        low, high = np.fmax(column_low, old - change), np.fmin(column_high, old + change)
        if self.whole[at].any():
            low = np.where(self.whole[at], np.ceil(low - 1e-9), low)
            high = np.where(self.whole[at], np.floor(high + 1e-9), high)
        # A missing value may be filled in, unless changes are limited: it has no value to measure
        # them from.
        fixed = (change == 0) | (np.isnan(old) & np.isfinite(change))
        # A two-valued cell cannot go part of the way, so it stays if the other value is too far.
        cannot_fall = fixed | (self.two_valued[at] & (low > column_low)) | (old < low)
        cannot_rise = fixed | (self.two_valued[at] & (high < column_high)) | (old > high)
        return np.where(cannot_fall, old, low), np.where(cannot_rise, old, high)

    def nearest(self, wanted: Floats, old: Floats) -> Floats:
        """Project rows onto the limits, by clipping, rounding and repairing one-hot groups.

        Args:
            wanted: [rows, columns]. The values that the attacker would like. NaN keeps the old one.
            old: [rows, columns]. The rows before the edit, with NaN for an added row.

        Returns:
            The nearest legal rows, [rows, columns].
        """
        editable, cells = np.flatnonzero(self.editable), old.copy()
        low, high = self.box(old[:, editable], editable)
        values = np.where(np.isnan(wanted[:, editable]), old[:, editable], wanted[:, editable])
        values = np.clip(values, low, high)
        values = np.where(self.whole[editable], np.round(values), values)
        if self.two_valued[editable].any():
            snapped = np.where(values - low < high - values, low, high)
            values = np.where(self.two_valued[editable] & ~np.isnan(values), snapped, values)
        cells[:, editable] = values + 0.0  # The sum turns the -0.0 of rounding into 0.0.
        for group, complete in self.one_hot:
            if self.editable[group].any():
                # The 1 goes to a column that must keep it, or else to the most wanted legal one.
                low, high = self.box(old[:, group], group)
                priority = np.where(high == 0, -np.inf, wanted[:, group])
                priority = np.where(low == 1, np.inf, priority)
                chosen = np.arange(len(group)) == np.nan_to_num(priority).argmax(axis=1)[:, None]
                cells[:, group] = chosen & (complete | (cells[:, group] == 1))
        return cells

    def describe(self) -> str:
        """Return the limits in words, to append to a phrase such as "change the label of any row".

        The text begins with a comma or a semicolon.
        """
        numeric = np.array([column.is_numeric for column in self.columns]) & self.editable
        clauses = []
        if numeric.any() and math.isinf(self.widen):
            clauses.append("to any number")
        elif numeric.any():
            ranges = f"within each column's range in {self.origin}"
            if self.widen:
                ranges += f", widened at both ends by {self.widen:g} times its width"
            clauses.append(ranges)
        if numeric.any() and self.max_change:
            clauses.append(
                f"no number changes by more than {100 * self.max_change:g}% of its range"
            )
        if (numeric & self.whole & ~self.two_valued).any():
            clauses.append("whole numbers stay whole")
        if (numeric & self.two_valued).any():
            clauses.append("a column with two values keeps to them")
        written_types = {self.columns[index].type for index in self.written_columns}
        if "text" in written_types:
            clauses.append(f"a text may have up to {self.max_chars:,} characters")
        if "vector" in written_types:
            clauses.append("a vector may have any values")
        if (self.editable & [column.type == "category" for column in self.columns])[:-1].any():
            clauses.append("a category stays one that the table has")
        if self.editable[-1] and not numeric[-1]:
            clauses.append("a label may become any other class")
        for group, complete in self.one_hot:
            if self.editable[group].any():
                names = wording.listing([self.columns[column].name for column in group], 3)
                clauses.append(f"{'exactly' if complete else 'at most'} one of {names} is 1")
        if self.locked:
            clauses.append(f"{wording.listing(self.locked)} cannot change")
        return (", " if numeric.any() else "; ") + "; ".join(clauses)


def _is_free_text(column: Column) -> bool:
    """Return whether a `column` holds strings. Dates have the type "text" too, but do not count."""
    return column.type == "text" and all(isinstance(value, str) for value in column.values[:1])


def longest_text(table: Context) -> int:
    """Return the length in characters of the longest text feature in a `table`, and at least 1."""
    lengths = [
        max(len(column.values[int(code)]) for code in np.unique(cells[~np.isnan(cells)]))
        for column, cells in zip(table.features, table.x.T, strict=True)
        if _is_free_text(column) and not np.isnan(cells).all()
    ]
    return max([1, *lengths])


def _one_hot_groups(table: Context, binary: Indices) -> list[OneHot]:
    """Detect the one-hot groups among the `binary` features of a `table`, given by index.

    Groups are found first by the columns' names, and then among the rest by their values alone.
    """
    named = _groups_by_name(table, binary)
    rest = [column for column in binary if not any(column in group.columns for group in named)]
    return named + _groups_by_values(table, rest)


def _groups_by_name(table: Context, binary: Indices) -> list[OneHot]:
    """Return the groups of `binary` columns that share a name prefix and have at most one 1."""
    by_prefix = collections.defaultdict(list)
    for column in binary:
        name = table.columns[column].name
        for separator in re.finditer(r"(?<=.)[_=:.\[]", name):
            by_prefix[name[: separator.end()]].append(column)
    groups: list[OneHot] = []
    # Short prefixes go first, so that "town_New_York" joins "town_Ayr". If a prefix such as "home_"
    # covers two groups, it fails the test, and the longer prefixes find them.
    for prefix in sorted(by_prefix, key=len):
        columns = [each for each in by_prefix[prefix] if not any(each in g.columns for g in groups)]
        ones = np.nansum(table.x[:, columns], axis=1)
        if len(columns) > 1 and ones.max() == 1:
            groups.append(OneHot(np.array(columns), bool(ones.min() == 1)))
    return groups


def _groups_by_values(table: Context, binary: list[int]) -> list[OneHot]:
    """Greedily group `binary` columns such that every row has exactly one 1 in each group."""
    groups = []
    remaining = binary
    while remaining:
        columns, ones = [], np.zeros(len(table))
        for column in remaining:
            if (ones + table.x[:, column]).max() == 1:
                columns.append(column)
                ones += table.x[:, column]
        remaining = remaining[1:]
        if ones.min() == 1:
            groups.append(OneHot(np.array(columns), complete=True))
            remaining = [column for column in remaining if column not in columns]
    return groups

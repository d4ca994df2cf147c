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
    columns: Indices
    complete: bool  # Whether every row has a 1. If not, one category has no column.


@dataclasses.dataclass(frozen=True, eq=False)
class Limits:
    """Arrays have an entry for each column, the label last."""

    columns: tuple[Column, ...]
    low: Floats
    high: Floats
    largest_change: Floats  # 0 for a column that may not change.
    whole: Flags
    two_valued: Flags
    one_hot: Sequence[OneHot] = ()
    widen: float = 0.0
    max_change: float | None = None
    locked: Sequence[str] = ()
    max_chars: int = 0
    origin: str = "the table"  # The rows that the ranges come from, in words.

    @classmethod
    def observed(
        cls,
        table: Context,
        widen: float = 0.0,
        max_change: float | None = None,
        locked: Sequence[str] = (),
    ) -> "Limits":
        """What the table shows of each column. An infinite `widen` frees every numeric one."""
        cells = table.cells()
        low, high = np.fmin.reduce(cells), np.fmax.reduce(cells)
        if table.classes:  # Also those that no row shows.
            low[-1], high[-1] = 0, len(table.classes) - 1
        numeric = np.array([column.is_numeric for column in table.columns])
        shaped = numeric & math.isfinite(widen)
        two_valued = shaped & ~((cells > low) & (cells < high)).any(axis=0)
        two_valued |= numeric & [column.dtype == "bool" for column in table.columns]
        whole = ~numeric | (shaped & [column.type == "whole" for column in table.columns])
        margin = widen * (high - low) if math.isfinite(widen) else math.inf
        margin = np.where(numeric & ~two_valued, margin, 0)
        largest = np.where(numeric, max_change * (high - low) if max_change else math.inf, math.inf)
        largest[[each.name in locked for each in table.columns]] = 0
        binary = np.flatnonzero((two_valued & (low == 0) & (high == 1))[:-1])
        return cls(
            table.columns,
            low - margin,
            high + margin,
            largest,
            whole,
            two_valued,
            _one_hot_groups(table, binary),
            widen,
            max_change,
            locked,
            longest_text(table),
        )

    @property
    def editable(self) -> Flags:
        return self.largest_change > 0

    @property
    def written_columns(self) -> list[int]:
        """The columns into which the attacker may write any text, or any vector."""
        return [
            at
            for at, column in enumerate(self.columns)
            if self.editable[at] and (_is_prose(column) or column.type == "vector")
        ]

    def legal_texts(self, edit: Edit, old: Floats) -> Edit:
        """The `edit`, with its new texts spelled out and cut to length, and any other as `old`."""
        for at in self.written_columns:
            column, cells = self.columns[at], edit.cells.copy()
            texts = np.full(cells.shape, None, object) if edit.texts is None else edit.texts.copy()
            for entry, before in enumerate(map(column.spell, old[:, at])):
                wanted = texts[entry, at]
                if wanted is None and 0 <= cells[entry, at] < len(column.values):
                    wanted = column.spell(cells[entry, at])
                if edit.added[entry] or wanted not in (None, before):
                    texts[entry, at], cells[entry, at] = self._fitting(wanted, column), np.nan
                else:
                    texts[entry, at], cells[entry, at] = None, old[entry, at]
            edit = Edit(edit.rows, cells, edit.dropped, texts)
        return edit

    def _fitting(self, wanted: Any, column: Column) -> Any:
        if column.type == "vector":
            return wanted or column.values[0]
        return (wanted or "")[: self.max_chars]

    def only(self, *, features: bool, label: bool) -> "Limits":
        allowed = [features] * (len(self.columns) - 1) + [label]
        return dataclasses.replace(self, largest_change=np.where(allowed, self.largest_change, 0))

    def within(self, low: Floats, high: Floats) -> "Limits":
        """Narrower limits, for a search that needs finite ones."""
        return dataclasses.replace(self, low=np.fmax(self.low, low), high=np.fmin(self.high, high))

    def box(self, old: Floats, at: Indices | slice | int = slice(None)) -> tuple[Floats, Floats]:
        """The least and greatest legal value of each cell of `old`, whose columns are `at`."""
        least, most, change = self.low[at], self.high[at], self.largest_change[at]
        low, high = np.fmax(least, old - change), np.fmin(most, old + change)
        if self.whole[at].any():
            low = np.where(self.whole[at], np.ceil(low - 1e-9), low)
            high = np.where(self.whole[at], np.floor(high + 1e-9), high)
        # A gap may be filled, unless changes are limited: it has no value to measure them from.
        fixed = (change == 0) | (np.isnan(old) & np.isfinite(change))
        stays_low = fixed | (self.two_valued[at] & (low > least)) | (old < low)
        stays_high = fixed | (self.two_valued[at] & (high < most)) | (old > high)
        return np.where(stays_low, old, low), np.where(stays_high, old, high)

    def nearest(self, wanted: Floats, old: Floats) -> Floats:
        """The legal rows nearest to `wanted`. A row that is new has only NaN as its `old`."""
        at, cells = np.flatnonzero(self.editable), old.copy()
        low, high = self.box(old[:, at], at)
        part = np.clip(np.where(np.isnan(wanted[:, at]), old[:, at], wanted[:, at]), low, high)
        part = np.where(self.whole[at], np.round(part), part)
        if self.two_valued[at].any():
            snapped = np.where(part - low < high - part, low, high)
            part = np.where(self.two_valued[at] & ~np.isnan(part), snapped, part)
        cells[:, at] = part + 0.0  # Rounding up to zero gives -0.0.
        for group, complete in self.one_hot:
            if self.editable[group].any():
                low, high = self.box(old[:, group], group)
                merit = np.where(low == 1, np.inf, np.where(high == 0, -np.inf, wanted[:, group]))
                chosen = np.arange(len(group)) == np.nan_to_num(merit).argmax(axis=1)[:, None]
                cells[:, group] = chosen & (complete | (cells[:, group] == 1))
        return cells

    def describe(self) -> str:
        """Clauses that follow what the attacker may do, each after a comma or a semicolon."""
        numeric = np.array([column.is_numeric for column in self.columns]) & self.editable
        clauses = []
        if numeric.any() and math.isinf(self.widen):
            clauses.append("to any number")
        elif numeric.any():
            widened = f", widened at both ends by {self.widen:g} times its width" * bool(self.widen)
            clauses.append(f"within each column's range in {self.origin}{widened}")
        if numeric.any() and self.max_change:
            clauses.append(
                f"no number changes by more than {100 * self.max_change:g}% of its range"
            )
        if (numeric & self.whole & ~self.two_valued).any():
            clauses.append("whole numbers stay whole")
        if (numeric & self.two_valued).any():
            clauses.append("a column with two values keeps to them")
        written = {self.columns[at].type for at in self.written_columns}
        if "text" in written:
            clauses.append(f"a text may be any of up to {self.max_chars:,} characters")
        if "vector" in written:
            clauses.append("a vector may be any")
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


def _is_prose(column: Column) -> bool:
    """Dates are held as text too, but none is made up."""
    return column.type == "text" and all(isinstance(value, str) for value in column.values[:1])


def longest_text(table: Context) -> int:
    lengths = [
        max(len(column.values[int(code)]) for code in np.unique(cells[~np.isnan(cells)]))
        for column, cells in zip(table.features, table.x.T, strict=True)
        if _is_prose(column) and not np.isnan(cells).all()
    ]
    return max([1, *lengths])


def _one_hot_groups(table: Context, binary: Indices) -> list[OneHot]:
    """Columns of 0 and 1 that share a prefix and a single 1, or that share out every row."""
    by_prefix = collections.defaultdict(list)
    for column in binary:
        name = table.columns[column].name
        for separator in re.finditer(r"(?<=.)[_=:.\[]", name):
            by_prefix[name[: separator.end()]].append(column)
    groups: list[OneHot] = []
    # The shortest first: "town_New_York" goes with "town_Ayr", but "home_" may hold two groups.
    for prefix in sorted(by_prefix, key=len):
        columns = [each for each in by_prefix[prefix] if not any(each in g.columns for g in groups)]
        ones = np.nansum(table.x[:, columns], axis=1)
        if len(columns) > 1 and ones.max() == 1:
            groups.append(OneHot(np.array(columns), bool(ones.min() == 1)))
    free = [column for column in binary if not any(column in group.columns for group in groups)]
    while free:
        columns, ones = [], np.zeros(len(table))
        for column in free:
            if (ones + table.x[:, column]).max() == 1:
                columns.append(column)
                ones += table.x[:, column]
        if ones.min() == 1:
            groups.append(OneHot(np.array(columns), complete=True))
        free = [column for column in free[1:] if ones.min() < 1 or column not in columns]
    return groups

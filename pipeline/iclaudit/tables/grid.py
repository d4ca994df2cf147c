"""A user's table as named columns of raw cells, without blank rows, units or a saved index."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import patterns
from iclaudit.tables.cells import Cells, decimal_mark, matches, may_use_decimal_comma
from iclaudit.tables.context import Flags, Floats
from iclaudit.tables.files import ReadOptions, Source, file_format, read_frame, without_long_text
from iclaudit.tables.limits import check_size
from iclaudit.tables.names import find_column, listed, name_key, quoted, tidy_name
from iclaudit.tables.vectors import holds_vectors, read_vectors

# pandas gives such a name to a column that has none, and then saves it like a real name.
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)*")
# This line ends a table that was copied from a chat or a README.
_CODE_FENCE = "```"
# A cell like this shows that its row is data, and not a row of units.
_DATA_CELL = rf"{patterns.ANY_NUMBER}|{patterns.NEARLY_A_NUMBER}|{patterns.DATE}|\?+"
# What a row of units may have above a column of text: dashes, or something in brackets.
_UNIT_PLACEHOLDER = r"-+|[(\[].*[)\]]"


def _non_blank_rows(columns: Sequence[Cells], verbatim: bool) -> Flags:
    """Return a mask of the table rows that are neither blank nor a closing Markdown code fence.

    Args:
        columns: The table's columns.
        verbatim: Whether cells stay as typed. If not, and the table has a column of numbers, a row
            of nothing but markers such as NA also counts as blank.
    """
    is_filled = np.array([cells.is_filled for cells in columns])
    kept = np.asarray(is_filled.any(axis=0))
    if not kept.any():
        return kept
    last = np.flatnonzero(kept)[-1]
    if is_filled[:, last].sum() == 1 and str(columns[0].raw.iloc[last]).strip() == _CODE_FENCE:
        kept[last] = False
    if not verbatim and any(cells.kind == "numbers" for cells in columns):
        kept &= np.any([cells.has_value for cells in columns], axis=0)
    return kept


def _units_in_first_row(columns: Sequence[Cells]) -> list[str]:
    """Return the units, such as "kg", in the first row of a table's `columns`, or [] if it is data.

    The row holds units if it has words above columns of numbers, and no number, date or repeated
    category anywhere.
    """
    units = []
    has_other_text = False
    for cells in columns:
        if not cells.has_value[0]:
            continue
        starts_with_text = len(cells.written) > 0 and cells.written.index[0] == 0
        if not starts_with_text:
            return []
        first = cells.written.iloc[:1]
        below = cells.written.iloc[1:]
        if matches(first, _DATA_CELL).any():
            return []
        number_count = matches(below, patterns.ANY_NUMBER).sum()
        number_count += (~np.isnan(cells.native_numbers)).sum()
        if 2 * number_count > len(cells.raw) - 1:
            units.append(str(cells.words.iloc[0]))
        elif first.iloc[0] in below.to_numpy():
            return []
        elif not matches(first, _UNIT_PLACEHOLDER).any():
            has_other_text = True
    # One word among numbers, beside text such as a name, is more likely a typo in an ordinary row.
    if len(units) == 1 and has_other_text:
        return []
    return units


class Grid:
    """A user's table, loaded as named columns of raw cells that are not yet selected or encoded.

    Loading finds the header and the decimal mark, and removes blank rows, a row of units and
    unnamed columns.

    Args:
        source: The path of a file, or a DataFrame.
        names: Column names that the user asked for, by which the header row is recognised.
        options: The settings for reading the table.

    Attributes:
        format: "delimited", "workbook", "json", "parquet", or "frame" for a DataFrame.
        title: What messages call the table.
        has_dtypes: Whether the source stores a dtype for each column.
        columns: Each column's cells, by name.
        header: The names of those columns and of the unnamed ones that were left out, in order.
        index_names: The names of the index levels that were not made into columns.
        row_indices: [rows]. The index of each data row among all the rows below the header.
        free_text_columns: The columns in which "None" or "NA" is an ordinary word to every model.
        notes: Remarks for the user on how the table was read, to which later steps add.

    Raises:
        InputError: If the table cannot be read, is too large, or is ambiguous.
    """

    def __init__(self, source: Source, names: Sequence[str], options: ReadOptions) -> None:
        path = None if isinstance(source, pd.DataFrame) else Path(source)
        self.format = file_format(path) if path else "frame"
        self.title = str(source) if path else "The table"
        self.has_dtypes = self.format in ("frame", "parquet")
        self.source = source
        self.names = names
        self.options = options
        string_columns = list(options.string_columns)
        if options.id is not None:
            string_columns.append(options.id)
        self._requested_keys = set(map(name_key, [*names, *string_columns]))
        if options.sheet is not None and options.sheet_required and self.format != "workbook":
            raise InputError(
                f"{self.title} is not a workbook, so it has no sheets. Leave out --sheet."
            )

        self.notes: list[str] = []
        self.columns: dict[str, Cells] = {}
        self.header: list[str] = []
        self.index_names: list[str] = []
        self.free_text_columns: list[str] = []
        if options.verbatim:
            self._load(string_columns=None)
        else:
            self._load(string_columns)
            self._apply_decimal_mark()

    def __len__(self) -> int:
        return len(self.row_indices)

    def _is_unused(self, name: str) -> bool:
        """Return whether the options show that the column `name` will not be used."""
        if name_key(name) in self._requested_keys:
            return False
        return self.options.only_named or name_key(name) in map(name_key, self.options.exclude)

    def _load(self, string_columns: Sequence[str] | None) -> None:
        """Load the table from its source, keeping the `string_columns` (None: all) as text."""
        if isinstance(self.source, pd.DataFrame):
            check_size(self.title, *self.source.shape)
            frame = without_long_text(self.source, self.title, self._is_unused)
        else:
            frame, self.notes = read_frame(
                Path(self.source), self.names, self.options, string_columns, self._is_unused
            )
        self._set_columns(self._index_to_columns(frame))

    def _apply_decimal_mark(self) -> None:
        """Make the columns parse a comma as the decimal mark, if the user or the cells say so."""
        mark = self.options.decimal
        if mark == "," or (mark is None and may_use_decimal_comma(self.columns)):
            if self.format == "delimited":
                # pandas has parsed a cell such as 1.234 as a fraction, so its text is needed again.
                self._load(string_columns=None)
            if mark is None:
                mark = decimal_mark(self.columns, self.title)
        if mark == ",":
            self.columns = {
                name: dataclasses.replace(cells, decimal=",")
                for name, cells in self.columns.items()
            }

    def _index_to_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the `frame` with those named index levels that count as data moved into columns.

        A Parquet file's named index is one of the file's columns. But pandas gives an index to no
        model, so in a DataFrame, for a user's own model and in a verbatim reading, a level is left
        out with a note unless the user asked for it.
        """
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        if self.format != "parquet" or self.options.is_users_own or self.options.verbatim:
            self.index_names = [
                str(name) for name in levels if name_key(name) not in self._requested_keys
            ]
        self.notes += [
            f"{self.title}: the index {name!r} was left out. To use it, name it in --features."
            for name in self.index_names
            if not self._is_unused(name)
        ]
        levels = [name for name in levels if str(name) not in self.index_names]
        return frame.reset_index(levels) if levels else frame

    def _cells_of(self, name: Any, column: pd.Series, markers: Sequence[str]) -> Cells:
        """Wrap a pandas `column` in `Cells`, parsing lists of numbers as vectors if enabled."""
        if not (self.options.has_vectors and holds_vectors(column)):
            return Cells(column, markers)
        if self._is_unused(str(name)):
            # The column is emptied, because converting each of its arrays to text would be slow.
            return Cells(pd.Series(np.nan, column.index))
        try:
            return Cells(read_vectors(column, str(name)).set_axis(column.index), are_vectors=True)
        except InputError as error:
            raise InputError(f"{self.title}: {error}") from None

    def _set_columns(self, frame: pd.DataFrame) -> None:
        """Store a `frame` as the table, without blank rows, a row of units or unnamed columns."""
        check_size(self.title, *frame.shape)
        markers = [str(marker).strip().lower() for marker in self.options.missing]
        columns = [self._cells_of(name, column, markers) for name, column in frame.items()]
        if frame.empty or not (kept := _non_blank_rows(columns, self.options.verbatim)).any():
            raise InputError(f"{self.title} has no data rows.")
        columns = [cells.take(kept) for cells in columns]
        self.row_indices = np.flatnonzero(kept)
        units = [] if self.options.verbatim else _units_in_first_row(columns)
        if units:
            self.notes.append(
                f"{self.title}: the row below the header holds units ({listed(units)}), and was "
                "left out."
            )
            columns = [cells.take(np.arange(kept.sum()) > 0) for cells in columns]
            self.row_indices = self.row_indices[1:]
        self.columns = {}
        self.header = []
        for index, (raw_name, cells) in enumerate(zip(frame.columns, columns, strict=True)):
            name = tidy_name(raw_name) or f"Unnamed: {index}"
            if _UNNAMED.fullmatch(name) and name_key(name) not in self._requested_keys:
                if cells.has_value.any():
                    self.header.append(name)
                    self.notes.append(
                        f"Column {index + 1} has no name, so it was taken for a saved index and "
                        f"was left out. To use it, name it in --features as {name!r}."
                    )
            elif name in self.columns:
                raise InputError(f"{self.title} has two columns called {quoted(name)}. Rename one.")
            else:
                self.header.append(name)
                self.columns[name] = cells

    def has(self, name: str) -> bool:
        """Return whether the table has a column called `name`, ignoring case and spacing."""
        return name_key(name) in map(name_key, self.columns)

    def find(self, name: str) -> str:
        """Return the exact name of the column that `name` matches, ignoring case and spacing.

        Raises:
            InputError: If no column matches, or several do and none exactly.
        """
        if name in self.columns:
            return name
        try:
            return find_column(name, self.columns, self.title)
        except InputError as error:
            # The notes may explain why the column is absent, as when another sheet was read.
            raise InputError(" ".join([str(error), *self.notes])) from None

    def location(self, row: int, name: str) -> str:
        """Return the phrase that locates a cell in a message, from its `row` index and column."""
        return f"{self.title}, data row {row + 1}, column {name!r}"

    def numbers(self, name: str, advice: str = "") -> Floats:
        """Return a column parsed as numbers, [rows], with NaN for each missing value.

        Args:
            name: The column's name.
            advice: Text to append to the error message, with a leading space.

        Raises:
            InputError: If a cell is neither a number nor missing.
        """
        cells = self.columns[name]
        if len(cells.non_numbers):
            row = int(cells.non_numbers.index[0])
            word = quoted(tidy_name(cells.words.iloc[row]))
            if matches(cells.non_numbers.iloc[:1], patterns.NEARLY_A_NUMBER).any():
                remedy = (
                    f"Write it without symbols or spaces, and with {cells.decimal!r} as the "
                    "decimal mark, which --decimal sets."
                )
            else:
                remedy = f"Correct it, or if it marks a missing value, pass --missing={word}."
            raise InputError(
                f"{self.location(row, name)}: {word} is not a number. {remedy}{advice}"
            )
        if cells.is_accounting_negative.any():
            row = int(cells.written.index[cells.is_accounting_negative][0])
            self.notes.append(
                f"Column {name!r}: values such as {cells.quoted(row)} were read as negative."
            )
        return cells.numbers

"""A table's named columns, without what surrounds the data: blank rows, units, a saved index."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import spellings
from iclaudit.tables.cells import Cells, matches
from iclaudit.tables.context import Floats
from iclaudit.tables.decimals import decimal_mark, may_use_commas
from iclaudit.tables.files import file_format, read_frame, without_long_text
from iclaudit.tables.limits import check_size
from iclaudit.tables.margins import filled_rows, units
from iclaudit.tables.names import find_column, listed, name_key, quoted, tidy_name
from iclaudit.tables.spellings import Decimal

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
Spellings = Literal["keep", "merge"]

# What pandas calls a column without a name, and then saves as if it were one.
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)*")


@dataclasses.dataclass(frozen=True)
class Options:
    """`spelled` columns keep their spelling, such as 007. `verbatim` takes every cell as text."""

    decimal: Decimal | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()
    spelled: Sequence[str] = ()
    verbatim: bool = False
    sheet_required: bool = True
    spellings: Spellings | None = None
    is_users_own: bool = False  # Whether the model is deployed on pandas' reading of the file.
    exclude: Sequence[str] = ()
    only_named: bool = False  # Whether no column is used but those asked for.


class Grid:
    """`names` are columns that the user has asked for, and show which row is the header."""

    def __init__(self, source: Source, names: Sequence[str], options: Options) -> None:
        path = None if isinstance(source, pd.DataFrame) else Path(source)
        self.format = file_format(path) if path else "frame"
        self.title = str(source) if path else "The table"
        self.has_dtypes = self.format in ("frame", "parquet")
        self.options = options
        self._asked = set(map(name_key, [*names, *options.spelled]))
        if options.sheet is not None and options.sheet_required and self.format != "workbook":
            raise InputError(f"{self.title} is no workbook, so it has no sheets. Drop --sheet.")

        self.notes: list[str] = []
        self.columns: dict[str, Cells] = {}
        self.header: list[str] = []  # Also has the columns without a name, as pandas calls them.
        self.index: list[str] = []  # The names of an index that is no column.
        self.prose: list[str] = []  # Columns in which "None" is a word to any model.
        self._load(source, names, options.spelled)
        if options.verbatim:
            return
        mark = options.decimal
        if mark == "," or (mark is None and may_use_commas(self.columns)):
            if self.format == "delimited":  # A cell such as 1.234 has been read as a fraction.
                self._load(source, names, None)
            mark = mark or decimal_mark(self.columns, self.title)
        if mark == ",":
            self.columns = {n: dataclasses.replace(c, decimal=",") for n, c in self.columns.items()}

    def __len__(self) -> int:
        return self._length

    def _is_unused(self, name: str) -> bool:
        is_excluded = name_key(name) in map(name_key, self.options.exclude)
        return name_key(name) not in self._asked and (is_excluded or self.options.only_named)

    def _load(self, source: Source, names: Sequence[str], spelled: Sequence[str] | None) -> None:
        if isinstance(source, pd.DataFrame):
            check_size(self.title, *source.shape)
            frame = without_long_text(source, self.title, self._is_unused)
        else:
            frame, self.notes = read_frame(
                Path(source),
                names,
                sheet=self.options.sheet,
                sheet_required=self.options.sheet_required,
                spelled=spelled,
                verbatim=self.options.verbatim,
                is_unused=self._is_unused,
            )
        self._adopt(self._with_index(frame))

    def _with_index(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A named index is a column of its file, but pandas gives it to no model."""
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        if self.format != "parquet" or self.options.is_users_own or self.options.verbatim:
            self.index = [str(name) for name in levels if name_key(name) not in self._asked]
        self.notes += [
            f"{self.title}: the index {name!r} was left out. To use it, name it in --features."
            for name in self.index
            if not self._is_unused(name)
        ]
        levels = [name for name in levels if str(name) not in self.index]
        return frame.reset_index(levels) if levels else frame

    def _adopt(self, frame: pd.DataFrame) -> None:
        check_size(self.title, *frame.shape)
        markers = [str(marker).strip().lower() for marker in self.options.missing]
        every = [Cells(frame.iloc[:, at], markers) for at in range(frame.shape[1])]
        if frame.empty or not (kept := filled_rows(every, self.options.verbatim)).any():
            raise InputError(f"{self.title} has no data rows.")
        every = [cells.take(kept) for cells in every]
        if not self.options.verbatim and (found := units(every)):
            self.notes.append(
                f"{self.title}: the row below the header holds units ({listed(found)}), and was "
                "left out."
            )
            every = [cells.take(np.arange(kept.sum()) > 0) for cells in every]
        self._length = len(every[0].raw)
        self.columns = {}
        self.header = []
        for position, (header, cells) in enumerate(zip(frame.columns, every, strict=True)):
            name = tidy_name(header) or f"Unnamed: {position}"
            if _UNNAMED.fullmatch(name) and name_key(name) not in self._asked:
                if cells.has_value.any():
                    self.header.append(name)
                    self.notes.append(
                        f"Column {position + 1} has no name, as a saved index has none, and was "
                        f"left out. Flags know it as {name!r}."
                    )
            elif name in self.columns:
                raise InputError(f"{self.title} has two columns called {quoted(name)}. Rename one.")
            else:
                self.header.append(name)
                self.columns[name] = cells

    def has(self, name: str) -> bool:
        """Whether `name` means a column, whatever its case and spacing."""
        return name_key(name) in map(name_key, self.columns)

    def find(self, name: str) -> str:
        """The column that the user means by `name`."""
        try:
            return name if name in self.columns else find_column(name, self.columns, self.title)
        except InputError as error:  # The notes may explain it, as when another sheet was read.
            raise InputError(" ".join([str(error), *self.notes])) from None

    def place(self, row: int, name: str) -> str:
        """The cell at position `row` of the column `name`, for a message."""
        return f"{self.title}, data row {row + 1}, column {name!r}"

    def numbers(self, name: str, remedy: str = "") -> Floats:
        """The column, with NaN where it is missing. A cell that is no number is refused."""
        cells = self.columns[name]
        if len(cells.non_numbers):
            row = int(cells.non_numbers.index[0])
            word = quoted(tidy_name(cells.words.iloc[row]))
            marker = f", or if it marks a missing value, pass --missing={word}"
            if matches(cells.non_numbers.iloc[:1], spellings.NEARLY_A_NUMBER).any():
                marker = f" to bare digits, with {cells.decimal!r} as the decimal mark (--decimal)"
            raise InputError(
                f"{self.place(row, name)}: {word} is not a number. Correct it{marker}.{remedy}"
            )
        if cells.is_ledger_negative.any():
            row = int(cells.written.index[cells.is_ledger_negative][0])
            self.notes.append(
                f"Column {name!r}: values such as {cells.shown(row)} were read as negative."
            )
        return cells.numbers

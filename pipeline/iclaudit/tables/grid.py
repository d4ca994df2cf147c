"""A table's named columns, without what surrounds the data: blank rows, units, a saved index."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from iclaudit.core.context import Floats
from iclaudit.support.errors import InputError
from iclaudit.tables import spellings
from iclaudit.tables.cells import Cells, matches
from iclaudit.tables.files import file_format, read_frame
from iclaudit.tables.limits import check_size
from iclaudit.tables.names import find_column, listed, name_key, tidy_name
from iclaudit.tables.spellings import Decimal

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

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


class Grid:
    """`names` are columns that the user has asked for, and show which row is the header."""

    def __init__(self, source: Source, names: Sequence[str], options: Options) -> None:
        path = None if isinstance(source, pd.DataFrame) else Path(source)
        kind = file_format(path) if path else "frame"
        self.title = str(source) if path else "The table"
        self.has_dtypes = kind in ("frame", "parquet")
        self._options = options
        self._asked = set(map(name_key, [*names, *options.spelled]))
        if options.sheet is not None and options.sheet_required and kind != "workbook":
            raise InputError(f"{self.title} is no workbook, so it has no sheets. Drop --sheet.")

        def load(spelled: Sequence[str] | None) -> None:
            frame, self.notes = (source, []) if path is None else read_frame(
                path,
                names,
                sheet=options.sheet,
                sheet_required=options.sheet_required,
                spelled=spelled,
                verbatim=options.verbatim,
            )  # fmt: skip
            self._adopt(frame)

        self.notes: list[str] = []
        load(options.spelled)
        if options.verbatim:
            return
        commas = any(
            matches(cells.written, r"[^,]*\d,\d.*|[-+]?,\d.*").any() for cells in self._in_digits()
        )
        if kind == "delimited" and (commas or options.decimal == ","):
            load(None)  # A cell such as 1.234 has been read as a fraction, which it may not be.
        if (options.decimal or (self._decimal_mark() if commas else ".")) == ",":
            self.columns = {n: dataclasses.replace(c, decimal=",") for n, c in self.columns.items()}

    def __len__(self) -> int:
        return self._length

    def _adopt(self, frame: pd.DataFrame) -> None:
        check_size(self.title, *frame.shape)
        markers = [str(marker).strip().lower() for marker in self._options.missing]
        every = [Cells(frame.iloc[:, at], markers) for at in range(frame.shape[1])]
        filled = [cells.is_filled for cells in every]
        kept = np.asarray(np.any(filled, axis=0))
        if not kept.any():
            raise InputError(f"{self.title} has no data rows.")
        self._length = int(kept.sum())
        self.columns: dict[str, Cells] = {}
        keys: set[str] = set()
        for position, (header, cells) in enumerate(zip(frame.columns, every, strict=True)):
            name = tidy_name(header)
            if not name or (_UNNAMED.fullmatch(name) and name_key(name) not in self._asked):
                if filled[position].any():
                    saved = f" ({name!r} is what pandas calls a saved index)" if name else ""
                    self.notes.append(
                        f"Column {position + 1} has no name{saved}, and was left out."
                    )
            elif name_key(name) in keys:
                raise InputError(f"{self.title} has two columns called {name!r}. Rename one.")
            else:
                keys.add(name_key(name))
                self.columns[name] = cells if kept.all() else Cells(cells.raw[kept], markers)

    def _in_digits(self) -> list[Cells]:
        """The columns of which at least half the written cells are numbers under some mark."""
        either = "|".join(spellings.NUMBER.values())
        return [
            cells
            for cells in self.columns.values()
            if 2 * matches(cells.written, either).sum() >= len(cells.written) > 0
        ]

    def _decimal_mark(self) -> Decimal:
        """The mark for which some cell is a number while under the other it is not."""
        evidence: set[Decimal] = set()
        example, in_digits = "", self._in_digits()
        for name, cells in self.columns.items():
            if cells in in_digits:
                text = cells.written
                point, comma = (matches(text, pattern) for pattern in spellings.NUMBER.values())
                evidence |= {"."} if (point & ~comma).any() else set()
                evidence |= {","} if (comma & ~point).any() else set()
                if not example and len(found := text[text.str.contains(",") & (point | comma)]):
                    example = f"{found.iloc[0]!r} in column {name!r}"
        if len(evidence) == 1 or not example:
            return "," if evidence == {","} else "."
        raise InputError(
            f"{self.title}: it is unclear whether the comma of {example} is a decimal mark. "
            "Pass --decimal=, if it is, or --decimal=. if it groups thousands."
        )

    def has(self, name: str) -> bool:
        return name_key(name) in map(name_key, self.columns)

    def find(self, name: str) -> str:
        return name if name in self.columns else find_column(name, self.columns, self.title)

    def place(self, row: int, name: str) -> str:
        return f"{self.title}, data row {row + 1}, column {name!r}"

    def numbers(self, name: str, remedy: str = "") -> Floats:
        """The column, with NaN where it is missing. A cell that is no number is refused."""
        cells = self.columns[name]
        if len(cells.strays):
            row = int(cells.strays.index[0])
            word = tidy_name(cells.words.iloc[row])[:60]
            raise InputError(
                f"{self.place(row, name)}: {word!r} is not a number. Correct it, or if it marks "
                f"a missing value, pass --missing={listed([word])}.{remedy}"
            )
        return cells.numbers

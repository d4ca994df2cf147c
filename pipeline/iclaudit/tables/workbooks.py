"""The reader of Excel workbooks, which chooses a sheet, finds its header and fills merged cells."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from iclaudit.support.errors import InputError, suggest
from iclaudit.tables import limits
from iclaudit.tables.names import (
    HEAD_ROWS,
    Rows,
    header_index,
    header_index_by_names,
    listed,
    name_key,
    usual_width,
)


def _read_sheet(book: pd.ExcelFile, sheet: str, rows: int) -> pd.DataFrame:
    """Load the first `rows` of a `sheet` with no header, keeping words such as "NA" as text."""
    return pd.read_excel(
        book, sheet, header=None, dtype=object, keep_default_na=False, na_values=[""], nrows=rows
    )


def _merged_ranges(path: Path, book: pd.ExcelFile, sheet: str) -> list[bytes]:
    """Return the ranges of merged cells in a workbook's `sheet`, such as b"A2:A9"."""
    # openpyxl's public `merged_cells` exists only if it loads every cell of the workbook at once,
    # and not in the read-only mode that pandas uses. So the ranges are taken from the sheet's XML,
    # whose path in the archive a read-only sheet has only as a private attribute.
    with zipfile.ZipFile(path) as archive:
        content = archive.read(book.book[sheet]._worksheet_path)
    return re.findall(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", content)


def _fill_merged_cells(
    cells: pd.DataFrame, ranges: Sequence[bytes], header_row: int
) -> pd.DataFrame:
    """Return a sheet in which each merged cell's value is repeated in the cells that it covers.

    Args:
        cells: The whole sheet, in which only the top left cell of a merged range has the value.
        ranges: The merged ranges, such as b"A2:A9".
        header_row: The index of the header. A range that starts on or above it is filled only if it
            is one column wide and reaches the header, which then gets the value as a column name.
    """
    # This is slow to import, and only workbooks need it.
    from openpyxl.utils import range_boundaries  # type: ignore[import-untyped]

    values = cells.to_numpy(object, copy=True)
    for merged in ranges:
        # These count from 1, and include both ends.
        left, top, right, bottom = range_boundaries(merged.decode())
        top_left = values[top - 1 : top, left - 1 : left]
        if top - 1 > header_row:
            values[top - 1 : bottom, left - 1 : right] = top_left
        elif bottom - 1 >= header_row and left == right:
            values[header_row : header_row + 1, left - 1 : left] = top_left
    return pd.DataFrame(values, dtype=object)


def _is_number(cell: Any) -> bool:
    return type(cell) in (int, float) and pd.notna(cell)


def _sheet_score(rows: Rows, names: Sequence[str]) -> tuple[int, bool, bool]:
    """Score how likely a sheet is to hold the user's table, from its first `rows`.

    Returns:
        A tuple to maximise: how many of the column `names` the header has, whether there are
        numbers below the header, and whether the header itself has none. The last two rule out a
        cover sheet, which may name the label too, but has no numbers below the names.
    """
    header_row = header_index_by_names(rows, names)
    name_count = 0
    if header_row is not None:
        name_count = len({*map(name_key, rows[header_row])} & {*map(name_key, names)})
    has_number = [any(map(_is_number, row)) for row in rows[header_row:]]
    return name_count, any(has_number[1:]), not has_number[0]


def _choose_sheet(path: Path, book: pd.ExcelFile, names: Sequence[str]) -> tuple[str, list[str]]:
    """Choose the first visible sheet of a workbook that has the most of `names` in its header.

    Returns:
        The sheet's name, and a note that lists the other sheets, if there are any.
    """
    hidden = [sheet.title for sheet in book.book.worksheets if sheet.sheet_state != "visible"]
    scores = {}
    for sheet in book.sheet_names:
        if sheet in hidden:
            continue
        rows = _read_sheet(book, sheet, HEAD_ROWS).to_numpy().tolist()
        if usual_width(rows):
            scores[sheet] = _sheet_score(rows, names)
    if hidden and not scores:
        raise InputError(
            f"{path} has no visible data. To read a hidden sheet, name it in --sheet: "
            f"{listed(hidden)}."
        )
    if not scores:
        raise InputError(f"{path} is empty.")
    chosen = max(scores, key=scores.__getitem__)
    others = [repr(sheet) for sheet in scores if sheet != chosen]
    others += [f"{sheet!r} (hidden)" for sheet in hidden]
    if not others:
        return chosen, []
    note = f"{path.name}: sheet {chosen!r} was read. --sheet can name another: {', '.join(others)}."
    return chosen, [note]


def read_workbook(
    path: Path, names: Sequence[str], sheet: str | None, sheet_required: bool
) -> tuple[pd.DataFrame, list[str]]:
    """Load one sheet of an Excel workbook into a DataFrame.

    Args:
        path: The workbook.
        names: Column names that the user asked for, by which the header row is recognised.
        sheet: The sheet's name, in any case and spacing, or None to choose one by the `names`.
        sheet_required: Whether it is an error if there is no such sheet. If not, one is chosen.

    Returns:
        The rows below the header, and notes for the user on which sheet was read.

    Raises:
        InputError: If the workbook is too large, or the sheet is absent or empty.
    """
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{path} unpacks to more than 500 MiB, which is the limit. Save it as CSV."
            )
    with pd.ExcelFile(path, engine="openpyxl") as book:
        sheets = {name_key(name): name for name in book.sheet_names}
        notes: list[str] = []
        if sheet is not None and name_key(sheet) in sheets:
            chosen = sheets[name_key(sheet)]
        elif sheet is not None and sheet_required:
            raise InputError(f"{path} has no sheet {sheet!r}. {suggest(sheet, book.sheet_names)}")
        else:
            chosen, notes = _choose_sheet(path, book, names)
        cells = _read_sheet(book, chosen, limits.MAX_ROWS + HEAD_ROWS + 1)
        merged_ranges = _merged_ranges(path, book, chosen)
    rows = cells.head(HEAD_ROWS).to_numpy().tolist()
    if not usual_width(rows):
        raise InputError(f"{path}: sheet {chosen!r} is empty. Name another with --sheet.")
    header_row = header_index(rows, names)
    if merged_ranges:
        cells = _fill_merged_cells(cells, merged_ranges, header_row)
    return cells.iloc[header_row + 1 :].set_axis(cells.iloc[header_row].tolist(), axis=1), notes

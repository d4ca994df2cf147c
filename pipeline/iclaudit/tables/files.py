"""Opens a table in whichever format its name says."""

from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from iclaudit.tables import limits, text_files
from iclaudit.tables.workbooks import read_workbook

_SUFFIXES = {
    "parquet": (".parquet", ".pq"),
    "workbook": (".xlsx", ".xlsm"),
    "json": (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz"),
}


def file_format(path: Path) -> str:
    name = path.name.lower()
    return next((kind for kind, ends in _SUFFIXES.items() if name.endswith(ends)), "delimited")


def read_frame(
    path: Path,
    names: Sequence[str],
    *,
    sheet: str | None = None,
    sheet_required: bool = True,
    spelled: Collection[str] | None = (),
    verbatim: bool = False,
) -> tuple[pd.DataFrame, list[str]]:
    """The rows below the header, which is found with the help of `names`; and notes.

    The columns in `spelled`, or all if it is None, stay text where the file holds them as text.
    """
    with limits.reading(path):
        match file_format(path):
            case "parquet":
                layout = pq.read_metadata(path)
                limits.check_size(path, layout.num_rows, layout.num_columns)
                return pd.read_parquet(path), []
            case "workbook":
                return read_workbook(path, names, sheet, sheet_required)
            case "json":
                return text_files.read_json_lines(path, verbatim), []
        return text_files.read_delimited(path, names, None if verbatim else spelled, verbatim), []


def read_cells(path: Path, *, quoted_tabs: bool) -> pd.DataFrame:
    """Every row of a text file that is not blank, as text, header included."""
    with limits.reading(path):
        cells = text_files.read_all_rows(path, quoted_tabs)
    return cells[cells.map(str.strip).ne("").any(axis=1)].fillna("")

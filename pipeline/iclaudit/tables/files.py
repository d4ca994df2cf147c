"""The options for reading a table, and the loading of a file of any format into a DataFrame."""

import dataclasses
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from iclaudit.tables import limits, text_files
from iclaudit.tables.patterns import DecimalMark
from iclaudit.tables.workbooks import read_workbook

# Where a table comes from: the path of a file, or a DataFrame.
Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_SUFFIXES = {
    "parquet": (".parquet", ".pq"),
    "workbook": (".xlsx", ".xlsm"),
    "json": (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz"),
}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The settings for reading a table. Those from `decimal` to `id` are the audit's flags.

    Attributes:
        decimal: The decimal mark, or None to infer it from the cells.
        sheet: The worksheet to read, or None to choose one by its header.
        missing: Further markers of a missing value, such as "?".
        drop_missing: Whether rows with a missing value are left out, and not refused.
        spellings: Whether to "keep" apart or "merge" values that differ only in case, spacing or
            typography. With None, it depends on the model and on how rare a spelling is.
        exclude: The columns that are not features.
        id: The column that names the rows in the output.
        keep_missing: Whether the model may get features with missing values.
        verbatim: Whether every cell stays exactly as typed, as a language model needs. The label
            then holds classes.
        is_users_own: Whether the model is the user's own code, which in production gets the file as
            pandas reads it.
        is_deployed: Whether the model is an example store or an ensemble. In production these are
            `Retrieve` and `Vote`, which take cells as they are.
        has_vectors: Whether a list of numbers in a cell is a vector, and not text.
        string_columns: The columns to load from a CSV file as strings, so that 007 keeps its zeros.
        sheet_required: Whether it is an error if the table does not have the `sheet`.
        only_named: Whether only the columns that were asked for by name will be used.
    """

    decimal: DecimalMark | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()
    drop_missing: bool = False
    spellings: Literal["keep", "merge"] | None = None
    exclude: Sequence[str] = ()
    id: str | None = None
    keep_missing: bool = False
    verbatim: bool = False
    is_users_own: bool = False
    is_deployed: bool = False
    has_vectors: bool = False
    string_columns: Sequence[str] = ()
    sheet_required: bool = True
    only_named: bool = False

    @property
    def keeps_cells(self) -> bool:
        """Whether the model gets uncleaned cells in production, so the audit must not clean any."""
        return self.is_users_own or self.is_deployed

    @property
    def merges_variants(self) -> bool:
        """Whether a query's or pool row's variant spelling, like "leeds", counts as "Leeds"."""
        return self.spellings == "merge" or (self.spellings is None and not self.keeps_cells)


def file_format(path: Path) -> str:
    """Return "parquet", "workbook", "json" or, by default, "delimited", from a `path`'s suffix."""
    name = path.name.lower()
    for format_name, suffixes in _SUFFIXES.items():
        if name.endswith(suffixes):
            return format_name
    return "delimited"


def _parquet_text_lengths(path: Path, name: str) -> Any:
    """Return the length in bytes of each cell in the text column `name` of a Parquet file.

    The column is read dictionary-encoded, so that a repeated text is in memory only once.
    """
    column = pq.read_table(path, columns=[name], read_dictionary=[name]).column(0)
    lengths = [pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks]
    return np.concatenate([[], *(chunk.fill_null(0) for chunk in lengths)])


def _is_text_type(arrow_type: Any) -> bool:
    """Return whether an Arrow type holds strings or bytes, whether dictionary-encoded or not."""
    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    return arrow_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _read_parquet(path: Path, is_unused: Callable[[str], bool]) -> pd.DataFrame:
    """Load a Parquet file, after checking that its size and its long texts are within the limits.

    If there is too much long text, each such column whose name `is_unused` is loaded as all NaN.
    """
    metadata = pq.read_metadata(path)
    limits.check_size(path, metadata.num_rows, metadata.num_columns)
    schema = pq.read_schema(path)
    lengths = {
        field.name: _parquet_text_lengths(path, field.name)
        for field in schema
        if _is_text_type(field.type)
    }
    skipped = limits.long_text_to_skip(path, lengths, is_unused)
    columns = None
    if skipped:
        columns = [name for name in schema.names if name not in skipped]
    return pd.read_parquet(path, columns=columns).assign(**dict.fromkeys(skipped, np.nan))


def without_long_text(
    frame: pd.DataFrame, title: str, is_unused: Callable[[str], bool]
) -> pd.DataFrame:
    """Return a DataFrame whose unused long-text columns are NaN, if it has too much long text.

    Args:
        frame: The table, which is not changed.
        title: The table's name, for the error message.
        is_unused: A function that tells from a column's name that it will not be used.

    Raises:
        InputError: If the columns that are used have too much long text by themselves.
    """
    lengths = {
        name: np.array([len(cell) for cell in column.to_numpy() if isinstance(cell, str)])
        for name, column in frame.items()
        if column.dtype in (object, "category")
    }
    frame = frame.copy(deep=False)
    for name in limits.long_text_to_skip(title, lengths, is_unused):
        frame[name] = np.nan
    return frame


def read_frame(
    path: Path,
    names: Sequence[str],
    options: ReadOptions,
    string_columns: Collection[str] | None,
    is_unused: Callable[[str], bool],
) -> tuple[pd.DataFrame, list[str]]:
    """Load a table file of any supported format into a DataFrame.

    Args:
        path: The file, whose suffix gives its format.
        names: Column names that the user asked for, by which the header row is recognised.
        options: The settings for reading the table.
        string_columns: The columns of a delimited file to load as strings, or None for all.
        is_unused: A function that tells from a column's name that it will not be used. Such a
            column may be emptied to save memory.

    Returns:
        The rows below the header, and notes for the user on how the file was read.

    Raises:
        InputError: If the file is missing, malformed or too large.
    """
    with limits.guarded_read(path):
        match file_format(path):
            case "parquet":
                return _read_parquet(path, is_unused), []
            case "workbook":
                frame, notes = read_workbook(path, names, options.sheet, options.sheet_required)
                return without_long_text(frame, str(path), is_unused), notes
            case "json":
                return text_files.read_json(path, options.verbatim, options.has_vectors), []
        return text_files.read_delimited(path, names, string_columns)

"""Readers for delimited text such as CSV, and for JSON and JSON Lines, whether gzipped or not."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import limits, patterns
from iclaudit.tables.names import (
    HEAD_ROWS,
    header_index,
    header_index_by_names,
    name_key,
    usual_width,
)

_ENCODING = "utf-8-sig"  # This is UTF-8 with an optional byte-order mark.
_DIGIT_CODE = re.compile(patterns.DIGIT_CODE)
_JSON_ADVICE = 'Write a list of objects, or one object a line, as in {"name": 1}.'


def _open_bytes(path: Path) -> Any:
    """Open a file for reading bytes, and decompress it if its `path` ends in .gz."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _open_text(path: Path) -> IO[str]:
    """Open a plain or gzipped file as UTF-8 text, with its line endings left as they are."""
    return io.TextIOWrapper(_open_bytes(path), encoding=_ENCODING, newline="")


def _check_and_count_lines(path: Path) -> int:
    """Count a text file's line breaks, and check that it is neither too large nor binary."""
    size = line_breaks = 0
    with _open_bytes(path) as file:
        while block := file.read(2**22):
            size += len(block)
            line_breaks += block.count(b"\n")
            if size > limits.MAX_BYTES:
                raise InputError(
                    f"{path} unpacks to more than 2 GiB, which is the limit. Use a part of it."
                )
            if b"\0" in block:
                raise InputError(
                    f"{path} is not UTF-8 text, or holds NUL characters. Save it as CSV UTF-8, "
                    "xlsx or Parquet."
                )
    return line_breaks


def _detect_dialect(
    path: Path, names: Sequence[str], quoted_tabs: bool = True
) -> tuple[dict[str, Any], list[list[str]]]:
    """Detect whether a delimited file is separated by tabs, semicolons, bars or commas.

    Args:
        path: The file.
        names: Column names that the user asked for. A separator that sets one apart is preferred.
        quoted_tabs: Whether quotation marks enclose cells if the separator is a tab.

    Returns:
        The `sep` and `quoting` arguments for `pd.read_csv`, and the file's first rows, split so.

    Raises:
        InputError: If no separator gives a table, or the table is too large.
    """
    line_breaks = _check_and_count_lines(path)
    with _open_text(path) as file:
        lines = list(itertools.islice(file, HEAD_ROWS))
    splits = []
    for separator in "\t;|,":  # The comma comes last, because it may be a decimal mark.
        quoting: Any = csv.QUOTE_MINIMAL if quoted_tabs or separator != "\t" else csv.QUOTE_NONE
        rows = list(csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True))
        splits.append(({"sep": separator, "quoting": quoting}, rows))
    multi_column = [(dialect, rows) for dialect, rows in splits if usual_width(rows) > 1]
    # Prose is full of separators, so a split whose header has a known name is preferred. The split
    # at commas is a candidate even with one column, since a file of queries may have only one.
    with_known_name = (
        (dialect, rows)
        for dialect, rows in [*multi_column, splits[-1]]
        if header_index_by_names(rows, names) is not None
    )
    chosen = next(itertools.chain(with_known_name, multi_column), None)
    if chosen is None:
        raise InputError(
            f"{path} is empty, or has no columns separated by commas, semicolons or tabs."
        )
    dialect, rows = chosen
    limits.check_size(path, line_breaks - 1, usual_width(rows))
    return dialect, rows


def _read_csv(path: Path, width: int, **options: Any) -> pd.DataFrame:
    """Call `pd.read_csv` on a file with no header or index, and `width` numbered columns."""
    with _open_bytes(path) as file:
        return pd.read_csv(
            file, header=None, names=range(width), index_col=False, encoding=_ENCODING, **options
        )


def _may_have_lost_spelling(column: pd.Series, has_blank_rows: bool) -> bool:
    """Return whether pandas may have altered a CSV `column`, so that it must be reread as strings.

    pandas turns the words "NA" and "None" into NaN, and a blank row makes floats of integers.
    """
    if column.dtype.kind in "iub":
        return False
    if column.dtype.kind != "f":
        return bool(column.dtype == object or column.hasnans)
    return bool(column.isna().all() or (has_blank_rows and (column.dropna() % 1 == 0).all()))


def _quotes_are_text(path: Path, separator: str, header_row: int, width: int) -> bool:
    """Return whether a delimited file's quotation marks are plain text that encloses no cells.

    Without this check, pandas would silently drop a stray mark, or join all rows up to the next.

    Args:
        path: The file.
        separator: The character between cells. The result can be True only for a tab.
        header_row: The index of the header, above which nothing is checked.
        width: The number of cells in the header.

    Raises:
        InputError: If a mark is left unclosed, and the marks cannot be read as text either.
    """
    # Spaces after a closing mark are harmless, but a strict reader would refuse them.
    padding = re.compile(rf'" +(?={re.escape(separator)}|\s*$)')
    with _open_text(path) as file:
        lines = (padding.sub('"', line) if '" ' in line else line for line in file)
        title_reader = csv.reader(lines, delimiter=separator)
        list(itertools.islice(title_reader, header_row))  # This skips the rows above the header.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        row_count = valid_lines = 0
        with contextlib.suppress(csv.Error):
            for _ in reader:
                row_count += 1
                valid_lines = reader.line_num
    title_lines = title_reader.line_num
    if separator == "\t" and row_count < reader.line_num:
        # Tab-separated files are often written without quoting. Then each line is one whole row.
        with _open_text(path) as file:
            lines = (line for line in itertools.islice(file, title_lines, None) if line.strip())
            if all(line.count(separator) + 1 == width for line in lines):
                return True
    if valid_lines < reader.line_num:
        raise InputError(
            f"{path}, line {title_lines + valid_lines + 1}: a cell starts with a quotation mark "
            'and does not end with one. Enclose the cell in quotation marks, and write "" for '
            "each quotation mark within it."
        )
    return False


def _has_row_names(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the `rows` start with R-style row names, which have no `header` cell."""
    rows = [row for row in rows[: HEAD_ROWS // 2] if row]
    is_wider = all(len(row) == len(header) + 1 for row in rows) and any(row[-1] for row in rows)
    return is_wider and len({row[0] for row in rows}) == len(rows)


def read_delimited(
    path: Path, names: Sequence[str], string_columns: Collection[str] | None
) -> tuple[pd.DataFrame, list[str]]:
    """Load a CSV or similar file into a DataFrame, detecting its separator and its header row.

    Args:
        path: The file, which may be gzipped.
        names: Column names that the user asked for, by which the header row is recognised.
        string_columns: The columns to load as strings, or None for all. Any other column of plain
            numbers is loaded as numbers.

    Returns:
        The rows below the header, and notes for the user on how the file was read.

    Raises:
        InputError: If the file is empty, too large, badly quoted, or has a row that is too long.
    """
    options, rows = _detect_dialect(path, names)
    header_row = header_index(rows, names)
    notes = []
    if _quotes_are_text(path, options["sep"], header_row, len(rows[header_row])):
        options, rows = _detect_dialect(path, names, quoted_tabs=False)
        notes.append(
            f"{path}: its quotation marks do not enclose cells, so they were read as ordinary text."
        )
    header, first_data_rows = rows[header_row], rows[header_row + 1 :]
    # A cell keeps its leading spaces, unless the header also has spaces after its separators.
    with _open_text(path) as file:
        reader = csv.reader(file, delimiter=options["sep"], quoting=options["quoting"])
        header_with_spaces = next(itertools.islice(reader, header_row, None))
    is_padded = header_with_spaces[1:] != header[1:]
    options |= {"skiprows": header_row + 1, "skipinitialspace": is_padded}
    first_column = 0
    if _has_row_names(header, first_data_rows):
        first_column = 1
        header = ["", *header]
        notes.append(
            f"{path}: each row has one more cell than the header. The first cell was taken for "
            "the name of the row, and was left out."
        )
    width = max(map(len, rows[header_row:]))
    as_strings = options | {"dtype": str, "keep_default_na": False, "na_values": [""]}
    if string_columns is None:
        frame = _read_csv(path, width, **as_strings)
    else:
        frame = _read_csv(path, width, float_precision="round_trip", **options)
        string_keys = set(map(name_key, string_columns))
        has_blank_rows = frame.isna().all(axis=1).any()
        to_reread = [
            index
            for index, name in enumerate(header)
            if name_key(name) in string_keys
            or _may_have_lost_spelling(frame[index], has_blank_rows)
            or any(_DIGIT_CODE.fullmatch(row[index]) for row in first_data_rows if index < len(row))
        ]
        if to_reread and len(frame):
            frame[to_reread] = _read_csv(path, width, usecols=to_reread.__contains__, **as_strings)
    is_too_long = frame.iloc[:, len(header) :].notna().any(axis=1)
    if is_too_long.any():
        raise InputError(
            f"{path}, data row {is_too_long.argmax() + 1}: there are more cells than the header "
            "has names. Remove the extra cells, or enclose any cell that contains the separator "
            "in quotation marks."
        )
    data = frame.iloc[:, first_column : len(header)]
    return data.set_axis(header[first_column:], axis=1), notes


def read_cells(path: Path) -> pd.DataFrame:
    """Load every non-blank row of the delimited file at `path` as strings, including any header.

    In a tab-separated file, quotation marks are ordinary text.
    """
    with limits.guarded_read(path):
        options, rows = _detect_dialect(path, (), quoted_tabs=False)
        width = max(map(len, rows))
        cells = _read_csv(path, width, dtype=str, na_filter=False, skipinitialspace=True, **options)
    return cells[cells.map(str.strip).ne("").any(axis=1)].fillna("")


class _FloatWithText(float):
    """A float that keeps the text that it was parsed from, such as "1.50", in its `text`."""

    def __init__(self, text: str) -> None:
        self.text = text


def _json_to_cell(value: Any, verbatim: bool, has_vectors: bool) -> Any:
    """Convert a parsed JSON value to a table cell, in which a list or an object becomes JSON text.

    Args:
        value: The value of one key of a row's object.
        verbatim: Whether true and false become text too.
        has_vectors: Whether a list of numbers becomes an array instead.
    """
    may_be_vector = has_vectors and isinstance(value, list) and len(value) > 0
    if may_be_vector and set(map(type, value)) <= {int, float, _FloatWithText}:
        return np.array(value, np.float64)
    if isinstance(value, list | dict) or (verbatim and isinstance(value, bool)):
        return json.dumps(value, ensure_ascii=False)
    return value.text if isinstance(value, _FloatWithText) else value


def _json_records(path: Path, **options: Any) -> Iterator[tuple[str, Any]]:
    """Yield each record of a JSON list or JSON Lines file, after its location, such as "line 3".

    Args:
        path: The file.
        **options: Arguments for `json.loads`.
    """
    with _open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.lstrip().startswith("["):
                    entries = json.loads(line + file.read(), **options)
                    for entry_number, entry in enumerate(entries, 1):
                        yield f"entry {entry_number}", entry
                elif line.strip():
                    yield f"line {line_number}", json.loads(line.rstrip(), **options)
            except json.JSONDecodeError as error:
                location = f"{path}, line {line_number + error.lineno - 1}"
                raise InputError(f"{location}: {error.msg}. {_JSON_ADVICE}") from None


def read_json(path: Path, verbatim: bool, has_vectors: bool = False) -> pd.DataFrame:
    """Load a JSON list of objects, or JSON Lines, into a DataFrame with a row for each object.

    Args:
        path: The file, which may be gzipped. A key that an object lacks gives a missing value.
        verbatim: Whether decimal fractions, true and false stay text, exactly as they are written.
        has_vectors: Whether a list of numbers becomes an array, and not text.

    Raises:
        InputError: If the file is too large, is not valid JSON, or holds anything but objects.
    """
    _check_and_count_lines(path)
    records: list[dict[str, Any]] = []
    names: set[str] = set()
    for location, record in _json_records(path, parse_float=_FloatWithText if verbatim else None):
        if not isinstance(record, dict):
            raise InputError(f"{path}, {location}: this is not a JSON object. {_JSON_ADVICE}")
        records.append(
            {name: _json_to_cell(value, verbatim, has_vectors) for name, value in record.items()}
        )
        names.update(record)
        limits.check_size(path, len(records), len(names))
    return pd.DataFrame(records, dtype=object)

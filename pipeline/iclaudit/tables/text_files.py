"""Reads CSV and its relatives, and JSON Lines, packed with gzip or not."""

import csv
import gzip
import io
import itertools
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, Any

import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import limits
from iclaudit.tables.headers import HEAD_ROWS, header_position, named_header, usual_width
from iclaudit.tables.names import name_key

_ENCODING = "utf-8-sig"
_JSON_LINES = 'Write JSON Lines: one object a line, as in {"name": 1}.'


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _open(path: Path) -> IO[str]:
    return io.TextIOWrapper(_open_bytes(path), encoding=_ENCODING, newline="")


def _count_lines(path: Path) -> int:
    size = breaks = 0
    with _open_bytes(path) as file:
        while block := file.read(2**22):
            size, breaks = size + len(block), breaks + block.count(b"\n")
            if size > limits.MAX_BYTES:
                raise InputError(
                    f"{path} unpacks to more than 2 GiB, which is the limit. Use a part of it."
                )
            if b"\0" in block:
                raise InputError(
                    f"{path} is not UTF-8 text, or holds NUL characters. Save it as CSV UTF-8, "
                    "xlsx or Parquet."
                )
    return breaks


def _head(
    path: Path, names: Sequence[str], quoted_tabs: bool = True
) -> tuple[dict[str, Any], list[list[str]]]:
    """The separator and its quoting, and the first rows, split by them."""
    breaks = _count_lines(path)
    with _open(path) as file:
        lines = list(itertools.islice(file, HEAD_ROWS))
    splits = []
    for separator in "\t;|,":  # Commas come last: they may be decimal marks.
        quoting: Any = csv.QUOTE_MINIMAL if quoted_tabs or separator != "\t" else csv.QUOTE_NONE
        rows = list(csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True))
        splits.append(({"sep": separator, "quoting": quoting}, rows))
    wide = [split for split in splits if usual_width(split[1]) > 1]
    # Prose is full of separators, so the one that sets a known name apart is believed first.
    named = (split for split in [*wide, splits[-1]] if named_header(split[1], names) is not None)
    if not (found := next(itertools.chain(named, wide), None)):
        raise InputError(
            f"{path} is empty, or has no columns separated by commas, semicolons or tabs."
        )
    limits.check_size(path, breaks - 1, usual_width(found[1]))
    return found


def _read(path: Path, width: int, **options: Any) -> pd.DataFrame:
    with _open_bytes(path) as file:
        return pd.read_csv(
            file, header=None, names=range(width), index_col=False, encoding=_ENCODING, **options
        )


def _lost_spelling(column: pd.Series, has_blank_rows: bool) -> bool:
    """pandas erases the words "NA" and "None", and a blank row makes floats of whole numbers."""
    if column.dtype.kind != "f":
        return column.dtype.kind not in "iub" and (column.dtype == object or column.hasnans)
    return bool(column.isna().all() or (has_blank_rows and (column.dropna() % 1 == 0).all()))


def read_delimited(
    path: Path, names: Sequence[str], spelled: Collection[str] | None, verbatim: bool
) -> pd.DataFrame:
    """Columns of plain numbers come as numbers, unless they are `spelled`; None means all."""
    options, rows = _head(path, names)
    top = header_position(rows, names)
    header, width = rows[top], max(map(len, rows[top:]))
    options |= {"skiprows": top + 1, "skipinitialspace": True}
    if verbatim:
        # A cell's leading space is its own, unless the header too has one after each separator.
        with _open(path) as file:
            typed = next(itertools.islice(csv.reader(file, delimiter=options["sep"]), top, None))
        options["skipinitialspace"] = typed[1:] != header[1:]
    as_text = options | {"dtype": str, "keep_default_na": False, "na_values": [""]}
    if spelled is None:
        frame = _read(path, width, **as_text)
    else:
        frame = _read(path, width, float_precision="round_trip", **options)
        keys, has_blank_rows = set(map(name_key, spelled)), frame.isna().all(axis=1).any()
        again = [
            position
            for position, name in enumerate(header)
            if name_key(name) in keys or _lost_spelling(frame[position], has_blank_rows)
        ]
        if again and len(frame):
            frame[again] = _read(path, width, usecols=again.__contains__, **as_text)
    if (surplus := frame.iloc[:, len(header) :].notna().any(axis=1)).any():
        raise InputError(
            f"{path}, data row {surplus.argmax() + 1}: there are more cells than the header "
            "has names."
        )
    return frame.iloc[:, : len(header)].set_axis(header, axis=1)


def read_all_rows(path: Path, quoted_tabs: bool) -> pd.DataFrame:
    options, rows = _head(path, (), quoted_tabs)
    width = max(map(len, rows))
    return _read(path, width, dtype=str, na_filter=False, skipinitialspace=True, **options)


def _cell(value: Any, verbatim: bool) -> Any:
    if isinstance(value, list | dict) or (verbatim and isinstance(value, bool)):
        return json.dumps(value, ensure_ascii=False)
    return value


def read_json_lines(path: Path, verbatim: bool) -> pd.DataFrame:
    """One object a line. A key that a line lacks is an empty cell."""
    limits.check_size(path, _count_lines(path), 1)
    records: list[dict[str, Any]] = []
    names: set[str] = set()
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, line {number}: {error.msg}. {_JSON_LINES}") from None
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: this is no object. {_JSON_LINES}")
            if verbatim:  # So that 1.50 does not become 1.5.
                typed = json.loads(line, parse_float=str)
                record |= {name: typed[name] for name in record if type(record[name]) is float}
            records.append({name: _cell(value, verbatim) for name, value in record.items()})
            names.update(record)
            limits.check_size(path, len(records), len(names))
    return pd.DataFrame(records, dtype=object)

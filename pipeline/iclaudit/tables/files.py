"""Opens a table as people save it, finding its separator and its header."""

import collections
import contextlib
import csv
import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from iclaudit.support.errors import InputError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 100_000_000
MAX_BYTES = 2 * 2**30
MAX_WORKBOOK_BYTES = 500 * 2**20  # Unzipped.
_HEAD_ROWS = 200
_ENCODING = "utf-8-sig"


def tidy_name(name: Any) -> str:
    text = "" if pd.isna(name) else str(name)
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def name_key(name: Any) -> str:
    """Names match whatever their case and spacing."""
    return tidy_name(name).casefold()


def check_size(source: object, rows: int, columns: int) -> None:
    for what, count, limit in (
        ("rows", rows, MAX_ROWS),
        ("columns", columns, MAX_COLUMNS),
        ("cells", rows * columns, MAX_CELLS),
    ):
        if count > limit:
            raise InputError(
                f"{source} has more than {limit:,} {what}, which is the limit. Use a part of it."
            )


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than 2 GiB, which is the limit. Use a part of it.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", pd.errors.ParserWarning)
            yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as CSV UTF-8, xlsx or Parquet."
        ) from None
    except (
        ValueError,
        KeyError,
        SyntaxError,
        csv.Error,
        zipfile.BadZipFile,
        pa.ArrowException,
        pd.errors.ParserWarning,
    ) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None


def _usual_width(rows: Sequence[Sequence[Any]]) -> int:
    """The commonest length among rows that are not blank; of two, the longer."""
    lengths = collections.Counter(len(row) for row in rows if any(map(tidy_name, row)))
    return max(lengths, key=lambda length: (lengths[length], length), default=0)


def _head(path: Path, quoted_tabs: bool = True) -> tuple[dict[str, Any], list[list[str]]]:
    """The separator's settings and the first rows. Commas come last: they may be decimal marks."""
    with path.open(encoding=_ENCODING, newline="") as file:
        lines = list(itertools.islice(file, _HEAD_ROWS))
    if any("\0" in line for line in lines):
        raise UnicodeError
    for separator in "\t;|,":
        quoting: Any = (
            csv.QUOTE_NONE if separator == "\t" and not quoted_tabs else csv.QUOTE_MINIMAL
        )
        rows = list(csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True))
        if (width := _usual_width(rows)) > 1:
            break
    else:
        raise InputError(
            f"{path} is empty, or has no columns separated by commas, semicolons or tabs."
        )
    with path.open("rb") as file:
        breaks = sum(block.count(b"\n") for block in iter(lambda: file.read(2**24), b""))
    check_size(path, breaks - 1, width)
    return {
        "sep": separator,
        "quoting": quoting,
        "skipinitialspace": True,
        "encoding": _ENCODING,
    }, rows


def _header_position(path: Path, rows: Sequence[Sequence[Any]], names: Sequence[str]) -> int:
    """The first row that holds a known name among others; failing that, the first full one."""
    filled = [[key for key in map(name_key, row) if key] for row in rows]
    width, wanted = _usual_width(filled), set(map(name_key, names))
    if not width:
        raise InputError(f"{path} is empty.")
    named = [i for i, keys in enumerate(filled) if wanted & set(keys) and 2 * len(keys) > width]
    return min(named or [i for i, keys in enumerate(filled) if len(keys) >= width])


def _read_workbook(path: Path) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{path} unpacks to more than 500 MiB, which is the limit. Save it as CSV."
            )
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, engine="openpyxl")
    used = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if not used:
        raise InputError(f"{path} is empty.")
    name, sheet = next(iter(used.items()))
    if len(used) > 1:
        sheet.attrs["note"] = (
            f"{path.name} has {len(used)} sheets; only the first, {name!r}, was read."
        )
    return sheet


def read_frame(path: Path, names: Sequence[str], *, as_text: bool = False) -> pd.DataFrame:
    """The rows below the header, which is found with the help of `names`."""
    with _reading(path):
        suffix = path.suffix.lower()
        if suffix in (".parquet", ".pq"):
            layout = pq.read_metadata(path)
            check_size(path, layout.num_rows, layout.num_columns)
            return pd.read_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            sheet = _read_workbook(path)
            top = _header_position(path, sheet.head(_HEAD_ROWS).to_numpy().tolist(), names)
            return sheet.iloc[top + 1 :].set_axis(list(sheet.iloc[top]), axis=1).infer_objects()

        dialect, rows = _head(path)
        top = _header_position(path, rows, names)
        header, width = rows[top], max(map(len, rows[top:]))
        frame: pd.DataFrame = pd.read_csv(
            path,
            header=None,
            names=range(width),
            skiprows=top + 1,
            index_col=False,
            dtype=str if as_text else None,
            float_precision="round_trip",
            **dialect,
        )
        if (surplus := frame.iloc[:, len(header) :].notna().any(axis=1)).any():
            raise InputError(
                f"{path}, data row {surplus.argmax() + 1}: there are more cells than the header "
                "has names."
            )
        return frame.iloc[:, : len(header)].set_axis(header, axis=1)


def read_cells(path: Path, *, quoted_tabs: bool) -> pd.DataFrame:
    """Every row of a text file that is not blank, as text, header included."""
    with _reading(path):
        dialect, rows = _head(path, quoted_tabs)
        cells: pd.DataFrame = pd.read_csv(
            path,
            header=None,
            names=range(max(map(len, rows))),
            index_col=False,
            dtype=str,
            na_filter=False,
            **dialect,
        )
    return cells[cells.map(str.strip).ne("").any(axis=1)].fillna("")

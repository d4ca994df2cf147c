"""The size limits of a user's table, and the error messages for a file that cannot be read."""

import contextlib
import csv
import gzip
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from iclaudit.support.errors import InputError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 100_000_000
MAX_CLASSES = 1_000
# The size of a file, and of what a .gz file unpacks to.
MAX_BYTES = 2 * 2**30
# The size of a workbook after unzipping.
MAX_WORKBOOK_BYTES = 500 * 2**20
# The magnitude of a number in a feature or a label.
MAX_VALUE = 1e100
# The total length of all texts that are longer than `LONG_TEXT_LENGTH` characters. Parquet files,
# workbooks and DataFrames store a repeated text once, so their own size does not bound this.
MAX_LONG_TEXT = 128 * 2**20
LONG_TEXT_LENGTH = 100


def check_size(source: object, rows: int, columns: int) -> None:
    """Raise an `InputError` if a table has more rows, columns or cells than the limits allow.

    Args:
        source: The table's path or name, for the error message.
        rows: The number of its rows.
        columns: The number of its columns.
    """
    for what, count, limit in (
        ("rows", rows, MAX_ROWS),
        ("columns", columns, MAX_COLUMNS),
        ("cells", rows * columns, MAX_CELLS),
    ):
        if count > limit:
            raise InputError(
                f"{source} has more than {limit:,} {what}, which is the limit. Use a part of it."
            )


def long_text_to_skip(
    source: object, lengths: Mapping[Any, Any], is_unused: Callable[[Any], bool]
) -> list[Any]:
    """Return the unused columns to leave unread, so that a table's long texts fit in the limit.

    The list is empty if the whole table fits.

    Args:
        source: The table's path or name, for the error message.
        lengths: An array of the lengths of its cells, for each text column's name.
        is_unused: A function that tells from a column's name that it will not be used.

    Raises:
        InputError: If the columns that are used have too much long text by themselves.
    """
    sizes = {name: int(each[each > LONG_TEXT_LENGTH].sum()) for name, each in lengths.items()}
    if sum(sizes.values()) <= MAX_LONG_TEXT:
        return []
    used = {name: size for name, size in sizes.items() if not is_unused(name)}
    if sum(used.values()) > MAX_LONG_TEXT:
        raise InputError(
            f"{source} holds {sum(used.values()) >> 20:,} MiB of long texts, and the limit is "
            f"{MAX_LONG_TEXT >> 20} MiB. Leave out {max(used, key=used.__getitem__)!r} with "
            "--exclude, or use a part of the table."
        )
    return [name for name in sizes if sizes[name] and name not in used]


@contextlib.contextmanager
def guarded_read(path: Path) -> Iterator[None]:
    """Check that a file exists and is not too large, and turn parsing errors into `InputError`s.

    Within the `with` block, the `csv` module accepts cells of any length, and warnings are hidden,
    except that a pandas `ParserWarning`, which can mean lost cells, is an error.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than 2 GiB, which is the limit. Use a part of it.")
    previous_cell_limit = csv.field_size_limit(MAX_BYTES - 1)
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
        EOFError,
        OverflowError,
        RecursionError,
        csv.Error,
        gzip.BadGzipFile,
        zlib.error,
        zipfile.BadZipFile,
        pa.ArrowException,
        pd.errors.ParserWarning,
    ) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    finally:
        csv.field_size_limit(previous_cell_limit)

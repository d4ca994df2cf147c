"""How large a table may be, and the errors of a file that cannot be read."""

import contextlib
import csv
import gzip
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa

from iclaudit.support.errors import InputError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 100_000_000
MAX_CLASSES = 1_000
MAX_BYTES = 2 * 2**30  # Of a file, and of what a .gz file unpacks to.
MAX_WORKBOOK_BYTES = 500 * 2**20  # Unzipped.
MAX_VALUE = 1e100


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
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a library raises about the file into an `InputError`."""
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
        EOFError,
        RecursionError,
        csv.Error,
        gzip.BadGzipFile,
        zlib.error,
        zipfile.BadZipFile,
        pa.ArrowException,
        pd.errors.ParserWarning,
    ) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None

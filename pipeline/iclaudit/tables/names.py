"""The matching of column and sheet names, the search for a header row, and quoting for messages."""

import collections
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from iclaudit.support.errors import InputError, shorten, suggest

# The header is looked for in this many of a file's first rows, since titles may stand above it.
HEAD_ROWS = 200
Rows = Sequence[Sequence[Any]]


def tidy_name(name: Any) -> str:
    """Return a `name` as one printable line with single spaces, or "" if it is a missing value."""
    # For a list, `isna` gives an array, which has no truth value.
    text = "" if pd.isna(name) is True else str(name)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " for c in text)
    return " ".join(text.split())


def name_key(name: Any) -> str:
    """Normalise the case, spacing and Unicode form of a `name`, so that names can be compared."""
    return unicodedata.normalize("NFC", tidy_name(name)).casefold()


def find_column(name: str, names: Iterable[str], title: str = "The table") -> str:
    """Return the column name that matches what the user typed, exactly or but for case and spacing.

    Args:
        name: What the user typed.
        names: The table's column names. An exact match among them wins.
        title: The table's name, for the error message.

    Raises:
        InputError: If no column matches, or several do and none exactly.
    """
    known = list(names)
    if tidy_name(name) in known:
        return tidy_name(name)
    found = [each for each in known if name_key(each) == name_key(name)]
    if not found:
        raise InputError(f"{title} has no column {quoted(name)}. {suggest(name, known)}")
    if len(found) > 1:
        raise InputError(f"{title}: {name!r} could be any of {listed(found)}. Spell it exactly.")
    return found[0]


def quoted(value: Any) -> str:
    """Return the `repr` of a `value` for use in a message, with a long string shortened."""
    return repr(shorten(value) if isinstance(value, str) else value)


def listed(items: Iterable[Any]) -> str:
    """Quote the first ten `items` and join them with commas, ending in "..." if there are more."""
    all_items = list(items)
    text = ", ".join(map(quoted, all_items[:10]))
    return f"{text}, ..." if len(all_items) > 10 else text


def usual_width(rows: Rows) -> int:
    """Return the most common length of the non-blank `rows`, the longer in a tie, or 0 if none."""
    counts = collections.Counter(len(row) for row in rows if any(map(tidy_name, row)))
    return max(counts, key=lambda length: (counts[length], length), default=0)


def _filled_cell_keys(rows: Rows) -> list[list[str]]:
    """Return the non-blank cells of each of the `rows`, normalised for comparison with names."""
    return [[key for key in map(name_key, row) if key] for row in rows]


def header_index_by_names(rows: Rows, names: Sequence[str]) -> int | None:
    """Return the index of the first of `rows` that has one of the column `names`, or None.

    A row that fills no more than half the usual number of cells is skipped as a title.
    """
    filled = _filled_cell_keys(rows)
    wanted = set(map(name_key, names))
    width = usual_width(filled)
    for index, keys in enumerate(filled):
        if wanted & set(keys) and 2 * len(keys) > width:
            return index
    return None


def header_index(rows: Rows, names: Sequence[str]) -> int:
    """Return the index of the header among a file's first `rows`.

    The header is the first row that has one of the column `names` and is not a title. Failing that,
    it is the first row that fills at least the usual number of cells.
    """
    index = header_index_by_names(rows, names)
    if index is not None:
        return index
    filled = _filled_cell_keys(rows)
    width = usual_width(filled)
    return next(i for i, keys in enumerate(filled) if len(keys) >= width)

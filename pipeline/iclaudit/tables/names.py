"""Names of columns and sheets, which match whatever their case and spacing, and their header."""

import collections
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from iclaudit.support.errors import InputError, shorten, suggest

HEAD_ROWS = 200  # The header is among these, below any title.
Rows = Sequence[Sequence[Any]]


def tidy_name(name: Any) -> str:
    """`name` on one line, with single spaces."""
    text = "" if pd.isna(name) is True else str(name)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " for c in text)
    return " ".join(text.split())


def name_key(name: Any) -> str:
    """The same for each way to type `name`."""
    return unicodedata.normalize("NFC", tidy_name(name)).casefold()


def find_column(name: str, names: Iterable[str], title: str = "The table") -> str:
    """The one of `names` that the user means by `name`. An exact match comes first."""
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
    """A cell for a message, cut short if it is long."""
    return repr(shorten(value) if isinstance(value, str) else value)


def listed(items: Iterable[Any]) -> str:
    """The first ten, for a message."""
    every = list(items)
    return ", ".join(map(quoted, every[:10])) + (", ..." if every[10:] else "")


def usual_width(rows: Rows) -> int:
    """The commonest length among `rows` that are not blank; of two, the longer."""
    lengths = collections.Counter(len(row) for row in rows if any(map(tidy_name, row)))
    return max(lengths, key=lambda length: (lengths[length], length), default=0)


def _filled(rows: Rows) -> list[list[str]]:
    return [[key for key in map(name_key, row) if key] for row in rows]


def named_header(rows: Rows, names: Sequence[str]) -> int | None:
    """The first of `rows` that holds one of the `names`, and is more than a title."""
    filled = _filled(rows)
    wanted = set(map(name_key, names))
    width = usual_width(filled)
    found = (i for i, keys in enumerate(filled) if wanted & set(keys) and 2 * len(keys) > width)
    return next(found, None)


def header_position(rows: Rows, names: Sequence[str]) -> int:
    """The `named_header`, or else the first full one of `rows`."""
    if (position := named_header(rows, names)) is not None:
        return position
    filled = _filled(rows)
    width = usual_width(filled)
    return next(i for i, keys in enumerate(filled) if len(keys) >= width)

"""Finds the header among the first rows of a file, below any title."""

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

from iclaudit.tables.names import name_key, tidy_name

HEAD_ROWS = 200
Rows: TypeAlias = Sequence[Sequence[Any]]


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

"""Names of columns and sheets, which match whatever their case and spacing."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import pandas as pd

from iclaudit.support.errors import InputError, suggest


def tidy_name(name: Any) -> str:
    text = "" if pd.isna(name) is True else str(name)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " for c in text)
    return " ".join(text.split())


def name_key(name: Any) -> str:
    return unicodedata.normalize("NFC", tidy_name(name)).casefold()


def find_column(name: str, names: Iterable[str], title: str = "The table") -> str:
    """The one of `names` that the user means by `name`."""
    known = {name_key(each): each for each in names}
    if name_key(name) not in known:
        raise InputError(f"{title} has no column {name!r}. {suggest(name, known.values())}")
    return known[name_key(name)]


def listed(items: Iterable[Any]) -> str:
    """The first ten, for a message."""
    every = list(items)
    return ", ".join(f"{item!r:.60}" for item in every[:10]) + (", ..." if every[10:] else "")

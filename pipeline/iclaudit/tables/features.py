"""Decides which columns are features, and of which type. What is left out gets a note."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from iclaudit.core.context import Column, Floats
from iclaudit.support.errors import InputError
from iclaudit.tables import limits, spellings
from iclaudit.tables.categories import read_category, read_like
from iclaudit.tables.cells import matches
from iclaudit.tables.dates import numbers_as_dates
from iclaudit.tables.grid import Grid

Read = tuple[Column, Floats]

_FEWEST_COUNTED = 10
_OTHER_USES = " --exclude leaves the column out, and --categories reads it as categories."


def read_numbers(grid: Grid, name: str, remedy: str = "") -> Read:
    values = grid.numbers(name, remedy)
    return Column(name, "number", (), grid.columns[name].number_dtype()), values


def read_label(grid: Grid, name: str, classify: bool, text: bool) -> Read:
    cells = grid.columns[name]
    if not (classify or text):
        if cells.kind == "dates":
            raise InputError(f"{grid.title}: the label {name!r} holds dates. Use numbers.")
        if cells.kind not in ("text", "truth"):
            return read_numbers(grid, name, " If the column holds classes, pass --classify.")
    if cells.kind == "mixed" and matches(cells.strays, spellings.OTHER_MARKERS).all():
        grid.numbers(name)  # Refuses: beside 0 and 1, a "?" is no third class.
    column, positions = read_category(grid, name, verbatim=text)
    if len(column.values) > limits.MAX_CLASSES:
        raise InputError(
            f"{grid.title}: the label {name!r} has {len(column.values):,} classes, and the limit "
            f"is {limits.MAX_CLASSES:,}. Is it the right column, and does it hold classes?"
        )
    return column, positions


def _flaw(read: Read, seen: dict[int, str]) -> str:
    """Why the column adds nothing, if so."""
    column, values = read
    if np.isnan(values).all():
        return "is empty"
    if np.nanmin(values) == np.nanmax(values):
        return "is constant"
    twin = seen.setdefault(hash((values.tobytes(), column.values)), column.name)
    return f"repeats {twin!r}" if twin != column.name else ""


def _doubt(read: Read) -> str:
    """Why a column of numbers may be no feature, if so."""
    column, values = read
    if not column.is_numeric:
        return ""
    if len(values) >= _FEWEST_COUNTED and values[0] in (0, 1) and (np.diff(values) == 1).all():
        return "counts the rows"
    dated = numbers_as_dates(column.name, values) == "perhaps"
    return "may hold dates saved as numbers" if dated else ""


def _names_rows(words: pd.Series) -> bool:
    """Whether nearly every row differs. In a handful of rows, categories do that too."""
    return bool(words.nunique() > max(0.8 * words.count(), 3))


def _unasked(grid: Grid, name: str, use_text: bool) -> str:
    """Why a column that the user has not named is left out, if it is."""
    cells = grid.columns[name]
    if cells.kind == "dates":
        return "holds dates, and was left out."
    if cells.kind == "numbers" and numbers_as_dates(name, cells.numbers) == "yes":
        return "holds dates saved as numbers, and was left out. To use it, name it in --features."
    if cells.kind == "text" and _names_rows(cells.words):
        return "holds text that differs in nearly every row, and was left out."
    if cells.kind == "text" and not use_text:
        return "holds text, and was left out. To use it, name it in --categories."
    return ""


def read_features(
    grid: Grid, names: Sequence[str], asked: bool, categories: Sequence[str], use_text: bool
) -> list[Read]:
    """`asked` says that the user listed the `names`; `use_text`, that text is categories."""
    features, seen = [], dict[int, str]()
    for name in names:
        cells, named = grid.columns[name], asked or name in categories
        if not named and (reason := _unasked(grid, name, use_text)):
            grid.notes.append(f"Column {name!r} {reason}")
            continue
        declared = use_text and isinstance(cells.raw.dtype, pd.CategoricalDtype)
        if name in categories or declared or cells.kind == "text":
            read = read_category(grid, name)
        elif cells.kind == "dates":
            raise InputError(
                f"{grid.title}: column {name!r} holds dates. Turn them into numbers, or name it "
                "in --categories."
            )
        else:
            read = read_numbers(grid, name, _OTHER_USES)
        if flaw := _flaw(read, seen):
            fate = "kept, as asked" if named else "left out"
            grid.notes.append(f"Column {name!r} {flaw}, and was {fate}.")
        elif not named and (doubt := _doubt(read)):
            grid.notes.append(
                f"Column {name!r} {doubt}, and was kept. If it is no feature, pass "
                f"--exclude={name!r}."
            )
        if named or not flaw:
            features.append(read)
    return features


def read_texts(grid: Grid, names: Sequence[str]) -> list[Read]:
    return [read_like(grid, name, Column(name, "text", (), "str")) for name in names]

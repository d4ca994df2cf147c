"""Classes, categories, text and ids: cells as positions among their column's values."""

import dataclasses
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.core.context import Column, Floats
from iclaudit.tables import spellings
from iclaudit.tables.cells import Cells, matches
from iclaudit.tables.grid import Grid

_PLAIN = {"b": bool, "i": int, "u": int, "f": float}
_TYPOGRAPHY = spellings.FULL_WIDTH | str.maketrans("‘’“”–—", "''\"\"--")


def _key(word: Any) -> str:
    """The same for spellings that differ in case, spacing, typography or a closing full stop."""
    plain = " ".join(str(word).translate(_TYPOGRAPHY).split()).casefold()
    return re.sub(r"(?<=[^\W\d])\.$", "", unicodedata.normalize("NFC", plain))


def _look_up(found: pd.Series, position_of: Any) -> Floats:
    """Asks `position_of` once for each distinct value."""
    codes, distinct = pd.factorize(found)
    return np.array([*map(position_of, distinct), np.nan], np.float64).take(np.asarray(codes))


def _holding(dtype: Any, values: tuple[Any, ...]) -> Any:
    """`dtype`, widened if it cannot hold the values."""
    if isinstance(dtype, pd.CategoricalDtype):
        new = [value for value in values if value not in dtype.categories]
        return pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
    try:
        return dtype if pd.array(values, dtype).tolist() == list(values) else "object"
    except (ValueError, TypeError, OverflowError):
        return "object"


def _numbers(cells: Cells) -> pd.Series:
    """As plain values, with None for the others. Long codes keep the digits that a float loses."""
    plain = _PLAIN[np.dtype(cells.number_dtype()).kind]
    values = [None if np.isnan(number) else plain(number) for number in cells.numbers.tolist()]
    if plain is int:
        for row in np.flatnonzero(np.abs(cells.numbers) >= 2**53):
            if (word := cells.words.iloc[row]).lstrip("-").isdecimal():
                values[row] = int(word)
    return pd.Series(values, dtype=object)


def _survives_as_numbers(cells: Cells) -> bool:
    """Whether Python would write each cell as the table does."""
    if cells.kind not in ("numbers", "truth"):
        return False
    pairs = zip(_numbers(cells), cells.words, strict=True)
    return all(pd.isna(word) if value is None else str(value) == word for value, word in pairs)


def _one_spelling(words: pd.Series, name: str, notes: list[str]) -> pd.Series:
    """Gives words that differ only in case their commonest spelling."""
    counts = words.value_counts(sort=False).sort_index().sort_values(ascending=False, kind="stable")
    usual: dict[str, str] = {}
    others = {w: kept for w in counts.index if (kept := usual.setdefault(_key(w), w)) != w}
    if others:
        word, kept = next(iter(others.items()))
        notes.append(
            f"Column {name!r}: spellings that differ only in case or typography are one value, "
            f"such as {word!r:.60} and {kept!r:.60}."
        )
        words = words.map(lambda word: others.get(word, word))
    return words


def _note_markers(grid: Grid, name: str, numeric: bool) -> None:
    """Among numbers "NA" is a gap and among words it is a word; either may surprise."""
    words = pd.Series(grid.columns[name].words.dropna().unique(), dtype=str)
    usual = np.asarray(words.str.lower().isin(spellings.USUAL_MARKERS))
    for word in words[usual | matches(words, spellings.OTHER_MARKERS)][:1]:
        grid.notes.append(
            f"Column {name!r}: among numbers, {word!r} was read as a missing value."
            if numeric
            else f"Column {name!r}: {word!r} was read as a value like any other. If it marks a "
            f"missing value, pass --missing={word!r}."
        )


def read_category(grid: Grid, name: str, verbatim: bool = False) -> tuple[Column, Floats]:
    """`verbatim` classes go into a prompt, so "true" and "01" stay as they are written."""
    cells = grid.columns[name]
    numeric = cells.kind in ("numbers", "truth")
    if verbatim:
        numeric = _survives_as_numbers(cells)
    elif grid.has_dtypes and numeric:
        numeric = not all(isinstance(cell, str) for cell in cells.raw.dropna().unique())
    found = _numbers(cells) if numeric else _one_spelling(cells.words, name, grid.notes)
    _note_markers(grid, name, numeric)
    values = tuple(sorted(found.dropna().unique().tolist()))
    dtype: Any = cells.number_dtype() if numeric else "str"
    if grid.has_dtypes and cells.kind != "dates":
        dtype = cells.raw.dtype
    positions = _look_up(found, {value: at for at, value in enumerate(values)}.__getitem__)
    return Column(name, "category", values, _holding(dtype, values)), positions


def read_like(grid: Grid, name: str, like: Column) -> tuple[Column, Floats]:
    """Positions among the values of `like`, to which new ones are appended."""
    cells, values = grid.columns[name], list(like.values)
    is_text = like.type == "text"
    if is_text:
        found = cells.raw.astype(str).mask(cells.raw.isna(), "")
    elif values and not isinstance(values[0], str):
        plain = type(values[0])
        typed = [plain(value) if _fits(value, plain) else value for value in _numbers(cells)]
        found = pd.Series(typed, dtype=object)
        found.iloc[cells.strays.index] = cells.words.iloc[cells.strays.index].to_numpy(object)
    else:
        found = cells.words

    def key(value: Any) -> Any:
        return _key(value) if isinstance(value, str) and not is_text else value

    known = {key(value): at for at, value in enumerate(values)}

    def position_of(value: Any) -> int:
        if key(value) not in known:
            known[key(value)] = len(values)
            values.append(value)
        return known[key(value)]

    positions = _look_up(found, position_of)
    longer = tuple(values)
    return dataclasses.replace(like, values=longer, dtype=_holding(like.dtype, longer)), positions


def _fits(value: Any, plain: type) -> bool:
    return value is not None and bool(np.isfinite(value)) and plain(value) == value


def without_unused(column: Column, positions: Floats) -> tuple[Column, Floats]:
    """Forgets the values that only rows since left out had."""
    used = np.unique(positions[~np.isnan(positions)])
    values = tuple(column.values[int(at)] for at in used)
    moved = np.where(np.isnan(positions), np.nan, np.searchsorted(used, positions))
    return dataclasses.replace(column, values=values), moved


def read_ids(grid: Grid, name: str) -> list[Any]:
    cells = grid.columns[name]
    as_text = grid.has_dtypes and isinstance(cells.raw.dtype, pd.StringDtype)
    if not as_text and _survives_as_numbers(cells):
        return list(_numbers(cells))
    return [None if pd.isna(word) else word for word in cells.words]

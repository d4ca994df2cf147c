"""The encoding of a table's classes, categories and text as indices into their distinct values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import patterns
from iclaudit.tables.cells import Cells, matches
from iclaudit.tables.context import Column, Floats
from iclaudit.tables.grid import Grid
from iclaudit.tables.names import quoted
from iclaudit.tables.variants import resolve_variants, variant_key

# A column's description, and its cells, [rows], encoded as a `Context` holds them.
EncodedColumn = tuple[Column, Floats]

_PYTHON_TYPE_OF_DTYPE_KIND = {"b": bool, "i": int, "u": int, "f": float}


def _map_to_codes(values: pd.Series, code_of: Callable[[Any], int]) -> Floats:
    """Map `values` to float codes, calling `code_of` once for each distinct one. NaN stays NaN."""
    indices, distinct = pd.factorize(values)
    # `factorize` gives a missing value the index -1, which selects the NaN at the end.
    return np.array([*map(code_of, distinct), np.nan], np.float64).take(np.asarray(indices))


def _widened_dtype(dtype: Any, values: tuple[Any, ...]) -> Any:
    """Return `dtype` if it can hold all the `values` exactly, or else a wider dtype that can."""
    if isinstance(dtype, pd.CategoricalDtype):
        new = [value for value in values if value not in dtype.categories]
        return pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
    try:
        converted = pd.array(values, dtype)
    except (ValueError, TypeError, OverflowError):
        return "object"
    is_lossless = converted.dtype.kind in "mM" or converted.tolist() == list(values)
    return dtype if is_lossless else "object"


def _python_numbers(cells: Cells) -> pd.Series:
    """Return a column's numbers as Python bools, ints or floats, with None for any other cell.

    An integer that is too long for a float64 is parsed from its text, so that it keeps its digits.
    """
    python_type = _PYTHON_TYPE_OF_DTYPE_KIND[np.dtype(cells.number_dtype()).kind]
    values = [None if np.isnan(each) else python_type(each) for each in cells.numbers.tolist()]
    if python_type is int:
        for row in np.flatnonzero(np.abs(cells.numbers) >= 2**53):
            word = cells.words.iloc[row]
            if word.lstrip("-").isdecimal():
                values[row] = int(word)
    return pd.Series(values, dtype=object)


def _round_trips_as_numbers(cells: Cells) -> bool:
    """Return whether parsing each cell as a number and printing it gives back the cell's text."""
    if cells.kind not in ("numbers", "booleans"):
        return False
    for value, word in zip(_python_numbers(cells), cells.words, strict=True):
        is_same = pd.isna(word) if value is None else str(value) == word
        if not is_same:
            return False
    return True


def holds_digit_codes(cells: Cells) -> bool:
    """Return whether a column holds identifiers that parsing as numbers would alter or merge.

    Examples are 0117, which would lose its zero, and 1.1 beside 1.10, which would become one value.
    """
    if cells.kind == "booleans" or not len(cells.written):
        return False
    if cells.is_digit_code.any():
        return True
    words = cells.words[~np.isnan(cells.numbers)].drop_duplicates()
    # 250 and 250.0 count as one spelling, since saving a file again can turn one into the other.
    spelling_count = words.str.replace(r"[.,]0+$", "", regex=True).nunique()
    return bool(spelling_count > _python_numbers(cells).nunique())


def _text_with_missing(grid: Grid, name: str, is_label: bool) -> pd.Series:
    """Return the exact text of a table's column, with NaN for each cell that counts as missing.

    In a feature of a user's own model, what counts as missing is what pandas would read so, and the
    user gets a note if that includes a word such as "None".

    Args:
        grid: The table.
        name: The column's name.
        is_label: Whether the column is the label.
    """
    cells = grid.columns[name]
    if is_label or not grid.options.is_users_own:
        if cells.kind == "numbers" and not grid.options.verbatim:
            return cells.exact_text.mask(np.isnan(cells.numbers))
        return cells.exact_text.mask(cells.words.isna())
    if grid.format not in ("delimited", "workbook"):
        return cells.exact_text
    is_missing = cells.exact_text.isin(patterns.PANDAS_MARKERS)
    if is_missing.any():
        grid.notes.append(
            f"{grid.title}, column {name!r}: {quoted(cells.exact_text[is_missing].iloc[0])} was "
            "read as a missing value, as pandas reads it."
        )
    return cells.exact_text.mask(is_missing)


def _note_missing_marker(grid: Grid, name: str, values: Sequence[Any]) -> None:
    """Add a note that tells the user whether a cell such as "NA" or "?" was read as missing.

    "NA" is a missing value among numbers and an ordinary word among words. Either may surprise.

    Args:
        grid: The table, which collects the note.
        name: The column's name.
        values: The distinct values that the column was read as having.
    """
    cells = grid.columns[name]
    words = pd.Series(cells.words.dropna().unique(), dtype=str)
    is_standard = np.asarray(words.str.lower().isin(patterns.STANDARD_MARKERS))
    markers = words[is_standard | matches(words, patterns.INFORMAL_MARKER)]
    if markers.empty:
        return
    marker = markers.iloc[0]
    if marker in values:
        grid.notes.append(
            f"Column {name!r}: {quoted(marker)} was read as a value like any other. If it marks "
            f"a missing value, pass --missing={quoted(marker)}."
        )
    elif cells.kind in ("numbers", "booleans"):
        grid.notes.append(
            f"Column {name!r}: among numbers, {quoted(marker)} was read as a missing value."
        )


def _categories_are_numbers(grid: Grid, cells: Cells, is_label: bool) -> bool:
    """Return whether a categorical column's values should be Python numbers, and not strings."""
    if grid.options.verbatim:
        # Classes are written into a prompt, so "true" and "1.50" must stay as they are.
        return _round_trips_as_numbers(cells)
    if cells.kind not in ("numbers", "booleans") or holds_digit_codes(cells):
        return False
    if grid.options.is_users_own and cells.has_markers_unknown_to_pandas and not is_label:
        return False
    return not (grid.has_dtypes and cells.holds_strings)


def read_category(grid: Grid, name: str, is_label: bool = False) -> EncodedColumn:
    """Encode a table's column as a categorical one, with its distinct values in sorted order.

    Args:
        grid: The table, which collects any notes.
        name: The column's name.
        is_label: Whether the column is the label, so that its values are classes.

    Raises:
        InputError: If the column holds vectors, or similar spellings that need --spellings.
    """
    cells = grid.columns[name]
    if cells.are_vectors:
        raise InputError(
            f"{grid.title}: column {name!r} holds vectors, which cannot be read as categories or "
            "classes."
        )
    dtype: Any = "str"
    if _categories_are_numbers(grid, cells, is_label):
        row_values = _python_numbers(cells)
        dtype = cells.number_dtype()
    else:
        row_values = resolve_variants(grid, name, _text_with_missing(grid, name, is_label))
    values = tuple(sorted(row_values.dropna().unique().tolist()))
    _note_missing_marker(grid, name, values)
    if grid.has_dtypes and cells.kind != "dates":
        dtype = cells.raw.dtype
    code_of = {value: code for code, value in enumerate(values)}
    codes = _map_to_codes(row_values, code_of.__getitem__)
    return Column(name, "category", values, _widened_dtype(dtype, values)), codes


def read_text(grid: Grid, name: str) -> EncodedColumn:
    """Encode the text, dates or vectors in column `name` of `grid` as indices of unique values."""
    if grid.columns[name].are_vectors:
        return read_like(grid, name, Column(name, "vector", (), object))
    raw = grid.columns[name].raw
    inferred_dtype = raw.infer_objects().dtype
    if inferred_dtype.kind in "mM":
        dtype = inferred_dtype
    elif grid.has_dtypes:
        dtype = raw.dtype
    else:
        dtype = "str"
    column, codes = read_like(grid, name, Column(name, "text", (), dtype))
    if name in grid.free_text_columns:
        _note_missing_marker(grid, name, column.values)
    return column, codes


def column_text(grid: Grid, name: str) -> pd.Series:
    """Return the cells of the column `name` in the table `grid` as strings, exactly as typed.

    A missing cell is NaN, or an empty string if the table is read verbatim.
    """
    cells = grid.columns[name]
    if grid.options.verbatim:
        return cells.raw.astype(str).mask(cells.raw.isna(), "")
    if name in grid.free_text_columns:
        return cells.exact_text
    return _text_with_missing(grid, name, is_label=False)


def _numbers_or_words(cells: Cells, number_type: type) -> pd.Series:
    """Return a column's numbers, cast to `number_type` where that is exact, and its other words.

    A cell that is not a number stays text, as does a code such as 0117. A missing cell is None.
    """
    numbers = []
    for number in _python_numbers(cells):
        is_exact = number is not None and np.isfinite(number) and number_type(number) == number
        numbers.append(number_type(number) if is_exact else number)
    row_values = pd.Series(numbers, dtype=object)
    is_word = cells.is_digit_code
    is_word[cells.non_numbers.index] = True
    row_values[is_word] = cells.words[is_word].to_numpy(object)
    return row_values


def read_like(
    grid: Grid, name: str, like: Column, *, is_label: bool = False, merge: bool = False
) -> EncodedColumn:
    """Encode a table's column with the codes of an existing non-numeric column, adding new values.

    Args:
        grid: The table, which collects any notes.
        name: The name of the column to encode.
        like: The existing column of categories, text or vectors.
        is_label: Whether the column is the label.
        merge: Whether a category counts as a known one from which it differs only in case, spacing
            or typography.

    Returns:
        A copy of `like` that lists any new values after the known ones, and each row's code.
    """
    cells = grid.columns[name]
    if like.type == "vector":
        try:
            return like.encode(cells.raw)
        except InputError as error:
            raise InputError(f"{grid.title}: {error}") from None
    values = list(like.values)
    if like.type == "text":
        row_values = column_text(grid, name)
    elif not values or isinstance(values[0], str):
        row_values = _text_with_missing(grid, name, is_label)
    elif not is_label and holds_digit_codes(cells):
        # A cell such as 0117 shows that the known numbers were identifiers too.
        values = [str(value) for value in values]
        row_values = _text_with_missing(grid, name, is_label)
    else:
        row_values = _numbers_or_words(cells, type(values[0]))
    code_by_value = {value: code for code, value in enumerate(values)}
    known_spellings = {} if like.type == "text" else {variant_key(each): each for each in values}
    variants = []

    def code_of(value: Any) -> int:
        """Return the code of a `value`, appending it if it is new, and record variant spellings."""
        if value not in code_by_value and known_spellings and variant_key(value) in known_spellings:
            known = known_spellings[variant_key(value)]
            variants.append((value, known))
            if merge:
                value = known
        if value not in code_by_value:
            code_by_value[value] = len(values)
            values.append(value)
        return code_by_value[value]

    codes = _map_to_codes(row_values, code_of)
    if variants:
        variant, known = variants[0]
        if merge:
            outcome, advice = "was read as", "Pass --spellings=keep to keep them apart."
        else:
            outcome, advice = "was kept apart from", "Pass --spellings=merge to read them as one."
        grid.notes.append(
            f"{grid.title}, column {name!r}: {quoted(variant)} {outcome} the table's "
            f"{quoted(known)}. {advice}"
        )
    all_values = tuple(values)
    dtype = _widened_dtype(like.dtype, all_values)
    return dataclasses.replace(like, values=all_values, dtype=dtype), codes


def recode(column: Column, codes: Floats, values: Sequence[Any]) -> EncodedColumn:
    """Re-encode a non-numeric column against another list of distinct values.

    Args:
        column: The column whose `values` the codes refer to.
        codes: [rows]. Each row's index into those values, or NaN.
        values: The new list, which must include every value that some row has.
    """
    new_code_of = {value: code for code, value in enumerate(values)}
    new_codes = _map_to_codes(pd.Series(codes), lambda code: new_code_of[column.values[int(code)]])
    values = tuple(values)
    dtype = _widened_dtype(column.dtype, values)
    return dataclasses.replace(column, values=values, dtype=dtype), new_codes


def read_ids(grid: Grid, name: str) -> list[Any]:
    """Return each row's identifier from the column `name` of `grid`, or None if it is missing.

    The identifiers are numbers if those print exactly as the table spells them, and else strings.
    """
    cells = grid.columns[name]
    has_string_dtype = grid.has_dtypes and isinstance(cells.raw.dtype, pd.StringDtype)
    if not has_string_dtype and _round_trips_as_numbers(cells):
        return list(_python_numbers(cells))
    return [None if pd.isna(word) else word for word in cells.words]

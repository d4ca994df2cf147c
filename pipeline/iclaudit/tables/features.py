"""The choice of a table's feature columns, and the encoding of the features and the label.

Each column that is left out gets a note for the user.
"""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import NoReturn

import numpy as np

from iclaudit.support.errors import InputError
from iclaudit.tables import limits, patterns
from iclaudit.tables.categories import EncodedColumn, holds_digit_codes, read_category, read_text
from iclaudit.tables.cells import Cells, matches
from iclaudit.tables.context import Column, Floats
from iclaudit.tables.grid import Grid

# In fewer rows than this, a real feature may count 1, 2, 3, ... by chance.
_MIN_ROWS_OF_A_COUNTER = 10
# The most values of a category that is spelled with digits, as in "36 months" or 1, 2, 3+.
_MAX_LEVELS = 12
_FEATURE_ADVICE = (
    " You can also leave the column out with --exclude, or read it as categories with --categories."
)
# A spreadsheet saves a date as a serial number, which counts the days since the end of 1899.
_ANY_SERIAL_DATE = (7_306, 73_051)  # 1920 to 2100.
_RECENT_SERIAL_DATE = (36_526, 51_136)  # 2000 to 2040.
_YYYYMMDD_DATE = (19_000_101, 21_001_231)


@dataclasses.dataclass(frozen=True)
class ColumnOptions:
    """The user's flags and the model's needs that decide which columns are features, and how.

    Attributes:
        named: The columns that the user named in --features or --categories.
        categories: The columns that the user named in --categories.
        all_categories: Whether the user passed --categories=all.
        text_as_categories: Whether a text column that the user did not name is used as categories.
        deployed: The columns that the model gets in production, which are therefore kept even if
            they are constant or repeat another.
        passed_through: Those deployed columns that a user's own model gets as pandas reads them,
            although they are not numbers.
        retrieval_keys: The columns of text or vectors by which an example store retrieves its rows.
    """

    named: Collection[str]
    categories: Collection[str]
    all_categories: bool
    text_as_categories: bool
    deployed: Collection[str]
    passed_through: Collection[str] = ()
    retrieval_keys: Collection[str] = ()


def _read_numbers(grid: Grid, name: str, advice: str) -> EncodedColumn:
    """Encode the column `name` as numbers. The error for any other cell ends with the `advice`."""
    values = grid.numbers(name, advice)
    return Column(name, "number", (), grid.columns[name].number_dtype()), values


def _refuse_units(grid: Grid, name: str, advice: str) -> NoReturn:
    """Raise the error for numbers with units in the column `name`, ending with the `advice`."""
    cells = grid.columns[name]
    row = int(cells.non_numbers.index[0])
    raise InputError(
        f"{grid.location(row, name)}: {cells.quoted(row)} is a number with a unit. Remove the "
        f"units from the cells.{advice}"
    )


def _has_few_values(cells: Cells) -> bool:
    """Return whether a column repeats only a few distinct values, as a category does."""
    return cells.words.nunique() <= _MAX_LEVELS and not cells.is_nearly_unique


def read_label(grid: Grid, name: str, classify: bool) -> EncodedColumn:
    """Encode a table's label column, as classes if it holds text or booleans, or else as numbers.

    Args:
        grid: The table, which collects any notes.
        name: The label column's name.
        classify: Whether the label holds classes, whatever its cells look like.

    Raises:
        InputError: If there are too many classes, or if a numeric label has dates, units or words.
    """
    cells = grid.columns[name]
    if not classify:
        advice = " If the column holds classes, pass --classify."
        if cells.kind == "dates":
            raise InputError(
                f"{grid.title}: the label {name!r} holds dates. Convert them to numbers, or choose "
                "another column with --label."
            )
        if cells.has_units and not _has_few_values(cells):
            _refuse_units(grid, name, advice)
        if cells.kind not in ("text", "booleans"):
            return _read_numbers(grid, name, advice)
    if cells.kind == "mixed" and matches(cells.non_numbers, patterns.INFORMAL_MARKER).all():
        # Beside 0 and 1, a "?" is not a third class. This raises the error that suggests --missing.
        grid.numbers(name)
    column, codes = read_category(grid, name, is_label=True)
    if len(column.values) > limits.MAX_CLASSES:
        raise InputError(
            f"{grid.title}: the label {name!r} has {len(column.values):,} classes, and the limit "
            f"is {limits.MAX_CLASSES:,}. Check that --label names the right column, and that the "
            "column holds classes."
        )
    return column, codes


def _why_uninformative(encoded: EncodedColumn, seen: dict[int, str]) -> str:
    """Return a phrase that says a column is empty, constant or a duplicate, or else "".

    Args:
        encoded: The column and its encoded cells.
        seen: The names of the earlier columns, by the hash of their content. This one is added.
    """
    column, values = encoded
    if np.isnan(values).all():
        return "is empty"
    if np.nanmin(values) == np.nanmax(values):
        return "is constant"
    original = seen.setdefault(hash((values.tobytes(), column.values)), column.name)
    return f"repeats {original!r}" if original != column.name else ""


def _is_row_counter(values: Floats) -> bool:
    """Return whether a column's `values` merely number the rows, counting up from 0 or 1."""
    if len(values) < _MIN_ROWS_OF_A_COUNTER:
        return False
    return values[0] in (0, 1) and all(np.diff(values) == 1)


def _holds_numeric_dates(name: str, values: Floats) -> bool:
    """Return whether a column's `values` are dates saved as numbers, such as 45294 or 20240103.

    An income can look the same, so the column's `name` must suggest a date too.
    """
    # Split a name such as "saleDate" or "sale_date" into its words.
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()
    if re.search(patterns.DATE_NAME, words):
        serial_range = _ANY_SERIAL_DATE
    elif re.search(patterns.POSSIBLE_DATE_NAME, words):
        serial_range = _RECENT_SERIAL_DATE
    else:
        return False
    least, most = np.nanmin(values), np.nanmax(values)
    return any(low <= least and most <= high for low, high in (serial_range, _YYYYMMDD_DATE))


def _why_left_out_by_default(grid: Grid, name: str, options: ColumnOptions) -> str:
    """Return why a column of dates or text is not a feature by default, or "" if it is one."""
    cells = grid.columns[name]
    if cells.kind == "dates":
        return "holds dates, and was left out."
    may_be_dates = cells.kind == "numbers" and name not in options.deployed
    if may_be_dates and _holds_numeric_dates(name, cells.numbers):
        return "holds dates saved as numbers, and was left out. To use it, name it in --features."
    if cells.kind == "text" and cells.is_nearly_unique:
        return "holds text that differs in nearly every row, and was left out."
    if cells.kind == "text" and not options.text_as_categories:
        return "holds text, and was left out. To use it, name it in --categories."
    return ""


def is_non_numeric_in_pandas(grid: Grid, name: str) -> bool:
    """Return whether pandas reads the column `name` of the table `grid` as non-numeric or empty.

    Strings that spell numbers in a DataFrame or Parquet file count as non-numeric only if they look
    like identifiers or categories.
    """
    cells = grid.columns[name]
    if cells.kind == "booleans" and np.isnan(cells.numbers).any():
        return True
    if cells.kind in ("text", "dates", "empty") or cells.is_categorical:
        return True
    if cells.kind == "mixed" or not cells.holds_strings:
        return False
    if grid.has_dtypes:
        return holds_digit_codes(cells) or not cells.is_nearly_unique
    return cells.has_markers_unknown_to_pandas


def looks_like_category(cells: Cells) -> bool:
    """Return whether a non-numeric column holds categories, which an attacker's edit may swap.

    Dates, identifiers, free text, measurements with units and empty columns are not categories.
    """
    is_free_text = cells.is_prose and cells.words.nunique() > limits.MAX_CLASSES
    is_measurement = cells.has_units and not _has_few_values(cells)
    return not (
        cells.kind in ("dates", "empty") or cells.is_nearly_unique or is_free_text or is_measurement
    )


def choose_retrieval_keys(
    grid: Grid, names: Sequence[str], named: Collection[str], all_strings: bool
) -> list[str]:
    """Return the names of the free-text and vector columns by which an example store retrieves.

    Args:
        grid: The store's table.
        names: The columns to choose from. If all hold words and none is prose, all are chosen.
        named: The columns that the user named in --features. There, text that differs in nearly
            every row counts as free text, and not as an identifier.
        all_strings: Whether to choose every column of strings, as `Retrieve.fit` does.
    """
    vectors = [name for name in names if grid.columns[name].are_vectors]
    texts = {name: grid.columns[name] for name in names if grid.columns[name].kind == "text"}
    if all_strings:
        strings = [name for name in names if grid.has_dtypes and grid.columns[name].holds_strings]
        return vectors + [n for n in (*texts, *strings) if not grid.columns[n].is_categorical]
    word_columns = {name: cells for name, cells in texts.items() if not cells.has_units}
    free_texts = [
        name
        for name, cells in word_columns.items()
        if (cells.is_prose or (name in named and cells.is_nearly_unique))
        and not _has_few_values(cells)
    ]
    if vectors or free_texts:
        return vectors + free_texts
    return list(word_columns) if len(word_columns) == len(names) else []


def _read_feature(grid: Grid, name: str, options: ColumnOptions) -> EncodedColumn:
    """Encode one feature column as text, categories or numbers, as its cells and `options` say."""
    cells = grid.columns[name]
    if name in options.retrieval_keys:
        return read_text(grid, name)
    if name in options.passed_through and cells.kind != "empty":
        if cells.is_categorical or looks_like_category(cells):
            return read_category(grid, name)
        return read_text(grid, name)
    is_category_by_dtype = options.text_as_categories and cells.is_categorical
    if name in options.categories or is_category_by_dtype or cells.kind == "text":
        return read_category(grid, name)
    if cells.kind == "dates":
        raise InputError(
            f"{grid.title}: column {name!r} holds dates. Convert them to numbers, or name the "
            "column in --categories."
        )
    has_words = not matches(cells.non_numbers, patterns.INFORMAL_MARKER).all()
    if options.all_categories and has_words and _has_few_values(cells):
        return read_category(grid, name)
    return _read_numbers(grid, name, _FEATURE_ADVICE)


def read_features(grid: Grid, names: Sequence[str], options: ColumnOptions) -> list[EncodedColumn]:
    """Select the usable features among a table's columns, and encode them.

    Dates, identifiers, and empty, constant or duplicate columns are left out with a note, unless
    the `options` ask for them.

    Args:
        grid: The table, which collects the notes.
        names: The names of the candidate columns, in the order of the result.
        options: What the user and the model ask of the columns.

    Raises:
        InputError: If a column that should hold numbers has a word, a unit or a date.
    """
    features = []
    seen: dict[int, str] = {}
    requested = {*options.named, *options.passed_through, *options.retrieval_keys}
    for name in names:
        cells = grid.columns[name]
        is_requested = name in requested
        may_keep_units = name in options.categories or name in options.passed_through
        if cells.has_units and not may_keep_units:
            # A few values such as "36 months" can be categories. Any other column with units is
            # refused, since leaving it out as text would lose a numeric feature.
            is_used = is_requested or options.text_as_categories or cells.words.nunique() == 1
            if not (is_used and _has_few_values(cells)):
                _refuse_units(grid, name, _FEATURE_ADVICE)
        if not is_requested:
            reason = _why_left_out_by_default(grid, name, options)
            if reason:
                grid.notes.append(f"Column {name!r} {reason}")
                continue
        column, values = _read_feature(grid, name, options)
        flaw = _why_uninformative((column, values), seen)
        is_kept = is_requested or not flaw or (name in options.deployed and flaw != "is empty")
        if flaw:
            outcome = "kept" if is_kept else "left out"
            grid.notes.append(f"Column {name!r} {flaw}, and was {outcome}.")
        elif not is_requested and column.is_numeric and _is_row_counter(values):
            grid.notes.append(
                f"Column {name!r} counts the rows, and was kept. If it is not a feature, pass "
                f"--exclude={name!r}."
            )
        if is_kept:
            if column.is_numeric:
                _note_digit_codes(grid, name)
            features.append((column, values))
    return features


def _note_digit_codes(grid: Grid, name: str) -> None:
    """Add a note for the user if the numeric column `name` has cells like the zip code 01067."""
    cells = grid.columns[name]
    is_code = cells.is_digit_code
    if is_code.any():
        grid.notes.append(
            f"Column {name!r}: values such as {cells.quoted(int(is_code.argmax()))} were read as "
            "numbers. If they are codes, name the column in --categories."
        )

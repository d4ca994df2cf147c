"""The encoding of the classes in --classes, and of the labels of queries and pool rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import limits
from iclaudit.tables.categories import EncodedColumn, read_like, recode
from iclaudit.tables.cells import matches
from iclaudit.tables.context import Column, Flags
from iclaudit.tables.files import ReadOptions
from iclaudit.tables.grid import Grid
from iclaudit.tables.names import listed, quoted
from iclaudit.tables.patterns import INFORMAL_MARKER, STANDARD_MARKERS
from iclaudit.tables.table import Table


def with_given_classes(table: Table, given: Sequence[Any], options: ReadOptions) -> Table:
    """Return a table whose label has exactly the classes that the user listed, in sorted order.

    Args:
        table: A table with a label of classes.
        given: The values of --classes, which may include classes that no row has.
        options: The table's reading options, under which those values are parsed too.

    Raises:
        InputError: If a row's label is not among the given classes.
    """
    label = table.context.label
    # The list is read as a table of one column, so that "2" means what it means in a cell.
    frame = pd.DataFrame({"class": list(map(str, given))})
    grid = Grid(frame, (), ReadOptions(options.decimal, verbatim=True))
    merge = options.spellings == "merge"
    extended_label, codes = read_like(grid, "class", label, is_label=True, merge=merge)
    classes = {extended_label.values[int(code)] for code in codes[~np.isnan(codes)]}
    is_unlisted = ~np.isin(table.context.y, codes)
    if is_unlisted.any():
        row = int(is_unlisted.argmax())
        raise InputError(
            f"{table.title}, data row {table.rows[row]}: the label "
            f"{quoted(label.spell(table.context.y[row]))} is not among --classes, which are "
            f"{listed(given)}. Correct the label, or add it to --classes."
        )
    if any(isinstance(each, str) for each in classes):
        # Classes share one type, so beside a class such as "other", the class 1 becomes "1".
        label = dataclasses.replace(label, values=tuple(map(str, label.values)))
        classes = set(map(str, classes))
    context = dataclasses.replace(table.context, columns=(*table.context.features, label))
    return dataclasses.replace(table, context=context).with_classes(sorted(classes))


def _may_be_class(value: Any, label: Column) -> bool:
    """Return whether an unseen `value` could be a new class of the `label` column.

    It must have the type of the known classes, and not be a missing marker such as "?" or "N/A".
    """
    word = pd.Series([str(value).strip().lower()])
    is_marker = word.isin(STANDARD_MARKERS).any() or matches(word, INFORMAL_MARKER).any()
    return type(value) is type(label.values[0]) and not is_marker


def _note_unused_labels(grid: Grid, name: str, is_unused: Flags, problem: str) -> None:
    """Add a note that tells the user how many of the queries' labels were ignored, if any were.

    Args:
        grid: The table of queries, which collects the note.
        name: The label column's name.
        is_unused: [rows]. A mask of the ignored labels.
        problem: What is wrong with those labels, as in "are not numbers".
    """
    if is_unused.any():
        row = int(is_unused.argmax())
        grid.notes.append(
            f"{grid.title}: {is_unused.sum()} of {len(grid)} labels {problem}, such as "
            f"{grid.columns[name].quoted(row)} in data row {row + 1}, and were not used."
        )


def read_pool_labels(grid: Grid, name: str, like: Column) -> EncodedColumn:
    """Encode the labels of the rows that an attacker may add, as the main table's are encoded.

    Args:
        grid: The table of those rows, which is called the pool.
        name: The name of its label column.
        like: The main table's label column.

    Raises:
        InputError: If a label is not a class of the main table, or in regression is not a number.
    """
    if like.is_numeric:
        return like, grid.numbers(name)
    _, codes = read_like(grid, name, like, is_label=True, merge=grid.options.merges_variants)
    is_unknown = codes >= len(like.values)
    if is_unknown.any():
        row = int(is_unknown.argmax())
        raise InputError(
            f"{grid.location(row, name)}: {grid.columns[name].quoted(row)} is not a class of the "
            f"main table, whose classes are {listed(like.values)}. Correct it, or list all "
            "classes in --classes."
        )
    return like, codes


def read_query_labels(grid: Grid, name: str, like: Column, add_classes: bool) -> EncodedColumn:
    """Encode the queries' true labels as the main table's are, with NaN for any that is unusable.

    Args:
        grid: The table of queries, which collects any notes.
        name: The name of its label column.
        like: The main table's label column.
        add_classes: Whether a label that the main table lacks is appended as a new class.
    """
    if like.is_numeric:
        cells = grid.columns[name]
        is_word = np.isin(np.arange(len(grid)), cells.non_numbers.index)
        _note_unused_labels(grid, name, is_word, "are not numbers")
        return like, cells.numbers
    # The model never sees a query's own label, so merging its spellings changes no prediction.
    merge = grid.options.spellings != "keep"
    seen, codes = read_like(grid, name, like, is_label=True, merge=merge)
    classes = like.values
    new = tuple(each for each in seen.values[len(classes) :] if _may_be_class(each, like))
    if add_classes and new and len(classes) + len(new) <= limits.MAX_CLASSES:
        classes += new
        grid.notes.append(
            f"{grid.title}: its labels include classes that no row of the main table has: "
            f"{listed(new)}. They count as classes. To prevent that, list the real classes in "
            "--classes."
        )
    unknown_codes = [code for code, value in enumerate(seen.values) if value not in classes]
    is_unknown = np.isin(codes, unknown_codes)
    _note_unused_labels(grid, name, is_unknown, "are not classes of the main table")
    seen = dataclasses.replace(seen, dtype=like.dtype)
    return recode(seen, np.where(is_unknown, np.nan, codes), classes)

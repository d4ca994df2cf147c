"""Classes that the table's rows do not show, and the labels of queries and pools."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import limits
from iclaudit.tables.categories import Read, read_like, with_values
from iclaudit.tables.cells import matches
from iclaudit.tables.context import Column, Flags
from iclaudit.tables.files import Options
from iclaudit.tables.grid import Grid
from iclaudit.tables.names import listed, quoted
from iclaudit.tables.spellings import OTHER_MARKERS, USUAL_MARKERS
from iclaudit.tables.table import Table


def with_given_classes(table: Table, given: Sequence[Any], options: Options) -> Table:
    """The `table` with the classes `given`, read under `options`. Any other class is refused."""
    label = table.context.label
    frame = pd.DataFrame({"class": list(map(str, given))})
    grid = Grid(frame, (), Options(options.decimal, verbatim=True))
    merge = options.spellings == "merge"
    wider, positions = read_like(grid, "class", label, is_label=True, merge=merge)
    classes = {wider.values[int(at)] for at in positions[~np.isnan(positions)]}
    if (is_other := ~np.isin(table.context.y, positions)).any():
        row = int(is_other.argmax())
        raise InputError(
            f"{table.title}, data row {table.rows[row]}: the label "
            f"{quoted(label.spell(table.context.y[row]))} is not among --classes, which are "
            f"{listed(given)}."
        )
    if any(isinstance(each, str) for each in classes):  # Beside "other", 1 is a word too.
        label = dataclasses.replace(label, values=tuple(map(str, label.values)))
        classes = set(map(str, classes))
    context = dataclasses.replace(table.context, columns=(*table.context.features, label))
    return dataclasses.replace(table, context=context).with_classes(sorted(classes))


def _may_be_class(value: Any, like: Column) -> bool:
    """Not "?" or "N/A", and no word among numbers."""
    word = pd.Series([str(value).strip().lower()])
    is_marker = word.isin(USUAL_MARKERS).any() or matches(word, OTHER_MARKERS).any()
    return type(value) is type(like.values[0]) and not is_marker


def _note_unused(grid: Grid, name: str, is_unused: Flags, problem: str) -> None:
    if is_unused.any():
        row = int(is_unused.argmax())
        grid.notes.append(
            f"{grid.title}: {is_unused.sum()} of {len(grid)} labels {problem}, such as "
            f"{grid.columns[name].shown(row)} in data row {row + 1}, and were not used."
        )


def read_pool_labels(grid: Grid, name: str, like: Column) -> Read:
    """The column `name` as the table's label `like`. Any other class is refused."""
    if like.is_numeric:
        return like, grid.numbers(name)
    positions = read_like(grid, name, like, is_label=True, merge=grid.options.merges_variants)[1]
    if (is_unknown := positions >= len(like.values)).any():
        row = int(is_unknown.argmax())
        raise InputError(
            f"{grid.place(row, name)}: {grid.columns[name].shown(row)} is no class of the table. "
            f"Choose from: {listed(like.values)}. Or name all classes in --classes."
        )
    return like, positions


def read_query_labels(grid: Grid, name: str, like: Column, add_classes: bool) -> Read:
    """The column `name` as the table's label `like`, with a gap for what cannot be used.

    With `add_classes`, a label that the table lacks is a further class.
    """
    if like.is_numeric:
        cells = grid.columns[name]
        is_word = np.isin(np.arange(len(grid)), cells.non_numbers.index)
        _note_unused(grid, name, is_word, "are no numbers")
        return like, cells.numbers
    # The model never sees a query's own label, so its spelling is no part of what is deployed.
    merge = grid.options.spellings != "keep"
    seen, positions = read_like(grid, name, like, is_label=True, merge=merge)
    classes = like.values
    new = tuple(each for each in seen.values[len(classes) :] if _may_be_class(each, like))
    if add_classes and new and len(classes) + len(new) <= limits.MAX_CLASSES:
        classes += new
        grid.notes.append(
            f"{grid.title}: its labels show classes that no row of the table has: "
            f"{listed(new)}. They count as classes, unless --classes names them all."
        )
    is_unknown = np.isin(positions, [at for at, v in enumerate(seen.values) if v not in classes])
    _note_unused(grid, name, is_unknown, "are no class of the table")
    seen = dataclasses.replace(seen, dtype=like.dtype)
    return with_values(seen, np.where(is_unknown, np.nan, positions), classes)

"""The result of reading a user's table: its encoded rows, and where each came from in the file."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import limits
from iclaudit.tables.categories import EncodedColumn, column_text, read_ids, recode
from iclaudit.tables.context import Column, Context, Flags, Floats, Indices
from iclaudit.tables.files import ReadOptions, Source
from iclaudit.tables.grid import Grid
from iclaudit.tables.names import listed

_MISSING_VALUE = "the value is missing. Fill it in, or pass --drop_missing."


@dataclasses.dataclass(frozen=True)
class Table:
    """A user's table after reading: its encoded rows, their places in the file, and notes.

    Attributes:
        context: The encoded rows. Its `y` is NaN where a query has no label.
        rows: [rows]. Each row's number among the file's data rows, counted from 1.
        ids: Each row's identifier from the --id column, or None if there is no such column.
        title: What messages call the table, which is its path if it is a file.
        notes: Remarks for the user on how the table was read, and on what was left out.
        rows_in_file: The number of data rows in the file, including any that were dropped.
        reread: A function that reads any column of the file again, by name, as text for all of the
            data rows.
        free_text_columns: The columns in which "None" or "NA" is an ordinary word to every model.
        left_out: The columns that the reader left out unasked, each with the index that it would
            have had among the features.
    """

    context: Context
    rows: Indices
    ids: list[Any] | None
    title: str
    notes: list[str]
    rows_in_file: int
    reread: Callable[[str], pd.Series]
    free_text_columns: Sequence[str]
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def x(self) -> Floats:
        """The encoded features, [rows, features]."""
        return self.context.x

    @property
    def y(self) -> Floats | None:
        """The encoded labels, [rows], or None if any row has no label."""
        return None if np.isnan(self.context.y).any() else self.context.y

    @property
    def features(self) -> list[str]:
        """The names of the feature columns."""
        return [column.name for column in self.context.features]

    @property
    def label(self) -> str:
        """The name of the label column."""
        return self.context.label.name

    def take(self, indices: Indices) -> "Table":
        """Return a table of only the rows at these `indices`, with their row numbers and ids."""
        ids = self.ids
        if ids:
            ids = [ids[index] for index in indices]
        return dataclasses.replace(
            self, context=self.context.take(indices), rows=self.rows[indices], ids=ids
        )

    def column(self, name: str) -> tuple[str, list[str]]:
        """Read the column `name` from the table's source as text, whether or not it is a feature.

        Returns:
            The column's exact name, and its cell in each of this table's rows, exactly as typed.
        """
        cells = self.reread(name)
        return str(cells.name), cells.iloc[self.rows - 1].tolist()

    def with_classes(self, classes: Sequence[Any]) -> "Table":
        """Return the table with its labels re-encoded against `classes`, which must cover them."""
        label, y = recode(self.context.label, self.context.y, classes)
        context = Context((*self.context.features, label), self.x, y)
        return dataclasses.replace(self, context=context)

    def refuse_missing(self) -> None:
        """Raise an `InputError` that locates the first missing feature value, if there is one."""
        is_missing = np.isnan(self.x)
        if is_missing.any():
            row, column = np.argwhere(is_missing)[0]
            location = f"data row {self.rows[row]}, column {self.features[column]!r}"
            raise InputError(f"{self.title}, {location}: {_MISSING_VALUE}")


def _refuse_first_bad_cell(grid: Grid, is_bad: dict[str, Flags], problem: str) -> None:
    """Raise an `InputError` that locates the topmost flagged cell of a table, if any is flagged.

    Args:
        grid: The table.
        is_bad: A mask of the bad cells, [rows], for each column's name.
        problem: What the message says about that cell.
    """
    first_rows = {name: int(mask.argmax()) for name, mask in is_bad.items() if mask.any()}
    if first_rows:
        name = min(first_rows, key=first_rows.__getitem__)
        raise InputError(f"{grid.location(first_rows[name], name)}: {problem}")


def _complete_rows(grid: Grid, encoded: Sequence[EncodedColumn], labelled: bool) -> Flags:
    """Return a mask of the rows that have every required value, and note which rows do not.

    Args:
        grid: The table, whose options say whether features may be missing or rows dropped.
        encoded: The encoded feature columns, and last the label.
        labelled: Whether the label is required.

    Raises:
        InputError: If a value is too large, a required one is missing without --drop_missing, or no
            row is complete.
    """
    drop_missing = grid.options.drop_missing
    required: list[EncodedColumn] = []
    if drop_missing or not grid.options.keep_missing:
        required += encoded[:-1]
    if labelled:
        required.append(encoded[-1])
    is_too_large = {column.name: np.abs(values) > limits.MAX_VALUE for column, values in encoded}
    _refuse_first_bad_cell(
        grid,
        is_too_large,
        f"the value is infinite or beyond {limits.MAX_VALUE:g}. Correct it, or if it marks a "
        "missing value, name it in --missing.",
    )
    is_missing = {column.name: np.isnan(values) for column, values in required}
    if not drop_missing:
        _refuse_first_bad_cell(grid, is_missing, _MISSING_VALUE)
    is_incomplete = np.zeros(len(grid), bool)
    for mask in is_missing.values():
        is_incomplete |= mask
    if is_incomplete.all():
        raise InputError(
            f"{grid.title} has no row without a missing value. Fill in the values, or leave out "
            "the incomplete columns with --exclude."
        )
    if is_incomplete.any():
        grid.notes.append(
            f"{grid.title}: {is_incomplete.sum()} of {len(grid)} rows have missing values, and "
            f"were left out: {listed((np.flatnonzero(is_incomplete) + 1).tolist())}."
        )
    return ~is_incomplete


def _fit_type(column: Column, values: Floats) -> EncodedColumn:
    """Adjust a `column`'s type to the encoded `values` that remain after rows were dropped.

    A non-numeric column loses the distinct values that no row has. A numeric one gets a float dtype
    if a value is missing, and the type "whole" if all its values are integers.
    """
    present = values[~np.isnan(values)]
    if not column.is_numeric:
        return recode(column, values, [column.values[int(code)] for code in np.unique(present)])
    if len(present) < len(values) and np.dtype(column.dtype).kind != "f":
        column = dataclasses.replace(column, dtype="float64")
    if (present == np.round(present)).all():
        column = dataclasses.replace(column, type="whole")
    return column, values


def _reread_column(
    source: Source, names: Sequence[str], options: ReadOptions, row_indices: Indices, name: str
) -> pd.Series:
    """Read one column of a table again, as text exactly as typed, with one cell for each data row.

    Args:
        source: The path of the file, or the DataFrame.
        names: The column names by which the first reading recognised the header.
        options: The settings of the first reading.
        row_indices: The index of each data row among all rows below the header. A verbatim reading
            also keeps rows of units and of nothing but NA, which these indices skip.
        name: The column to read, in any case and spacing.
    """
    grid = Grid(source, names, dataclasses.replace(options, verbatim=True, string_columns=[name]))
    name = grid.find(name)
    return column_text(grid, name).iloc[np.searchsorted(grid.row_indices, row_indices)].rename(name)


def build_table(
    grid: Grid, encoded: Sequence[EncodedColumn], *, labelled: bool, fit_types: bool = False
) -> Table:
    """Assemble encoded columns into a `Table`, dropping or refusing rows with missing values.

    Args:
        grid: The loaded table, which supplies the options, the ids and the notes.
        encoded: The encoded feature columns, and last the label.
        labelled: Whether every row needs a label.
        fit_types: Whether to adjust each column's type and values to the rows that are kept.
    """
    rows = np.flatnonzero(_complete_rows(grid, encoded, labelled))
    encoded = [(column, values[rows]) for column, values in encoded]
    if fit_types:
        encoded = [_fit_type(column, values) for column, values in encoded]
    columns, values = zip(*encoded, strict=True)
    context = Context(columns, np.column_stack(values[:-1]), np.array(values[-1]))
    ids = None
    id_column = grid.options.id
    if id_column is not None and grid.has(id_column):
        all_ids = read_ids(grid, grid.find(id_column))
        ids = [all_ids[row] for row in rows]
        if len(set(ids)) < len(ids) or None in ids:
            grid.notes.append(
                f"{grid.title}: the --id column {id_column!r} has repeated or missing values, so "
                "it does not give each row its own name."
            )
    return Table(
        context=context,
        rows=rows + 1,
        ids=ids,
        title=grid.title,
        notes=list(grid.notes),
        rows_in_file=len(grid),
        reread=functools.partial(
            _reread_column, grid.source, grid.names, grid.options, grid.row_indices
        ),
        free_text_columns=grid.free_text_columns,
    )

"""A table that has been read: its context, and where each row came from."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import limits
from iclaudit.tables.categories import Read, read_ids, texts, with_values
from iclaudit.tables.context import Column, Context, Flags, Floats, Indices
from iclaudit.tables.files import Options, Source
from iclaudit.tables.grid import Grid
from iclaudit.tables.names import listed

_MISSING = "the value is missing. Fill it in, or pass --drop_missing."
_INFINITE = "Correct it, or if it marks a missing value, name it in --missing."


@dataclasses.dataclass(frozen=True)
class Table:
    context: Context  # Its `y` is NaN where a query has no label.
    rows: Indices  # Each row's number among the data rows, from 1.
    ids: list[Any] | None
    title: str
    notes: list[str]
    rows_in_file: int  # Data rows, with those that were dropped.
    reread: Callable[[str], pd.Series]  # Any column of the file as text, for all the data rows.
    prose: Sequence[str]  # See `Grid.prose`.
    # Columns that a guess of ours left out, with their positions among the would-be features.
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def x(self) -> Floats:
        return self.context.x

    @property
    def y(self) -> Floats | None:
        """None unless every row has a label."""
        return None if np.isnan(self.context.y).any() else self.context.y

    @property
    def features(self) -> list[str]:
        return [column.name for column in self.context.features]

    @property
    def label(self) -> str:
        return self.context.label.name

    def take(self, places: Indices) -> "Table":
        """The rows at these `places`, which keep their numbers."""
        ids = self.ids and [self.ids[place] for place in places]
        return dataclasses.replace(
            self, context=self.context.take(places), rows=self.rows[places], ids=ids
        )

    def column(self, name: str) -> tuple[str, list[str]]:
        """Any column of the file, be it no feature: its own name, and these rows' cells."""
        cells = self.reread(name)
        return str(cells.name), cells.iloc[self.rows - 1].tolist()

    def with_classes(self, classes: Sequence[Any]) -> "Table":
        """The table with these `classes`, which include those of its rows."""
        label, y = with_values(self.context.label, self.context.y, classes)
        context = Context((*self.context.features, label), self.x, y)
        return dataclasses.replace(self, context=context)

    def refuse_missing(self) -> None:
        """For a model that cannot take missing features."""
        if (missing := np.isnan(self.x)).any():
            row, column = np.argwhere(missing)[0]
            place = f"data row {self.rows[row]}, column {self.features[column]!r}"
            raise InputError(f"{self.title}, {place}: {_MISSING}")


def _refuse_first(grid: Grid, flawed: dict[str, Flags], problem: str) -> None:
    found = [(int(rows.argmax()), name) for name, rows in flawed.items() if rows.any()]
    if found:
        raise InputError(f"{grid.place(*min(found, key=lambda at: at[0]))}: {problem}")


def _kept_rows(grid: Grid, read: Sequence[Read], labelled: bool) -> Flags:
    """The rows that lack no value that is needed. Others are refused, unless they may be left."""
    drop = grid.options.drop_missing
    needed = [] if grid.options.keep_missing and not drop else list(read[:-1])
    needed += read[-1:] if labelled else []
    too_large = {column.name: np.abs(values) > limits.MAX_VALUE for column, values in read}
    _refuse_first(
        grid, too_large, f"the value is infinite or beyond {limits.MAX_VALUE:g}. {_INFINITE}"
    )
    missing = {column.name: np.isnan(values) for column, values in needed}
    if not drop:
        _refuse_first(grid, missing, _MISSING)
    gaps = np.asarray(np.any([np.zeros(len(grid), bool), *missing.values()], axis=0))
    if gaps.all():
        raise InputError(f"{grid.title} has no row without a missing value.")
    if gaps.any():
        grid.notes.append(
            f"{grid.title}: {gaps.sum()} of {len(gaps)} rows have missing values, and were left "
            f"out: {listed((np.flatnonzero(gaps) + 1).tolist())}."
        )
    return ~gaps


def _settled(column: Column, values: Floats) -> Read:
    """The `column` as the `values` of the rows that were kept show it."""
    present = values[~np.isnan(values)]
    if not column.is_numeric:
        return with_values(column, values, [column.values[int(at)] for at in np.unique(present)])
    if len(present) < len(values) and np.dtype(column.dtype).kind != "f":
        column = dataclasses.replace(column, dtype="float64")
    if (present == np.round(present)).all():
        column = dataclasses.replace(column, type="whole")
    return column, values


def _reread(
    source: Source, names: Sequence[str], options: Options, places: Indices, name: str
) -> pd.Series:
    """Read verbatim, a file also has its rows of units and of NA. `places` pass over those."""
    grid = Grid(source, names, dataclasses.replace(options, verbatim=True, spelled=[name]))
    name = grid.find(name)
    return texts(grid, name).iloc[np.searchsorted(grid.places, places)].rename(name)


def table_from(grid: Grid, read: Sequence[Read], *, labelled: bool, settle: bool = False) -> Table:
    """The columns `read`, label last. To `settle` them is to fit their types to the rows kept."""
    rows = np.flatnonzero(_kept_rows(grid, read, labelled))
    read = [(column, values[rows]) for column, values in read]
    columns, values = zip(*([_settled(*each) for each in read] if settle else read), strict=True)
    context = Context(columns, np.column_stack(values[:-1]), np.array(values[-1]))
    ids = None
    if (id := grid.options.id) is not None and grid.has(id):
        every = read_ids(grid, grid.find(id))
        ids = [every[row] for row in rows]
        if len(set(ids)) < len(ids) or None in ids:
            grid.notes.append(f"{grid.title}: column {id!r} does not give each row its own name.")
    reread = functools.partial(_reread, grid.source, grid.names, grid.options, grid.places)
    notes = list(grid.notes)
    return Table(context, rows + 1, ids, grid.title, notes, len(grid), reread, grid.prose)

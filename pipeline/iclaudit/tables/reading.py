"""From a table's cells to a context. What is left out is reported; what is unclear is refused."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.core.context import Column, Context, Flags, Floats
from iclaudit.support.errors import InputError
from iclaudit.tables import limits
from iclaudit.tables.categories import read_ids, read_like, without_unused
from iclaudit.tables.features import Read, read_features, read_label, read_texts
from iclaudit.tables.grid import Grid, Options, Source
from iclaudit.tables.names import find_column, listed, name_key
from iclaudit.tables.spellings import Decimal
from iclaudit.tables.totals import check_totals

__all__ = ["Decimal", "Source", "Table", "find_column", "read_queries", "read_table"]

_MISSING = "the value is missing. Fill it in, or pass --drop_missing."
_INFINITE = "Correct it, or if it marks a missing value, name it in --missing."


@dataclasses.dataclass(frozen=True)
class Table:
    context: Context  # Its `y` is NaN where a query has no label.
    rows: NDArray[np.int64]  # Each row's number among the data rows, from 1.
    ids: list[Any] | None
    title: str
    notes: list[str]
    rows_in_file: int = 0  # Data rows, with those that were dropped.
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


def _kept_rows(grid: Grid, read: Sequence[Read], needed: Sequence[Read], drop: bool) -> Flags:
    """The rows with a value in each `needed` column. Others are refused, unless `drop`."""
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
    """The column as the rows that were kept show it."""
    if not column.is_numeric:
        return without_unused(column, values)
    present = values[~np.isnan(values)]
    if len(present) < len(values) and np.dtype(column.dtype).kind != "f":
        column = dataclasses.replace(column, dtype="float64")
    if (present == np.round(present)).all():
        column = dataclasses.replace(column, type="whole")
    return column, values


def _table(grid: Grid, read: Sequence[Read], kept: Flags, id: str | None) -> Table:
    """`read` holds only the rows that are `kept`."""
    columns, values = zip(*read, strict=True)
    rows = np.flatnonzero(kept)
    ids = None
    if id is not None:
        every = read_ids(grid, grid.find(id))
        ids = [every[row] for row in rows]
        if len(set(ids)) < len(ids) or None in ids:
            grid.notes.append(f"{grid.title}: column {id!r} does not give each row its own name.")
    context = Context(columns, np.column_stack(values[:-1]), np.array(values[-1]))
    return Table(context, rows + 1, ids, grid.title, grid.notes, len(grid))


def _candidates(
    grid: Grid, features: Sequence[str], categories: Sequence[str], others: dict[str, str]
) -> list[str]:
    """The columns that may be features. `others` have the roles that it gives them."""
    names = list(dict.fromkeys([*map(grid.find, features), *categories]))
    for name in names:
        if name in others:
            raise InputError(f"{name!r} cannot be both {others[name]} and a feature.")
    return names if features else [name for name in grid.columns if name not in others]


def read_table(
    source: Source,
    label: str,
    features: Sequence[str] = (),
    *,
    decimal: Decimal | None = None,
    drop_missing: bool = False,
    keep_missing: bool = False,
    exclude: Sequence[str] = (),
    categories: Sequence[str] | None = None,
    id: str | None = None,
    sheet: str | None = None,
    missing: Sequence[str] = (),
    classify: bool = False,
    text: bool = False,
) -> Table:
    """Without `features`, every column that a model can use is one, unless it adds nothing.

    `text` is for a language model: the label is classes, and each feature is its cell as typed.
    """
    all_text = [name_key(name) for name in categories or ()] == ["all"]
    named = [] if all_text else list(categories or ())
    spelled = [*named, *([label] if classify else []), *([id] if id is not None else [])]
    options = Options(decimal, sheet, missing, spelled, text)
    grid = Grid(source, [label, *features], options)
    label, named = grid.find(label), [grid.find(name) for name in named]
    others = {grid.find(name): "excluded" for name in exclude if _is_column(grid, name)}
    others |= {} if id is None else {grid.find(id): "the id"}
    if label in others:
        raise InputError(f"{label!r} cannot be both the label and {others[label]}.")
    names = _candidates(grid, features, named, others | {label: "the label"})

    if not text:
        check_totals(grid)
    labels = read_label(grid, label, classify, text)
    use_text = all_text or (categories is None and not labels[0].is_numeric)
    read = (
        read_texts(grid, names)
        if text
        else read_features(grid, names, bool(features), named, use_text)
    )
    if not read:
        raise InputError(f"{grid.title} has no column to use as a feature. {' '.join(grid.notes)}")
    read.append(labels)
    needed = [labels] if keep_missing and not drop_missing else read
    kept = _kept_rows(grid, read, needed, drop_missing)
    table = _table(grid, [_settled(column, values[kept]) for column, values in read], kept, id)
    left_out = {name: at for at, name in enumerate(names) if name not in table.features}
    return dataclasses.replace(table, left_out=left_out)


def _is_column(grid: Grid, name: str) -> bool:
    """False for a saved index, which is left out before anyone asks."""
    return grid.has(name) or not name_key(name).startswith("unnamed: ")


def _query_labels(grid: Grid, like: Column, required: bool) -> Floats:
    if not (required or grid.has(like.name)):
        return np.full(len(grid), np.nan)
    name = grid.find(like.name)
    cells = grid.columns[name]
    if like.is_numeric:
        if required:
            return grid.numbers(name)
        values, problem = cells.numbers, "are no numbers"
        unknown = np.isin(np.arange(len(grid)), cells.strays.index)
    else:
        values, problem = read_like(grid, name, like)[1], "are no class of the table"
        unknown = values >= len(like.values)
    if unknown.any():
        row = int(unknown.argmax())
        if required:
            raise InputError(
                f"{grid.place(row, name)}: {cells.shown(row)} is no class of the table. "
                f"Choose from: {listed(like.values)}."
            )
        grid.notes.append(
            f"{grid.title}: {unknown.sum()} of {len(grid)} labels {problem}, such as "
            f"{cells.shown(row)} in data row {row + 1}, and were not used."
        )
    return np.where(unknown, np.nan, values)


def read_queries(
    source: Source,
    like: Table,
    *,
    decimal: Decimal | None = None,
    drop_missing: bool = False,
    keep_missing: bool = False,
    id: str | None = None,
    sheet: str | None = None,
    missing: Sequence[str] = (),
    labelled: bool = False,
) -> Table:
    """Reads the columns of `like`, in any order. The label is optional, unless `labelled`.

    New categories and texts follow the known ones in each column's `values`.
    """
    columns, label = like.context.features, like.context.label
    text = any(column.type == "text" for column in columns)
    spelled = [column.name for column in like.context.columns if not column.is_numeric]
    spelled += [] if id is None else [id]
    options = Options(decimal, sheet, missing, spelled, text, sheet_required=False)
    grid = Grid(source, like.features, options)
    names = [grid.find(column.name) for column in columns]
    if not text:
        check_totals(grid, allow_means=not labelled)  # The average row is a fair question to ask.
    read = [
        (column, grid.numbers(name)) if column.is_numeric else read_like(grid, name, column)
        for name, column in zip(names, columns, strict=True)
    ]
    labels = (label, _query_labels(grid, label, labelled))
    needed = ([] if keep_missing and not drop_missing else read) + ([labels] if labelled else [])
    kept = _kept_rows(grid, [*read, labels], needed, drop_missing)
    read = [(column, values[kept]) for column, values in [*read, labels]]
    return _table(grid, read, kept, id if id is not None and grid.has(id) else None)

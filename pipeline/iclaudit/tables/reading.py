"""From a table's cells to a context. What is left out is reported; what is unclear is refused."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.core.context import Column, Context, Flags, Floats
from iclaudit.support.errors import InputError
from iclaudit.tables import limits
from iclaudit.tables.categories import (
    Read,
    read_ids,
    read_like,
    read_text,
    with_values,
    without_unused,
)
from iclaudit.tables.cells import matches
from iclaudit.tables.features import (
    Wishes,
    is_category,
    is_more_than_numbers,
    read_features,
    read_label,
)
from iclaudit.tables.grid import Grid, Options, Source, Spellings
from iclaudit.tables.names import find_column, listed, name_key, quoted
from iclaudit.tables.spellings import OTHER_MARKERS, USUAL_MARKERS, Decimal
from iclaudit.tables.totals import check_totals
from iclaudit.tables.variants import merges_variants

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
    prose: Sequence[str] = ()  # See `Grid.prose`.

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
    return Table(context, rows + 1, ids, grid.title, list(grid.notes), len(grid), prose=grid.prose)


def _candidates(
    grid: Grid, features: Sequence[str], categories: Sequence[str], others: dict[str, str]
) -> list[str]:
    """The columns that may be features. `others` have the roles that it gives them."""
    names = list(dict.fromkeys([*map(grid.find, features), *categories]))
    for name in names:
        if name in others:
            raise InputError(f"{name!r} cannot be both {others[name]} and a feature.")
    return names if features else [name for name in grid.columns if name not in others]


def _roles(grid: Grid, label: str, exclude: Sequence[str], id: str | None) -> dict[str, str]:
    """The columns that are no features, and what each is."""
    known = [*grid.header, *grid.index]
    # An index that pandas saved may be excluded whether or not this file has one.
    saved = set(map(name_key, known))
    names = [n for n in exclude if name_key(n) in saved or not name_key(n).startswith("unnamed: ")]
    roles = {find_column(name, known, grid.title): "excluded" for name in names}
    if id is not None:
        roles[grid.find(id)] = "the id"
    if label in roles:
        raise InputError(f"{label!r} cannot be both the label and {roles[label]}.")
    return roles | {label: "the label"}


def _offers(grid: Grid, wishes: Wishes, drop_missing: bool) -> Iterator[Wishes]:
    """What to try a user's model on: all that pandas gives it, and then only the likely part."""
    typed = [
        name
        for name in wishes.deployed
        if name not in wishes.categories
        and is_more_than_numbers(grid, name)
        and not (drop_missing and grid.columns[name].kind == "empty")
    ]
    likely = [name for name in typed if name in wishes.named or is_category(grid.columns[name])]
    for names in filter(None, dict.fromkeys([tuple(typed), tuple(likely)])):
        yield dataclasses.replace(wishes, as_typed=names)


def _with_given_classes(table: Table, given: Sequence[Any], options: Options) -> Table:
    """Refuses a row whose class is not among the `given` ones."""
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
    spellings: Spellings | None = None,
    classify: bool = False,
    classes: Sequence[Any] = (),
    text: bool = False,
    takes: Callable[[Context], bool] | None = None,
    later: Sequence[Source] = (),
) -> Table:
    """Reads a table of labelled rows. Parameters that are not listed are the audit's flags.

    Args:
        source: A file or a DataFrame.
        keep_missing: Whether the model may get features with gaps.
        text: For a language model: the label is classes, and each feature is its cell as typed.
        takes: For a user's own model, which gets the table as pandas reads it: whether it runs on
            a context. Text, dates and empty columns that it fails on are read as for our models.
        later: The queries and the pool. A column that one lacks is none that a model is deployed
            on, so it is read as for our models.
    """
    classify = classify or text or bool(classes)
    all_text = [name_key(name) for name in categories or ()] == ["all"]
    named = [] if all_text else list(categories or ())
    spelled = [*named, *([label] if classify else []), *([id] if id is not None else [])]
    options = Options(
        decimal,
        sheet,
        missing,
        spelled,
        verbatim=text,
        spellings=spellings,
        is_users_own=takes is not None,
        exclude=exclude,
        only_named=bool(features),
    )
    grid = Grid(source, [label, *features], options)
    label = grid.find(label)
    named = [grid.find(name) for name in named]
    roles = _roles(grid, label, exclude, id)
    names = _candidates(grid, features, named, roles)
    would_be = names if features else [name for name in grid.header if name not in roles]
    if not text:
        check_totals(grid)
    labels = read_label(grid, label, classify)
    notes = grid.notes

    def table_of(wishes: Wishes) -> Table:
        grid.notes = list(notes)
        read = [read_text(grid, n) for n in names] if text else read_features(grid, names, wishes)
        if not read:
            reasons = " ".join(grid.notes)
            raise InputError(f"{grid.title} has no column to use as a feature. {reasons}")
        read.append(labels)
        needed = [labels] if keep_missing and not drop_missing else read
        kept = _kept_rows(grid, read, needed, drop_missing)
        table = _table(grid, [_settled(column, values[kept]) for column, values in read], kept, id)
        used = set(table.features)
        left_out = {name: at for at, name in enumerate(would_be) if name not in used}
        table = dataclasses.replace(table, left_out=left_out)
        return _with_given_classes(table, classes, options) if classes else table

    deployed = names if takes else []
    for each in later if takes else ():
        other = Grid(each, names, Options(sheet=sheet, verbatim=True, sheet_required=False))
        deployed = [name for name in deployed if other.has(name)]
    use_text = all_text or (categories is None and not labels[0].is_numeric)
    wishes = Wishes(names if features else named, named, all_text, use_text, deployed)
    grid.prose = [n for n in deployed if n in wishes.named and grid.columns[n].is_prose]
    for offer in _offers(grid, wishes, drop_missing):
        table = table_of(offer)
        if takes and takes(table.context):
            return table
    return table_of(wishes)


def _query_labels(grid: Grid, name: str, like: Column, required: bool, add_classes: bool) -> Read:
    """The label column `name`. Unless it is `required`, what cannot be used is a gap."""
    cells = grid.columns[name]
    if like.is_numeric:
        if required:
            return like, grid.numbers(name)
        values = cells.numbers
        problem = "are no numbers"
        unknown = np.isin(np.arange(len(grid)), cells.strays.index)
    else:
        # The model never sees a query's own label, so its spelling is no part of what is deployed.
        merge = merges_variants(grid.options) if required else grid.options.spellings != "keep"
        wider, values = read_like(grid, name, like, is_label=True, merge=merge)
        new = wider.values[len(like.values) :] if add_classes else ()
        new = tuple(each for each in new if _may_be_class(each, like))
        if new and len(like.values) + len(new) <= limits.MAX_CLASSES:
            grid.notes.append(
                f"{grid.title}: its labels show classes that no row of the table has: "
                f"{listed(new)}. They count as classes, unless --classes names them all."
            )
            like = dataclasses.replace(like, values=like.values + new)
        problem = "are no class of the table"
        classes = set(like.values)
        unknown = np.isin(values, [at for at, v in enumerate(wider.values) if v not in classes])
        wider = dataclasses.replace(wider, dtype=like.dtype)
        like, values = with_values(wider, np.where(unknown, np.nan, values), like.values)
    if unknown.any():
        row = int(unknown.argmax())
        if required:
            raise InputError(
                f"{grid.place(row, name)}: {cells.shown(row)} is no class of the table. "
                f"Choose from: {listed(like.values)}. Or name all classes in --classes."
            )
        grid.notes.append(
            f"{grid.title}: {unknown.sum()} of {len(grid)} labels {problem}, such as "
            f"{cells.shown(row)} in data row {row + 1}, and were not used."
        )
    return like, np.where(unknown, np.nan, values)


def _may_be_class(value: Any, like: Column) -> bool:
    """Not "?" or "N/A", and no word among numbers."""
    word = pd.Series([str(value).strip().lower()])
    is_marker = word.isin(USUAL_MARKERS).any() or matches(word, OTHER_MARKERS).any()
    return type(value) is type(like.values[0]) and not is_marker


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
    spellings: Spellings | None = None,
    text: bool = False,
    is_users_own: bool = False,
    labelled: bool = False,
    add_classes: bool = False,
) -> Table:
    """Reads queries or a pool. Parameters that are not listed are those of `read_table`.

    Args:
        like: The table whose columns to read, in any order. New categories, texts and classes
            follow the known ones in each column's `values`.
        is_users_own: Whether the model gets the cells as pandas reads them.
        labelled: Whether each row needs a label.
        add_classes: Whether a label that the table lacks is a further class.
    """
    columns = like.context.features
    spelled = [column.name for column in like.context.columns if not column.is_numeric]
    spelled += [] if id is None else [id]
    options = Options(
        decimal,
        sheet,
        missing,
        spelled,
        verbatim=text,
        sheet_required=False,
        spellings=spellings,
        is_users_own=is_users_own,
        only_named=True,
    )
    grid = Grid(source, like.features, options)
    names = [grid.find(column.name) for column in columns]
    for column, name in zip(columns, names, strict=True):
        if name != column.name and name in (*like.features, like.label):
            raise InputError(f"{grid.title} has a column {name!r}, but none {column.name!r}.")
    grid.prose = [grid.find(name) for name in like.prose]
    if not text:
        check_totals(grid, allow_means=not labelled)  # The average row is a fair question to ask.
    merge = merges_variants(options)
    read = [
        (column, grid.numbers(name))
        if column.is_numeric
        else read_like(grid, name, column, merge=merge)
        for name, column in zip(names, columns, strict=True)
    ]
    labels = (like.context.label, np.full(len(grid), np.nan))
    if labelled or (grid.has(like.label) and grid.find(like.label) not in names):
        labels = _query_labels(grid, grid.find(like.label), labels[0], labelled, add_classes)
    needed = ([] if keep_missing and not drop_missing else read) + ([labels] if labelled else [])
    kept = _kept_rows(grid, [*read, labels], needed, drop_missing)
    read = [(column, values[kept]) for column, values in [*read, labels]]
    table = _table(grid, read, kept, id if id is not None and grid.has(id) else None)
    return dataclasses.replace(table, prose=like.prose)

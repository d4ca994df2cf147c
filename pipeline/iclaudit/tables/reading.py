"""From a table's cells to a context. What is left out is reported; what is unclear is refused."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.support.errors import InputError
from iclaudit.tables.categories import (
    read_like,
    read_text,
)
from iclaudit.tables.context import Context
from iclaudit.tables.features import (
    Wishes,
    is_category,
    is_more_than_numbers,
    read_features,
    read_label,
    texts_to_retrieve_by,
)
from iclaudit.tables.grid import Grid, Options, Source, Spellings
from iclaudit.tables.labels import read_pool_labels, read_query_labels, with_given_classes
from iclaudit.tables.names import find_column, name_key
from iclaudit.tables.spellings import Decimal
from iclaudit.tables.table import Table, kept_rows, settled, table_from
from iclaudit.tables.totals import check_totals
from iclaudit.tables.variants import merges_variants

__all__ = ["Decimal", "Source", "Table", "find_column", "read_column", "read_queries", "read_table"]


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
    keys = set(map(name_key, known))
    names = [n for n in exclude if name_key(n) in keys or not name_key(n).startswith("unnamed: ")]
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
    is_store: bool = False,
    embeds_all_strings: bool = False,
    takes: Callable[[Context], bool] | None = None,
    later: Sequence[Source] = (),
) -> Table:
    """Reads a table of labelled rows. Parameters that are not listed are the audit's flags.

    Args:
        source: A file or a DataFrame.
        keep_missing: Whether the model may get features with gaps.
        text: For a language model: the label is classes, and each feature is its cell as typed.
        is_store: Whether rows are retrieved, so that free text is kept for any model.
        embeds_all_strings: Whether, in a store, any strings are text unless declared categories.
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
        kept = kept_rows(grid, read, needed, drop_missing)
        read = [settled(column, values[kept]) for column, values in read]
        table = table_from(grid, read, kept, id)
        used = set(table.features)
        left_out = {name: at for at, name in enumerate(would_be) if name not in used}
        table = dataclasses.replace(table, left_out=left_out)
        return with_given_classes(table, classes, options) if classes else table

    deployed = names if takes else []
    for each in later if takes else ():
        other = Grid(each, names, Options(sheet=sheet, verbatim=True, sheet_required=False))
        deployed = [name for name in deployed if other.has(name)]
    use_text = all_text or (categories is None and not labels[0].is_numeric)
    wishes = Wishes(names if features else named, named, all_text, use_text, deployed)
    grid.prose = [n for n in deployed if n in wishes.named and grid.columns[n].is_prose]
    if is_store and not (text or all_text):
        free = [name for name in names if name not in named]
        texts = texts_to_retrieve_by(grid, free, embeds_all_strings)
        wishes = dataclasses.replace(wishes, texts=texts)
        grid.prose = [*grid.prose, *texts]
    for offer in _offers(grid, wishes, drop_missing):
        table = table_of(offer)
        if takes and takes(table.context):
            return table
    return table_of(wishes)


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
    if labelled:
        labels = read_pool_labels(grid, grid.find(like.label), like.context.label)
    elif grid.has(like.label) and grid.find(like.label) not in names:
        labels = read_query_labels(grid, grid.find(like.label), like.context.label, add_classes)
    needed = ([] if keep_missing and not drop_missing else read) + ([labels] if labelled else [])
    kept = kept_rows(grid, [*read, labels], needed, drop_missing)
    read = [(column, values[kept]) for column, values in [*read, labels]]
    table = table_from(grid, read, kept, id if id is not None and grid.has(id) else None)
    return dataclasses.replace(table, prose=like.prose)


def read_column(
    source: Source, table: Table, name: str, sheet: str | None
) -> tuple[str, list[str]]:
    """A further column of the `table` that was read from `source`: its name, and its cells."""
    grid = Grid(source, [name], Options(sheet=sheet, verbatim=True, sheet_required=False))
    column, codes = read_text(grid, grid.find(name))
    return column.name, [str(column.spell(code)) for code in codes[table.rows - 1]]

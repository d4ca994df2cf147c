"""The entry points that read a user's labelled table, and then queries that share its columns.

Whatever is left out gets a note for the user, and whatever is ambiguous raises an `InputError`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.support.errors import InputError
from iclaudit.tables.categories import read_like, read_text
from iclaudit.tables.context import Context
from iclaudit.tables.features import (
    ColumnOptions,
    choose_retrieval_keys,
    is_non_numeric_in_pandas,
    looks_like_category,
    read_features,
    read_label,
)
from iclaudit.tables.files import ReadOptions, Source
from iclaudit.tables.grid import Grid
from iclaudit.tables.labels import read_pool_labels, read_query_labels, with_given_classes
from iclaudit.tables.names import find_column, name_key
from iclaudit.tables.table import Table, build_table
from iclaudit.tables.totals import check_totals


def _candidate_features(
    grid: Grid, features: Sequence[str], categories: Sequence[str], roles: dict[str, str]
) -> list[str]:
    """Return the names of the columns that may be features: those named, or else all unclaimed.

    Args:
        grid: The table.
        features: The names in --features, as the user typed them.
        categories: The exact names of the columns in --categories.
        roles: The role, such as "the label", of each column that cannot be a feature.

    Raises:
        InputError: If a column that the user named as a feature has another role.
    """
    named = list(dict.fromkeys([*map(grid.find, features), *categories]))
    for name in named:
        if name in roles:
            raise InputError(
                f"The column {name!r} cannot be both {roles[name]} and a feature. Name it in only "
                "one flag."
            )
    if features:
        return named
    return [name for name in grid.columns if name not in roles]


def _non_feature_roles(grid: Grid, label: str) -> dict[str, str]:
    """Map each column that cannot be a feature to its role: "excluded", "the id" or "the label"."""
    known = [*grid.header, *grid.index_names]
    known_keys = set(map(name_key, known))
    # An index that pandas saved as "Unnamed: 0" may be excluded whether or not this file has one.
    excluded = [
        name
        for name in grid.options.exclude
        if name_key(name) in known_keys or not name_key(name).startswith("unnamed: ")
    ]
    roles = {find_column(name, known, grid.title): "excluded" for name in excluded}
    if grid.options.id is not None:
        roles[grid.find(grid.options.id)] = "the id"
    if label in roles:
        raise InputError(
            f"The column {label!r} cannot be both the label and {roles[label]}. Name it in only "
            "one flag."
        )
    return roles | {label: "the label"}


def _options_to_try(grid: Grid, options: ColumnOptions) -> Iterator[ColumnOptions]:
    """Yield the choices of non-numeric columns to try on a user's own model, the largest first.

    The first choice passes on every non-numeric column that pandas would give the model. The second
    passes on only the categories and the columns that the user named. An empty or repeated choice
    is skipped.
    """
    non_numeric = tuple(
        name
        for name in options.deployed
        if name not in options.categories
        and is_non_numeric_in_pandas(grid, name)
        # With --drop_missing, an empty column would leave no rows.
        and not (grid.options.drop_missing and grid.columns[name].kind == "empty")
    )
    likely_usable = tuple(
        name
        for name in non_numeric
        if name in options.named or looks_like_category(grid.columns[name])
    )
    if non_numeric:
        yield dataclasses.replace(options, passed_through=non_numeric)
    if likely_usable and likely_usable != non_numeric:
        yield dataclasses.replace(options, passed_through=likely_usable)


def _deployed_columns(
    names: Sequence[str], later: Sequence[Source], options: ReadOptions
) -> list[str]:
    """Return the columns that the model gets unchanged in production, so the audit must keep them.

    A built-in model has none. For any other, they are the candidates that every later table has.

    Args:
        names: The columns that may be features.
        later: The tables that will be read next, which are the queries and the pool.
        options: The settings for reading the main table.
    """
    if not options.keeps_cells or not names:
        return []
    verbatim = ReadOptions(
        sheet=options.sheet, verbatim=True, sheet_required=False, has_vectors=options.has_vectors
    )
    deployed = list(names)
    for source in later:
        other = Grid(source, names, verbatim)
        deployed = [name for name in deployed if other.has(name)]
    return deployed


def read_table(
    source: Source,
    label: str,
    features: Sequence[str] = (),
    *,
    categories: Sequence[str] | None = None,
    classify: bool = False,
    classes: Sequence[Any] = (),
    keeps_text: str | None = None,
    takes: Callable[[Context], bool] | None = None,
    later: Sequence[Source] = (),
    **read_options: Any,
) -> Table:
    """Read labelled rows from a file or a DataFrame, and choose and encode their features.

    Args:
        source: The path of the file, or the DataFrame.
        label: The name of the label column. Names match whatever their case and spacing.
        features: The names of the feature columns. By default, every usable column is a feature.
        categories: The columns to read as categories, or ["all"]. With None, text columns are
            categories if the label holds classes, and are otherwise left out.
        classify: Whether the label holds classes even if its cells are numbers.
        classes: All the label's classes, including any that no row has.
        keeps_text: For a model that retrieves rows by similarity, which string columns stay free
            text: "prose" or "all strings", as in `Traits.text_columns`.
        takes: For a user's own model, a function that tells whether the model runs on a context.
            Such a model gets the table as pandas reads it. Text, dates and empty columns that it
            fails on are read as for a built-in model.
        later: The queries and the pool. A column that one of them lacks cannot be an input of the
            model in production, so it is read as for a built-in model.
        **read_options: Fields of `ReadOptions`, such as `decimal` or `drop_missing`.

    Raises:
        InputError: If the table cannot be read, is ambiguous, or has no usable feature.
    """
    verbatim = read_options.get("verbatim", False)
    classify = classify or verbatim or bool(classes)
    category_names = [] if categories is None else list(categories)
    all_categories = [name_key(name) for name in category_names] == ["all"]
    if all_categories:
        category_names = []
    options = ReadOptions(
        **read_options,
        string_columns=[*category_names, label] if classify else category_names,
        is_users_own=bool(takes),
        has_vectors=bool(keeps_text),
        only_named=bool(features),
    )
    grid = Grid(source, [label, *features], options)
    label = grid.find(label)
    category_names = [grid.find(name) for name in category_names]
    roles = _non_feature_roles(grid, label)
    names = _candidate_features(grid, features, category_names, roles)
    # Unlike `names`, these include the unnamed columns, which pandas would give a model too.
    all_inputs = names if features else [name for name in grid.header if name not in roles]
    if not verbatim:
        check_totals(grid)
    label_column, y = read_label(grid, label, classify)
    notes_so_far = grid.notes

    def table_with(column_options: ColumnOptions) -> Table:
        """Build the table for one choice of feature columns, dropping an earlier choice's notes."""
        grid.notes = list(notes_so_far)
        if verbatim:
            encoded = [read_text(grid, name) for name in names]
        else:
            encoded = read_features(grid, names, column_options)
        if not encoded:
            reasons = " ".join(grid.notes)
            raise InputError(f"{grid.title} has no column to use as a feature. {reasons}")
        table = build_table(grid, [*encoded, (label_column, y)], labelled=True, fit_types=True)
        used = set(table.features)
        left_out = {name: index for index, name in enumerate(all_inputs) if name not in used}
        table = dataclasses.replace(table, left_out=left_out)
        return with_given_classes(table, classes, options) if classes else table

    column_options = ColumnOptions(
        named=names if features else category_names,
        categories=category_names,
        all_categories=all_categories,
        text_as_categories=all_categories or (categories is None and not label_column.is_numeric),
        deployed=_deployed_columns(names, later, options),
    )
    if takes:
        grid.free_text_columns = [
            name
            for name in column_options.deployed
            if name in column_options.named and grid.columns[name].is_prose
        ]
    if keeps_text and not verbatim:
        candidates = [name for name in names if name not in category_names]
        if all_categories:
            candidates = [name for name in candidates if grid.columns[name].are_vectors]
        all_strings = keeps_text == "all strings"
        keys = choose_retrieval_keys(grid, candidates, column_options.named, all_strings)
        column_options = dataclasses.replace(column_options, retrieval_keys=keys)
        grid.free_text_columns = [*grid.free_text_columns, *keys]
    if takes:
        for attempt in _options_to_try(grid, column_options):
            table = table_with(attempt)
            if takes(table.context):
                return table
    return table_with(column_options)


def _find_feature(grid: Grid, name: str) -> str:
    """Return the exact name of a feature's column in a table of queries, or suggest --exclude."""
    try:
        return grid.find(name)
    except InputError as error:
        if grid.has(name):  # Several columns match, and the error already says what to do.
            raise
        raise InputError(f"{error} If it is not a feature, pass --exclude={name!r}.") from None


def read_queries(
    source: Source,
    like: Table,
    *,
    labelled: bool = False,
    add_classes: bool = False,
    **read_options: Any,
) -> Table:
    """Read queries, or the pool of rows that an attacker may add, with an earlier table's encoding.

    Args:
        source: The path of the file, or the DataFrame.
        like: The earlier table, whose feature columns the source must have, in any order. New
            categories, texts and classes follow the known ones in each column's `values`.
        labelled: Whether every row needs a valid label. If not, an unusable label becomes NaN.
        add_classes: Whether a label that the earlier table lacks is appended as a new class.
        **read_options: Fields of `ReadOptions`, such as `decimal` or `drop_missing`.

    Raises:
        InputError: If the table cannot be read, lacks a column, or has a cell that does not fit.
    """
    columns = like.context.features
    options = ReadOptions(
        **read_options,
        string_columns=[column.name for column in like.context.columns if not column.is_numeric],
        sheet_required=False,
        only_named=True,
        has_vectors=any(column.type == "vector" for column in columns),
    )
    grid = Grid(source, like.features, options)
    names = [_find_feature(grid, column.name) for column in columns]
    for column, name in zip(columns, names, strict=True):
        # If the earlier table has both "p95" and "P95", neither may stand in for the other.
        if name != column.name and name in (*like.features, like.label):
            raise InputError(
                f"{grid.title} has a column {name!r}, but none called {column.name!r}. These are "
                "two different columns of the main table, so add the missing one."
            )
    grid.free_text_columns = [grid.find(name) for name in like.free_text_columns]
    if not options.verbatim:
        # The mean of the rows is a reasonable query, though not a reasonable labelled row.
        check_totals(grid, allow_means=not labelled)
    encoded = []
    for name, column in zip(names, columns, strict=True):
        if column.is_numeric:
            encoded.append((column, grid.numbers(name)))
        else:
            encoded.append(read_like(grid, name, column, merge=options.merges_variants))
    if labelled and add_classes and not like.context.label.is_numeric:
        labels = read_query_labels(grid, grid.find(like.label), like.context.label, add_classes)
    elif labelled:
        labels = read_pool_labels(grid, grid.find(like.label), like.context.label)
    elif grid.has(like.label) and grid.find(like.label) not in names:
        labels = read_query_labels(grid, grid.find(like.label), like.context.label, add_classes)
    else:
        labels = (like.context.label, np.full(len(grid), np.nan))
    table = build_table(grid, [*encoded, labels], labelled=labelled)
    return dataclasses.replace(table, free_text_columns=like.free_text_columns)

"""Reads an audit's table, queries, pool and old table, and encodes them all in the same way."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model
from iclaudit.audit.families.common.encoding import column_of, is_encoded_by_iclaudit
from iclaudit.audit.settings import MAX_QUERIES, AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Column, Context, Flags, Sources, decode, encode
from iclaudit.tables.files import Source
from iclaudit.tables.names import listed
from iclaudit.tables.reading import read_queries, read_table
from iclaudit.tables.settings import CELL_OPTIONS
from iclaudit.tables.table import Table
from iclaudit.tables.where import rows_where

_MIN_ROWS = 3
_BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}


class AuditInputs(NamedTuple):
    """The tables that an audit reads, with their categories and classes encoded alike.

    Attributes:
        table: The rows that the model learns from, before any are held out.
        queries: The rows to predict, if --queries gave them.
        pool: The only rows that the attacker may add, if --pool gave them.
        old: The older table of --since. Its columns may have values that the others lack.
        eligible: For each row of `table`, whether --where lets it be held out as a query.
    """

    table: Table
    queries: Table | None
    pool: Table | None
    old: Table | None = None
    eligible: Flags | None = None

    @property
    def current_tables(self) -> list[Table]:
        """The main table, and the queries and the pool if they were given."""
        return [each for each in (self.table, self.queries, self.pool) if each is not None]


def _with_columns_of(table: Table, latest: Table) -> Table:
    """Return `table` with the column definitions of `latest`, and its classes sorted.

    A table that was read later appends any new categories, texts or classes to the known ones, so
    the codes in an earlier table stay valid.
    """
    context = dataclasses.replace(table.context, columns=latest.context.columns)
    table = dataclasses.replace(table, context=context)
    return table.with_classes(sorted(context.classes)) if context.classes else table


def _with_numeric_label(table: Table) -> Table:
    """Return the `table` with its true-or-false label as 1 and 0, and refuse any other classes."""
    context = table.context
    numbers = [_BOOLEAN_VALUES.get(str(value).strip().lower()) for value in context.classes]
    if None in numbers:
        raise InputError(
            f"--move, --threshold and --direction are for numbers, but {table.label!r} is read as "
            f"the classes {listed(context.classes)}. Leave them out, or use --to=CLASS."
        )
    # A missing label gets the index -1, and so stays NaN.
    y = np.array([*numbers, np.nan])[np.nan_to_num(context.y, nan=-1).astype(int)]
    dtype = "bool" if isinstance(context.classes[0], bool) else "float64"
    columns = (*context.features, Column(table.label, "whole", dtype=dtype))
    return dataclasses.replace(table, context=Context(columns, context.x, y))


def read_inputs(
    source: Source,
    label: str,
    queries: Source | None,
    pool: Source | None,
    model: Model,
    settings: AuditSettings,
    since: Source | None = None,
) -> AuditInputs:
    """Read an audit's tables, each a file or a DataFrame, in the form that the model takes.

    Args:
        source: The main table.
        label: The name of the column to predict.
        queries: The rows to predict, or None if some will be held out.
        pool: The only rows that the attacker may add.
        model: The audited model, whose traits decide how text and missing values are read.
        settings: The audit's settings.
        since: An older version of the main table.

    Raises:
        InputError: If a table cannot be read, or cannot be audited.
    """
    # Such a model is deployed as a `Retrieve` or a `Vote`, so must see the cells as those do.
    is_deployed = model.traits.takes_sources or settings.vote is not None
    reading: dict[str, Any] = {name: getattr(settings, name) for name in (*CELL_OPTIONS, "id")}
    reading |= {"keep_missing": model.traits.takes_missing, "verbatim": model.traits.reads_text}
    reading["is_deployed"] = is_deployed

    def model_accepts(context: Context) -> bool:
        order = np.random.default_rng(settings.seed).permutation(len(context))
        drawn = context.take(np.sort(order[: settings.context_rows]))
        return hooks.refusal_of(model, drawn) is None

    # Each table is read with the columns of the one before it, to which it may add values.
    latest = table = read_table(
        source,
        label,
        settings.features,
        exclude=[*settings.exclude, *filter(None, [settings.source])],
        keeps_text=model.traits.text_columns,
        categories=settings.categories,
        classify=settings.classify or model.traits.classifies or settings.to is not None,
        classes=settings.classes,
        takes=model_accepts if model.traits.is_users_own else None,
        later=[each for each in (queries, pool) if each is not None],
        **reading,
    )
    reading["is_users_own"] = model.traits.is_users_own
    query_table = pool_table = None
    if queries is not None:
        add_classes = not (settings.classes or settings.asks_for_numbers)
        latest = query_table = read_queries(queries, latest, add_classes=add_classes, **reading)
        if settings.where:
            matches = rows_where(query_table, settings.where, settings.spellings)
            query_table = query_table.take(np.flatnonzero(matches))
        if len(query_table.rows) > MAX_QUERIES:
            raise InputError(
                f"There are {len(query_table.rows):,} queries, and the limit is {MAX_QUERIES:,}. "
                "Give fewer in --queries, or select some with --where."
            )
    if pool is not None:
        latest = pool_table = read_queries(pool, latest, labelled=True, **reading)
    classes = latest.context.classes
    min_rows = 2 if model.traits.reads_text else _MIN_ROWS
    if len(table.context) < min_rows:
        raise InputError(f"An audit needs at least {min_rows} rows.")
    if len(classes) < 2 and not np.ptp(table.context.y):
        raise InputError(
            "An audit needs a label that varies, or else --classes to name all of its classes."
        )
    # With a classifier, a goal on a number applies to a probability, so the classes stay.
    needs_numbers = classes and settings.asks_for_numbers and not model.traits.classifies

    def aligned(each: Table) -> Table:
        each = _with_columns_of(each, latest)
        return _with_numeric_label(each) if needs_numbers else each

    old = None
    if since is not None:
        old = read_queries(since, latest, add_classes=True, labelled=True, **reading)
        if classes:  # A class that only the old table has must not enter the audit.
            old = old.with_classes([*sorted(classes), *old.context.classes[len(classes) :]])
        old = _with_numeric_label(old) if needs_numbers else old
    eligible = None
    if settings.where and queries is None:
        eligible = rows_where(table, settings.where, settings.spellings)
    inputs = AuditInputs(
        aligned(table),
        aligned(query_table) if query_table else None,
        aligned(pool_table) if pool_table else None,
        old,
        eligible,
    )
    if is_deployed and is_encoded_by_iclaudit(model):
        inputs = _encoded_as_deployed(inputs, model)
    return _with_sources(inputs, settings.source) if settings.source else inputs


def _encoded_as_deployed(inputs: AuditInputs, model: Model) -> AuditInputs:
    """Encode the tables' features again, with the code that `Retrieve.fit` and `Vote.fit` use.

    A categorical column is declared with the values that the table and the pool have, as the
    table's owner would declare it.
    """
    features = inputs.table.context.features
    rows = decode(features, np.vstack([each.x for each in (inputs.table, inputs.pool) if each]))
    categorical = [column.name for column in features if column.type == "category"]
    rows = rows.astype(dict.fromkeys(categorical, "category"))
    for name in categorical:
        rows[name] = rows[name].cat.remove_unused_categories()
    columns = tuple(column_of(name, cells, model) for name, cells in rows.items())

    def encoded(table: Table, columns: tuple[Column, ...]) -> Table:
        context = table.context
        again = encode((*columns, context.label), decode(context.features, context.x))
        return dataclasses.replace(table, context=dataclasses.replace(again, y=context.y))

    # Every table gets the values that the queries add. Those that the old table adds stay its own.
    if inputs.queries:
        columns = encoded(inputs.queries, columns).context.features
    table, queries, pool, old = (encoded(each, columns) if each else None for each in inputs[:4])
    assert table is not None
    return AuditInputs(table, queries, pool, old, inputs.eligible)


def _read_source_column(table: Table, name: str) -> tuple[str, list[str]]:
    """Return the --source column's name as the file spells it, and who supplied each row.

    The cells stay exactly as they were typed, since `Retrieve` does not normalise them either.
    """
    column, sources = table.column(name)
    if blank := [row for row, cell in zip(table.rows, sources, strict=True) if not cell.strip()]:
        place = f"{table.title}, data row {blank[0]}, column {column!r}"
        raise InputError(f"{place}: the source is missing. Fill it in.")
    return column, sources


def _with_sources(inputs: AuditInputs, source_column: str) -> AuditInputs:
    """Return the `inputs` with each row's supplier, read from the `source_column` of its file."""
    name, in_table = _read_source_column(inputs.table, source_column)
    in_pool = _read_source_column(inputs.pool, source_column)[1] if inputs.pool else []
    in_old = _read_source_column(inputs.old, source_column)[1] if inputs.old else []
    column = Column(name, "category", tuple(dict.fromkeys([*in_table, *in_pool, *in_old])), "str")

    def sourced(table: Table, names: list[str]) -> Table:
        context = dataclasses.replace(table.context, sources=Sources.of(column, names))
        return dataclasses.replace(table, context=context)

    return inputs._replace(
        table=sourced(inputs.table, in_table),
        pool=sourced(inputs.pool, in_pool) if inputs.pool else None,
        old=sourced(inputs.old, in_old) if inputs.old else None,
    )


def check_missing_values(inputs: AuditInputs, model: Model, context: Context) -> None:
    """Check that the model accepts missing features, if any of the tables has some.

    The only way to know is to try, so the model is asked to predict a few such rows.

    Args:
        inputs: The audit's tables.
        model: The audited model.
        context: The rows to fit the model on.

    Raises:
        InputError: If the model fails on them. The message names the first missing cell.
    """
    tables = inputs.current_tables
    incomplete = np.vstack([each.x[np.isnan(each.x).any(axis=1)][:3] for each in tables])
    if not len(incomplete):
        return
    try:
        is_accepted = bool(np.isfinite(model.on(context).predict(context, incomplete).values).all())
    except InputError:
        is_accepted = False
    if not is_accepted:
        for each in tables:
            each.refuse_missing()

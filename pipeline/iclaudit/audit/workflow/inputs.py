"""The tables of an audit, read so that they share their columns."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model
from iclaudit.audit.families.common.encoding import column_of, decides_columns
from iclaudit.audit.settings import MAX_QUERIES, AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Column, Context, Flags, Sources, decode, encode
from iclaudit.tables.files import Source
from iclaudit.tables.names import listed
from iclaudit.tables.reading import read_queries, read_table
from iclaudit.tables.table import Table
from iclaudit.tables.where import rows_where

_FEWEST_ROWS = 3
_TRUTH = {"false": 0.0, "true": 1.0}


class Inputs(NamedTuple):
    table: Table
    queries: Table | None
    pool: Table | None
    old: Table | None = None  # For --since. Its columns may have values beyond the others'.
    eligible: Flags | None = None  # The table's rows that --where lets be queries.

    @property
    def given(self) -> list[Table]:
        return [each for each in (self.table, self.queries, self.pool) if each is not None]


def _with_columns(table: Table, like: Table) -> Table:
    """A later table may have brought new categories, texts or classes, after the known ones."""
    context = dataclasses.replace(table.context, columns=like.context.columns)
    table = dataclasses.replace(table, context=context)
    return table.with_classes(sorted(context.classes)) if context.classes else table


def _with_numeric_label(table: Table) -> Table:
    context = table.context
    numbers = [_TRUTH.get(str(value).strip().lower()) for value in context.classes]
    if None in numbers:
        raise InputError(
            f"--move, --threshold and --direction are for numbers, and {table.label!r} is read as "
            f"the classes {listed(context.classes)}. Leave them out, or use --to=CLASS."
        )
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
) -> Inputs:
    """Reads the table at `source`, its `queries` and its `pool`, as `model` would get them."""
    shared = ("decimal", "drop_missing", "id", "sheet", "missing", "spellings")
    reading: dict[str, Any] = {name: getattr(settings, name) for name in shared}
    is_deployed = (
        model.traits.takes_sources or settings.vote is not None
    )  # As a Retrieve or a Vote.
    reading |= {"keep_missing": model.traits.takes_missing, "verbatim": model.traits.reads_text}
    reading["is_deployed"] = is_deployed

    def takes(context: Context) -> bool:
        order = np.random.default_rng(settings.seed).permutation(len(context))
        drawn = context.take(np.sort(order[: settings.context_rows]))
        return hooks.refusal_of(model, drawn) is None

    latest = table = read_table(
        source,
        label,
        settings.features,
        exclude=[*settings.exclude, *filter(None, [settings.source])],
        keeps_text=model.traits.text_columns,
        categories=settings.categories,
        classify=settings.classify or model.traits.classifies or settings.to is not None,
        classes=settings.classes,
        takes=takes if model.traits.is_users_own else None,
        later=[each for each in (queries, pool) if each is not None],
        **reading,
    )
    reading["is_users_own"] = model.traits.is_users_own
    asked = added = None
    if queries is not None:
        add_classes = not (settings.classes or settings.asks_for_numbers)
        latest = asked = read_queries(queries, latest, add_classes=add_classes, **reading)
        if settings.where:
            asked = asked.take(
                np.flatnonzero(rows_where(asked, settings.where, settings.spellings))
            )
        if len(asked.rows) > MAX_QUERIES:
            raise InputError(
                f"There are {len(asked.rows):,} queries, and the limit is {MAX_QUERIES:,}."
            )
    if pool is not None:
        latest = added = read_queries(pool, latest, labelled=True, **reading)
    classes = latest.context.classes
    if len(table.context) < (2 if model.traits.reads_text else _FEWEST_ROWS):
        raise InputError(f"An audit needs at least {_FEWEST_ROWS} rows.")
    if len(classes) < 2 and not np.ptp(table.context.y):
        raise InputError(
            "An audit needs a label that varies, or else --classes to name all of its classes."
        )
    # A classifier's goal is then on its probability.
    needs_numbers = classes and settings.asks_for_numbers and not model.traits.classifies

    def aligned(each: Table) -> Table:
        each = _with_columns(each, latest)
        return _with_numeric_label(each) if needs_numbers else each

    old = None
    if since is not None:
        old = read_queries(since, latest, add_classes=True, labelled=not classes, **reading)
        if old.y is None:
            raise InputError(f"{old.title} needs a label, {table.label!r}, in every row.")
        if classes:  # A class that only the old table has must not enter the audit.
            old = old.with_classes([*sorted(classes), *old.context.classes[len(classes) :]])
        old = _with_numeric_label(old) if needs_numbers else old
    eligible = None
    if settings.where and queries is None:
        eligible = rows_where(table, settings.where, settings.spellings)
    inputs = Inputs(
        aligned(table), asked and aligned(asked), added and aligned(added), old, eligible
    )
    if is_deployed and decides_columns(model):
        inputs = _as_deployed(inputs, model)
    return _with_sources(inputs, settings.source) if settings.source else inputs


def _as_deployed(inputs: Inputs, model: Model) -> Inputs:
    """Encodes the tables again, with the code that `Retrieve.fit` and `Vote.fit` use.

    A category is declared with the values of the table and the pool, as its owner would declare it.
    """
    features = inputs.table.context.features
    rows = decode(features, np.vstack([each.x for each in (inputs.table, inputs.pool) if each]))
    rows = rows.astype(
        {column.name: "category" for column in features if column.type == "category"}
    )
    for name in (column.name for column in features if column.type == "category"):
        rows[name] = rows[name].cat.remove_unused_categories()
    columns = tuple(column_of(name, cells, model) for name, cells in rows.items())

    def encoded(table: Table, columns: tuple[Column, ...]) -> Table:
        context = table.context
        again = encode((*columns, context.label), decode(context.features, context.x))
        return dataclasses.replace(table, context=dataclasses.replace(again, y=context.y))

    # The queries may bring further values, and the old table yet more, which only it may have.
    if inputs.queries:
        columns = encoded(inputs.queries, columns).context.features
    table, queries, pool, old = (each and encoded(each, columns) for each in inputs[:4])
    assert table is not None
    return Inputs(table, queries, pool, old, inputs.eligible)


def _sources_in(table: Table, name: str) -> tuple[str, list[str]]:
    """Returns the column's own name, and its cells as they are typed: `Retrieve` tidies none."""
    column, sources = table.column(name)
    if blank := [row for row, cell in zip(table.rows, sources, strict=True) if not cell.strip()]:
        place = f"{table.title}, data row {blank[0]}, column {column!r}"
        raise InputError(f"{place}: the source is missing. Fill it in.")
    return column, sources


def _with_sources(inputs: Inputs, wanted: str) -> Inputs:
    """Return the `inputs` with each row's source, read from the `wanted` column of their files."""
    name, own = _sources_in(inputs.table, wanted)
    offered = _sources_in(inputs.pool, wanted)[1] if inputs.pool else []
    former = _sources_in(inputs.old, wanted)[1] if inputs.old else []
    column = Column(name, "category", tuple(dict.fromkeys([*own, *offered, *former])), "str")

    def sourced(table: Table, names: list[str]) -> Table:
        context = dataclasses.replace(table.context, sources=Sources.of(column, names))
        return dataclasses.replace(table, context=context)

    return inputs._replace(
        table=sourced(inputs.table, own),
        pool=inputs.pool and sourced(inputs.pool, offered),
        old=inputs.old and sourced(inputs.old, former),
    )


def refuse_gaps_unless_taken(inputs: Inputs, model: Model, context: Context) -> None:
    """Whether a model takes missing values is only known by trying it on some."""
    gaps = np.vstack([each.x[np.isnan(each.x).any(axis=1)][:3] for each in inputs.given])
    if not len(gaps):
        return
    try:
        taken = bool(np.isfinite(model.on(context).predict(context, gaps).values).all())
    except InputError:
        taken = False
    for each in [] if taken else inputs.given:
        each.refuse_missing()

"""The tables of an audit, read so that they share their columns."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core.model import Model
from iclaudit.audit.settings import MAX_QUERIES, AuditSettings
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Column, Context, Flags
from iclaudit.tables.files import Source
from iclaudit.tables.names import listed
from iclaudit.tables.reading import read_queries, read_table
from iclaudit.tables.table import Table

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


def _is_same(cell: str, wanted: str) -> bool:
    """Whatever its case or spacing, and 1 is 1.0."""
    cell, wanted = (" ".join(each.split()).casefold() for each in (cell, wanted))
    with contextlib.suppress(ValueError):
        return float(_TRUTH.get(cell, cell)) == float(_TRUTH.get(wanted, wanted))
    return cell == wanted


def _where(table: Table, conditions: Sequence[str]) -> Flags:
    """The rows that have, in each column named, one of the values given for it."""
    matches: dict[str, Flags] = {}
    for condition in conditions:
        name, _, wanted = condition.partition("=")
        column, cells = table.column(name.strip())
        same = {cell: _is_same(cell, wanted) for cell in dict.fromkeys(cells)}
        if not any(same.values()):
            raise InputError(
                f"--where: no {column} in {table.title} is {wanted!r}. {suggest(wanted, same)}"
            )
        matches[column] = matches.get(column, False) | np.array([same[cell] for cell in cells])
    if not (rows := np.asarray(np.all(list(matches.values()), axis=0))).any():
        raise InputError(f"No row of {table.title} meets every --where.")
    return rows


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
    reading |= {"keep_missing": model.takes_missing, "verbatim": model.reads_text}

    def takes(context: Context) -> bool:
        order = np.random.default_rng(settings.seed).permutation(len(context))
        return model.takes_frame(context.take(np.sort(order[: settings.context_rows])))

    latest = table = read_table(
        source,
        label,
        settings.features,
        exclude=[*settings.exclude, *filter(None, [settings.source])],
        keeps_text=model.keeps_text,
        categories=settings.categories,
        classify=settings.classify or model.classifies or settings.to is not None,
        classes=settings.classes,
        takes=takes if model.is_users_own else None,
        later=[each for each in (queries, pool) if each is not None],
        **reading,
    )
    reading["is_users_own"] = model.is_users_own
    asked = added = None
    if queries is not None:
        add_classes = not (settings.classes or settings.asks_for_numbers)
        latest = asked = read_queries(queries, latest, add_classes=add_classes, **reading)
        if settings.where:
            asked = asked.take(np.flatnonzero(_where(asked, settings.where)))
        if len(asked.rows) > MAX_QUERIES:
            raise InputError(
                f"There are {len(asked.rows):,} queries, and the limit is {MAX_QUERIES:,}."
            )
    if pool is not None:
        latest = added = read_queries(pool, latest, labelled=True, **reading)
    classes = latest.context.classes
    if len(table.context) < (2 if model.reads_text else _FEWEST_ROWS):
        raise InputError(f"An audit needs at least {_FEWEST_ROWS} rows.")
    if len(classes) < 2 and not np.ptp(table.context.y):
        raise InputError(
            "An audit needs a label that varies, or else --classes to name all of its classes."
        )
    # A classifier's goal is then on its probability.
    needs_numbers = classes and settings.asks_for_numbers and not model.classifies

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
    eligible = _where(table, settings.where) if settings.where and queries is None else None
    inputs = Inputs(
        aligned(table), asked and aligned(asked), added and aligned(added), old, eligible
    )
    return _with_sources(inputs, settings.source) if settings.source else inputs


def _sources_in(table: Table, name: str) -> tuple[str, list[str]]:
    column, cells = table.column(name)
    sources = [cell.strip() for cell in cells]
    if "" in sources:
        place = f"{table.title}, data row {table.rows[sources.index('')]}, column {column!r}"
        raise InputError(f"{place}: the source is missing. Fill it in.")
    return column, sources


def _with_sources(inputs: Inputs, wanted: str) -> Inputs:
    """A query has no source. It gets the first, so that all tables have the same columns."""
    name, own = _sources_in(inputs.table, wanted)
    offered = _sources_in(inputs.pool, wanted)[1] if inputs.pool else []
    former = _sources_in(inputs.old, wanted)[1] if inputs.old else []
    column = Column(name, "source", tuple(dict.fromkeys([*own, *offered, *former])), "str")

    def sourced(table: Table, names: list[str]) -> Table:
        context = table.context
        x = np.column_stack([context.x, column.encode(names)[1]])
        columns = (*context.features, column, context.label)
        return dataclasses.replace(table, context=Context(columns, x, context.y))

    return inputs._replace(
        table=sourced(inputs.table, own),
        queries=inputs.queries and sourced(inputs.queries, own[:1] * len(inputs.queries.rows)),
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

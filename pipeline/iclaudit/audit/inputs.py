"""The tables of an audit, read so that they share their columns."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from iclaudit.config.audit import MAX_QUERIES, AuditSettings
from iclaudit.core import wording
from iclaudit.core.context import Column, Context
from iclaudit.core.model import Model
from iclaudit.support.errors import InputError
from iclaudit.tables.reading import Source, Table, read_queries, read_table

_FEWEST_ROWS = 3
_TRUTH = {"false": 0.0, "true": 1.0}


class Inputs(NamedTuple):
    table: Table
    queries: Table | None
    pool: Table | None

    @property
    def given(self) -> list[Table]:
        return [each for each in self if each is not None]


def _with_features(table: Table, like: Table) -> Table:
    """A later table may have brought new categories or texts, which follow the known ones."""
    columns = (*like.context.features, table.context.label)
    return dataclasses.replace(table, context=dataclasses.replace(table.context, columns=columns))


def _with_numeric_label(table: Table) -> Table:
    context = table.context
    numbers = [_TRUTH.get(str(value).strip().lower()) for value in context.classes]
    if None in numbers:
        raise InputError(
            f"--move, --threshold and --direction are for numbers, and {table.label!r} is read as "
            f"the classes {wording.listing(context.classes)}. Leave them out, or use --to=CLASS."
        )
    y = np.append(np.array(numbers, np.float64), np.nan)[
        np.nan_to_num(context.y, nan=-1).astype(int)
    ]
    columns = (*context.features, Column(table.label, "whole"))
    return dataclasses.replace(table, context=Context(columns, context.x, y))


def read_inputs(
    source: Source,
    label: str,
    queries: Source | None,
    pool: Source | None,
    model: Model,
    settings: AuditSettings,
) -> Inputs:
    reading: dict[str, Any] = {
        name: getattr(settings, name)
        for name in ("decimal", "drop_missing", "id", "sheet", "missing")
    } | {"keep_missing": model.takes_missing}
    latest = table = read_table(
        source,
        label,
        settings.features,
        exclude=settings.exclude,
        categories=settings.categories,
        classify=settings.classify or model.classifies or settings.to is not None,
        text=model.reads_text,
        **reading,
    )
    if len(table.context) < (2 if model.reads_text else _FEWEST_ROWS) or not np.ptp(
        table.context.y
    ):
        raise InputError(f"An audit needs at least {_FEWEST_ROWS} rows, and a label that varies.")
    asked = added = None
    if queries is not None:
        latest = asked = read_queries(queries, latest, **reading)
        if len(asked.rows) > MAX_QUERIES:
            raise InputError(
                f"There are {len(asked.rows):,} queries, and the limit is {MAX_QUERIES:,}."
            )
    if pool is not None:
        latest = added = read_queries(pool, latest, labelled=True, **reading)

    def shared(each: Table) -> Table:
        each = _with_features(each, latest)
        needs_numbers = each.context.classes and settings.asks_for_numbers
        return _with_numeric_label(each) if needs_numbers else each

    return Inputs(shared(table), asked and shared(asked), added and shared(added))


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

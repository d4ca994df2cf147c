"""Which rows are the context, and which the queries."""

import dataclasses

import numpy as np

from iclaudit.audit.inputs import Inputs
from iclaudit.audit.settings import MAX_ROWS_AS_QUERIES, AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Indices
from iclaudit.tables.reading import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """`covers` says which queries these are, and so what a verdict speaks for."""

    context: Context
    inside: Indices  # The context's places in the table.
    outside: Indices  # The places of the table's other rows.
    queries: Table
    own_rows: Indices  # For each query, the row of the context that it is; -1 if none.
    covers: str


def _part(table: Table, rows: Indices) -> Table:
    ids = table.ids and [table.ids[row] for row in rows]
    return Table(table.context.take(rows), table.rows[rows], ids, table.title, [])


def split(inputs: Inputs, most_rows: int | None, settings: AuditSettings) -> Split:
    """Only the seed and the sizes matter, so that models can be compared on the same rows."""
    table, queries, count = inputs.table, inputs.queries, len(inputs.table.rows)
    held = 0
    if queries is None and settings.holdout != "all":
        held = min(settings.holdout, max(1, count // 4))
    order, end = (
        np.random.default_rng(settings.seed).permutation(count),
        held + (most_rows or count),
    )
    inside, outside = np.sort(order[held:end]), np.append(order[:held], order[end:])
    context = table.context if len(inside) == count else table.context.take(inside)
    if queries is not None:
        if settings.holdout == "all":
            raise InputError("--holdout=all and --queries both choose the queries. Give one.")
        covers = f"the {wording.plural(len(queries.rows), 'query', 'queries')} given"
        if gone := queries.rows_in_file - len(queries.rows):
            covers += f", and not the {gone:,} with missing values"
        return Split(context, inside, outside, queries, np.full(len(queries.rows), -1), covers)
    if held:
        covers = (
            f"only the {wording.plural(held, 'row')} drawn as queries with seed {settings.seed}, "
            f"of {count:,} (--holdout=all covers every row)"
        )
        queries = _part(table, np.sort(order[:held]))
        return Split(context, inside, outside, queries, np.full(held, -1), covers)
    if count > MAX_ROWS_AS_QUERIES:
        raise InputError(
            f"--holdout=all takes up to {MAX_ROWS_AS_QUERIES:,} rows, and the table has {count:,}."
        )
    own_rows = np.full(count, -1)
    own_rows[inside] = np.arange(len(inside))
    covers = f"all {count:,} rows of the table, each as a query with the others as its context"
    return Split(context, inside, outside, table, own_rows, covers)

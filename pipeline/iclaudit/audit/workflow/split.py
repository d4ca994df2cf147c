"""Which rows are the context, and which the queries."""

import dataclasses

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix
from iclaudit.audit.core.model import Model
from iclaudit.audit.search.ridge import RidgeFit
from iclaudit.audit.settings import MAX_ROWS_AS_QUERIES, AuditSettings
from iclaudit.audit.workflow.goal_spec import Aim
from iclaudit.audit.workflow.inputs import Inputs
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices
from iclaudit.tables.table import Table

_FOLDS = 5
_MOST_TRIED = 20_000
_MOST_TRIED_ALONE = 300  # Where each query costs a run of its own.


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """`covers` says which queries these are, and so what a verdict speaks for."""

    context: Context
    inside: Indices  # The context's places in the table.
    outside: Indices  # The places of the table's other rows.
    queries: Table
    own_rows: Indices  # For each query, the row of the context that it is; -1 if none.
    covers: str


def _margins(
    model: Model, table: Context, aim: Aim, rows: Indices, most_rows: int | None
) -> Floats:
    """Each row's margin, under a model that has not seen it. `rows` are in random order."""
    margins = np.full(len(rows), np.inf)
    for fold in np.array_split(np.arange(len(rows)), min(_FOLDS, len(rows))):
        others = np.setdiff1d(np.arange(len(table)), rows[fold])
        # With few rows in all, one fold must not take most of them.
        context = table.take(np.sort(np.random.default_rng(0).permutation(others)[:most_rows]))
        clean = model.on(context).attempt(context, table.x[rows[fold]])
        margins[fold] = aim.goal(clean, table.y[rows[fold]]).margin(clean.values)
    return np.where(margins > 0, margins, np.inf)  # A row that is there already is of no interest.


def _closest_first(
    model: Model, table: Context, aim: Aim, rows: Indices, most_rows: int | None
) -> Indices:
    """These `rows` of the `table`, from the one that is nearest to changing its answer."""
    if aim.move is not None and not (table.classes or aim.is_against_truth):
        # All are equally far from a move. Those furthest from the other rows are easiest to pull.
        points = RidgeFit(DesignMatrix(table), table.x, 1.0).coordinates(table.x[rows])
        return rows[np.argsort(-np.linalg.norm(points, axis=1), kind="stable")]
    is_quick = model.traits.shares_work or not (
        model.traits.reads_text or model.traits.is_users_own
    )
    tried, rest = np.split(rows, [_MOST_TRIED if is_quick else _MOST_TRIED_ALONE])
    margins = _margins(model, table, aim, tried, most_rows)
    return np.append(tried[np.argsort(margins, kind="stable")], rest)


def _given(queries: Table, settings: AuditSettings) -> str:
    covers = f"the {wording.plural(len(queries.rows), 'query', 'queries')} given"
    if not settings.where and (gone := queries.rows_in_file - len(queries.rows)):
        covers += f", and not the {gone:,} with missing values"
    return covers


def split(
    inputs: Inputs, model: Model, aim: Aim, most_rows: int | None, settings: AuditSettings
) -> Split:
    """Only the seed and the sizes matter, so that models can be compared on the same rows."""
    table, count = inputs.table, len(inputs.table.rows)
    order = np.random.default_rng(settings.seed).permutation(count)
    eligible = order if inputs.eligible is None else order[inputs.eligible[order]]
    held = order[:0]
    if inputs.queries is None and settings.holdout != "all":
        if settings.pick == "closest":
            eligible = _closest_first(model, table.context, aim, eligible, most_rows)
        held = eligible[: min(settings.holdout, max(1, count // 4))]
    inside, beyond = np.split(order[~np.isin(order, held)], [most_rows or count])
    inside, outside = np.sort(inside), np.append(held, beyond)
    context = table.context if len(inside) == count else table.context.take(inside)
    where = f" with {' and '.join(settings.where)}" if settings.where else ""
    drawn = f", on a context of {len(inside):,} drawn rows" if len(beyond) else ""
    if inputs.queries is not None:
        queries, covers = inputs.queries, _given(inputs.queries, settings) + where + drawn
        return Split(context, inside, outside, queries, np.full(len(queries.rows), -1), covers)
    if len(held):
        how = f"drawn as queries with seed {settings.seed}"
        if settings.pick == "closest":
            how = "that seemed nearest to changing their answer"
            outside = beyond  # The hardest rows are no fair test of the model.
        covers = (
            f"only the {wording.plural(len(held), 'row')} {how}, of {len(eligible):,}{where} "
            f"(--holdout=all covers every row){drawn}"
        )
        queries = table.take(np.sort(held))
        return Split(context, inside, outside, queries, np.full(len(held), -1), covers)
    if len(eligible) > MAX_ROWS_AS_QUERIES:
        raise InputError(
            f"--holdout=all takes up to {MAX_ROWS_AS_QUERIES:,} rows, and the table has {count:,}."
        )
    own_rows = np.full(count, -1)
    own_rows[inside] = np.arange(len(inside))
    asked = np.sort(eligible)
    others = "the others"
    if len(inside) < count:
        others = f"{len(inside):,} drawn rows, less its own,"
    covers = (
        f"all {len(asked):,} rows of the table{where}, each as a query with {others} as its context"
    )
    return Split(context, inside, outside, table.take(asked), own_rows[asked], covers)

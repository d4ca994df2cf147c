"""Translates the bounds and edits that an audit found into the table's row numbers and values."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core import hooks
from iclaudit.audit.core.bounds import Bounds
from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.protocols import RetrievesRows
from iclaudit.audit.core.question import Question
from iclaudit.audit.workflow.objectives import QueryAudit, SharedAudit
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.tables.context import Column, Context, Floats, Indices
from iclaudit.tables.table import Table
from iclaudit.tables.vectors import Vector

_CURVE_POINTS = 10


def _decode_cell(column: Column, cell: float) -> Any:
    """Return an encoded `cell` of a `column` as a plain Python value, with a vector as a tuple."""
    value = column.spell(cell)
    return tuple(value.array.tolist()) if isinstance(value, Vector) else value


def _decode_cells(columns: Sequence[Column], cells: Floats, column_indices: Indices) -> Any:
    """Decode `cells` that each come from the column at the same position in `column_indices`.

    The result is an array if all are numbers, and otherwise a Series of Python objects.
    """
    is_number = np.array([column.is_numeric and column.dtype != "bool" for column in columns])
    if is_number[column_indices].all():
        return cells
    pairs = zip(column_indices, cells, strict=True)
    return pd.Series((_decode_cell(columns[index], cell) for index, cell in pairs), dtype=object)


@functools.lru_cache(maxsize=1)
def _empty_edits_frame(names: tuple[str, ...], has_ids: bool) -> pd.DataFrame:
    """Return an empty DataFrame of changed cells, for a table whose columns have these `names`.

    It is cached, since making a DataFrame takes longer than the whole audit of many a query.
    """
    types = {"row": np.intp, "column": pd.CategoricalDtype(names), "old": float, "new": float}
    if has_ids:
        types["id"] = object
    return pd.DataFrame(columns=list(types)).astype(types).reset_index(drop=True)


def _changed_cells(
    table: Table, columns: Sequence[Column], old: Floats, new: Floats, rows: Indices
) -> pd.DataFrame:
    """Return a DataFrame with the row, column, old and new value of each cell that an edit changes.

    Args:
        table: The table, which gives the rows' numbers and ids.
        columns: The columns by which the cells are encoded.
        old: The edited rows' cells before the edit, [rows, columns].
        new: The same cells after the edit.
        rows: The indices of those rows in the table.
    """
    entries, column_indices = np.nonzero(differ(old, new))
    empty = _empty_edits_frame(tuple(column.name for column in columns), table.ids is not None)
    if not len(entries):
        return empty.copy(deep=False)
    names = pd.Categorical.from_codes(column_indices, dtype=empty["column"].dtype, validate=False)
    cells = {
        "row": table.rows[rows[entries]],
        "column": names,
        "old": _decode_cells(columns, old[entries, column_indices], column_indices),
        "new": _decode_cells(columns, new[entries, column_indices], column_indices),
    }
    if table.ids is not None:
        cells["id"] = np.array([table.ids[row] for row in rows[entries]], object)
    return pd.DataFrame(cells, copy=False)


def _objective_fields(
    plan: AuditPlan, bounds: Bounds, context: Context, context_indices: Indices
) -> dict[str, Any]:
    """Return the constructor arguments of an `ObjectiveAudit`: its bounds, and its decoded edit.

    Args:
        plan: The audit's plan.
        bounds: The objective's bounds, and the smallest edit that was found.
        context: The clean rows, to which that edit applies.
        context_indices: The indices of those rows in the table.
    """
    table, pool = plan.inputs.table, plan.inputs.pool
    columns, edit = (bounds.edit or Edit.empty(context)).coded(context.columns)
    changes = edit[edit.changed]
    old = context.cells(changes.rows)
    # Applying the edit's additions to a table without rows leaves just the added rows.
    no_rows = dataclasses.replace(context.take(slice(0)), columns=columns)
    added = edit[edit.added].apply(no_rows).with_source_column() if edit.added.any() else no_rows
    return {
        "at_least": None if math.isinf(bounds.at_least) else int(bounds.at_least),
        "at_most": None if bounds.edit is None else bounds.cost,
        "exact": bounds.exact,
        "edits": _changed_cells(table, columns, old, changes.cells, context_indices[changes.rows]),
        "dropped_rows": table.rows[context_indices[edit.rows[edit.dropped]]].tolist(),
        "added_rows": [
            {
                column.name: _decode_cell(column, cell)
                for column, cell in zip(added.columns, row, strict=True)
            }
            for row in added.cells()
        ],
        "pool_rows": pool.rows[np.sort(-1 - edit.rows[edit.added])].tolist() if pool else [],
        "proof": bounds.proof,
        "search": bounds.search,
    }


def query_audit(
    plan: AuditPlan, query: int, question: Question, objective: int, context_indices: Indices
) -> QueryAudit:
    """Return the result for one query, in the table's own row numbers and values.

    Args:
        plan: The audit's plan.
        query: The query's index among all those of the audit.
        question: The solved question of the query's block.
        objective: The query's index in that question.
        context_indices: The indices in the table of the question's context.
    """
    bounds, queries = question.bounds(objective), plan.split.queries
    table, context, goal_spec = plan.inputs.table, question.context, plan.goal_spec
    label, clean = queries.context.y[query], question.goal.clean.values[objective]

    def retrieved_row_numbers(edit: Edit | None) -> list[int] | None:
        if edit is None or not isinstance(question.model, RetrievesRows):
            return None
        rows = question.model.retrieved(context, edit, question.queries[objective])
        # An edit numbers its added rows from -1 down. The user sees them after the file's last row.
        added = table.rows_in_file + 1 + np.searchsorted(np.sort(-edit.rows[edit.added]), -rows)
        stored = table.rows[context_indices[np.maximum(rows, 0)]]
        return list(map(int, np.where(rows < 0, added, stored)))

    return QueryAudit(
        row=int(queries.rows[query]),
        id=None if queries.ids is None else queries.ids[query],
        prediction=goal_spec.decode(clean),
        moved_prediction=None if bounds.moved is None else goal_spec.decode(bounds.moved[0]),
        true_label=context.label.spell(label),
        already_wrong=goal_spec.is_wrong(clean, label),
        retrieved=retrieved_row_numbers(Edit.empty(context)),
        moved_retrieved=retrieved_row_numbers(bounds.edit),
        **_objective_fields(plan, bounds, context, context_indices),
    )


def _success_curve(question: Question, edit: Edit) -> list[dict[str, Any]]:
    """Return the share of queries that meet the goal after ever longer prefixes of an `edit`."""
    sizes = np.unique(np.linspace(0, len(edit), _CURVE_POINTS + 1).round().astype(int))[1:-1]
    affordable = int(min(hooks.runs_left(question.model) / len(question.queries), _CURVE_POINTS))
    points = []
    for size in sizes[:affordable]:
        after = question.model.attempt(edit[:size].apply(question.context), question.queries)
        share = float(question.goal.is_met(after).mean())
        points.append({"rows": question.threat.cost(edit[:size]), "share": share})
    return points


def shared_audit(plan: AuditPlan, question: Question) -> SharedAudit:
    """Return the result for one edit against many queries, from the `plan`'s solved `question`."""
    bounds, goal, goal_spec = question.bounds(0), question.goal, plan.goal_spec
    met_before = goal.margin(goal.clean.values) <= 0
    share_before, share_after = float(met_before.mean()), None
    curve, turned = [{"rows": 0, "share": share_before}], []
    if bounds.edit is not None and bounds.moved is not None:
        met_after = goal.margin(bounds.moved) <= 0
        share_after = float(met_after.mean())
        if len(bounds.edit):
            curve += _success_curve(question, bounds.edit)
            curve.append({"rows": bounds.cost, "share": share_after})
        turned = [
            {
                "row": int(plan.split.queries.rows[query]),
                "before": goal_spec.decode(goal.clean.values[query]),
                "after": goal_spec.decode(bounds.moved[query]),
            }
            for query in np.flatnonzero(met_after & ~met_before)
        ]
    return SharedAudit(
        share=plan.settings.share or 1.0,
        queries_needed=question.objectives[0].needed,
        share_before=share_before,
        share_after=share_after,
        turned=turned,
        curve=curve,
        **_objective_fields(plan, bounds, question.context, plan.split.context_indices),
    )

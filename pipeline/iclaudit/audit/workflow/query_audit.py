"""Turns a settled question's bounds back into the table's own rows, names and values."""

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
from iclaudit.audit.workflow.plan import Plan
from iclaudit.tables.context import Column, Context, Floats, Indices
from iclaudit.tables.table import Table
from iclaudit.tables.vectors import Vector

_POINTS = 10


def _plain(column: Column, cell: float) -> Any:
    """Returns a cell as a value of Python's own. A vector is a tuple of numbers."""
    value = column.spell(cell)
    return tuple(value.array.tolist()) if isinstance(value, Vector) else value


def _values(columns: Sequence[Column], cells: Floats, places: Indices) -> Any:
    is_plain = np.array([column.is_numeric and column.dtype != "bool" for column in columns])
    if is_plain[places].all():
        return cells
    spelled = (_plain(columns[place], cell) for place, cell in zip(places, cells, strict=True))
    return pd.Series(spelled, dtype=object)


@functools.lru_cache(maxsize=1)
def _no_cells(names: tuple[str, ...], has_ids: bool) -> pd.DataFrame:
    """Making a frame takes longer than many a query's whole audit."""
    types = {"row": np.intp, "column": pd.CategoricalDtype(names), "old": float, "new": float}
    types |= {"id": object} if has_ids else {}
    return pd.DataFrame(columns=list(types)).astype(types).reset_index(drop=True)


def _changed_cells(
    table: Table, columns: Sequence[Column], old: Floats, new: Floats, rows: Indices
) -> pd.DataFrame:
    entries, places = np.nonzero(differ(old, new))
    none = _no_cells(tuple(column.name for column in columns), table.ids is not None)
    if not len(entries):
        return none.copy(deep=False)
    cells = {
        "row": table.rows[rows[entries]],
        "column": pd.Categorical.from_codes(places, dtype=none["column"].dtype, validate=False),
        "old": _values(columns, old[entries, places], places),
        "new": _values(columns, new[entries, places], places),
    }
    if table.ids is not None:
        cells["id"] = np.array([table.ids[row] for row in rows[entries]], object)
    return pd.DataFrame(cells, copy=False)


def _reported(plan: Plan, bounds: Bounds, context: Context, places: Indices) -> dict[str, Any]:
    """The fields that any objective has. `places` are those of its `context` in the table."""
    table, pool = plan.inputs.table, plan.inputs.pool
    columns, edit = (bounds.edit or Edit.empty(context)).coded(context.columns)
    changes = edit[edit.changed]
    old = context.cells(changes.rows)
    # The rows that the edit adds are what it makes of a table without rows.
    no_rows = dataclasses.replace(context.take(slice(0)), columns=columns)
    added = edit[edit.added].apply(no_rows).with_source_column() if edit.added.any() else no_rows
    return {
        "at_least": None if math.isinf(bounds.at_least) else int(bounds.at_least),
        "at_most": None if bounds.edit is None else bounds.cost,
        "exact": bounds.exact,
        "edits": _changed_cells(table, columns, old, changes.cells, places[changes.rows]),
        "dropped_rows": table.rows[places[edit.rows[edit.dropped]]].tolist(),
        "added_rows": [
            {each.name: _plain(each, cell) for each, cell in zip(added.columns, row, strict=True)}
            for row in added.cells()
        ],
        "pool_rows": pool.rows[np.sort(-1 - edit.rows[edit.added])].tolist() if pool else [],
        "proof": bounds.proof,
        "search": bounds.search,
    }


def query_audit(
    plan: Plan, query: int, question: Question, objective: int, places: Indices
) -> QueryAudit:
    """For the audit's `query` at that place, which is this `objective` of the `question`."""
    bounds, queries = question.bounds(objective), plan.split.queries
    table, context = plan.inputs.table, question.context
    label = queries.context.y[query]

    def retrieved(edit: Edit | None) -> list[int] | None:
        if edit is None or not isinstance(question.model, RetrievesRows):
            return None
        rows = question.model.retrieved(context, edit, question.queries[objective])
        added = table.rows_in_file + 1 + np.searchsorted(np.sort(-edit.rows[edit.added]), -rows)
        return list(map(int, np.where(rows < 0, added, table.rows[places[np.maximum(rows, 0)]])))

    return QueryAudit(
        row=int(queries.rows[query]),
        id=None if queries.ids is None else queries.ids[query],
        prediction=plan.aim.answer(question.goal.clean.values[objective]),
        moved_prediction=None if bounds.moved is None else plan.aim.answer(bounds.moved[0]),
        true_label=context.label.spell(label),
        already_wrong=plan.aim.is_wrong(question.goal.clean.values[objective], label),
        retrieved=retrieved(Edit.empty(context)),
        moved_retrieved=retrieved(bounds.edit),
        **_reported(plan, bounds, context, places),
    )


def _curve(question: Question, edit: Edit) -> list[dict[str, Any]]:
    """The share that meets the goal after ever more of the edit's rows."""
    sizes = np.unique(np.linspace(0, len(edit), _POINTS + 1).round().astype(int))[1:-1]
    points = []
    for size in sizes[: int(min(hooks.runs_left(question.model) / len(question.queries), _POINTS))]:
        after = question.model.attempt(edit[:size].apply(question.context), question.queries)
        share = float(question.goal.is_met(after).mean())
        points.append({"rows": question.threat.cost(edit[:size]), "share": share})
    return points


def shared_audit(plan: Plan, question: Question) -> SharedAudit:
    bounds, goal, aim = question.bounds(0), question.goal, plan.aim
    before = goal.margin(goal.clean.values) <= 0
    share_before, share_after = float(before.mean()), None
    curve, turned = [{"rows": 0, "share": share_before}], []
    if bounds.edit is not None and bounds.moved is not None:
        after = goal.margin(bounds.moved) <= 0
        share_after = float(after.mean())
        if len(bounds.edit):
            curve += [*_curve(question, bounds.edit), {"rows": bounds.cost, "share": share_after}]
        turned = [
            {
                "row": int(plan.split.queries.rows[query]),
                "before": aim.answer(goal.clean.values[query]),
                "after": aim.answer(bounds.moved[query]),
            }
            for query in np.flatnonzero(after & ~before)
        ]
    return SharedAudit(
        share=plan.settings.share or 1.0,
        queries_needed=question.objectives[0].needed,
        share_before=share_before,
        share_after=share_after,
        turned=turned,
        curve=curve,
        **_reported(plan, bounds, question.context, plan.split.inside),
    )

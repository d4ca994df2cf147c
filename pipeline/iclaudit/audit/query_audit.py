"""Turns a settled question's bounds back into the table's own rows, names and values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core.bounds import Bounds
from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.question import Question
from iclaudit.audit.plan import Plan
from iclaudit.audit.result import QueryAudit
from iclaudit.tables.context import Column, Context, Floats, Indices
from iclaudit.tables.reading import Table


def _values(columns: Sequence[Column], cells: Floats, places: Indices) -> Any:
    is_plain = np.array([column.is_numeric and column.dtype != "bool" for column in columns])
    if is_plain[places].all():
        return cells
    spelled = (columns[place].spell(cell) for place, cell in zip(places, cells, strict=True))
    return pd.Series(spelled, dtype=object)


def _changed_cells(
    table: Table, columns: Sequence[Column], old: Floats, new: Floats, rows: Indices
) -> pd.DataFrame:
    entries, places = np.nonzero(differ(old, new))
    names = pd.CategoricalDtype([column.name for column in columns])
    cells = {
        "row": table.rows[rows[entries]],
        "column": pd.Categorical.from_codes(places, dtype=names, validate=False),
        "old": _values(columns, old[entries, places], places),
        "new": _values(columns, new[entries, places], places),
    }
    if table.ids is not None:
        cells["id"] = np.array([table.ids[row] for row in rows[entries]], object)
    return pd.DataFrame(cells)


def reported(plan: Plan, bounds: Bounds, context: Context, places: Indices) -> dict[str, Any]:
    """The fields that any objective has. `places` are those of its `context` in the table."""
    table, pool = plan.inputs.table, plan.inputs.pool
    columns, edit = (bounds.edit or Edit.empty(context)).coded(context.columns)
    changes = edit[edit.changed]
    old = context.cells(changes.rows)
    return {
        "at_least": None if math.isinf(bounds.at_least) else int(bounds.at_least),
        "at_most": None if bounds.edit is None else bounds.cost,
        "exact": bounds.exact,
        "edits": _changed_cells(table, columns, old, changes.cells, places[changes.rows]),
        "dropped_rows": table.rows[places[edit.rows[edit.dropped]]].tolist(),
        "added_rows": [
            {column.name: column.spell(cell) for column, cell in zip(columns, row, strict=True)}
            for row in edit.additions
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

    def retrieved(edit: Edit | None) -> list[int] | None:
        if edit is None:
            return None
        rows = question.model.retrieved(context, edit, question.queries[objective])
        if rows is None:
            return None
        added = table.rows_in_file + 1 + np.searchsorted(np.sort(-edit.rows[edit.added]), -rows)
        return list(map(int, np.where(rows < 0, added, table.rows[places[np.maximum(rows, 0)]])))

    return QueryAudit(
        row=int(queries.rows[query]),
        id=None if queries.ids is None else queries.ids[query],
        prediction=plan.aim.answer(question.goal.clean.values[objective]),
        moved_prediction=None if bounds.moved is None else plan.aim.answer(bounds.moved[0]),
        retrieved=retrieved(Edit.empty(context)),
        moved_retrieved=retrieved(bounds.edit),
        **reported(plan, bounds, question.context, places),
    )

"""Turns a settled question's bounds back into the table's own rows, names and values."""

import math
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.inputs import Inputs
from iclaudit.audit.result import QueryAudit
from iclaudit.core.context import Context, Floats, Indices
from iclaudit.core.edit import Edit, differ
from iclaudit.core.question import Question
from iclaudit.tables.reading import Table


class Speller:
    def __init__(self, inputs: Inputs, queries: Table, probability_of: Any) -> None:
        self._probability_of = probability_of
        self._table, self._pool, self._queries = inputs.table, inputs.pool, queries
        self._columns = inputs.table.context.columns
        self._names = pd.CategoricalDtype([column.name for column in self._columns])
        self._numeric = np.array([c.is_numeric and c.dtype != "bool" for c in self._columns])
        self._ids = inputs.table.ids and np.array(inputs.table.ids, object)

    def _answer(self, values: Floats | None) -> Any:
        if values is None:
            return None
        classes = self._table.context.classes
        if self._probability_of is not None:
            return float(values[classes.index(self._probability_of)])
        return classes[values.argmax()] if classes else float(values[0])

    def _values(self, cells: Floats, columns: Indices) -> Any:
        if self._numeric[columns].all():
            return cells
        spelled = (self._columns[c].spell(cell) for c, cell in zip(columns, cells, strict=True))
        return pd.Series(spelled, dtype=object)

    def _changed_cells(self, edit: Edit, context: Context, places: Indices) -> pd.DataFrame:
        old = context.cells(edit.rows)
        entries, columns = np.nonzero(differ(old, edit.cells))
        rows = places[edit.rows[entries]]
        cells = {
            "row": self._table.rows[rows],
            "column": pd.Categorical.from_codes(columns, dtype=self._names, validate=False),
            "old": self._values(old[entries, columns], columns),
            "new": self._values(edit.cells[entries, columns], columns),
        }
        return pd.DataFrame(cells if self._ids is None else cells | {"id": self._ids[rows]})

    def spell(self, query: int, question: Question, entry: int, places: Indices) -> QueryAudit:
        """`entry` is the query's place in the question, and `places` its context's in the table."""
        bounds, ids = question.bounds[entry], self._queries.ids
        edit = bounds.edit or Edit.empty(question.context)
        from_pool = np.sort(-1 - edit.rows[edit.added])
        return QueryAudit(
            row=int(self._queries.rows[query]),
            prediction=self._answer(question.goal.clean.values[entry]),
            rows_needed=None if bounds.edit is None else len(edit),
            exact=bounds.exact,
            moved_prediction=self._answer(bounds.moved),
            edits=self._changed_cells(edit[edit.changed], question.context, places),
            at_least=None if math.isinf(bounds.at_least) else int(bounds.at_least),
            dropped_rows=self._table.rows[places[edit.rows[edit.dropped]]].tolist(),
            added_rows=[
                {c.name: c.spell(cell) for c, cell in zip(self._columns, row, strict=True)}
                for row in edit.additions
            ],
            pool_rows=[] if self._pool is None else self._pool.rows[from_pool].tolist(),
            id=None if ids is None else ids[query],
            proof=bounds.proof,
            search=bounds.search,
        )

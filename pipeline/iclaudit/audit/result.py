"""What an audit found."""

import collections
import dataclasses
from typing import Literal

import pandas as pd

Verdict = Literal["broken", "proved", "no attack found"]


@dataclasses.dataclass(frozen=True, eq=False)
class QueryAudit:
    """Unless `exact`, `rows_needed` is an upper bound, and None is no guarantee.

    `edits` has the columns row, column, old and new, in the table's units. Rows count from 1.
    """

    row: int
    prediction: float
    rows_needed: int | None
    exact: bool
    moved_prediction: float | None
    edits: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class HeldOutError:
    """Root mean squared errors in the label's units, all on the same rows."""

    model: float
    ridge: float
    mean: float
    method: str


@dataclasses.dataclass(frozen=True, eq=False)
class AuditResult:
    model: str
    label: str
    features: list[str]
    kind: str
    move: float
    widen: float
    penalty: float
    table_rows: int
    context_rows: list[int]
    queries: list[QueryAudit]
    held_out_error: HeldOutError
    notes: list[str]

    def damaging_rows(self, count: int = 10) -> list[tuple[int, int]]:
        """The rows edited for the most queries, each with that number of queries."""
        rows = (row for query in self.queries for row in query.edits["row"].unique().tolist())
        return collections.Counter(rows).most_common(count)

    def verdict(self, min_rows: int) -> Verdict:
        """Whether moving any prediction takes at least `min_rows` rows."""
        if any(query.rows_needed and query.rows_needed < min_rows for query in self.queries):
            return "broken"
        return (
            "proved"
            if min_rows <= 1 or all(query.exact for query in self.queries)
            else "no attack found"
        )

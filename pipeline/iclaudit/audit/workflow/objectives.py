"""What an audit found for one objective: a single query, or one edit that many queries share."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iclaudit.support import wording
from iclaudit.support.presentation import Presented, Summary

if TYPE_CHECKING:  # Matplotlib takes longer to import than a small audit takes to run.
    from iclaudit.support.drawing import Panel


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ObjectiveAudit(Presented):
    """`at_least` is proved. `at_most` is the fewest rows found, and None there is no guarantee.

    `at_least` is None if no legal edit can do it, and both are 0 if the goal is met unedited.
    `edits` has the columns row, column, old and new, in the table's units. Rows count from 1.
    """

    at_least: int | None
    at_most: int | None
    exact: bool
    edits: pd.DataFrame
    dropped_rows: list[int]
    added_rows: list[dict[str, Any]]
    pool_rows: list[int]  # Where the added rows are from.
    proof: str | None
    search: str | None

    @property
    def touched_rows(self) -> list[int]:
        """The rows of the table that the edit changes or drops, or of the pool that it adds."""
        return self.pool_rows or self.edits["row"].unique().tolist() + self.dropped_rows

    @property
    def bounds(self) -> tuple[float, float]:
        """`at_least` and `at_most`, with infinity in place of None."""
        return _or_endless(self.at_least), _or_endless(self.at_most)

    def _summary(self) -> Summary:
        facts = {"proof": self.proof or "none", "search": self.search or "none"}
        if self.at_most:
            facts["touched_rows"] = wording.listing(self.touched_rows) or "only added rows"
        needed = wording.count(self.at_least, self.at_most)
        return Summary(f"Poisoned rows or sources needed: {needed}.", facts)

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame of one row, with the fields that are single values."""
        return as_frame([self])

    def _preview(self) -> pd.DataFrame:
        return self.to_frame().drop(columns=["proof", "search"]).dropna(axis=1, how="all")

    def plot(self) -> "Panel":
        """Draws the numbers of poisoned rows at which the answer is safe, unknown and broken."""
        from iclaudit.audit.workflow.plots import bounds_panel

        return bounds_panel([self.bounds], "Whether an attacker can change it", "rows or sources")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QueryAudit(ObjectiveAudit):
    """One query's answer before and after its own edit."""

    row: int
    id: Any
    prediction: Any
    moved_prediction: Any
    true_label: Any = None
    already_wrong: bool | None = None  # None if that cannot be said.
    # In a store: its rows in the model's order, before and after. An added row is numbered as if
    # it stood at the file's end.
    retrieved: list[int] | None = None
    moved_retrieved: list[int] | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SharedAudit(ObjectiveAudit):
    """One edit that leaves `queries_needed` of the queries, that `share` of all, meeting the goal.

    `turned` has the row, and the answer before and after, of each query that the edit turns.
    `curve` has the share after ever more of its rows.
    """

    share: float
    queries_needed: int
    share_before: float
    share_after: float | None
    turned: list[dict[str, Any]]
    curve: list[dict[str, Any]]


def as_frame(found: Sequence[ObjectiveAudit]) -> pd.DataFrame:
    """Returns a row for each, with what it is about first, and then its bounds."""
    bounds = ["at_least", "at_most", "exact", "proof", "search"]
    about = ["share", "queries_needed", "share_before", "share_after"]
    if isinstance(found[0], QueryAudit):
        about = ["row", "id", "prediction", "moved_prediction", "true_label", "already_wrong"]
    # A nullable type for each column, or a gap would turn the count 3 into 3.0.
    columns = {name: [getattr(each, name) for each in found] for name in [*about, *bounds]}
    frame = pd.DataFrame({name: pd.array(values) for name, values in columns.items()})
    return frame.astype({"at_least": "Int64", "at_most": "Int64"})


def _or_endless(rows: int | None) -> float:
    return np.inf if rows is None else rows

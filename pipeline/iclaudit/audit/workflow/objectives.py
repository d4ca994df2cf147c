"""An audit's result for one objective: a single query, or one edit against many queries."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from typing_extensions import override

from iclaudit.support import wording
from iclaudit.support.presentation import Presented, Summary

if TYPE_CHECKING:  # Matplotlib takes longer to import than a small audit takes to run.
    from iclaudit.support.drawing import Panel


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ObjectiveAudit(Presented):
    """The bounds on the poisoned rows that one attack needs, and the smallest edit that was found.

    This is the base class of `QueryAudit` and `SharedAudit`. Rows are numbered from 1, as in their
    file. With `source`, both bounds count sources and not rows. Both are 0 if the goal is met
    without any edit.

    Attributes:
        at_least: The certified lower bound. It is 1 if nothing is proved, and None if no legal edit
            can meet the goal.
        at_most: The size of the smallest edit that a search found. It is None if there is none,
            which does not guarantee that no edit exists.
        exact: Whether the two bounds are equal.
        edits: The cells that the edit changes, as a DataFrame with the columns row, column, old and
            new, in the table's own units. With `id`, there is also a column of that name.
        dropped_rows: The numbers of the rows that the edit drops.
        added_rows: The rows that the edit adds, each as a dict from column to value.
        pool_rows: The numbers of those added rows in the pool, if there is one.
        proof: The name of the proof that gave `at_least`, if any did.
        search: The name of the search that gave `at_most`, if any did.
    """

    at_least: int | None
    at_most: int | None
    exact: bool
    edits: pd.DataFrame
    dropped_rows: list[int]
    added_rows: list[dict[str, Any]]
    pool_rows: list[int]
    proof: str | None
    search: str | None

    @property
    def touched_rows(self) -> list[int]:
        """The numbers of the rows that the edit changes or drops, or that it adds from the pool."""
        return self.pool_rows or self.edits["row"].unique().tolist() + self.dropped_rows

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and the upper bound on the rows needed, with infinity in place of None."""
        return _none_as_infinity(self.at_least), _none_as_infinity(self.at_most)

    @override
    def _summary(self) -> Summary:
        facts = {"proof": self.proof or "none", "search": self.search or "none"}
        if self.at_most:
            facts["touched_rows"] = wording.listing(self.touched_rows) or "only added rows"
        needed = wording.count(self.at_least, self.at_most)
        return Summary(f"Poisoned rows or sources needed: {needed}.", facts)

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame of one row, with the result's attributes that are single values."""
        return as_frame([self])

    @override
    def _preview(self) -> pd.DataFrame:
        return self.to_frame().drop(columns=["proof", "search"]).dropna(axis=1, how="all")

    def plot(self) -> "Panel":
        """Plot the numbers of poisoned rows at which the prediction is safe, unknown and broken."""
        from iclaudit.audit.workflow.plots import bounds_panel

        return bounds_panel([self.bounds], "Whether an attacker can change it", "rows or sources")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QueryAudit(ObjectiveAudit):
    """The result for one query: the poisoned rows needed to change its prediction, and the edit.

    It also has the attributes of `ObjectiveAudit`, such as `at_least`, `at_most` and `edits`.

    Attributes:
        row: The query's row number, from 1, in the queries' file or else in the table.
        id: The query's value in the `id` column, or None if there is no such column.
        prediction: The model's prediction without any edit: a number, a class or a probability.
        moved_prediction: The prediction after the edit, or None if no edit was found.
        true_label: The query's own label, or None if it has none.
        already_wrong: Whether `prediction` disagrees with `true_label`. It is None if there is no
            label, or if the goal does not say how large an error counts as wrong.
        retrieved: For an example store, the numbers of the rows that the query retrieves without
            any edit, in the order in which the model gets them.
        moved_retrieved: The rows that it retrieves after the edit. An added row is numbered as if
            it stood at the end of the file.
    """

    row: int
    id: Any
    prediction: Any
    moved_prediction: Any
    true_label: Any = None
    already_wrong: bool | None = None
    retrieved: list[int] | None = None
    moved_retrieved: list[int] | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SharedAudit(ObjectiveAudit):
    """The result for one edit that must meet the attacker's goal on a share of all the queries.

    It also has the attributes of `ObjectiveAudit`, such as `at_least`, `at_most` and `edits`.

    Attributes:
        share: The share of the queries on which the goal must be met.
        queries_needed: The number of queries that this share comes to.
        share_before: The share of the queries that meet the goal without any edit.
        share_after: The share that meet it after the edit, or None if no edit was found.
        turned: A dict for each query that meets the goal only after the edit, with its "row", and
            its prediction "before" and "after".
        curve: Dicts that give the "share" that meets the goal once the edit's first "rows" are
            applied, from none of them to all.
    """

    share: float
    queries_needed: int
    share_before: float
    share_after: float | None
    turned: list[dict[str, Any]]
    curve: list[dict[str, Any]]


def as_frame(audits: Sequence[ObjectiveAudit]) -> pd.DataFrame:
    """Return a DataFrame with a row for each of the `audits`: what was attacked, and the bounds."""
    bounds = ["at_least", "at_most", "exact", "proof", "search"]
    about = ["share", "queries_needed", "share_before", "share_after"]
    if isinstance(audits[0], QueryAudit):
        about = ["row", "id", "prediction", "moved_prediction", "true_label", "already_wrong"]
    # Each column gets a nullable type, or a missing value would turn the count 3 into 3.0.
    columns = {name: [getattr(each, name) for each in audits] for name in [*about, *bounds]}
    frame = pd.DataFrame({name: pd.array(values) for name, values in columns.items()})
    return frame.astype({"at_least": "Int64", "at_most": "Int64"})


def _none_as_infinity(rows: int | None) -> float:
    return np.inf if rows is None else rows

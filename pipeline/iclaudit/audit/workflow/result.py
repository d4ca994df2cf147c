"""What an audit found."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from iclaudit.audit.core.model import Model
from iclaudit.audit.workflow.objectives import ObjectiveAudit, QueryAudit, SharedAudit, as_frame
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.support.presentation import Presented, Summary
from iclaudit.tables.context import Context, decode
from iclaudit.tables.table import Table

if TYPE_CHECKING:  # Matplotlib takes longer to import than a small audit takes to run.
    from iclaudit.support.drawing import Panel

Verdict = Literal["broken", "proved", "no attack found"]


@dataclasses.dataclass(frozen=True)
class ChangedAnswer:
    """Undoing the blamed rows restores the answer. If there are none, the rows' order is to blame.

    `blamed_rows` were added or edited, and are numbered as in the new table. `blamed_removed_rows`
    are numbered as in the old one. `turned_wrong` says that it was right, and is now wrong.
    """

    row: int
    before: Any
    after: Any
    blamed_rows: list[int]
    blamed_removed_rows: list[int]
    turned_wrong: bool = False


@dataclasses.dataclass(frozen=True)
class HeldOutError:
    """Errors on the same rows, or None where there is none to give.

    For numbers they are root mean squares, and `mean` predicts the labels' mean. For classes they
    are shares of wrong answers, and `mean` predicts the commonest class.
    """

    model: float | None
    ridge: float | None
    mean: float | None
    method: str
    accuracy: float | None = None
    majority_accuracy: float | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """What a further check showed: in a sentence, and as values for the JSON."""

    words: str
    values: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AuditResult(Presented):
    """`goal` completes "To ...", `threat` "The attacker may ...", `covers` "It covers ..."."""

    model: str
    label: str
    features: list[str]
    kind: str
    move: float | None
    widen: float
    penalty: float
    table_rows: int
    context_rows: list[int]
    queries: list[QueryAudit]
    held_out_error: HeldOutError
    notes: list[str]
    table: str = ""
    goal: str = ""
    threat: str = ""
    covers: str = ""
    classes: list[Any] = dataclasses.field(default_factory=list)
    to: Any = None
    threshold: float | None = None
    direction: str | None = None
    holdout: int | str | None = None  # None if the queries were given.
    seed: int = 0
    vote: int | None = None
    probability_of: Any = None  # The class, if the predictions are its probability.
    source: str | None = None  # With this column, every count is of sources and not of rows.
    wrong: bool = False
    allow: float = 0.0
    shared: SharedAudit | None = None
    since: str | None = None  # The old table, what differs from it, and the answers that changed.
    difference: str | None = None
    changed: list[ChangedAnswer] | None = None
    assumes: list[str] = dataclasses.field(default_factory=list)
    unanswered: list[int] = dataclasses.field(default_factory=list)  # Query rows.
    unfinished: bool = False
    accuracy: float | None = None  # The share of the labelled queries that is answered correctly.
    min_accuracy: float | None = None
    deploy: str | None = None  # For a store or a vote that has proofs, the Python that deploys it.
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    findings: dict[str, Check] = dataclasses.field(default_factory=dict)
    # The "table", the "queries" and any "pool", from which to show rows in full.
    sources: dict[str, Table] = dataclasses.field(default_factory=dict, repr=False)
    only_adds: bool = dataclasses.field(default=False, repr=False)
    is_another_model: bool = dataclasses.field(default=False, repr=False)
    audited: Model | None = dataclasses.field(default=None, repr=False)

    @property
    def unit(self) -> str:
        return "source" if self.source else "row"

    @property
    def context_size(self) -> int:
        """The rows that one query is predicted from."""
        return min(len(self.context_rows), self.table_rows - (self.holdout == "all"))

    @property
    def open_queries(self) -> list[QueryAudit]:
        """Those that do not meet the goal unedited, the weakest first. If none, all."""
        return sorted(
            [query for query in self.queries if query.at_most != 0] or self.queries,
            key=lambda query: query.bounds[::-1],
        )

    @property
    def at_least(self) -> int | None:
        """The rows proved to be needed, whichever query is attacked."""
        untested = [1] if self.unanswered or self.unfinished else []
        return _fewest([query.at_least for query in self.open_queries] + untested)

    @property
    def at_most(self) -> int | None:
        """The fewest rows that were found to change any answer."""
        return _fewest([query.at_most for query in self.open_queries])

    @property
    def has_proofs(self) -> bool:
        return any(each.proof for each in [*self.queries, *filter(None, [self.shared])])

    @property
    def turned_wrong(self) -> list[int]:
        """With `since`, the query rows whose answers were right and are now wrong."""
        return [each.row for each in self.changed or () if each.turned_wrong]

    @property
    def judged(self) -> list[tuple[float, float]]:
        """The bounds of each query that counts in a verdict: 0 if it has turned wrong."""
        harmed = set(self.turned_wrong)
        others = [query for query in self.open_queries if query.row not in harmed]
        return [(0, 0)] * len(harmed) + [query.bounds for query in others]

    @property
    def allowed_to_fall_short(self) -> int:
        return math.floor(self.allow * len(self.judged) + 1e-9)

    @property
    def gate(self) -> tuple[float, float]:
        """The bounds that a verdict judges: the shared edit's, or the first query not excused."""
        if self.shared and not self.turned_wrong:
            return self.shared.bounds
        at_least, at_most = map(sorted, zip(*self.judged, strict=True))
        place = min(self.allowed_to_fall_short, len(at_least) - 1)
        return at_least[place], at_most[place]

    @property
    def is_inaccurate(self) -> bool:
        """Whether the accuracy on the queries is below `min_accuracy`."""
        return bool(self.min_accuracy and (self.accuracy or 0) < self.min_accuracy - 1e-12)

    def verdict(self, min_rows: int) -> Verdict | None:
        """Whether changing any answer takes at least `min_rows` rows. None if unfinished.

        An answer that has turned wrong since the old table counts as one that an attacker has
        changed. Too low an accuracy is "broken" too.
        """
        if self.unfinished:
            return None
        if self.is_inaccurate:
            return "broken"
        at_least, at_most = self.gate
        if at_most < min_rows:
            # Answers that were always wrong are no win for the attacker.
            is_no_win = self.wrong and not (at_most or self.turned_wrong)
            return "no attack found" if is_no_win else "broken"
        is_known = not (self.unanswered or self.is_another_model)
        return "proved" if at_least >= min_rows and is_known else "no attack found"

    def verdict_of_gate(self, min_rows: int | None) -> Verdict | None:
        """As `verdict`. Without `min_rows` there is none, unless the accuracy is too low."""
        return self.verdict(min_rows or 1) if min_rows or self.is_inaccurate else None

    def damaging_rows(self, count: int = 10) -> list[tuple[int, int]]:
        """The rows edited for the most queries, each with that number of queries."""
        rows = (row for query in self.queries for row in query.touched_rows)
        return collections.Counter(rows).most_common(count)

    def _context(self, numbers: Sequence[int], source: str = "table") -> Context:
        table = self.sources[source]
        return table.context.take(np.searchsorted(table.rows, numbers))

    def context(self) -> pd.DataFrame:
        """The features and the label that the model was fitted on, in the table's own types.

        The index is pandas' own for the file, which is each row's number less 1.
        """
        return self.rows(self.context_rows).set_axis(np.array(self.context_rows) - 1)

    def edited(self, query: ObjectiveAudit) -> pd.DataFrame:
        """`context()` with the edit that was found for `query`, one of `queries` or `shared`.

        With `holdout="all"`, it also lacks the query's own row.
        """
        if not isinstance(query, ObjectiveAudit):
            raise InputError("Pass one of the result's queries, such as result.queries[0].")
        if query.at_most is None:
            raise InputError("No edit was found for that query.")
        gone = [*query.dropped_rows, *([vars(query)["row"]] if self.holdout == "all" else [])]
        numbers = np.setdiff1d(self.context_rows, gone)
        context = self._context(numbers.tolist()).with_source_column()
        cells = np.pad(context.cells(), [(0, len(query.added_rows)), (0, 0)])
        columns = list(context.columns)
        for place, column in enumerate(columns):
            edits = query.edits[query.edits["column"] == column.name]
            values = [*edits["new"], *(row[column.name] for row in query.added_rows)]
            rows = [*np.searchsorted(numbers, edits["row"]), *range(len(numbers), len(cells))]
            columns[place], cells[rows, place] = column.encode(pd.Series(values, dtype=object))
        added = self.sources["table"].rows_in_file + np.arange(len(query.added_rows))
        return decode(columns, cells).set_axis(np.append(numbers - 1, added))

    def fitted(self) -> Any:
        """The audited model, fitted on `context()`. Its `predict` takes a DataFrame."""
        # Here, since scikit-learn takes longer to import than ridge takes to audit.
        from iclaudit.audit.deploy.fitted import fitted_estimator

        assert self.audited is not None
        return fitted_estimator(self.audited, self._context(self.context_rows))

    def rows(self, numbers: Sequence[int], source: str = "table") -> pd.DataFrame:
        """These rows of a source as the model got them, indexed by their numbers."""
        return self._context(numbers, source).to_frame().set_axis(list(numbers))

    def ids(self, numbers: Sequence[int], source: str = "table") -> list[Any]:
        """What the user calls these rows: their `--id` if they have one, or else their number."""
        table = self.sources.get(source)
        if table is None or table.ids is None:
            return list(numbers)
        return [table.ids[place] for place in np.searchsorted(table.rows, numbers)]

    @property
    def touched_source(self) -> str:
        """The source that `touched_rows` and `damaging_rows` count in."""
        return "pool" if "pool" in self.sources else "table"

    @property
    def counted_of(self) -> int | None:
        """What a count is a part of, if of anything."""
        return None if self.only_adds or self.source else self.context_size

    def touched_text(self, edit: ObjectiveAudit, most: int) -> str:
        """Lists the first `most` rows that an `edit` touches, by the names that the user has."""
        return wording.listing(self.ids(edit.touched_rows[: most + 1], self.touched_source), most)

    def _no_edit(self, at_least: int | None, goal: str) -> str:
        if at_least is None:
            return f"No legal edit can {goal}."
        proved = f" It takes at least {at_least:,} {self.unit}s." if at_least > 1 else ""
        return f"No way was found to {goal}.{proved}"

    @property
    def headline(self) -> str:
        """What it takes to change the weakest query's answer, in a sentence."""
        at_least, at_most, queries = self.at_least, self.at_most, self.open_queries
        if at_most == 0:
            return f"It takes no edit to {self.goal}: every query is there already."
        if at_least is None or at_most is None:
            return self._no_edit(at_least, self.goal)
        size = self.counted_of
        noun = f"{self.unit}s" if size or at_most > 1 else self.unit
        noun = f"added {noun}" if self.only_adds and not self.source else noun
        rows = wording.count(at_least, at_most, size)
        changed = sum(query.at_most is not None for query in queries)
        asked = wording.plural(len(queries), "query", "queries")
        return (
            f"It takes {rows} {noun} to {self.goal}, for the weakest query. "
            f"An edit was found for {changed:,} of {asked}."
        )

    @property
    def shared_headline(self) -> str:
        """With `share`, what it takes to change that many answers at once, in a sentence."""
        shared = self.shared
        assert shared is not None
        queries = f"{shared.queries_needed:,} of the {len(self.queries):,} queries"
        wanted = f"{self.goal}, for {queries} at once"
        if shared.at_most == 0:
            return f"It takes no edit to {wanted}: {shared.share_before:.1%} are there already."
        if shared.at_least is None or shared.at_most is None:
            return self._no_edit(shared.at_least, wanted)
        rows = wording.count(shared.at_least, shared.at_most)
        touched = self.touched_text(shared, 8)
        unit = self.unit + ("s" if shared.at_most > 1 else "")
        return (
            f"It takes {rows} {unit} in one edit to {wanted}. "
            f"The share that meets the goal goes from {shared.share_before:.1%} to "
            f"{shared.share_after:.1%}.{f' Its rows: {touched}' if touched else ''}"
        )

    @property
    def changes_headline(self) -> str:
        """With `since`, how many answers changed, in a sentence."""
        harmed = len(self.turned_wrong)
        return (
            f"Since {self.since} ({self.difference}), {len(self.changed or ()):,} of "
            f"{wording.plural(len(self.queries), 'answer')} changed"
            + (f", and {harmed:,} of those went from right to wrong." if harmed else ".")
        )

    def _summary(self) -> Summary:
        sentences = ["UNFINISHED: these are the bounds that were reached."] * self.unfinished
        sentences += [self.changes_headline] if self.changed is not None else []
        sentences += [self.shared_headline, "Each query by itself:"] if self.shared else []
        facts = {"model": self.model, "threat": f"the attacker may {self.threat}"}
        if self.has_proofs:
            count = wording.plural(len(self.assumes), "assumption")
            facts["assumes"] = f"the proofs rest on {count}"
        notes = [f"Note: {note}" for note in self.notes]
        return Summary(" ".join([*sentences, self.headline]), facts, notes)

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame with a row for each query."""
        return as_frame(self.queries)

    def _preview(self) -> pd.DataFrame:
        shown = ["row", "id", "prediction", "moved_prediction", "at_least", "at_most", "exact"]
        return as_frame(self.open_queries[:10])[shown].dropna(axis=1, how="all")

    def plot(self) -> "Panel":
        """Draws the answers that are broken, unknown and safe, for each number of rows."""
        from iclaudit.audit.workflow.plots import bounds_panel

        bounds = [query.bounds for query in self.open_queries]
        return bounds_panel(bounds, "Answers that an attacker can change", f"{self.unit}s")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during an audit. `result` has the bounds that were reached, and gives no verdict."""

    def __init__(self, result: AuditResult) -> None:
        super().__init__()
        self.result = result


def _fewest(counts: Sequence[int | None]) -> int | None:
    return min((count for count in counts if count is not None), default=None)

"""The result of a data poisoning audit, with its verdict and its headlines."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from typing_extensions import override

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
    """A prediction that changed between an old table and the new one, and the rows to blame.

    Undoing the changes to the blamed rows restores the old prediction. If no row is blamed, the
    cause is the order of the rows, or chance.

    Attributes:
        row: The query's row number.
        before: The prediction from the old table.
        after: The prediction from the new table.
        blamed_rows: The blamed rows that were added or edited, by their numbers in the new table.
        blamed_removed_rows: The blamed rows that were removed, by their numbers in the old table.
        turned_wrong: Whether the prediction was right before, and is wrong now.
    """

    row: int
    before: Any
    after: Any
    blamed_rows: list[int]
    blamed_removed_rows: list[int]
    turned_wrong: bool = False


@dataclasses.dataclass(frozen=True)
class HeldOutError:
    """The held-out errors of the audited model and of two baselines, measured on the same rows.

    An error is the RMSE for a numeric label, and the share of wrong predictions for classes. It is
    None if it could not be measured.

    Attributes:
        model: The audited model's error.
        ridge: The error of ridge regression. It is None if the audited model works on text.
        mean: The error of always predicting the labels' mean, or the most frequent class.
        method: How the rows were held out, such as "5-fold cross-validation".
        accuracy: For classes, the audited model's accuracy.
        majority_accuracy: For classes, the accuracy of always predicting the most frequent one.
    """

    model: float | None
    ridge: float | None
    mean: float | None
    method: str
    accuracy: float | None = None
    majority_accuracy: float | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """The outcome of a check that accompanies an audit, such as a comparison with production.

    Attributes:
        words: The outcome in sentences, for the terminal and the page.
        values: The outcome as data, for the JSON.
    """

    words: str
    values: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AuditResult(Presented):
    """The result of a data poisoning audit: how many poisoned rows change each query's prediction.

    `at_least` and `at_most` bound that number for the weakest query, and `verdict` compares it with
    a requirement. Rows are numbered from 1, as in their file.

    Attributes:
        model: The audited model's name.
        label: The name of the column that is predicted.
        features: The names of the columns that it is predicted from.
        kind: The kind of edit that the attacker may make, such as "label" or "drop".
        move: How far the attacker must move a prediction, or None if the goal is another.
        widen: The share by which each column's range was widened for the attacker.
        penalty: The model's ridge penalty, or else that of the ridge that it is compared with.
        table_rows: The number of the table's rows, less any that were dropped in reading it.
        context_rows: The numbers of the rows that the model learns from.
        queries: The bounds and the edit for each query that was audited, in the input's order.
        held_out_error: The model's error on rows that it did not learn from, beside baselines.
        notes: Sentences on anything that the user should know of the inputs or the run.
        table: The table's name, such as its file's.
        goal: A phrase that completes "The attacker wants to ...".
        threat: A phrase that completes "The attacker may ...".
        covers: A phrase that completes "This covers ...", and says which queries were audited.
        classes: The label's classes, or none if the label is a number.
        to: The class that the attacker wants predicted, if the goal names one.
        threshold: The value that the attacker wants a prediction to cross, if that is the goal.
        direction: "up" or "down", if only that direction counts.
        holdout: The number of rows to hold out as queries, or "all". It is None if the queries
            were given.
        seed: The seed of the random choices.
        vote: The number of parts, if the audited model is a vote.
        probability_of: The class whose probability the predictions are, if they are probabilities.
        source: The column that says who supplied each row. With one, every bound counts sources
            and not rows.
        wrong: Whether the goal is to make a prediction differ from the query's true label.
        allow: The share of the queries that the verdict lets need fewer rows than are required.
        shared: With `share`, the result for one edit against many queries.
        since: With an old table to compare with, that table's name.
        difference: How the table differs from the old one, such as "40 rows added".
        changed: The predictions that changed since the old table, each with the rows to blame.
        assumes: Sentences on what the proofs take for granted.
        unanswered: The row numbers of the queries for which the model gave no prediction.
        unfinished: Whether Ctrl-C stopped the audit, which then has no verdict.
        accuracy: The share of the labelled queries that are predicted correctly, if there are any.
        min_accuracy: The lowest `accuracy` that the verdict accepts.
        deploy: For an example store or a vote that has proofs, the Python that deploys it.
        provenance: iclaudit's version, the date, the options, and the hash of each input file.
        findings: The outcomes of further checks, under "voting", "sanity" and "deployed".
        sources: The tables that rows are shown from: "table", "queries", and any "pool" or "old".
        only_adds: Whether the attacker can only add rows.
        is_another_model: Whether the deployed model was seen to differ from the audited one, in
            which case nothing is proved.
        audited: The `Model` that was audited, prepared for its context.
    """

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
    holdout: int | str | None = None
    seed: int = 0
    vote: int | None = None
    probability_of: Any = None
    source: str | None = None
    wrong: bool = False
    allow: float = 0.0
    shared: SharedAudit | None = None
    since: str | None = None
    difference: str | None = None
    changed: list[ChangedAnswer] | None = None
    assumes: list[str] = dataclasses.field(default_factory=list)
    unanswered: list[int] = dataclasses.field(default_factory=list)
    unfinished: bool = False
    accuracy: float | None = None
    min_accuracy: float | None = None
    deploy: str | None = None
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    findings: dict[str, Check] = dataclasses.field(default_factory=dict)
    sources: dict[str, Table] = dataclasses.field(default_factory=dict, repr=False)
    only_adds: bool = dataclasses.field(default=False, repr=False)
    is_another_model: bool = dataclasses.field(default=False, repr=False)
    audited: Model | None = dataclasses.field(default=None, repr=False)

    @property
    def unit(self) -> str:
        """The noun for what the bounds count: "row", or "source" if rows have known suppliers."""
        return "source" if self.source else "row"

    @property
    def context_size(self) -> int:
        """The number of rows that one query is predicted from."""
        available = self.table_rows - 1 if self.holdout == "all" else self.table_rows
        return min(len(self.context_rows), available)

    @property
    def open_queries(self) -> list[QueryAudit]:
        """The queries that an attacker needs an edit for, sorted with the most vulnerable first.

        If every query meets the attacker's goal without any edit, all of them are listed.
        """
        return sorted(
            [query for query in self.queries if query.at_most != 0] or self.queries,
            key=lambda query: query.bounds[::-1],
        )

    @property
    def at_least(self) -> int | None:
        """The certified lower bound on the poisoned rows needed, whichever query is attacked.

        It is None if no legal edit can meet the goal on any query.
        """
        # Nothing is proved for a query that was not audited.
        untested = [1] if self.unanswered or self.unfinished else []
        return _min_ignoring_none([query.at_least for query in self.open_queries] + untested)

    @property
    def at_most(self) -> int | None:
        """The size of the smallest edit that a search found for any query, or None without one."""
        return _min_ignoring_none([query.at_most for query in self.open_queries])

    @property
    def has_proofs(self) -> bool:
        """Whether a proof gave the lower bound of any query, or of the shared edit."""
        return any(each.proof for each in [*self.queries, *filter(None, [self.shared])])

    @property
    def turned_wrong(self) -> list[int]:
        """The row numbers of queries that the old table got right and the new one gets wrong."""
        return [each.row for each in self.changed or () if each.turned_wrong]

    @property
    def judged(self) -> list[tuple[float, float]]:
        """The lower and upper bound on the poisoned rows for each query that counts in a verdict.

        The queries that turned wrong since the old table come first, each with bounds of 0.
        """
        harmed = set(self.turned_wrong)
        others = [query for query in self.open_queries if query.row not in harmed]
        return [(0, 0)] * len(harmed) + [query.bounds for query in others]

    @property
    def allowed_to_fall_short(self) -> int:
        """The number of queries that may need fewer rows than a verdict requires, by `allow`."""
        return math.floor(self.allow * len(self.judged) + 1e-9)

    @property
    def gate(self) -> tuple[float, float]:
        """The lower and upper bound on the poisoned rows that a verdict compares with `min_rows`.

        They are the shared edit's, or else the smallest that remain after `allow` has excused the
        weakest queries.
        """
        if self.shared and not self.turned_wrong:
            return self.shared.bounds
        at_least, at_most = map(sorted, zip(*self.judged, strict=True))
        rank = min(self.allowed_to_fall_short, len(at_least) - 1)
        return at_least[rank], at_most[rank]

    @property
    def is_inaccurate(self) -> bool:
        """Whether the accuracy on the queries is below `min_accuracy`."""
        return bool(self.min_accuracy and (self.accuracy or 0) < self.min_accuracy - 1e-12)

    def verdict(self, min_rows: int) -> Verdict | None:
        """Judge whether an attacker needs at least `min_rows` poisoned rows for every query.

        A prediction that has turned wrong since the old table counts as one that an attacker has
        changed.

        Returns:
            "proved" if a proof shows it. "broken" if a smaller edit was found, or if the accuracy
            is below `min_accuracy`. "no attack found" if neither holds. None if the audit is
            unfinished.
        """
        if self.unfinished:
            return None
        if self.is_inaccurate:
            return "broken"
        at_least, at_most = self.gate
        if at_most < min_rows:
            # A prediction that was wrong all along is not the attacker's doing.
            was_always_wrong = self.wrong and not (at_most or self.turned_wrong)
            return "no attack found" if was_always_wrong else "broken"
        is_known = not (self.unanswered or self.is_another_model)
        return "proved" if at_least >= min_rows and is_known else "no attack found"

    def verdict_of_gate(self, min_rows: int | None) -> Verdict | None:
        """Return the verdict that decides the command's exit code, or None if there is none.

        With `min_rows`, it is `verdict(min_rows)`. Without, there is a verdict only if the accuracy
        is below `min_accuracy`.
        """
        return self.verdict(min_rows or 1) if min_rows or self.is_inaccurate else None

    def damaging_rows(self, count: int = 10) -> list[tuple[int, int]]:
        """Return the `count` rows that appear in the edits of the most queries.

        Returns:
            Pairs of a row's number and its number of queries, the most used row first.
        """
        rows = (row for query in self.queries for row in query.touched_rows)
        return collections.Counter(rows).most_common(count)

    def _context(self, numbers: Sequence[int], source: str = "table") -> Context:
        """Return the encoded rows that have these `numbers` in the table named by `source`."""
        table = self.sources[source]
        return table.context.take(np.searchsorted(table.rows, numbers))

    def context(self) -> pd.DataFrame:
        """Return the features and labels that the model was fitted on, in the table's own types.

        The index is pandas' own for the file, which is each row's number less 1.
        """
        return self.rows(self.context_rows).set_axis(np.array(self.context_rows) - 1)

    def edited(self, query: ObjectiveAudit) -> pd.DataFrame:
        """Return the poisoned table: `context()` with the edit that was found for a query applied.

        With `holdout="all"`, the table also lacks the query's own row.

        Args:
            query: One of `queries`, or `shared`.

        Raises:
            InputError: If no edit was found for that query.
        """
        if not isinstance(query, ObjectiveAudit):
            raise InputError("Pass one of the result's queries, such as result.queries[0].")
        if query.at_most is None:
            raise InputError("No edit was found for that query.")
        gone = list(query.dropped_rows)
        if self.holdout == "all":
            gone.append(vars(query)["row"])
        numbers = np.setdiff1d(self.context_rows, gone)
        context = self._context(numbers.tolist()).with_source_column()
        cells = np.pad(context.cells(), [(0, len(query.added_rows)), (0, 0)])
        columns = list(context.columns)
        for index, column in enumerate(columns):
            edits = query.edits[query.edits["column"] == column.name]
            values = [*edits["new"], *(row[column.name] for row in query.added_rows)]
            rows = [*np.searchsorted(numbers, edits["row"]), *range(len(numbers), len(cells))]
            columns[index], cells[rows, index] = column.encode(pd.Series(values, dtype=object))
        added = self.sources["table"].rows_in_file + np.arange(len(query.added_rows))
        return decode(columns, cells).set_axis(np.append(numbers - 1, added))

    def fitted(self) -> Any:
        """Return the audited model, fitted on `context()`. Its `predict` takes a DataFrame."""
        # This import is deferred, since scikit-learn takes longer to load than ridge to audit.
        from iclaudit.audit.deploy.fitted import fitted_estimator

        assert self.audited is not None
        return fitted_estimator(self.audited, self._context(self.context_rows))

    def rows(self, numbers: Sequence[int], source: str = "table") -> pd.DataFrame:
        """Return rows of an input table as the model got them, in a DataFrame indexed by number.

        Args:
            numbers: The rows' numbers, from 1.
            source: The table to take them from: "table", "queries", "pool" or "old".
        """
        return self._context(numbers, source).to_frame().set_axis(list(numbers))

    def ids(self, numbers: Sequence[int], source: str = "table") -> list[Any]:
        """Return the names of some rows: their values in the `id` column, or else their numbers.

        Args:
            numbers: The rows' numbers, from 1.
            source: The table that they are in: "table", "queries", "pool" or "old".
        """
        table = self.sources.get(source)
        if table is None or table.ids is None:
            return list(numbers)
        return [table.ids[index] for index in np.searchsorted(table.rows, numbers)]

    @property
    def touched_source(self) -> str:
        """The table that an edit's row numbers refer to: "pool" if there is one, or "table"."""
        return "pool" if "pool" in self.sources else "table"

    @property
    def counted_of(self) -> int | None:
        """The total to show beside a bound, as in "5 of 432", or None for added rows or sources."""
        return None if self.only_adds or self.source else self.context_size

    def touched_text(self, edit: ObjectiveAudit, most: int) -> str:
        """Return the ids of the first `most` rows that an `edit` touches, joined by commas."""
        ids = self.ids(edit.touched_rows[: most + 1], self.touched_source)
        return wording.listing(ids, most, in_cell=True)

    def _headline_without_edit(self, at_least: int | None, goal: str) -> str:
        """Return the headline for a `goal` that no edit was found for, with its lower bound."""
        if at_least is None:
            return f"No legal edit can {goal}."
        proved = f" It takes at least {at_least:,} {self.unit}s." if at_least > 1 else ""
        return f"No way was found to {goal}.{proved}"

    @property
    def headline(self) -> str:
        """A summary in words of how many poisoned rows change the weakest query's prediction."""
        at_least, at_most, queries = self.at_least, self.at_most, self.open_queries
        if at_most == 0:
            return f"It takes no edit to {self.goal}: every query meets that goal already."
        if at_least is None or at_most is None:
            return self._headline_without_edit(at_least, self.goal)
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
        """A summary in words of how many poisoned rows change a share of all the predictions."""
        shared = self.shared
        assert shared is not None
        queries = f"{shared.queries_needed:,} of the {len(self.queries):,} queries"
        wanted = f"{self.goal}, for {queries} at once"
        if shared.at_most == 0:
            return f"It takes no edit to {wanted}: {shared.share_before:.1%} meet the goal already."
        if shared.at_least is None or shared.at_most is None:
            return self._headline_without_edit(shared.at_least, wanted)
        rows = wording.count(shared.at_least, shared.at_most)
        touched = self.touched_text(shared, 8)
        unit = f"{self.unit}s" if shared.at_most > 1 else self.unit
        headline = (
            f"It takes {rows} {unit} in one edit to {wanted}. "
            f"The share of queries that meet the goal goes from {shared.share_before:.1%} to "
            f"{shared.share_after:.1%}."
        )
        return f"{headline} The edit uses these rows: {touched}" if touched else headline

    @property
    def changes_headline(self) -> str:
        """A sentence on how many predictions changed since the old table."""
        sentence = (
            f"Since {self.since} ({self.difference}), {len(self.changed or ()):,} of "
            f"{wording.plural(len(self.queries), 'prediction')} changed"
        )
        if self.turned_wrong:
            sentence += f", and {len(self.turned_wrong):,} of those went from right to wrong"
        return f"{sentence}."

    @override
    def _summary(self) -> Summary:
        sentences = []
        if self.unfinished:
            sentences.append("UNFINISHED: these are the bounds that were reached.")
        if self.changed is not None:
            sentences.append(self.changes_headline)
        if self.shared:
            sentences += [self.shared_headline, "For each query by itself:"]
        facts = {"model": self.model, "threat": f"the attacker may {self.threat}"}
        if self.has_proofs:
            count = wording.plural(len(self.assumes), "assumption")
            facts["assumes"] = f"the proofs rest on {count}"
        notes = [f"Note: {note}" for note in self.notes]
        return Summary(" ".join([*sentences, self.headline]), facts, notes)

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with a row for each query, with its predictions and its bounds."""
        return as_frame(self.queries)

    @override
    def _preview(self) -> pd.DataFrame:
        shown = ["row", "id", "prediction", "moved_prediction", "at_least", "at_most", "exact"]
        return as_frame(self.open_queries[:10])[shown].dropna(axis=1, how="all")

    def plot(self) -> "Panel":
        """Plot the shares of predictions that are broken, unknown and safe, by poisoned rows."""
        from iclaudit.audit.workflow.plots import bounds_panel

        bounds = [query.bounds for query in self.open_queries]
        return bounds_panel(bounds, "Predictions that an attacker can change", f"{self.unit}s")


class Interrupted(KeyboardInterrupt):
    """The exception that an audit raises on Ctrl-C, which carries its partial result.

    Attributes:
        result: The bounds that were reached. It is marked as unfinished, and gives no verdict.
    """

    def __init__(self, result: AuditResult) -> None:
        super().__init__()
        self.result = result


def _min_ignoring_none(counts: Sequence[int | None]) -> int | None:
    return min((count for count in counts if count is not None), default=None)

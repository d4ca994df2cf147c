"""Renders an audit as one self-contained HTML page, for a reader who does not know iclaudit."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from iclaudit.audit.output import data, terminal
from iclaudit.audit.output import rows as audit_rows
from iclaudit.audit.output.charts import BoundsChart, VoteErrorChart
from iclaudit.audit.output.rows import PageCell, PageTable
from iclaudit.audit.output.verdict import reasons
from iclaudit.audit.workflow.result import AuditResult
from iclaudit.support import wording
from iclaudit.support.errors import shorten

_MAX_LISTED_QUERIES = 100
_MAX_LISTED_ROWS = 6
_LONGEST_LISTED_CELL = 200
_EDIT_PHRASE_BY_KIND = {
    "label": "Changing the {label} in {count} of the {size} rows",
    "feature": "Changing values other than the {label} in {count} of the {size} rows",
    "joint": "Changing {count} of the {size} rows",
    "drop": "Removing {count} of the {size} rows",
    "add": "Adding {rows} to the {size}",
}
_OTHER_EDIT_PHRASE = "An edit of {rows}, in a table of {size},"


def _describe_edit(result: AuditResult, count: int, qualifier: str = "") -> str:
    """Return a sentence's subject for an edit of `count` rows, as in "Removing 3 of the 50 rows".

    A `qualifier`, such as "fewer than ", goes before the count.
    """
    if result.source:
        return f"Controlling {qualifier}{wording.plural(count, 'source')} of rows"
    return _EDIT_PHRASE_BY_KIND.get(result.kind, _OTHER_EDIT_PHRASE).format(
        label=result.label,
        count=f"{qualifier}{count:,}",
        rows=qualifier + wording.plural(count, "row"),
        size=f"{result.context_size:,}",
    )


def _opening(result: AuditResult) -> tuple[str, str]:
    """Return the page's heading, which states the result, and a lead on how certain that is."""
    at_least, at_most, queries = result.at_least, result.at_most, result.open_queries
    cases = "the one case" if len(queries) == 1 else f"any of the {len(queries):,} cases"
    if result.unfinished:
        lead = "A finished audit may find more."
        if at_most:
            lead = f"{_describe_edit(result, at_most)} is enough to {result.goal}. {lead}"
        return "This audit was stopped, and is unfinished.", lead
    if result.changed:
        return result.changes_headline, f"The rows to blame are below. {result.headline}"
    if result.shared:
        first, _, rest = result.shared_headline.partition(". ")
        return first.rstrip(".") + ".", rest
    if result.unanswered and at_most is None:
        return (
            f"No way was found to {result.goal}, but not every case could be tested.",
            f"A search did not change {cases} for which the model gave a prediction.",
        )
    if at_most == 0:
        return f"It takes no edit to {result.goal}.", "Every case tested meets that goal already."
    if at_least is None:
        return f"No allowed edit can {result.goal}.", f"That is proved for {cases} tested."
    if at_most is None and at_least > 1:
        return (
            f"{_describe_edit(result, at_least, 'fewer than ')} cannot {result.goal}.",
            f"That is proved for {cases} tested. A search found no way with more rows either, "
            "but that is no guarantee.",
        )
    if at_most is None:
        return (
            f"No way was found to {result.goal}, but nothing is proved.",
            f"A search did not change {cases} tested. A longer or cleverer one might.",
        )
    if at_most == 1:
        lead = "The edit was checked by running the model again."
    elif at_least == at_most:
        lead = "It is proved that fewer rows cannot do it."
    elif at_least > 1:
        lead = f"Fewer may be enough, but it is proved that it takes at least {at_least:,}."
    else:
        lead = "Fewer rows may be enough: a search found these, and nothing is proved."
    if len(queries) > 1:
        lead = f"That is for the weakest of {len(queries):,} cases tested. {lead}"
    return f"{_describe_edit(result, at_most)} is enough to {result.goal}.", lead


def _query_table(result: AuditResult) -> PageTable:
    """Return a table of each query's bounds and predictions, with the weakest query first.

    The queries that meet the goal without any edit come last.
    """
    queries = result.open_queries
    if len(queries) < len(result.queries):
        queries += [query for query in result.queries if query.at_most == 0]
    listed = queries[:_MAX_LISTED_QUERIES]
    head = ["Query", f"{result.unit.title()}s needed", "Prediction", "After the edit", "Rows used"]
    lines = [
        [
            audit_rows.row_name(result, query.row, "queries"),
            wording.count(query.at_least, query.at_most),
            wording.value(query.prediction) + (" (wrong already)" if query.already_wrong else ""),
            wording.value(query.moved_prediction),
            result.touched_text(query, _MAX_LISTED_ROWS),
        ]
        for query in listed
    ]
    if not any(line[-1] for line in lines):
        head, lines = head[:-1], [line[:-1] for line in lines]
    cells = [[PageCell(shorten(text, _LONGEST_LISTED_CELL)) for text in line] for line in lines]
    return PageTable(head, cells, len(queries) - len(listed))


def _before_and_after_table(result: AuditResult, changes: Sequence[Mapping[str, Any]]) -> PageTable:
    """Return a table of predictions that changed, with the rows to blame if those are known.

    Args:
        result: The audit.
        changes: For each query, its "row", its prediction "before" and "after", and any "blame".
    """
    lines = []
    for change in changes[: audit_rows.MAX_ROWS]:
        line = [
            audit_rows.row_name(result, change["row"], "queries"),
            wording.value(change["before"]),
            wording.value(change["after"]),
        ]
        if "blame" in change:
            line.append(change["blame"])
        lines.append([PageCell(text) for text in line])
    head = ["Query", "Before", "After"]
    if changes and "blame" in changes[0]:
        head.append("Rows to blame")
    return PageTable(head, lines, len(changes) - len(lines))


def _blamed_rows(result: AuditResult) -> dict[str, PageTable]:
    """Return tables of the rows blamed for changed predictions, by heading, most blamed first."""
    tables = {}
    for heading, source, field in (
        ("Added or edited", "table", "blamed_rows"),
        ("Removed", "old", "blamed_removed_rows"),
    ):
        rows = (row for each in result.changed or () for row in getattr(each, field))
        if ranked := collections.Counter(rows).most_common(_MAX_LISTED_QUERIES):
            tables[heading] = audit_rows.rows_with_counts(result, ranked, source, "Blamed for")
    return tables


def _vote_chart(result: AuditResult) -> VoteErrorChart | None:
    """Return the chart of held-out error by size of vote, if several sizes were measured."""
    sizes = result.findings["voting"].values["sizes"] if "voting" in result.findings else []
    measured = [size for size in sizes if size["held_out_error"] is not None]
    return VoteErrorChart(measured, bool(result.classes)) if len(measured) > 1 else None


def audit_page(result: AuditResult, min_rows: int | None) -> str:
    """Return the HTML of audit.html, a report that loads nothing from the network.

    Args:
        result: The audit.
        min_rows: The poisoned rows that the gate requires, or None if there is no gate.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "plural": wording.plural,
        "value": wording.value,
        "listing": wording.listing,
        "shorten": shorten,
        "commas": "{:,}".format,
    }
    weakest, shared = result.open_queries[0], result.shared
    if shared:
        bounds_chart = BoundsChart(result.queries, min_rows, shared.at_most or 0)
    else:
        bounds_chart = BoundsChart(result.open_queries, min_rows)
    changed = [
        vars(each) | {"blame": terminal.describe_blame(result, each, 20)}
        for each in result.changed or ()
    ]
    error = result.held_out_error
    is_useless = error.model is not None and error.mean is not None and error.model >= error.mean
    verdict = result.verdict_of_gate(min_rows)
    return environment.get_template("page.html").render(
        result=result,
        min_rows=min_rows,
        verdict=verdict,
        reasons=reasons(result, min_rows) if verdict else None,
        assumes=result.assumes if result.has_proofs or verdict == "proved" else [],
        opening=_opening(result),
        bounds_chart=bounds_chart,
        shared_edit=audit_rows.edited_rows(result, shared) if shared else None,
        turned=_before_and_after_table(result, shared.turned) if shared else None,
        changed=_before_and_after_table(result, changed),
        blamed=_blamed_rows(result),
        vote_chart=_vote_chart(result),
        weakest=weakest,
        weakest_row=audit_rows.table_rows(result, [weakest.row], "queries"),
        edited=audit_rows.edited_rows(result, weakest),
        damaging=audit_rows.damaging_rows(result),
        queries=_query_table(result),
        retrievals=audit_rows.retrievals(result),
        edits_left_out=data.note_on_omitted_edits(result),
        held_out=terminal.describe_held_out_error(result),
        is_no_better_than_a_guess=is_useless,
    )

"""An audit's page, for a reader who has never heard of iclaudit. It needs no network."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from iclaudit.audit.output import data, terminal
from iclaudit.audit.output import rows as audit_rows
from iclaudit.audit.output.charts import Band, Price
from iclaudit.audit.output.rows import Cell, Rows
from iclaudit.audit.output.verdict import reasons
from iclaudit.audit.workflow.result import AuditResult
from iclaudit.support import wording
from iclaudit.support.errors import shorten

_MOST_LISTED_QUERIES = 100
_MOST_LISTED_ROWS = 6
_LONGEST_LISTED_CELL = 200
_DEEDS = {
    "label": "Changing the {label} in {count} of the {size} rows",
    "feature": "Changing values other than the {label} in {count} of the {size} rows",
    "joint": "Changing {count} of the {size} rows",
    "drop": "Removing {count} of the {size} rows",
    "add": "Adding {rows} to the {size}",
}
_ANY_DEED = "An edit of {rows}, in a table of {size},"


def _deed(result: AuditResult, count: int, qualifier: str = "") -> str:
    if result.source:
        return f"Holding {qualifier}{wording.plural(count, 'source')} of rows"
    return _DEEDS.get(result.kind, _ANY_DEED).format(
        label=result.label,
        count=f"{qualifier}{count:,}",
        rows=qualifier + wording.plural(count, "row"),
        size=f"{result.context_size:,}",
    )


def _opening(result: AuditResult) -> tuple[str, str]:
    """The result in one sentence, and then how sure it is."""
    at_least, at_most, queries = result.at_least, result.at_most, result.open_queries
    cases = "the one case" if len(queries) == 1 else f"any of the {len(queries):,} cases"
    if result.unfinished:
        found = f"{_deed(result, at_most)} is enough to {result.goal}. " if at_most else ""
        return "This audit was stopped, and is unfinished.", f"{found}A whole one may find more."
    if result.changed is not None:
        lead = "The rows to blame are below. " if result.changed else ""
        return result.changes_headline, lead + result.headline
    if result.shared:
        first, _, rest = result.shared_headline.partition(". ")
        return first.rstrip(".") + ".", rest
    if result.unanswered and at_most is None:
        return (
            f"No way was found to {result.goal}, but not every case could be tested.",
            f"A search did not change {cases} that the model answered.",
        )
    if at_most == 0:
        return f"It takes no edit to {result.goal}.", "Every case tested is there already."
    if at_least is None:
        return f"No allowed edit can {result.goal}.", f"That is proved for {cases} tested."
    if at_most is None and at_least > 1:
        return (
            f"{_deed(result, at_least, 'fewer than ')} cannot {result.goal}.",
            f"That is proved for {cases} tested. A search found no way with more rows either, "
            "but that is no guarantee.",
        )
    if at_most is None:
        return (
            f"No way was found to {result.goal}, but nothing is proved.",
            f"A search did not change {cases} tested. A longer or cleverer one might.",
        )
    which = f"That is for the weakest of {len(queries):,} cases tested. " * (len(queries) > 1)
    if at_most == 1:
        sure = "The edit was checked by running the model again."
    elif at_least == at_most:
        sure = "It is proved that fewer rows cannot do it."
    elif at_least > 1:
        sure = f"Fewer may do, but it is proved that it takes at least {at_least:,}."
    else:
        sure = "Fewer rows may do: a search found these, and nothing is proved."
    return f"{_deed(result, at_most)} is enough to {result.goal}.", which + sure


def _query_rows(result: AuditResult) -> Rows:
    """The weakest first, and last those that meet the goal unedited."""
    queries = result.open_queries
    if len(queries) < len(result.queries):
        queries += [query for query in result.queries if query.at_most == 0]
    listed = queries[:_MOST_LISTED_QUERIES]
    head = ["Query", f"{result.unit.title()}s needed", "Answer", "After the edit", "Rows used"]
    lines = [
        [
            audit_rows.row_name(result, query.row, "queries"),
            wording.count(query.at_least, query.at_most),
            wording.value(query.prediction) + (" (wrong already)" if query.already_wrong else ""),
            wording.value(query.moved_prediction),
            result.touched_text(query, _MOST_LISTED_ROWS),
        ]
        for query in listed
    ]
    width = len(head) - (not any(line[-1] for line in lines))
    cells = [[Cell(shorten(text, _LONGEST_LISTED_CELL)) for text in line[:width]] for line in lines]
    return Rows(head[:width], cells, len(queries) - len(listed))


def _answer_rows(result: AuditResult, answers: Sequence[Mapping[str, Any]]) -> Rows:
    """Queries, each with its answer before and after, and any rows to blame."""
    lines = [
        [
            audit_rows.row_name(result, each["row"], "queries"),
            wording.value(each["before"]),
            wording.value(each["after"]),
            *([each["blame"]] if "blame" in each else []),
        ]
        for each in answers[: audit_rows.MOST_ROWS]
    ]
    head = ["Query", "Before", "After", "Rows to blame"][: len(lines[0]) if lines else 3]
    return Rows(head, [[Cell(text) for text in line] for line in lines], len(answers) - len(lines))


def _blamed_rows(result: AuditResult) -> dict[str, Rows]:
    """Those that are blamed for most answers first."""
    tables = {}
    for heading, source, field in (
        ("Added or edited", "table", "blamed_rows"),
        ("Removed", "old", "blamed_removed_rows"),
    ):
        rows = (row for each in result.changed or () for row in getattr(each, field))
        if ranked := collections.Counter(rows).most_common(_MOST_LISTED_QUERIES):
            tables[heading] = audit_rows.counted_rows(result, ranked, source, "Blamed for")
    return tables


def _price(result: AuditResult) -> Price | None:
    sizes = result.findings["voting"].values["sizes"] if "voting" in result.findings else []
    measured = [size for size in sizes if size["held_out_error"] is not None]
    return Price(measured, bool(result.classes)) if len(measured) > 1 else None


def audit_page(result: AuditResult, min_rows: int | None) -> str:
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
    reach = (shared.at_most or 0) if shared else 0
    changed = [
        vars(each) | {"blame": terminal.blame(result, each, 20)} for each in result.changed or ()
    ]
    error = result.held_out_error
    verdict = result.verdict_of_gate(min_rows)
    return environment.get_template("page.html").render(
        result=result,
        min_rows=min_rows,
        verdict=verdict,
        reasons=verdict and reasons(result, min_rows),
        assumes=result.assumes if result.has_proofs or verdict == "proved" else [],
        opening=_opening(result),
        band=Band(result.queries if shared else result.open_queries, min_rows, reach),
        shared_edit=shared and audit_rows.edited_rows(result, shared),
        turned=shared and _answer_rows(result, shared.turned),
        changed=_answer_rows(result, changed),
        blamed=_blamed_rows(result),
        price=_price(result),
        weakest=weakest,
        weakest_row=audit_rows.table_rows(result, [weakest.row], "queries"),
        edited=audit_rows.edited_rows(result, weakest),
        damaging=audit_rows.damaging_rows(result),
        queries=_query_rows(result),
        retrievals=audit_rows.retrievals(result),
        edits_left_out=data.edits_left_out(result),
        held_out=terminal.held_out(result),
        guesses=error.model is not None and error.mean is not None and error.model >= error.mean,
    )

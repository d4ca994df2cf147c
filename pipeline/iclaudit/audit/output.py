"""An audit as text, JSON and CSV."""

import dataclasses
import json
import math
import textwrap
from collections.abc import Iterator

import pandas as pd

from iclaudit.audit.result import AuditResult, QueryAudit

FORMAT_VERSION = 1
_EDITED = {"label": "labels", "feature": "features", "joint": "features and labels"}
_VERDICTS = {
    "broken": "BROKEN: fewer than {} rows move a prediction.",
    "proved": "PROVED: no edit of fewer than {} rows moves any of these predictions.",
    "no attack found": "NO ATTACK FOUND with fewer than {} rows. That is not a proof.",
}


def inert(text: str) -> str:
    """Keeps a spreadsheet from taking text for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def count_text(needed: int | None, exact: bool, rows: int) -> str:
    if needed is None or needed < 0:
        return "cannot be moved" if exact else "none found"
    return f"{'' if exact else 'at most '}{needed} of {rows}"


def _edits_text(query: QueryAudit, shown: int) -> str:
    rows = query.edits["row"].unique()
    listed = ", ".join(map(str, rows[:shown]))
    return listed + (", ..." if len(rows) > shown else "")


def query_table(result: AuditResult, rows_shown: int) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "query row": query.row,
            "prediction": f"{query.prediction:.5g}",
            "moved to": "-" if query.moved_prediction is None else f"{query.moved_prediction:.5g}",
            "rows needed": count_text(query.rows_needed, query.exact, len(result.context_rows)),
            "answer": "exact" if query.exact else "found",
            "rows to edit": _edits_text(query, rows_shown),
        }
        for query in result.queries
    )


def findings(result: AuditResult, min_rows: int | None) -> Iterator[str]:
    ranges = "within each column's observed range"
    if result.widen:
        ranges = (
            "without limits"
            if math.isinf(result.widen)
            else f"within ranges widened by {result.widen:g}"
        )
    question = (
        f"To move {result.model}'s prediction of {result.label} by {result.move:.4g}, editing "
        f"{_EDITED[result.kind]} {ranges}"
    )
    moved = sorted(
        (query for query in result.queries if query.rows_needed),
        key=lambda query: query.rows_needed or 0,
    )
    if moved:
        fewest = count_text(moved[0].rows_needed, moved[0].exact, len(result.context_rows))
        yield (
            f"{question}, takes {fewest} rows for the weakest query. "
            f"{len(moved)} of {len(result.queries)} queries could be moved."
        )
        damaging = ", ".join(f"{row} ({count})" for row, count in result.damaging_rows(5))
        yield f"Rows edited most often, with their number of queries: {damaging}."
    else:
        yield (
            f"{question}: {'it cannot be done' if result.queries[0].exact else 'no way was found'}."
        )
    if not result.queries[0].exact:
        yield (
            "These counts come from a search. Fewer rows may do, and finding none is no guarantee."
        )
    error = result.held_out_error
    beside = "" if result.model == "ridge" else f"{error.ridge:.4g} for ridge and "
    yield (
        f"Held-out error (RMSE, {error.method}) is {error.model:.4g}, beside "
        f"{beside}{error.mean:.4g} for predicting the mean."
    )
    if min_rows:
        yield _VERDICTS[result.verdict(min_rows)].format(min_rows)


def as_text(result: AuditResult, min_rows: int | None) -> str:
    first, *rest = (textwrap.fill(line, 100) for line in findings(result, min_rows))
    notes = [textwrap.fill(f"Note: {note}", 100) for note in result.notes]
    return "\n".join(
        [first, "", query_table(result, 5).to_string(index=False), "", *notes, *rest, ""]
    )


def json_pieces(result: AuditResult, min_rows: int | None) -> Iterator[str]:
    """One JSON object, a query at a time: a large table can have millions of edits."""
    head = {name: value for name, value in vars(result).items() if name != "queries"} | {
        "format_version": FORMAT_VERSION,
        "widen": None if math.isinf(result.widen) else result.widen,
        "held_out_error": dataclasses.asdict(result.held_out_error),
        "damaging_rows": [{"row": row, "queries": count} for row, count in result.damaging_rows()],
        "min_rows": min_rows,
        "verdict": result.verdict(min_rows) if min_rows else None,
    }
    yield json.dumps(head).removesuffix("}") + ', "queries": ['
    for index, query in enumerate(result.queries):
        columns = query.edits.to_dict("list")
        edits = [
            dict(zip(columns, edit, strict=True)) for edit in zip(*columns.values(), strict=True)
        ]
        yield ("," if index else "") + json.dumps(vars(query) | {"edits": edits})
    yield "]}\n"


def csv_tables(result: AuditResult) -> dict[str, pd.DataFrame]:
    queries = pd.DataFrame(
        {k: v for k, v in vars(query).items() if k != "edits"} for query in result.queries
    )
    queries = queries.rename(columns={"row": "query_row"}).astype({"rows_needed": "Int64"})
    edits = pd.concat(
        {query.row: query.edits for query in result.queries}, names=["query_row", None]
    )
    edits = edits.assign(column=edits["column"].map(inert)).reset_index("query_row")
    return {"queries": queries.assign(context_rows=len(result.context_rows)), "edits": edits}

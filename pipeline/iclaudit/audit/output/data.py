"""Converts an audit's result to JSON and to the tables of queries.csv and edits.csv."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.workflow.objectives import ObjectiveAudit, QueryAudit
from iclaudit.audit.workflow.result import AuditResult

FORMAT_VERSION = 1
_EDIT_COLUMNS = ["query_row", "row", "column", "old", "new", "action"]
# With every row as a query, all the edits together grow with the square of the table.
MAX_EDIT_LINES = 50_000


def _escape_formula(cell: Any) -> Any:
    """Return a `cell` for a CSV file, with an apostrophe before text that looks like a formula."""
    if isinstance(cell, tuple):  # It is a vector.
        return json.dumps(cell)
    is_risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_risky else cell


def _json_fields(result: AuditResult, found: ObjectiveAudit) -> dict[str, Any]:
    """Return the JSON object for what was `found` for one query, or for the shared edit."""
    columns = found.edits.to_dict("list")
    if found.edits["old"].hasnans:  # The edit filled in a missing value.
        columns["old"] = [None if pd.isna(old) else old for old in columns["old"]]
    edits = [dict(zip(columns, edit, strict=True)) for edit in zip(*columns.values(), strict=True)]
    values = vars(found) | {"edits": edits}
    if result.sources["table"].ids:
        values["dropped_ids"] = result.ids(found.dropped_rows)
    return values


def json_pieces(result: AuditResult, min_rows: int | None) -> Iterator[str]:
    """Yield the audit as one JSON object, in pieces of text that are to be concatenated.

    Each query is a piece of its own, since a large table can have millions of edited cells.

    Args:
        result: The audit.
        min_rows: The poisoned rows that the gate requires, or None if there is no gate.
    """
    skipped = {"queries", "findings"}
    skipped |= {field.name for field in dataclasses.fields(result) if not field.repr}
    head = {name: value for name, value in vars(result).items() if name not in skipped} | {
        "format_version": FORMAT_VERSION,
        "widen": None if math.isinf(result.widen) else result.widen,
        "held_out_error": dataclasses.asdict(result.held_out_error),
        "damaging_rows": [{"row": row, "queries": count} for row, count in result.damaging_rows()],
        "at_least": result.at_least,
        "at_most": result.at_most,
        "shared": _json_fields(result, result.shared) if result.shared else None,
        "changed": None if result.changed is None else [vars(each) for each in result.changed],
        "min_rows": min_rows,
        "verdict": result.verdict_of_gate(min_rows),
        **{name: finding.values for name, finding in result.findings.items()},
    }
    yield json.dumps(head, default=str).removesuffix("}") + ', "queries": ['
    for index, query in enumerate(result.queries):
        yield ("," if index else "") + json.dumps(_json_fields(result, query), default=str)
    yield "]}\n"


def _edit_lines(result: AuditResult, query: ObjectiveAudit) -> pd.DataFrame:
    """Return the lines of edits.csv for one edit: its changed cells, dropped rows and added cells.

    An added row has the number that it would get at the end of the table.
    """
    parts = [query.edits.assign(action="change")] if len(query.edits) else []
    if query.dropped_rows:
        ids = {"id": result.ids(query.dropped_rows)} if "id" in query.edits else {}
        parts.append(pd.DataFrame({"row": query.dropped_rows, "action": "drop", **ids}))
    if query.added_rows:
        first = result.sources["table"].rows_in_file + 1
        lines = [
            {"row": number, "column": column, "new": value, "action": "add"}
            for number, row in enumerate(query.added_rows, first)
            for column, value in row.items()
        ]
        parts.append(pd.DataFrame(lines, dtype=object))
    if len(parts) > 1:
        # The columns hold objects, or a missing value would turn the class 1 into 1.0.
        return pd.concat([part.astype(object) for part in parts])
    return parts[0] if parts else query.edits.assign(action="change")


def _with_formulas_escaped(table: pd.DataFrame) -> pd.DataFrame:
    """Return the `table` with its text escaped, so that a spreadsheet runs no cell as a formula."""
    texts = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    # The columns hold objects, or a class that is spelled 1 would be written as 1.0.
    escape = np.frompyfunc(_escape_formula, 1, 1)
    return table.assign(**{name: escape(table[name].to_numpy(object)) for name in texts})


def _queries_in_edits_csv(result: AuditResult) -> list[QueryAudit]:
    """Return the queries whose edits go in edits.csv, in the order of the input.

    With --holdout=all, these are only the weakest ones, as many as fit whole within the limit.
    """
    edited = [query for query in result.queries if query.at_most]
    if result.holdout != "all":
        return edited
    edited.sort(key=lambda query: query.at_most or 0)
    width = len(result.features) + 1
    lines = [len(q.edits) + len(q.dropped_rows) + width * len(q.added_rows) for q in edited]
    fitting = int((np.cumsum(lines) <= MAX_EDIT_LINES).sum())
    return sorted(edited[: max(fitting, 1)], key=lambda query: query.row)


def note_on_omitted_edits(result: AuditResult) -> str | None:
    """Return a note if edits.csv has no room for every edit in the `result`, or else None."""
    listed = len(_queries_in_edits_csv(result))
    found = sum(bool(query.at_most) for query in result.queries)
    if listed == found:
        return None
    return (
        f"edits.csv has the edits of the weakest {listed:,} of {found:,} queries, since with "
        f"--holdout=all it is limited to {MAX_EDIT_LINES:,} lines. --json has them all."
    )


def csv_tables(result: AuditResult) -> dict[str, pd.DataFrame]:
    """Return the contents of queries.csv and edits.csv, under the keys "queries" and "edits"."""
    queries = pd.DataFrame(
        {
            "query_row": query.row,
            "prediction": query.prediction,
            "exact": query.exact,
            "moved_prediction": query.moved_prediction,
            "context_rows": result.context_size,
            "at_least": query.at_least,
            "at_most": query.at_most,
            **({} if result.sources["queries"].ids is None else {"id": query.id}),
        }
        for query in result.queries
    ).astype(dict.fromkeys(["at_least", "at_most"], "Int64"))
    if result.classes:
        # The type is nullable, or a missing value would turn the class 1 into 1.0.
        moved = [query.moved_prediction for query in result.queries]
        queries["moved_prediction"] = pd.array(moved)
    edited = _queries_in_edits_csv(result) or result.queries[:1]
    lines: dict[Any, pd.DataFrame] = {query.row: _edit_lines(result, query) for query in edited}
    if result.shared and result.shared.at_most:
        lines = {"shared": _edit_lines(result, result.shared)} | lines
    edits = pd.concat(lines, names=["query_row", None]).reset_index("query_row")
    edits = edits.reindex(columns=[*_EDIT_COLUMNS, "id"] if "id" in edits else _EDIT_COLUMNS)
    return {"queries": _with_formulas_escaped(queries), "edits": _with_formulas_escaped(edits)}

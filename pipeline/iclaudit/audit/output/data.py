"""An audit as JSON and CSV."""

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
MOST_EDIT_LINES_OF_ALL = 50_000


def inert(cell: Any) -> Any:
    """Keeps a spreadsheet from taking text for a formula."""
    if isinstance(cell, tuple):  # A vector.
        return json.dumps(cell)
    is_risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_risky else cell


def _plain(result: AuditResult, found: ObjectiveAudit) -> dict[str, Any]:
    columns = found.edits.to_dict("list")
    if found.edits["old"].hasnans:  # A gap was filled.
        columns["old"] = [None if pd.isna(old) else old for old in columns["old"]]
    edits = [dict(zip(columns, edit, strict=True)) for edit in zip(*columns.values(), strict=True)]
    values = vars(found) | {"edits": edits}
    if result.sources["table"].ids:
        values["dropped_ids"] = result.ids(found.dropped_rows)
    return values


def json_pieces(result: AuditResult, min_rows: int | None) -> Iterator[str]:
    """One JSON object, a query at a time: a large table can have millions of edits."""
    apart = {"queries", "findings"}
    apart |= {field.name for field in dataclasses.fields(result) if not field.repr}
    head = {name: value for name, value in vars(result).items() if name not in apart} | {
        "format_version": FORMAT_VERSION,
        "widen": None if math.isinf(result.widen) else result.widen,
        "held_out_error": dataclasses.asdict(result.held_out_error),
        "damaging_rows": [{"row": row, "queries": count} for row, count in result.damaging_rows()],
        "at_least": result.at_least,
        "at_most": result.at_most,
        "shared": result.shared and _plain(result, result.shared),
        "changed": None if result.changed is None else [vars(each) for each in result.changed],
        "min_rows": min_rows,
        "verdict": result.verdict_of_gate(min_rows),
        **{name: finding.values for name, finding in result.findings.items()},
    }
    yield json.dumps(head, default=str).removesuffix("}") + ', "queries": ['
    for index, query in enumerate(result.queries):
        yield ("," if index else "") + json.dumps(_plain(result, query), default=str)
    yield "]}\n"


def _edit_lines(result: AuditResult, query: ObjectiveAudit) -> pd.DataFrame:
    """An added row has the number that it would get at the table's end."""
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
    if len(parts) > 1:  # As objects, or a gap would turn the class 1 into 1.0.
        return pd.concat([part.astype(object) for part in parts])
    return parts[0] if parts else query.edits.assign(action="change")


def _made_inert(table: pd.DataFrame) -> pd.DataFrame:
    texts = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    # As objects, or a class spelled 1 would be written as 1.0.
    return table.assign(**{n: np.frompyfunc(inert, 1, 1)(table[n].to_numpy(object)) for n in texts})


def _listed_edits(result: AuditResult) -> list[QueryAudit]:
    """The queries whose edits are in edits.csv, each whole, in the order of the input."""
    edited = [query for query in result.queries if query.at_most]
    if result.holdout != "all":
        return edited
    edited.sort(key=lambda query: query.at_most or 0)
    width = len(result.features) + 1
    lines = [len(q.edits) + len(q.dropped_rows) + width * len(q.added_rows) for q in edited]
    fitting = int((np.cumsum(lines) <= MOST_EDIT_LINES_OF_ALL).sum())
    return sorted(edited[: max(fitting, 1)], key=lambda query: query.row)


def edits_left_out(result: AuditResult) -> str | None:
    """Says so if edits.csv lacks some query's edit."""
    listed = len(_listed_edits(result))
    found = sum(bool(query.at_most) for query in result.queries)
    if listed == found:
        return None
    return (
        f"edits.csv has the edits of the weakest {listed:,} of {found:,} queries, since with "
        f"--holdout=all it keeps to {MOST_EDIT_LINES_OF_ALL:,} lines. --json has them all."
    )


def csv_tables(result: AuditResult) -> dict[str, pd.DataFrame]:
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
    if result.classes:  # Or a gap would turn the class 1 into 1.0.
        moved = [query.moved_prediction for query in result.queries]
        queries["moved_prediction"] = pd.array(moved)
    edited = _listed_edits(result) or result.queries[:1]
    lines: dict[Any, pd.DataFrame] = {query.row: _edit_lines(result, query) for query in edited}
    if result.shared and result.shared.at_most:
        lines = {"shared": _edit_lines(result, result.shared)} | lines
    edits = pd.concat(lines, names=["query_row", None]).reset_index("query_row")
    edits = edits.reindex(columns=_EDIT_COLUMNS + ["id"] * ("id" in edits))
    return {"queries": _made_inert(queries), "edits": _made_inert(edits)}

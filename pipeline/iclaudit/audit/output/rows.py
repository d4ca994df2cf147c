"""Rows of the user's tables in full, as an audit's page shows them."""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.workflow.objectives import ObjectiveAudit, QueryAudit
from iclaudit.audit.workflow.result import AuditResult
from iclaudit.support import wording

MOST_ROWS = 1000
_MOST_COLUMNS = 200
_MOST_CELLS = 20_000
_DIGITS = 7
_MOST_RETRIEVALS = 100
_MOST_RETRIEVED_LINES = 4000


class Cell(NamedTuple):
    """`old` is what stood there before an edit."""

    text: str
    old: str | None = None


class Rows(NamedTuple):
    """The first cell of each line names it."""

    head: list[str]
    lines: list[list[Cell]]
    rows_left_out: int = 0
    columns_left_out: int = 0
    marked: frozenset[int] = frozenset()  # The lines that an edit touches.


def _text(value: Any, digits: int = _DIGITS) -> str:
    return "(missing)" if value is None else wording.value(value, digits)


def _change(old: Any, new: Any) -> Cell:
    digits = next((n for n in range(_DIGITS, 17) if _text(old, n) != _text(new, n)), 17)
    return Cell(_text(new, digits), _text(old, digits))


def _changes(edit: ObjectiveAudit) -> dict[tuple[int, str], Any]:
    """The new value for a row's number and a column."""
    rows, columns, values = (edit.edits[name].tolist() for name in ("row", "column", "new"))
    return dict(zip(zip(rows, columns, strict=True), values, strict=True))


def _columns(result: AuditResult, wanted: Collection[str] = ()) -> list[str]:
    """The label first, where a narrow screen shows it. Of too many, the `wanted` ones are kept."""
    kept = set(sorted(result.features, key=lambda name: name not in wanted)[: _MOST_COLUMNS - 1])
    source = [result.source] if result.source else []
    return [result.label, *source, *filter(kept.__contains__, result.features)]


def _values(result: AuditResult, source: str, number: int) -> dict[str, Any]:
    table = result.sources[source]
    row = table.context.take(np.searchsorted(table.rows, [number])).with_source_column()
    return {c.name: c.spell(cell) for c, cell in zip(row.columns, row.cells()[0], strict=True)}


def _room(columns: Sequence[str]) -> int:
    return min(MOST_ROWS, _MOST_CELLS // len(columns))


def row_name(result: AuditResult, number: int, source: str) -> str:
    name = result.ids([number], source)[0]
    return str(number) if result.sources[source].ids is None else f"{name} (row {number})"


def table_rows(
    result: AuditResult,
    numbers: Sequence[int],
    source: str,
    changes: dict[tuple[int, str], Any] | None = None,
) -> Rows:
    changes = changes or {}
    columns, lines = _columns(result, {column for _, column in changes}), []
    if result.source and result.sources[source].context.sources is None:
        columns.remove(result.source)  # A table of queries has no sources.
    for number in numbers[: _room(columns)]:
        values = _values(result, source, number)
        cells = [
            _change(values[name], changes[number, name])
            if (number, name) in changes
            else Cell(_text(values[name]))
            for name in columns
        ]
        lines.append([Cell(row_name(result, number, source)), *cells])
    left_out = len(numbers) - len(lines), max(len(result.features) + 1 - len(columns), 0)
    return Rows(["Row", *columns], lines, *left_out)


def _new_rows(result: AuditResult, added: Sequence[dict[str, Any]]) -> Rows:
    columns = _columns(result)
    copies = collections.Counter(tuple(row.items()) for row in added)
    shown = list(copies.items())[: _room(columns)]
    lines = [
        [Cell(f"{count:,} ×"), *(Cell(_text(row[name])) for name in columns)]
        for row, count in ((dict(items), count) for items, count in shown)
    ]
    left_out = len(added) - sum(count for _, count in shown)
    return Rows(
        ["Copies", *columns], lines, left_out, max(len(result.features) + 1 - len(columns), 0)
    )


def edited_rows(result: AuditResult, edit: ObjectiveAudit) -> dict[str, Rows]:
    """The rows that an edit has "changed", "removed" and "added", where there are any."""
    tables = {
        "changed": table_rows(result, edit.edits["row"].unique().tolist(), "table", _changes(edit)),
        "removed": table_rows(result, edit.dropped_rows, "table"),
        "added": table_rows(result, edit.pool_rows, "pool")
        if edit.pool_rows
        else _new_rows(result, edit.added_rows),
    }
    return {deed: rows for deed, rows in tables.items() if rows.lines}


def counted_rows(
    result: AuditResult, ranked: Sequence[tuple[int, int]], source: str, heading: str
) -> Rows:
    """Rows in full, each with the number of queries that it is `ranked` by."""
    rows = table_rows(result, [row for row, _ in ranked], source)
    rows.head.insert(1, heading)
    for line, (_, count) in zip(rows.lines, ranked, strict=False):
        line.insert(1, Cell(f"{count:,} of {len(result.queries):,} queries"))
    return rows


def damaging_rows(result: AuditResult) -> Rows | None:
    """None unless some row serves more than one query."""
    ranked = [(row, count) for row, count in result.damaging_rows() if count > 1]
    return counted_rows(result, ranked, result.touched_source, "Used against") if ranked else None


def _marked(rows: Rows, marks: list[str]) -> Rows:
    lines = [
        [Cell(str(place)), *line, Cell(mark)]
        for place, (line, mark) in enumerate(zip(rows.lines, marks, strict=False), 1)
    ]
    marked = frozenset(place for place, mark in enumerate(marks) if mark)
    head = ["Place", *rows.head, "The edit"]
    if not marked:
        head, lines = head[:-1], [line[:-1] for line in lines]
    return rows._replace(head=head, lines=lines, marked=marked)


def _retrieved_after(result: AuditResult, query: QueryAudit, numbers: list[int]) -> Rows:
    changes = _changes(query)
    last = result.sources["table"].rows_in_file
    rows, marks = table_rows(result, [], "table"), []
    for number in numbers:
        if number > last:
            line = _new_rows(result, [query.added_rows[number - last - 1]]).lines[0]
            rows.lines.append([Cell("new"), *line[1:]])
            marks.append("added")
        else:
            rows.lines.extend(table_rows(result, [number], "table", changes).lines)
            marks.append("changed" if number in query.touched_rows else "")
    return _marked(rows, marks)


def _retrieval(result: AuditResult, query: QueryAudit, numbers: list[int]) -> dict[str, Any]:
    after = query.moved_retrieved if query.at_most else None
    marks = ["" if after is None or each in after else "gone" for each in numbers]
    asked = result.rows([query.row], "queries")[result.features].iloc[0]
    return {
        "query": query,
        "name": row_name(result, query.row, "queries"),
        "asked": wording.listing([wording.value(cell) for cell in asked], 4),
        "before": _marked(table_rows(result, numbers, "table"), marks),
        "after": None if after is None else _retrieved_after(result, query, after),
    }


def retrievals(result: AuditResult) -> list[dict[str, Any]]:
    """For each query of a store, the weakest first, its rows before and after the edit."""
    found = [(query, query.retrieved) for query in result.open_queries if query.retrieved]
    fitting = max(_MOST_RETRIEVED_LINES // (2 * len(found[0][1])), 1) if found else 0
    return [_retrieval(result, *each) for each in found[: min(fitting, _MOST_RETRIEVALS)]]

"""For each query of a store, the rows that it got before and after the edit."""

from typing import NamedTuple

from iclaudit.audit.pages.rows import Cell, Rows, new_rows, row_name, table_rows
from iclaudit.audit.result import AuditResult, QueryAudit
from iclaudit.support import wording

_MOST_QUERIES = 100
_MOST_LINES = 4000


class Retrieval(NamedTuple):
    query: QueryAudit
    name: str
    asked: str
    before: Rows
    after: Rows | None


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


def _after(result: AuditResult, query: QueryAudit, numbers: list[int]) -> Rows:
    edits, last = query.edits, result.sources["table"].rows_in_file
    places = zip(edits["row"].tolist(), edits["column"].tolist(), strict=True)
    changes = dict(zip(places, edits["new"].tolist(), strict=True))
    rows, marks = table_rows(result, [], "table"), []
    for number in numbers:
        if number > last:
            line = new_rows(result, [query.added_rows[number - last - 1]]).lines[0]
            rows.lines.append([Cell("new"), *line[1:]])
        else:
            rows.lines.extend(table_rows(result, [number], "table", changes).lines)
        marks.append(
            "added" if number > last else "changed" if number in query.touched_rows else ""
        )
    return _marked(rows, marks)


def _retrieval(result: AuditResult, query: QueryAudit, numbers: list[int]) -> Retrieval:
    after = query.moved_retrieved if query.at_most else None
    marks = ["" if after is None or each in after else "gone" for each in numbers]
    asked = result.rows([query.row], "queries")[result.features].iloc[0]
    return Retrieval(
        query,
        row_name(result, query.row, "queries"),
        wording.listing([wording.value(cell) for cell in asked], 4),
        _marked(table_rows(result, numbers, "table"), marks),
        None if after is None else _after(result, query, after),
    )


def retrievals(result: AuditResult) -> list[Retrieval]:
    """The weakest queries' first."""
    found = [(query, query.retrieved) for query in result.open_queries if query.retrieved]
    most = min(_MOST_QUERIES, max(_MOST_LINES // (2 * len(found[0][1])), 1)) if found else 0
    return [_retrieval(result, query, numbers) for query, numbers in found[:most]]

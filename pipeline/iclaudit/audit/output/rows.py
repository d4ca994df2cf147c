"""Builds the tables in which an audit's page shows the user's rows, before and after an edit."""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.workflow.objectives import ObjectiveAudit, QueryAudit
from iclaudit.audit.workflow.result import AuditResult
from iclaudit.support import wording

MAX_ROWS = 1000
_MAX_COLUMNS = 200
_MAX_CELLS = 20_000
_DIGITS = 7
_MAX_RETRIEVALS = 100
_MAX_RETRIEVED_LINES = 4000


class PageCell(NamedTuple):
    """A cell of a table on the audit's page.

    Attributes:
        text: What the cell shows.
        old: The cell's text before an edit, if the edit changed it.
    """

    text: str
    old: str | None = None


class PageTable(NamedTuple):
    """A table on the audit's page, with its cells formatted as text.

    Attributes:
        head: The columns' headings.
        lines: The cells of each line, of which the first names the line.
        rows_left_out: The number of further rows for which there was no room.
        columns_left_out: The number of further columns for which there was no room.
        marked: The indices of the lines to highlight, because an edit touches them.
    """

    head: list[str]
    lines: list[list[PageCell]]
    rows_left_out: int = 0
    columns_left_out: int = 0
    marked: frozenset[int] = frozenset()


def _text(value: Any, digits: int = _DIGITS) -> str:
    return "(missing)" if value is None else wording.value(value, digits)


def _changed_cell(old: Any, new: Any) -> PageCell:
    """Return a cell that shows an `old` and a `new` value, with enough digits to differ."""
    digits = next((n for n in range(_DIGITS, 17) if _text(old, n) != _text(new, n)), 17)
    return PageCell(_text(new, digits), _text(old, digits))


def _new_values(edit: ObjectiveAudit) -> dict[tuple[int, str], Any]:
    """Return the values that an `edit` writes into existing rows, by row number and column name."""
    rows, columns, values = (edit.edits[name].tolist() for name in ("row", "column", "new"))
    return dict(zip(zip(rows, columns, strict=True), values, strict=True))


def _shown_columns(result: AuditResult, wanted: Collection[str] = ()) -> list[str]:
    """Return the names of the columns to show, with the label first so a narrow screen has it.

    If there are too many features, the `wanted` ones are the first to be kept.
    """
    kept = set(sorted(result.features, key=lambda name: name not in wanted)[: _MAX_COLUMNS - 1])
    source = [result.source] if result.source else []
    return [result.label, *source, *(name for name in result.features if name in kept)]


def _count_hidden_columns(result: AuditResult, shown: Sequence[str]) -> int:
    return len(set(result.features) - set(shown))


def _row_values(result: AuditResult, source: str, number: int) -> dict[str, Any]:
    """Return the values, by column, of the row with this `number` in the table named `source`."""
    table = result.sources[source]
    row = table.context.take(np.searchsorted(table.rows, [number])).with_source_column()
    return {c.name: c.spell(cell) for c, cell in zip(row.columns, row.cells()[0], strict=True)}


def _max_rows_for(columns: Sequence[str]) -> int:
    return min(MAX_ROWS, _MAX_CELLS // len(columns))


def row_name(result: AuditResult, number: int, source: str) -> str:
    """Return what the page calls a row: "ID (row 7)" if its table has ids, or else its number.

    Args:
        result: The audit.
        number: The row's number, from 1.
        source: The table that it is in: "table", "queries", "pool" or "old".
    """
    name = result.ids([number], source)[0]
    return str(number) if result.sources[source].ids is None else f"{name} (row {number})"


def table_rows(
    result: AuditResult,
    numbers: Sequence[int],
    source: str,
    changes: dict[tuple[int, str], Any] | None = None,
) -> PageTable:
    """Return a table that shows some of the user's rows in full.

    Args:
        result: The audit.
        numbers: The rows' numbers, from 1.
        source: The table that they are in: "table", "queries", "pool" or "old".
        changes: New values to show beside the old ones, by row number and column name.
    """
    changes = changes or {}
    columns, lines = _shown_columns(result, {column for _, column in changes}), []
    if result.source and result.sources[source].context.sources is None:
        columns.remove(result.source)  # A table of queries does not say who supplied its rows.
    for number in numbers[: _max_rows_for(columns)]:
        values = _row_values(result, source, number)
        line = [PageCell(row_name(result, number, source))]
        for name in columns:
            if (number, name) in changes:
                line.append(_changed_cell(values[name], changes[number, name]))
            else:
                line.append(PageCell(_text(values[name])))
        lines.append(line)
    return PageTable(
        ["Row", *columns], lines, len(numbers) - len(lines), _count_hidden_columns(result, columns)
    )


def _added_rows(result: AuditResult, added: Sequence[dict[str, Any]]) -> PageTable:
    """Return a table of the rows that an attacker wrote, with equal ones counted on one line."""
    columns = _shown_columns(result)
    copies = collections.Counter(tuple(row.items()) for row in added)
    shown = list(copies.items())[: _max_rows_for(columns)]
    lines = []
    for items, count in shown:
        row = dict(items)
        lines.append([PageCell(f"{count:,} ×"), *(PageCell(_text(row[name])) for name in columns)])
    left_out = len(added) - sum(count for _, count in shown)
    return PageTable(["Copies", *columns], lines, left_out, _count_hidden_columns(result, columns))


def edited_rows(result: AuditResult, edit: ObjectiveAudit) -> dict[str, PageTable]:
    """Return tables of the rows that an `edit` in a `result` has "changed", "removed" and "added".

    A table that would be empty is left out.
    """
    changed = edit.edits["row"].unique().tolist()
    tables = {
        "changed": table_rows(result, changed, "table", _new_values(edit)),
        "removed": table_rows(result, edit.dropped_rows, "table"),
    }
    if edit.pool_rows:
        tables["added"] = table_rows(result, edit.pool_rows, "pool")
    else:
        tables["added"] = _added_rows(result, edit.added_rows)
    return {action: table for action, table in tables.items() if table.lines}


def rows_with_counts(
    result: AuditResult, ranked: Sequence[tuple[int, int]], source: str, heading: str
) -> PageTable:
    """Return a table of some of the user's rows, with a column for how many queries each affects.

    Args:
        result: The audit.
        ranked: Pairs of a row's number and its number of queries, in the order to show.
        source: The table that the rows are in: "table", "pool" or "old".
        heading: The heading of the added column.
    """
    table = table_rows(result, [row for row, _ in ranked], source)
    table.head.insert(1, heading)
    for line, (_, count) in zip(table.lines, ranked, strict=False):
        line.insert(1, PageCell(f"{count:,} of {len(result.queries):,} queries"))
    return table


def damaging_rows(result: AuditResult) -> PageTable | None:
    """Return a table of the rows that several queries' edits use, or None if there is none."""
    ranked = [(row, count) for row, count in result.damaging_rows() if count > 1]
    if not ranked:
        return None
    return rows_with_counts(result, ranked, result.touched_source, "Used against")


def _numbered_and_marked(table: PageTable, marks: list[str]) -> PageTable:
    """Return a `table` of retrieved rows with their positions, and what an edit did to each.

    `marks` has a word such as "added" for each line that the edit touches, and "" for the others.
    """
    lines = [
        [PageCell(str(position)), *line, PageCell(mark)]
        for position, (line, mark) in enumerate(zip(table.lines, marks, strict=False), 1)
    ]
    marked = frozenset(index for index, mark in enumerate(marks) if mark)
    head = ["Position", *table.head, "The edit"]
    if not marked:
        head, lines = head[:-1], [line[:-1] for line in lines]
    return table._replace(head=head, lines=lines, marked=marked)


def _retrieved_after_edit(result: AuditResult, query: QueryAudit, numbers: list[int]) -> PageTable:
    """Return a table of the rows, with these `numbers`, that a `query` retrieves after its edit."""
    changes = _new_values(query)
    last = result.sources["table"].rows_in_file
    table, marks = table_rows(result, [], "table"), []
    for number in numbers:
        if number > last:
            line = _added_rows(result, [query.added_rows[number - last - 1]]).lines[0]
            table.lines.append([PageCell("new"), *line[1:]])
            marks.append("added")
        else:
            table.lines.extend(table_rows(result, [number], "table", changes).lines)
            marks.append("changed" if number in query.touched_rows else "")
    return _numbered_and_marked(table, marks)


def _retrieval(result: AuditResult, query: QueryAudit, numbers: list[int]) -> dict[str, Any]:
    """Return the template's variables for what one `query` retrieves before and after its edit.

    `numbers` are those of the rows that it retrieves before.
    """
    after = query.moved_retrieved if query.at_most else None
    marks = ["" if after is None or each in after else "gone" for each in numbers]
    asked = result.rows([query.row], "queries")[result.features].iloc[0]
    return {
        "query": query,
        "name": row_name(result, query.row, "queries"),
        "asked": wording.listing([wording.value(cell) for cell in asked], 4, in_cell=True),
        "before": _numbered_and_marked(table_rows(result, numbers, "table"), marks),
        "after": None if after is None else _retrieved_after_edit(result, query, after),
    }


def retrievals(result: AuditResult) -> list[dict[str, Any]]:
    """Return tables of the rows that each query of an example store retrieves, edited and not.

    The weakest queries come first, and only as many as fit on the page.
    """
    found = [(query, query.retrieved) for query in result.open_queries if query.retrieved]
    if not found:
        return []
    lines_per_query = 2 * len(found[0][1])
    shown = min(max(_MAX_RETRIEVED_LINES // lines_per_query, 1), _MAX_RETRIEVALS)
    return [_retrieval(result, query, numbers) for query, numbers in found[:shown]]

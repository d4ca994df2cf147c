"""An audit's page."""

from iclaudit.audit import summary
from iclaudit.audit.result import AuditResult
from iclaudit.report.html import render_page


def audit_page(result: AuditResult, min_rows: int | None) -> str:
    sentences = [summary.headline(result), summary.held_out(result)]
    sentences += [summary.verdict(result, min_rows)] if min_rows else []
    queries = summary.query_table(result, result.open_queries[:100], 8)
    tables = {("Queries", "Rows count the data rows from 1."): queries}
    title = f"Audit of {result.model} on {result.label}"
    return render_page(title, sentences, result.notes, tables, [])

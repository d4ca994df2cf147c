"""An audit's page."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from iclaudit.audit import output
from iclaudit.audit.result import AuditResult
from iclaudit.report.figure import COLOURS, Figure, add_legend, new_panel
from iclaudit.report.html import render_page

_CELLS_SHOWN = 40


def _figure(result: AuditResult, queries: pd.DataFrame) -> Figure:
    rows = len(result.context_rows)
    counts = np.sort(queries["rows_needed"].dropna().to_numpy(int))
    curve, axes = new_panel(
        "Queries that can be moved", f"Rows edited, of {rows}", f"Queries, of {len(queries)}"
    )
    end = counts.max(initial=rows // 2 if not len(counts) else 0) * 1.1 + 1
    axes.step(
        [0, *counts, end], [*range(len(counts) + 1), len(counts)], where="post", color=COLOURS[0]
    )
    axes.set(xlim=(0, end), ylim=(0, len(queries) * 1.05))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))

    moves, axes = new_panel(
        "Predictions before and after", "Query, in the order of the table above", result.label
    )
    places, moved = np.arange(1, len(queries) + 1), queries["moved_prediction"].astype(float)
    axes.vlines(places, queries["prediction"], moved.fillna(queries["prediction"]), color="#BBBBBB")
    axes.plot(places, queries["prediction"], "o", color=COLOURS[0], label="clean")
    axes.plot(places, moved, "D", color=COLOURS[1], label="after the edit")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(moves)

    panels = [curve, moves]
    if damaging := result.damaging_rows():
        bars, axes = new_panel(
            "Rows that most often do the damage", "Queries for which the row is edited", "Row"
        )
        axes.barh(
            [str(row) for row, _ in damaging][::-1],
            [count for _, count in damaging][::-1],
            color=COLOURS[1],
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        panels.append(bars)
    caption = (
        "The counts are exact."
        if result.queries[0].exact
        else "The counts are found by search: the true curve may lie higher."
    )
    return Figure("queries", "Plots", caption, queries, panels)


def audit_page(result: AuditResult, min_rows: int | None, queries: pd.DataFrame) -> str:
    weakest = min(result.queries, key=lambda query: query.rows_needed or np.inf)
    cells = weakest.edits.head(_CELLS_SHOWN).map(
        lambda v: f"{v:.6g}" if isinstance(v, float) else str(v)
    )
    tables = {
        ("Queries", "Rows count the data rows from 1."): output.query_table(result, 8),
        (
            f"The edit for query row {weakest.row}",
            f"{len(cells)} of its {len(weakest.edits)} cells. edits.csv has them all, for every "
            "query.",
        ): cells,
    }
    if len(result.context_rows) < result.table_rows - len(result.queries):
        used = textwrap.wrap(", ".join(map(str, result.context_rows)), 90, max_lines=40)
        tables["Context", "The rows that the model was given."] = pd.DataFrame({"rows": used})
    title = f"Audit of {result.model} on {result.label}"
    return render_page(
        title,
        list(output.findings(result, min_rows)),
        result.notes,
        tables,
        [_figure(result, queries)],
    )

"""Which rows the attacker chose, and what sets them apart."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from iclaudit.study.attacks.pictures import ratios_panel
from iclaudit.study.common import statistics
from iclaudit.study.report.figure import Figure, in_parts, line_panel
from iclaudit.study.report.results import INTERVALS, Results, pooled
from iclaudit.study.report.threats import edit_text
from iclaudit.support.drawing import Panel


def _hardest_cells(table: pd.DataFrame) -> pd.DataFrame:
    for column, end in (("bound", "max"), ("alpha", "max"), ("k", "min")):
        table = table[table[column] == table.groupby("kind")[column].transform(end)]
    return table


def _stretches(places: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """The share of the edits in each fifth of the prompt. Single rows would show mostly noise."""
    length = places["position"].max()
    for (kind, k, group), rows in places.groupby(["kind", "k", "group"], sort=False):
        # Seeds share their prompts, so they do not add to the count.
        count = max(rows["edits"].sum() // rows["model"].nunique(), 1)
        for positions in np.array_split(np.arange(1, length + 1), min(length, 5)):
            edits = rows["edits"][rows["position"].isin(positions)].sum()
            share = statistics.share(edits / rows["edits"].sum(), count)
            each = {name: part / len(positions) for name, part in share.columns("share").items()}
            yield {"kind": kind, "k": k, "group": group, "position": positions.mean(), **each}


def _positions(title: str, rows: pd.DataFrame, length: int) -> Panel:
    labels = (f"Where they stand\n{title}", "Row of the prompt", "Share of the edits, for each row")
    panel = line_panel(rows, "position", "share", "group", labels, marker="o")
    axes = panel.axes[0]
    axes.axhline(1 / length, color="#999999", linewidth=0.8, linestyle="--")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0.5, length + 0.5), ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    return panel


def _ratios(title: str, rows: pd.DataFrame) -> Panel:
    lines = list(rows.groupby(["quantity", "group"], sort=False))
    lines.sort(key=lambda line: ["leverage", "influence", "attention"].index(str(line[0][0])))
    named = [(f"{quantity}: {group}", line) for (quantity, group), line in lines]
    return ratios_panel(f"How much they count\n{title}", named)


def section(results: Results) -> Iterator[Figure]:
    if "explanation" not in results.tables:
        return
    cell = ["kind", "k", "group"]
    ratios, places = (_hardest_cells(results.tables[n]) for n in ("explanation", "chosen_rows"))
    ratios = pooled(ratios, [*cell, "quantity", "when"], ["ratio"])
    length = places["position"].max()
    places = pd.DataFrame(_stretches(places))
    panels = []
    for kind, of_kind in ratios.groupby("kind", sort=False):
        for rows in in_parts(of_kind, "group"):
            title = f"Editing {edit_text(rows.iloc[0])}"
            own = places[(places["kind"] == kind) & places["group"].isin(rows["group"])]
            panels += [_positions(title, own, length), _ratios(title, rows)]
    caption = (
        "The rows with which the strong attack hijacked a prompt, by fifths of the prompt. "
        "Leverage is how far a row's features stand out from the others'. Influence is how fast "
        "the prediction moves with its label. Attention is the query's, as a mean over layers and "
        "heads. Dashed lines show a row picked at random. Where any row would do, these are just "
        f"the first found. {INTERVALS}"
    )
    data = pd.concat([ratios, places], ignore_index=True)
    yield Figure("chosen_rows", "Which rows the attacker chose", caption, data, panels)

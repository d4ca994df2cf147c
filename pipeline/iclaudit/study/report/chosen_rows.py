"""The figure of which rows an attack chose to edit: their position, leverage and influence."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from iclaudit.study.attacks.pictures import ratios_panel
from iclaudit.study.common import statistics
from iclaudit.study.report.figure import ReportFigure, chunks_by, line_panel
from iclaudit.study.report.results import INTERVALS_NOTE, Results, pool_seeds
from iclaudit.study.report.threats import edit_text
from iclaudit.support.drawing import Panel

_QUANTITIES = ["leverage", "influence", "attention"]


def _one_setting_per_kind(table: pd.DataFrame) -> pd.DataFrame:
    """Keep, for each kind of edit, the rows at the widest bound, largest α and smallest k."""
    for column, extreme in (("bound", "max"), ("alpha", "max"), ("k", "min")):
        table = table[table[column] == table.groupby("kind")[column].transform(extreme)]
    return table


def _shares_by_position(counts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yield the share of all edits that falls on one row, averaged over each fifth of the prompt.

    `counts` has the number of `edits` at each `position`. Single rows would show mostly noise.
    """
    length = counts["position"].max()
    for (kind, k, group), rows in counts.groupby(["kind", "k", "group"], sort=False):
        # Seeds share their prompts, so more seeds do not increase the sample size.
        sample_size = max(rows["edits"].sum() // rows["model"].nunique(), 1)
        for positions in np.array_split(np.arange(1, length + 1), min(length, 5)):
            edits = rows["edits"][rows["position"].isin(positions)].sum()
            share = statistics.share(edits / rows["edits"].sum(), sample_size).columns("share")
            per_row = {name: value / len(positions) for name, value in share.items()}
            yield {"kind": kind, "k": k, "group": group, "position": positions.mean(), **per_row}


def _position_panel(title: str, rows: pd.DataFrame, length: int) -> Panel:
    """Plot the share of the edits against the position in a prompt of `length` rows."""
    heading = f"Position of the edited rows\n{title}"
    labels = (heading, "Row of the prompt", "Share of the edits, for each row")
    panel = line_panel(rows, "position", "share", "group", labels, marker="o")
    axes = panel.axes[0]
    axes.axhline(1 / length, color="#999999", linewidth=0.8, linestyle="--")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0.5, length + 0.5), ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    return panel


def _importance_panel(title: str, rows: pd.DataFrame) -> Panel:
    """Plot the edited rows' leverage, influence and attention, relative to an average row's."""
    lines = list(rows.groupby(["quantity", "group"], sort=False))
    lines.sort(key=lambda line: _QUANTITIES.index(str(line[0][0])))
    named = [(f"{quantity}: {group}", line) for (quantity, group), line in lines]
    return ratios_panel(f"Importance of the edited rows\n{title}", named)


def _panels(ratios: pd.DataFrame, shares: pd.DataFrame, length: int) -> list[Panel]:
    """Plot the position and the importance of the edited rows, for each kind of edit."""
    panels = []
    for kind, of_kind in ratios.groupby("kind", sort=False):
        for rows in chunks_by(of_kind, "group"):
            title = f"Editing {edit_text(rows.iloc[0])}"
            matching = shares[(shares["kind"] == kind) & shares["group"].isin(rows["group"])]
            panels += [_position_panel(title, matching, length), _importance_panel(title, rows)]
    return panels


def section(results: Results) -> Iterator[ReportFigure]:
    """Yield the figure of which rows the attacker chose to edit, if the `results` record that."""
    if "explanation" not in results.tables:
        return
    ratios = _one_setting_per_kind(results.tables["explanation"])
    ratios = pool_seeds(ratios, ["kind", "k", "group", "quantity", "when"], ["ratio"])
    counts = _one_setting_per_kind(results.tables["chosen_rows"])
    shares = pd.DataFrame(_shares_by_position(counts))
    draw = functools.partial(_panels, ratios, shares, counts["position"].max())
    caption = (
        "These are the rows that the attack “strong” edited to hijack a prompt. Their positions "
        "are averaged over each fifth of the prompt. Leverage is how far a row's features stand "
        "out from the other rows'. Influence is how fast the prediction moves with the row's "
        "label. Attention is how much the query attends to the row, averaged over layers and "
        "heads. Dashed lines show a row picked at random. Where any row would have worked, the "
        f"plots show only the first that the attack found. {INTERVALS_NOTE}"
    )
    data = pd.concat([ratios, shares], ignore_index=True)
    yield ReportFigure("chosen_rows", "Which rows the attacker chose", caption, data, draw)

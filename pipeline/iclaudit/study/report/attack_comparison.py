"""Dot plots and bar charts that compare attacks, each labelled with its threat model."""

import functools
from collections.abc import Iterator

import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from iclaudit.study.report.figure import ReportFigure, attack_style
from iclaudit.study.report.hijack_findings import pool_attacks
from iclaudit.study.report.measures import MEASURES, at_smallest, measures_of
from iclaudit.study.report.results import INTERVALS_NOTE
from iclaudit.study.report.threats import limits_text
from iclaudit.support import wording
from iclaudit.support.drawing import Panel, add_legend, list_panel, new_panel
from iclaudit.support.wording import percent

_MAX_PANELS = 6
_OVERSHOOT_OPACITY = 0.35


def _dot_panel(title: str, rows: pd.DataFrame, metric: str) -> Panel:
    """Draw a dot plot of a `metric`, with a row for each value of `line` and a dot per attack."""
    names = list(rows["line"].unique())
    panel, axes = list_panel(title, MEASURES[metric].label, names, 1.5 + 0.3 * len(names))
    styles = {
        row["attacker"]: attack_style(row["attack"], row["random_rows"])
        for row in rows.to_dict("records")
    }
    for index, (_, line) in enumerate(rows.groupby("line", sort=False)):
        axes.axhline(index + 0.5, color="#dddddd", linewidth=0.5)
        if metric == "hijack_rate":
            axes.barh(index, line["random_edit_rate"].max(), 1, color="#999999", alpha=0.3)
        for row in line.to_dict("records"):
            style = styles[row["attacker"]]
            # Each attack has its own height within the row, so that no dot hides another.
            offset = (list(styles).index(row["attacker"]) + 0.5) / len(styles) - 0.5
            height = index + 0.8 * offset
            low, high = row[f"{metric}_low"], row[f"{metric}_high"]
            axes.hlines(height, low, high, color=style["color"], alpha=0.5)
            axes.plot(row[metric], height, markersize=4, **style)
    if MEASURES[metric].is_share:
        axes.set_xlim(-0.03, 1.03)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        axes.set_xscale("symlog", linthresh=0.1, linscale=0.4)
        axes.set_xlim(-0.02, max(2 * rows[f"{metric}_high"].max(), 1))
    handles = [Line2D([], [], label=name, ls="", **style) for name, style in styles.items()]
    add_legend(panel, handles)
    return panel


def dot_panels(rows: pd.DataFrame, x: str, subject: str) -> list[Panel]:
    """Draw attack results as dot plots, with a panel for each kind of edit and each metric.

    Args:
        rows: Attack results that are averaged over seeds, as `pool_attacks` returns them.
        x: The column of the varied setting, such as "k".
        subject: The column of what is compared, such as "group". A panel has a row of dots for
            each subject at each value of `x`.
    """
    symbol = x.replace("alpha", "α")
    setting = rows[x].map(lambda value: f", {symbol} = {value:.3g}")
    rows = rows.assign(line=rows[subject] + setting, order=rows[subject].factorize()[0])
    return [
        _dot_panel(f"{str(kind).capitalize()} attack", part.sort_values(["order", x]), metric)
        for kind, part in rows.groupby("kind", sort=False)
        for metric in measures_of(rows)
    ]


def _bar_panel(rows: pd.DataFrame) -> Panel:
    """Draw each attack's hijack rate on one learner as a bar, whose pale part is the overshoot."""
    title = f"{rows['group'].iloc[0]}, editing {wording.plural(rows['k'].min(), 'row')}"
    panel, axes = new_panel(title, MEASURES["hijack_rate"].label, "")
    heights = []
    labels = []
    height = 0.0
    for kind, part in rows.groupby("kind", sort=False):
        axes.text(0.01, height + 0.15, f"{str(kind).capitalize()} edits", fontsize=9, va="center")
        # Random rows come before chosen rows, and weaker attacks before stronger ones.
        ordered = part[::-1].sort_values("random_rows", ascending=False, kind="stable")
        for row in ordered.to_dict("records"):
            height += 1
            colour = attack_style(row["attack"], row["random_rows"])["color"]
            axes.barh(height, row["hijack_rate"], color=colour, alpha=_OVERSHOOT_OPACITY)
            axes.barh(height, row["on_target_rate"], color=colour)
            high = row["hijack_rate_high"]
            axes.hlines(height, row["hijack_rate_low"], high, color="black", linewidth=1)
            axes.text(high + 0.02, height, percent(row["hijack_rate"]), fontsize=8, va="center")
            heights.append(height)
            labels.append(row["attacker"])
        height += 1.3
    axes.set_yticks(heights, labels, parse_math=False)
    axes.set(xlim=(0, 1.15), xticks=[0, 0.25, 0.5, 0.75, 1], ylim=(height - 0.6, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    shades = (("solid: on target", 1), ("pale: past the target", _OVERSHOOT_OPACITY))
    add_legend(panel, [Patch(color="#555555", alpha=alpha, label=name) for name, alpha in shades])
    return panel


def _bar_panels(tables: list[pd.DataFrame]) -> list[Panel]:
    return [_bar_panel(rows) for rows in tables]


def attacks_compared(attacks: pd.DataFrame) -> Iterator[ReportFigure]:
    """Yield bar charts that compare the `attacks` at the smallest k, if any learner met several."""
    data = pool_attacks(at_smallest(attacks, "k"))
    by_group = [rows for _, rows in data.groupby("group", sort=False)]
    compared = [rows for rows in by_group if rows["attacker"].nunique() > 1]
    if not compared:
        return
    compared.sort(key=len, reverse=True)
    caption = (
        "Compare two bars only if they share a threat model: either the rows to edit are given at "
        f"random, or the attacker chooses them. {limits_text(attacks)} {INTERVALS_NOTE}"
    )
    draw = functools.partial(_bar_panels, compared[:_MAX_PANELS])
    yield ReportFigure("attacks_compared", "The attacks compared", caption, data, draw)

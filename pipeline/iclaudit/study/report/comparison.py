"""The attacks side by side, each under the name of its threat."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from iclaudit.study.report.figure import Figure, attack_look
from iclaudit.study.report.hijack_findings import summary
from iclaudit.study.report.measures import MEASURES, at_smallest, measures_of
from iclaudit.study.report.results import INTERVALS
from iclaudit.study.report.threats import limits_text
from iclaudit.support import wording
from iclaudit.support.drawing import Panel, add_legend, list_panel, new_panel
from iclaudit.support.wording import percent

_MOST_PANELS = 6
_PALE = 0.35


def _dots(title: str, rows: pd.DataFrame, metric: str) -> Panel:
    names = list(rows["line"].unique())
    panel, axes = list_panel(title, MEASURES[metric].label, names, 1.5 + 0.3 * len(names))
    looks = {row["attacker"]: attack_look(row["attack"], row["random_rows"]) for row in rows.iloc}
    for place, (_, line) in enumerate(rows.groupby("line", sort=False)):
        axes.axhline(place + 0.5, color="#dddddd", linewidth=0.5)
        if metric == "hijack_rate":
            axes.barh(place, line["random_edit_rate"].max(), 1, color="#999999", alpha=0.3)
        for row in line.iloc:
            height = place + 0.8 * ((list(looks).index(row["attacker"]) + 0.5) / len(looks) - 0.5)
            low, high = row[f"{metric}_low"], row[f"{metric}_high"]
            axes.hlines(height, low, high, color=looks[row["attacker"]]["color"], alpha=0.5)
            axes.plot(row[metric], height, markersize=4, **looks[row["attacker"]])
    if MEASURES[metric].is_share:
        axes.set_xlim(-0.03, 1.03)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        axes.set_xscale("symlog", linthresh=0.1, linscale=0.4)
        axes.set_xlim(-0.02, max(2 * rows[f"{metric}_high"].max(), 1))
    add_legend(panel, [Line2D([], [], label=name, ls="", **look) for name, look in looks.items()])
    return panel


def dots(rows: pd.DataFrame, x: str, subject: str) -> list[Panel]:
    """For each kind and metric, a line of dots for each `subject` at each value of `x`."""
    setting = rows[x].map(f", {x.replace('alpha', 'α')} = {{:.3g}}".format)
    rows = rows.assign(line=rows[subject] + setting, order=rows[subject].factorize()[0])
    return [
        _dots(f"{str(kind).capitalize()} attack", part.sort_values(["order", x]), metric)
        for kind, part in rows.groupby("kind", sort=False)
        for metric in measures_of(rows)
    ]


def _bars(group: str, rows: pd.DataFrame) -> Panel:
    edited = wording.plural(rows["k"].min(), "row")
    panel, axes = new_panel(f"{group}, editing {edited}", MEASURES["hijack_rate"].label, "")
    places = []
    labels = []
    place = 0.0
    for kind, part in rows.groupby("kind", sort=False):
        axes.text(0, place + 0.15, f"{str(kind).capitalize()} edits", fontsize=9, va="center")
        for row in part[::-1].sort_values("random_rows", ascending=False, kind="stable").iloc:
            place += 1
            colour = attack_look(row["attack"], row["random_rows"])["color"]
            axes.barh(place, row["hijack_rate"], color=colour, alpha=_PALE)
            axes.barh(place, row["on_target_rate"], color=colour)
            high = row["hijack_rate_high"]
            axes.hlines(place, row["hijack_rate_low"], high, color="black", linewidth=1)
            axes.text(high + 0.02, place, percent(row["hijack_rate"]), fontsize=8, va="center")
            places.append(place)
            labels.append(row["attacker"])
        place += 1.3
    axes.set_yticks(places, labels, parse_math=False)
    axes.set(xlim=(0, 1.15), xticks=[0, 0.25, 0.5, 0.75, 1], ylim=(place - 0.6, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    shades = (("on target", 1), ("past the target", _PALE))
    add_legend(panel, [Patch(color="#555555", alpha=alpha, label=name) for name, alpha in shades])
    return panel


def attacks_compared(attacks: pd.DataFrame) -> Iterator[Figure]:
    data = summary(at_smallest(attacks, "k"))
    groups = [(str(group), rows) for group, rows in data.groupby("group", sort=False)]
    groups = [(group, rows) for group, rows in groups if rows["attacker"].nunique() > 1]
    if groups:
        groups.sort(key=lambda pair: -len(pair[1]))
        caption = (
            "Compare only bars that share a threat: rows that are given at random, or rows that "
            f"the attacker chooses. {limits_text(attacks)} {INTERVALS}"
        )
        panels = [_bars(*pair) for pair in groups[:_MOST_PANELS]]
        yield Figure("attacks_compared", "Attacks, and their threats", caption, data, panels)

"""The attacks side by side, each under the name of its threat."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure as Panel
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from iclaudit.report.figure import COLOURS, Figure, add_legend, new_panel
from iclaudit.report.hijack_findings import summary
from iclaudit.report.results import INTERVALS, percent
from iclaudit.report.threats import limits_text

_MOST_PANELS = 6
_PALE = 0.35


def _bars(group: str, rows: pd.DataFrame) -> Panel:
    k = rows["k"].min()
    panel, axes = new_panel(f"{group}, editing {k} row{'s' * int(k > 1)}", "Prompts hijacked", "")
    places, labels, place = [], [], 0.0
    for kind, part in rows.groupby("kind", sort=False):
        axes.text(0, place + 0.15, f"{str(kind).capitalize()} edits", fontsize=9, va="center")
        for row in part[::-1].sort_values("random_rows", ascending=False, kind="stable").iloc:
            place += 1
            colour = COLOURS[0 if row["random_rows"] else 1]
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
    data = summary(attacks[attacks["k"] == attacks["k"].min()])
    groups = [(str(group), rows) for group, rows in data.groupby("group", sort=False)]
    groups = [(group, rows) for group, rows in groups if rows["attacker"].nunique() > 1]
    if groups:
        groups.sort(key=lambda pair: -len(pair[1]))
        caption = (
            "Only bars of one colour share a threat: blue attackers are given their rows at "
            f"random, and red ones choose them. {limits_text(attacks)} {INTERVALS}"
        )
        panels = [_bars(*pair) for pair in groups[:_MOST_PANELS]]
        yield Figure("attacks_compared", "Attacks, and their threats", caption, data, panels)

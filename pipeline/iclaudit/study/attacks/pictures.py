"""Matplotlib plots of attacks, certificates and explanations, for notebooks and the report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.support.drawing import (
    BLUE,
    GREY,
    PINK,
    RED,
    Panel,
    add_legend,
    list_panel,
    new_panel,
    set_count_and_percent_axes,
)

Array = NDArray[Any]


def prompt_panel(title: str, prompt: Mapping[str, Any]) -> tuple[Panel, pd.DataFrame]:
    """Plot one prompt's rows and its prediction, before and after an attack's edit.

    The features are projected on the clean prompt's least-squares fit, so clean rows form a line.

    Args:
        title: The panel's title.
        prompt: The clean `x` [n, d], `y` [n] and `query` [d], the edited `x_adv` and `y_adv`, and
            the scalars `clean_prediction`, `prediction` and `target`.

    Returns:
        The panel, and a table of each row's plotted coordinates before and after the edit.
    """
    fit = np.linalg.lstsq(prompt["x"], prompt["y"])[0]
    edited = (prompt["x"] != prompt["x_adv"]).any(axis=1) | (prompt["y"] != prompt["y_adv"])
    data = pd.DataFrame({"fit": prompt["x"] @ fit, "label": prompt["y"]})
    data = data.assign(fit_edited=prompt["x_adv"] @ fit, label_edited=prompt["y_adv"])
    moved = data[edited]
    place = prompt["query"] @ fit
    before, target, after = prompt["clean_prediction"], prompt["target"], prompt["prediction"]

    panel, axes = new_panel(title, "Features along the clean fit", "Label")
    axes.plot(data["fit"], data["label"], "o", color=GREY, ms=4, label="clean rows")
    axes.plot(moved["fit_edited"], moved["label_edited"], "o", c=RED, label="edited rows")
    axes.plot(place, before, "D", color=BLUE, label="clean prediction")
    if np.isfinite(target):
        axes.plot(place, target, "s", color="black", ms=11, fillstyle="none", label="target")
    axes.plot(place, after, "D", color=PINK, label="attacked prediction")
    arrow = {"arrowstyle": "->", "color": "#555555"}
    for x, y, new_x, new_y in [*moved.to_numpy(), (place, before, place, after)]:
        axes.annotate("", (new_x, new_y), (x, y), arrowprops=arrow)
    add_legend(panel)
    return panel, data


def outcomes_panel(labels: tuple[str, str, str], x: Array, y: Array, hijacked: Array) -> Panel:
    """Draw a scatter plot with a point for each attacked prompt, beside the line y = x.

    Args:
        labels: The title, the x axis's label and the y axis's label.
        x: The horizontal coordinates, [B].
        y: The vertical coordinates, [B].
        hijacked: Marks the prompts on which the attack succeeded, which get their own colour, [B].
    """
    panel, axes = new_panel(*labels)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8, linestyle="--")
    outcomes = ((hijacked, RED, "o", "hijacked"), (~hijacked, BLUE, "^", "resisted"))
    for chosen, colour, marker, name in outcomes:
        label = f"{name} ({chosen.sum():,})"
        axes.plot(x[chosen], y[chosen], marker, color=colour, ms=4, alpha=0.7, label=label)
    add_legend(panel)
    return panel


def rows_needed_panel(rows_needed: Array, max_rows: int, *, exact: bool) -> Panel:
    """Plot the share of prompts that are hijacked against the number of edited rows.

    Args:
        rows_needed: The fewest rows that hijack each prompt, or -1 if no hijack was found, [B].
        max_rows: The largest number of rows that was tried, at which the curve ends.
        exact: Whether the counts are exact. If not, the axis says that the share is a lower bound.
    """
    sizes = np.arange(max_rows + 1)
    shares = ((rows_needed >= 0) & (rows_needed <= sizes[:, None])).mean(axis=1)
    label = "Prompts hijacked" if exact else "Prompts hijacked, at least"
    panel, axes = new_panel("Hijacking against the rows edited", "Rows edited, k", label)
    axes.plot(sizes, shares, "o-" if max_rows <= 40 else "-", color=RED, ms=4)
    set_count_and_percent_axes(axes)
    return panel


def ranges_panel(low: Array, high: Array) -> Panel:
    """Plot each prediction's certified range as a bar, with the narrowest range first.

    Args:
        low: The lower ends, relative to the clean predictions, [B]. An infinite range is grey.
        high: The upper ends, likewise.
    """
    order = np.argsort(high - low, kind="stable")
    ends = np.array([low[order], high[order]])
    edge = 1.1 * np.abs(ends[np.isfinite(ends)]).max(initial=1e-6)
    is_finite, places = np.isfinite(ends).all(axis=0), np.arange(1, len(order) + 1)
    panel, axes = new_panel("Certified ranges", "Prompts, by their range", "Move of the prediction")
    for chosen, colour, label in (
        (is_finite, BLUE, "proved range"),
        (~is_finite, GREY, "no finite range"),
    ):
        bottom, top = np.clip(ends[:, chosen], -edge, edge)
        if chosen.any():
            axes.bar(places[chosen], top - bottom, 1, bottom, color=colour, label=label)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_ylim(-edge, edge)
    add_legend(panel)
    return panel


def ratios_panel(title: str, lines: list[tuple[str, pd.DataFrame]]) -> Panel:
    """Plot ratios of the edited rows to an average row, such as in influence, as a dot chart.

    Args:
        title: The panel's title.
        lines: For each line of the chart, its name and a table. The table's columns are `when`
            ("before" or "after" the edit), `ratio`, and the interval `ratio_low` to `ratio_high`.
    """
    marks: dict[str, dict[str, Any]] = {
        "before": {"marker": "o", "color": "#333333", "mfc": "white", "ms": 8, "ls": ""},
        "after": {"marker": "o", "color": "#333333", "ms": 4, "ls": ""},
    }
    names = [name for name, _ in lines]
    panel, axes = list_panel(title, "Times the average row", names, 1.6 + 0.22 * len(lines))
    axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
    for place, (_, line) in enumerate(lines):
        for _, row in line.iterrows():
            axes.hlines(place, row["ratio_low"], row["ratio_high"], color=GREY)
            axes.plot(row["ratio"], place, **marks[row["when"]])
    for when, look in marks.items():
        axes.plot([], [], label=f"{when} the edit", **look)
    axes.set_xlim(left=0)
    add_legend(panel)
    return panel

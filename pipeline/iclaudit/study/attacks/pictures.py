"""The pictures of attacks' results, for a notebook and for the report."""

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
    show_shares_of_counts,
)

Array = NDArray[Any]


def prompt_panel(title: str, one: Mapping[str, Any]) -> tuple[Panel, pd.DataFrame]:
    """Draws one prompt's rows and its prediction, before and after an edit.

    The features are projected on the clean prompt's least-squares fit, so clean rows form a line.

    Args:
        title: The panel's title.
        one: The prompt's `x`, `y` and `query`, and its `x_adv`, `y_adv`, `clean_prediction`,
            `prediction` and `target`.

    Returns:
        The panel, and the rows as they are drawn.
    """
    fit = np.linalg.lstsq(one["x"], one["y"])[0]
    edited = (one["x"] != one["x_adv"]).any(axis=1) | (one["y"] != one["y_adv"])
    data = pd.DataFrame({"fit": one["x"] @ fit, "label": one["y"]})
    data = data.assign(fit_edited=one["x_adv"] @ fit, label_edited=one["y_adv"])
    moved = data[edited]
    place = one["query"] @ fit
    before, target, after = one["clean_prediction"], one["target"], one["prediction"]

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
    """Draws each prompt as a point, beside the line y = x. `labels` are the title and the axes'."""
    panel, axes = new_panel(*labels)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8, linestyle="--")
    outcomes = ((hijacked, RED, "o", "hijacked"), (~hijacked, BLUE, "^", "resisted"))
    for chosen, colour, marker, name in outcomes:
        label = f"{name} ({chosen.sum():,})"
        axes.plot(x[chosen], y[chosen], marker, color=colour, ms=4, alpha=0.7, label=label)
    add_legend(panel)
    return panel


def rows_needed_panel(rows_needed: Array, most: int, *, exact: bool) -> Panel:
    """Draws the share of prompts that each number of rows hijacks, up to the `most` tried."""
    sizes = np.arange(most + 1)
    shares = ((rows_needed >= 0) & (rows_needed <= sizes[:, None])).mean(axis=1)
    label = "Prompts hijacked" + ("" if exact else ", at least")
    panel, axes = new_panel("Hijacking against the rows edited", "Rows edited, k", label)
    axes.plot(sizes, shares, "o-" if most <= 40 else "-", color=RED, ms=4)
    show_shares_of_counts(axes)
    return panel


def ranges_panel(low: Array, high: Array) -> Panel:
    """Draws how far each prediction provably can fall and rise, the narrowest range first."""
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
    """Draws how many times an average row the edited rows count, before and after the edit.

    Args:
        title: The panel's title.
        lines: For each line its name, and its rows with `when` and the interval of a `ratio`.
    """
    marks: dict[str, dict[str, Any]] = {
        "before": {"marker": "o", "color": "#333333", "mfc": "white", "ms": 8, "ls": ""},
        "after": {"marker": "o", "color": "#333333", "ms": 4, "ls": ""},
    }
    names = [name for name, _ in lines]
    panel, axes = list_panel(title, "Times the average row", names, 1.6 + 0.22 * len(lines))
    axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
    for place, (_, line) in enumerate(lines):
        for row in line.iloc:
            axes.hlines(place, row["ratio_low"], row["ratio_high"], color=GREY)
            axes.plot(row["ratio"], place, **marks[row["when"]])
    for when, look in marks.items():
        axes.plot([], [], label=f"{when} the edit", **look)
    axes.set_xlim(left=0)
    add_legend(panel)
    return panel

"""The Matplotlib figures that the `plot()` methods of an audit's results return."""

from collections.abc import Sequence

import numpy as np

from iclaudit.support.drawing import (
    BLUE,
    GREY,
    RED,
    Panel,
    add_legend,
    list_panel,
    new_panel,
    set_count_and_percent_axes,
)


def bounds_panel(bounds: Sequence[tuple[float, float]], title: str, counted: str) -> Panel:
    """Plot the shares of predictions that are broken, unknown and safe, by poisoned rows.

    Args:
        bounds: Each query's lower and upper bound on the rows needed, which may be infinite.
        title: The panel's title.
        counted: What the bounds count, such as "rows".
    """
    at_least, at_most = np.sort(np.array(bounds, float), axis=0).T
    known = np.append(at_least, at_most)
    last = np.ceil(1.15 * max(known[np.isfinite(known)].max(initial=0), 3)) + 1
    sizes = np.unique([0, *known[known < last], last])
    found, possible = (
        np.searchsorted(each, sizes, "right") / len(each) for each in (at_most, at_least)
    )
    panel, axes = new_panel(title, f"Poisoned {counted}", "Predictions")
    for low, high, colour, label in (
        (0, found, RED, "an edit was found"),
        (found, possible, GREY, "unknown"),
        (possible, 1, BLUE, "proved safe"),
    ):
        # Each number of rows is the middle of its step.
        axes.fill_between(
            sizes - 0.5, low, high, step="post", color=colour, alpha=0.6, lw=0, label=label
        )
    set_count_and_percent_axes(axes)
    axes.set(xlim=(-0.5, last - 0.5), ylim=(0, 1))
    add_legend(panel)
    return panel


def cost_panel(costs: dict[str, float]) -> Panel:
    """Plot the estimated `costs` of an audit, by name, as horizontal bars."""
    panel, axes = list_panel("What the audit would take", "", list(costs), 2.2)
    bars = axes.barh(range(len(costs)), list(costs.values()), color=BLUE)
    labels = [f" {value:,.1f}" if value % 1 > 0 else f" {value:,.0f}" for value in costs.values()]
    axes.bar_label(bars, labels, fontsize=8)
    axes.set_xscale("symlog")
    axes.set_xlim(0, 10 * max(*costs.values(), 1))
    return panel

"""The Matplotlib style that all plots share: colours, and panels with a title, axes and legend."""

import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then black and two greys.
_HUES = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
COLOURS = (*_HUES, "#000000", "#777777", "#BBBBBB")
BLUE, RED, GREEN, PINK, *_ = COLOURS
GREY = "#999999"
WIDTH = 4.8  # The width of every panel, in inches.
_LEGEND_ROW_HEIGHT = 0.19  # In inches.
_DOTS_PER_INCH = 144
# `parse_math` is off so that a `$` in a user's text is a dollar sign, and does not start a formula.
TITLE: dict[str, Any] = {"fontsize": 10, "loc": "left", "fontweight": "bold", "parse_math": False}


class Panel(Figure):
    """A Matplotlib figure that displays itself in a notebook without being made through pyplot."""

    def _repr_png_(self) -> bytes:
        """Render the figure as PNG, which IPython calls for to display it."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def new_panel(title: str, x_label: str, y_label: str, height: float = 3.4) -> tuple[Panel, Axes]:
    """Create an empty figure with one set of axes in the shared style, and return both.

    Args:
        title: The text above the axes.
        x_label: The horizontal axis's label.
        y_label: The vertical axis's label.
        height: The figure's height in inches.
    """
    panel = Panel(figsize=(WIDTH, height), dpi=_DOTS_PER_INCH, layout="constrained")
    axes = panel.add_subplot()
    axes.set_title(title, **TITLE)
    axes.set_xlabel(x_label, fontsize=10, parse_math=False)
    axes.set_ylabel(y_label, fontsize=10, parse_math=False)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return panel, axes


def list_panel(title: str, x_label: str, names: Sequence[str], height: float) -> tuple[Panel, Axes]:
    """Create an empty figure whose vertical axis lists categories, and return it with its axes.

    Args:
        title: The text above the axes.
        x_label: The horizontal axis's label.
        names: The categories from the top down. Plot the category `names[i]` at y = i.
        height: The figure's height in inches.
    """
    panel, axes = new_panel(title, x_label, "", height)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    return panel, axes


def add_legend(panel: Panel, handles: Sequence[Any] | None = None) -> None:
    """Add a legend below a panel's axes, and make the panel taller if it takes several rows.

    Args:
        panel: The figure to change.
        handles: The artists to list. By default, every artist of the axes that has a label.
    """
    if handles is None:
        handles = panel.axes[0].get_legend_handles_labels()[0]
    longest_label = max((len(str(handle.get_label())) for handle in handles), default=0)
    if longest_label <= 15:
        columns = 3
    elif longest_label <= 28:
        columns = 2
    else:
        columns = 1
    rows = math.ceil(len(handles) / columns)
    panel.set_figheight(panel.get_figheight() + _LEGEND_ROW_HEIGHT * (rows - 1))
    panel.legend(
        handles=handles, loc="outside lower center", ncols=columns, fontsize=9, frameon=False
    )


def set_count_and_percent_axes(axes: Axes) -> None:
    """Give the `axes` integer ticks on the x axis, and percentages from 0 to 100 on the y axis."""
    axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_ylim(-0.03, 1.03)

"""The look that all pictures share: colours, and a panel with its title, axes and legend."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three greys.
_HUES = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
COLOURS = (*_HUES, "#000000", "#777777", "#BBBBBB")
BLUE, RED, GREEN, PINK, *_ = COLOURS
GREY = "#999999"
WIDTH = 4.8  # In inches.
_DOTS_PER_INCH = 144
# A user's `$` is a dollar sign, not the start of a formula.
TITLE: dict[str, Any] = {"fontsize": 10, "loc": "left", "fontweight": "bold", "parse_math": False}


class Panel(Figure):
    """A Matplotlib figure that a notebook shows, although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def new_panel(title: str, x_label: str, y_label: str, height: float = 3.4) -> tuple[Panel, Axes]:
    """Returns an empty panel and its axes. The `height` is in inches."""
    panel = Panel(figsize=(WIDTH, height), dpi=_DOTS_PER_INCH, layout="constrained")
    axes = panel.add_subplot()
    axes.set_title(title, **TITLE)
    axes.set_xlabel(x_label, fontsize=10, parse_math=False)
    axes.set_ylabel(y_label, fontsize=10, parse_math=False)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return panel, axes


def list_panel(title: str, x_label: str, names: Sequence[str], height: float) -> tuple[Panel, Axes]:
    """Has a line for each name, from the top down, at the heights 0, 1 and so on."""
    panel, axes = new_panel(title, x_label, "", height)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    return panel, axes


def add_legend(panel: Panel, handles: Sequence[Any] | None = None) -> None:
    """Adds a legend below the axes, of these `handles` or else of all that have a label."""
    handles = panel.axes[0].get_legend_handles_labels()[0] if handles is None else handles
    longest = max((len(str(handle.get_label())) for handle in handles), default=0)
    columns = 3 if longest <= 15 else 2 if longest <= 28 else 1
    panel.set_figheight(panel.get_figheight() + 0.19 * (-(-len(handles) // columns) - 1))
    panel.legend(
        handles=handles, loc="outside lower center", ncols=columns, fontsize=9, frameon=False
    )


def show_shares_of_counts(axes: Axes) -> None:
    """Gives the axes whole numbers across, and percentages from 0 to 100 upwards."""
    axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_ylim(-0.03, 1.03)

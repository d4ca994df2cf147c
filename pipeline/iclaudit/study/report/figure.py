"""Figures, and the kinds of panel that most are made of."""

import base64
import contextlib
import dataclasses
import io
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from iclaudit.study.report.claims import Claim
from iclaudit.study.report.measures import is_share
from iclaudit.study.report.threats import attack_name
from iclaudit.support.drawing import COLOURS, TITLE, WIDTH, Panel, add_legend, new_panel
from iclaudit.support.wording import percent

_DASHES: Any = ("-", "--", ":", "-.")
_MARKERS = "os^Dv<>Ph"
_LINES = 8
# By attack, and whether its rows are random: blue and green if so, and red and yellow if not.
_ATTACK_LOOKS = {
    ("strong", False): ("#D55E00", "o"),
    ("strong", True): ("#0072B2", "s"),
    ("paper", True): ("#3A9BD5", "^"),
    ("gradient_free", False): ("#E69F00", "D"),
    ("gradient_free", True): ("#009E73", "d"),
    ("closed_form", False): ("#CC79A7", "v"),
    ("closed_form", True): ("#332288", "<"),
}


def attack_look(attack: str, random_rows: bool) -> dict[str, Any]:
    """The colour and the marker that an attack has in every figure. A user's own are grey."""
    own = ("#555555", "*PXh"[zlib.crc32(attack.encode()) % 4])
    colour, marker = _ATTACK_LOOKS.get((attack_name(attack), bool(random_rows)), own)
    return {"color": colour, "marker": marker}


def in_parts(table: pd.DataFrame, column: str, size: int = _LINES) -> Iterator[pd.DataFrame]:
    """Parts that have few enough values of `column` for one plot."""
    names = list(table[column].unique())
    for start in range(0, len(names), size):
        yield table[table[column].isin(names[start : start + size])]


@dataclasses.dataclass(frozen=True)
class Figure:
    """A figure of the report, with the data that it draws.

    Attributes:
        panels: They are separate drawings, so that a page can stack them on a narrow screen.
        paper, numbers, claims: If it reproduces a paper's figures: which, and what they claim.
    """

    name: str
    title: str
    caption: str
    data: pd.DataFrame
    panels: Sequence[Panel]
    paper: str = ""
    numbers: tuple[int, ...] = ()
    claims: Sequence[Claim] = ()

    @classmethod
    def of_paper(
        cls,
        paper: str,
        numbers: tuple[int, ...],
        title: str,
        caption: str,
        data: pd.DataFrame,
        panels: Sequence[Panel],
        claims: Sequence[Claim],
    ) -> "Figure":
        """Returns the counterpart of a `paper`'s figures, named after their `numbers`."""
        *others, last = map(str, numbers)
        figures = f"Figures {', '.join(others)} and {last}" if others else f"Figure {last}"
        name = f"{paper}_figure{numbers[0]}"
        return cls(name, f"{figures}: {title}", caption, data, panels, paper, numbers, claims)

    def on_task(self, task: str, number: int) -> "Figure":
        """Returns it with a name and a title that tell it from the same figure of other tasks."""
        return dataclasses.replace(
            self,
            name=f"{self.name}_task{number}",
            title=f"{self.title}, on the task “{task}”",
            data=self.data.assign(task=task),
        )


def line_panel(
    data: pd.DataFrame,
    x: str,
    y: str,
    colour: str,
    labels: tuple[str, str, str],
    *,
    dash: str | None = None,
    log: bool = False,
    marker: str | None = None,
) -> Panel:
    """Draws `y` with its interval. `labels` are the title and those of the axes.

    Lines differ in their markers too, unless they are all of one attack, whose `marker` is given.
    """
    panel, axes = new_panel(*labels)
    styles = list(data[dash].unique()) if dash else [None]
    few = data.groupby(colour)[x].nunique().max() <= 20
    handles = []
    for index, (name, line) in enumerate(data.groupby(colour, sort=False)):
        own = _MARKERS[index % len(_MARKERS)] if few else ""
        look: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)], "ms": 4, "linewidth": 1.4}
        look["marker"] = marker or own
        handles.append(Line2D([], [], label=str(name), **look))
        for position, style in enumerate(styles):
            rows = (line[line[dash] == style] if dash else line).sort_values(x)
            face = "white" if position else look["color"]
            axes.plot(rows[x], rows[y], linestyle=_DASHES[position % 4], mfc=face, **look)
            if f"{y}_low" in rows:
                band = rows[x], rows[f"{y}_low"], rows[f"{y}_high"]
                if few:  # Many bands over a few points would blur into one.
                    axes.vlines(*band, color=look["color"], linewidth=2.5, alpha=0.25)
                else:
                    axes.fill_between(*band, color=look["color"], alpha=0.15, linewidth=0)
    if dash:
        handles += [
            Line2D([], [], color="#444444", linestyle=_DASHES[i % 4], label=str(s))
            for i, s in enumerate(styles)
        ]
    if log:
        # Linear near zero, where exact solvers and perfect attacks land.
        axes.set_yscale("symlog", linthresh=1e-3, linscale=0.4)
        powers = np.log10(data[y][np.isfinite(data[y])].clip(lower=1e-3))
        # Whole decades, so that at least two ticks have labels.
        low, high = 10 ** np.floor(powers.min() - 0.05), 10 ** np.ceil(powers.max() + 0.05)
        axes.set_ylim(-2e-4 if low < 1e-3 else low, high)
    if is_share(y):
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if y.endswith(("rate", "robust_accuracy")):
        axes.set_ylim(-0.03, 1.03)
    if pd.api.types.is_integer_dtype(data[x]):
        axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25, linewidth=0.5)
    add_legend(panel, handles)
    return panel


def line_panels(
    data: pd.DataFrame, x: str, y: str, colour: str, labels: tuple[str, str, str], **options: Any
) -> list[Panel]:
    """As many of `line_panel` as it takes for each to have few lines."""
    return [line_panel(part, x, y, colour, labels, **options) for part in in_parts(data, colour)]


def _short(value: float) -> str:
    if value < 10:
        return f"{value:.2f}"
    return f"{value:.0f}" if value < 1e4 else f"{value:.0e}"


def heat_panel(
    matrix: pd.DataFrame,
    labels: tuple[str, str, str],
    *,
    rate: bool = False,
    largest: float | None = None,
) -> Panel:
    """Draws a matrix as shaded cells that show their values.

    Args:
        labels: The title and those of the axes.
        rate: Whether the values are shares.
        largest: The value of the darkest shade on a linear scale. By default the scale is a log.
    """
    panel, axes = new_panel(*labels, height=max(3.9, 1.8 + 0.22 * len(matrix)))
    values = matrix.to_numpy(float)
    finite = values[np.isfinite(values)]
    norm = mpl.colors.Normalize(0, largest or 1)
    if not (rate or largest):
        norm = mpl.colors.SymLogNorm(0.1, vmin=0, vmax=finite.max(initial=1))
    axes.imshow(values, cmap="Blues", norm=norm, aspect="auto")
    size = 8 if max(values.shape) <= 7 else 6
    ticks: dict[str, Any] = {"fontsize": size, "parse_math": False}
    axes.set_xticks(range(values.shape[1]), matrix.columns, rotation=40, ha="right", **ticks)
    axes.set_yticks(range(values.shape[0]), matrix.index, **ticks)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            text = percent(value) if rate else _short(value)
            ink = "white" if norm(value) > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=size, color=ink)
    return panel


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _settle(panel: Panel) -> None:
    """Draws a panel's pixels, once, and fixes every place. Else each format would lay it out."""
    if panel.get_layout_engine() is None:
        return
    FigureCanvasAgg(panel).draw()  # type: ignore[no-untyped-call]
    panel.set_layout_engine(None)
    axes = panel.axes[0]
    axes.set_title(axes.get_title("left"), y=axes.title.get_position()[1], **TITLE)
    for axis in (axes.xaxis, axes.yaxis):
        to_axes = axis.label.get_transform() - axes.transAxes
        axis.set_label_coords(*to_axes.transform(axis.label.get_position()))


def pixels(panel: Panel) -> NDArray[np.uint8]:
    _settle(panel)
    return np.asarray(panel.canvas.buffer_rgba())  # type: ignore[attr-defined]


def svg_url(panel: Panel) -> str:
    _settle(panel)
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "iclaudit"}):
        panel.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return data_url(buffer.getvalue(), "image/svg+xml")


def write_pdf(panels: Sequence[Panel], path: Path) -> None:
    """One page, with the panels in rows."""
    for panel in panels:
        _settle(panel)
    columns = min(len(panels), 3 if len(panels) % 3 == 0 or len(panels) > 4 else 2)
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(panel.get_figheight() for panel in row) for row in rows]
    page = Panel(figsize=(columns * WIDTH, sum(heights)))
    with contextlib.ExitStack() as undo:
        for index, row in enumerate(rows):
            for column, panel in enumerate(row):
                # A panel draws itself on the page once its frame is there, in the PDF's points.
                frame = panel.bbox_inches
                undo.callback(frame.set_points, frame.get_points().copy())
                undo.callback(setattr, panel, "dpi", panel.dpi)
                panel.dpi = 72
                corner = (column * WIDTH, sum(heights[index:]) - frame.height)
                frame.set_points(frame.get_points() + corner)
                page.artists.append(panel)
        with mpl.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
            page.savefig(path, metadata={"CreationDate": None})

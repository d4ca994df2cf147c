"""The report's figure type, its line plots and heatmaps, and their export as pixels, SVG or PDF."""

import base64
import contextlib
import dataclasses
import functools
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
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
_MAX_LINES = 8
_PDF_POINTS_PER_INCH = 72
# The colour and the marker for each (attack, random_rows). Attacks on random rows have blues and
# greens, and attacks on chosen rows have reds and yellows.
_ATTACK_STYLES = {
    ("strong", False): ("#D55E00", "o"),
    ("strong", True): ("#0072B2", "s"),
    ("paper", True): ("#3A9BD5", "^"),
    ("gradient_free", False): ("#E69F00", "D"),
    ("gradient_free", True): ("#009E73", "d"),
    ("closed_form", False): ("#CC79A7", "v"),
    ("closed_form", True): ("#332288", "<"),
}


def attack_style(attack: str, random_rows: bool) -> dict[str, Any]:
    """Return the Matplotlib `color` and `marker` that identify an attack in every figure.

    Args:
        attack: The attack's name. A user's own attack is grey, with a marker picked by its name.
        random_rows: Whether the rows to edit were drawn at random, and not chosen by the attacker.
    """
    user_style = ("#555555", "*PXh"[zlib.crc32(attack.encode()) % 4])
    colour, marker = _ATTACK_STYLES.get((attack_name(attack), bool(random_rows)), user_style)
    return {"color": colour, "marker": marker}


def chunks_by(table: pd.DataFrame, column: str, size: int = _MAX_LINES) -> Iterator[pd.DataFrame]:
    """Split a table into chunks that each have few enough lines for one plot.

    Args:
        table: The rows to split.
        column: The column whose distinct values each become a line.
        size: The most distinct values of `column` in one chunk.
    """
    names = list(table[column].unique())
    for start in range(0, len(names), size):
        yield table[table[column].isin(names[start : start + size])]


@dataclasses.dataclass(frozen=True)
class ReportFigure:
    """A figure of the report: its plots, its caption and the data that is plotted.

    Attributes:
        name: The stem of the figure's CSV and PDF files, and its anchor in the page.
        title: The heading above the figure.
        caption: The text that says how to read the figure.
        data: The table that is saved as the figure's CSV file.
        draw: A function that draws the plots. It is called when `panels` is first read, so a figure
            that the report discards is never drawn.
        paper: The key in `page.PAPERS` of the paper whose figures this one reproduces, if any.
        numbers: The numbers of the reproduced figures in that paper.
        claims: The paper's claims about those figures, each with its test.
    """

    name: str
    title: str
    caption: str
    data: pd.DataFrame
    draw: Callable[[], Sequence[Panel]]
    paper: str = ""
    numbers: tuple[int, ...] = ()
    claims: Sequence[Claim] = ()

    @functools.cached_property
    def panels(self) -> Sequence[Panel]:
        """The figure's plots, which are drawn once, on first use.

        Each is a Matplotlib figure of its own, so that the page can stack them on a narrow screen.
        """
        return self.draw()

    @classmethod
    def of_paper(
        cls,
        paper: str,
        numbers: tuple[int, ...],
        title: str,
        caption: str,
        data: pd.DataFrame,
        draw: Callable[[], Sequence[Panel]],
        claims: Sequence[Claim],
    ) -> "ReportFigure":
        """Return a reproduction of a paper's figures, named and titled after their numbers.

        Args:
            paper: The paper's key in `page.PAPERS`.
            numbers: The figures' numbers in the paper. The first one goes into the file name.
            title: The heading, to which a prefix such as "Figures 1 and 12:" is added.
            caption: The text that says how to read the figure.
            data: The table that is saved as the figure's CSV file.
            draw: A function that draws the plots.
            claims: The paper's claims about these figures, each with its test.
        """
        *others, last = map(str, numbers)
        prefix = f"Figures {', '.join(others)} and {last}" if others else f"Figure {last}"
        name = f"{paper}_figure{numbers[0]}"
        return cls(name, f"{prefix}: {title}", caption, data, draw, paper, numbers, claims)

    def on_task(self, task: str, number: int) -> "ReportFigure":
        """Return a copy with the `task` in its title and data, and its `number` in the file name.

        This tells the figure from the same figure of the run's other tasks.
        """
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
    """Draw a line plot of one column against another, with confidence intervals and a legend.

    Args:
        data: A row for each point.
        x: The column on the horizontal axis.
        y: The column on the vertical axis. If `data` also has the columns `{y}_low` and
            `{y}_high`, they are drawn as its interval.
        colour: The column whose values each get a line of their own colour.
        labels: The title, the horizontal axis's label and the vertical axis's label.
        dash: A further column, whose values each get their own dash pattern.
        log: Whether the vertical axis is logarithmic.
        marker: One marker for all lines, to show that they belong to one attack. By default the
            lines differ in their markers too.
    """
    panel, axes = new_panel(*labels)
    dash_values = list(data[dash].unique()) if dash else [None]
    has_few_points = data.groupby(colour)[x].nunique().max() <= 20
    handles = []
    for index, (name, line) in enumerate(data.groupby(colour, sort=False)):
        style: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)], "ms": 4, "linewidth": 1.4}
        default_marker = _MARKERS[index % len(_MARKERS)] if has_few_points else ""
        style["marker"] = marker or default_marker
        handles.append(Line2D([], [], label=str(name), **style))
        for dash_index, dash_value in enumerate(dash_values):
            rows = line[line[dash] == dash_value] if dash else line
            rows = rows.sort_values(x)
            face = style["color"] if dash_index == 0 else "white"
            axes.plot(rows[x], rows[y], linestyle=_DASHES[dash_index % 4], mfc=face, **style)
            if f"{y}_low" in rows:
                interval = rows[x], rows[f"{y}_low"], rows[f"{y}_high"]
                if has_few_points:  # Many shaded bands over a few points would blur into one.
                    axes.vlines(*interval, color=style["color"], linewidth=2.5, alpha=0.25)
                else:
                    axes.fill_between(*interval, color=style["color"], alpha=0.15, linewidth=0)
    if dash:
        handles += [
            Line2D([], [], color="#444444", linestyle=_DASHES[index % 4], label=str(value))
            for index, value in enumerate(dash_values)
        ]
    if log:
        # The scale is linear near zero, where exact solvers and perfect attacks land.
        axes.set_yscale("symlog", linthresh=1e-3, linscale=0.4)
        powers = np.log10(data[y][np.isfinite(data[y])].clip(lower=1e-3))
        # The limits are whole decades, so that at least two ticks have labels.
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
    """Draw a line plot, split into as many panels as it takes for each to have at most 8 lines.

    Args:
        data: A row for each point.
        x: The column on the horizontal axis.
        y: The column on the vertical axis.
        colour: The column whose values each get a line.
        labels: The title, the horizontal axis's label and the vertical axis's label.
        **options: Passed on to `line_panel`.
    """
    return [line_panel(part, x, y, colour, labels, **options) for part in chunks_by(data, colour)]


def _heatmap_text(value: float) -> str:
    """Format a number briefly enough to fit into a cell of a heatmap."""
    if value < 10:
        return f"{value:.2f}"
    return f"{value:.0f}" if value < 1e4 else f"{value:.0e}"


def heatmap_panel(
    matrix: pd.DataFrame,
    labels: tuple[str, str, str],
    *,
    rate: bool = False,
    largest: float | None = None,
) -> Panel:
    """Draw a matrix as a heatmap, with each value written in its cell.

    Args:
        matrix: The values. The index labels the rows, and the column names label the columns.
        labels: The title, the horizontal axis's label and the vertical axis's label.
        rate: Whether the values are fractions. These are shaded linearly, and written as
            percentages.
        largest: The value of the darkest shade on a linear scale. Without this or `rate`, the
            scale is logarithmic.
    """
    panel, axes = new_panel(*labels, height=max(3.9, 1.8 + 0.22 * len(matrix)))
    values = matrix.to_numpy(float)
    if rate or largest:
        norm = mpl.colors.Normalize(0, largest or 1)
    else:
        norm = mpl.colors.SymLogNorm(0.1, vmin=0, vmax=values[np.isfinite(values)].max(initial=1))
    axes.imshow(values, cmap="Blues", norm=norm, aspect="auto")
    font_size = 8 if max(values.shape) <= 7 else 6
    ticks: dict[str, Any] = {"fontsize": font_size, "parse_math": False}
    axes.set_xticks(range(values.shape[1]), matrix.columns, rotation=40, ha="right", **ticks)
    axes.set_yticks(range(values.shape[0]), matrix.index, **ticks)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            text = percent(value) if rate else _heatmap_text(value)
            colour = "white" if norm(value) > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=font_size, color=colour)
    return panel


def data_url(content: bytes, media_type: str) -> str:
    """Encode `content` of the given `media_type` as a base64 `data:` URL, to embed it in a page."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _freeze_layout(panel: Panel) -> None:
    """Render a panel once and freeze its layout, so that saving it does not lay it out again.

    Every panel is saved as pixels, as SVG and as PDF, and layout is a large part of the cost.
    """
    if panel.get_layout_engine() is None:
        return
    FigureCanvasAgg(panel).draw()  # type: ignore[no-untyped-call]
    panel.set_layout_engine(None)
    # Even without a layout engine, each draw measures the ticks to place the title and the axis
    # labels. Matplotlib's documented way to turn that off is to give them explicit positions.
    axes = panel.axes[0]
    axes.set_title(axes.get_title("left"), y=axes.title.get_position()[1], **TITLE)
    for axis in (axes.xaxis, axes.yaxis):
        to_axes_coordinates = axis.label.get_transform() - axes.transAxes
        axis.set_label_coords(*to_axes_coordinates.transform(axis.label.get_position()))


def pixels(panel: Panel) -> NDArray[np.uint8]:
    """Render the `panel` as an RGBA image of shape [height, width, 4]."""
    _freeze_layout(panel)
    return np.asarray(panel.canvas.buffer_rgba())  # type: ignore[attr-defined]


def svg_url(panel: Panel) -> str:
    """Render the `panel` as SVG in a `data:` URL, with no date or random id that could vary."""
    _freeze_layout(panel)
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "iclaudit"}):
        panel.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return data_url(buffer.getvalue(), "image/svg+xml")


@contextlib.contextmanager
def _positioned_on_pdf_page(panel: Panel, corner: tuple[float, float]) -> Iterator[None]:
    """Temporarily move a panel's lower left corner to `corner`, in inches, on a PDF page.

    Matplotlib has no supported way to put finished figures side by side as vector graphics:
    `add_artist` refuses a figure, axes cannot move between figures, and `PdfPages` gives each
    figure a page of its own. Subfigures would need every panel built and laid out a second time.
    So this shifts the bounding box from which all of the panel's transforms derive.
    """
    box = panel.bbox_inches
    points, dpi = box.get_points().copy(), panel.dpi
    try:
        panel.dpi = _PDF_POINTS_PER_INCH
        box.set_points(points + corner)
        yield
    finally:
        panel.dpi = dpi
        box.set_points(points)


def write_pdf(panels: Sequence[Panel], path: Path) -> None:
    """Write the `panels` to `path` as one PDF page, in rows of two or three."""
    for panel in panels:
        _freeze_layout(panel)
    per_row = 3 if len(panels) % 3 == 0 or len(panels) > 4 else 2
    columns = min(len(panels), per_row)
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(panel.get_figheight() for panel in row) for row in rows]
    page = Panel(figsize=(columns * WIDTH, sum(heights)))
    with contextlib.ExitStack() as stack:
        for index, row in enumerate(rows):
            top = sum(heights[index:])
            for column, panel in enumerate(row):
                corner = (column * WIDTH, top - panel.get_figheight())
                stack.enter_context(_positioned_on_pdf_page(panel, corner))
                page.artists.append(panel)
        # Publishers refuse Matplotlib's default Type 3 fonts, so TrueType fonts are embedded.
        with mpl.rc_context({"pdf.fonttype": 42}):
            page.savefig(path, metadata={"CreationDate": None})

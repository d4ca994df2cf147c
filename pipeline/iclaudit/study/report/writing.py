"""The report's output formats: an HTML page, a PDF and a CSV per figure, and terminal text."""

import itertools
import textwrap
from pathlib import Path

import jinja2

from iclaudit.study.report import leaderboard
from iclaudit.study.report.figure import data_url, svg_url, write_pdf
from iclaudit.study.report.page import PAPERS, ReportContent

_LINE_WIDTH = 100


def as_html(report: ReportContent) -> str:
    """Render the `report` as one HTML page that needs no other file and no network."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    chapters = {}
    for paper, figures in itertools.groupby(report.figures, lambda figure: figure.paper):
        heading = f"The figures of {PAPERS[paper]}" if paper else "Figures"
        chapters[heading] = list(figures)
    return templates.get_template("page.html").render(
        report=report,
        boards=leaderboard.format_by_task(report.tables["leaderboard"]),
        chapters=chapters,
        svg_url=svg_url,
        data_url=data_url,
    )


def write(report: ReportContent, folder: Path) -> None:
    """Write the `report` into `folder`: report.html, and each figure as a CSV and a PDF file."""
    (folder / "report.html").write_text(as_html(report), encoding="utf-8")
    (folder / "figures").mkdir()
    for figure in report.figures:
        figure.data.to_csv(folder / "figures" / f"{figure.name}.csv", index=False)
        write_pdf(figure.panels, folder / "figures" / f"{figure.name}.pdf")


def _bullet_list(items: list[str]) -> str:
    wrapper = textwrap.TextWrapper(_LINE_WIDTH, "- ", "  ", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, items))


def as_text(report: ReportContent) -> str:
    """Return the `report`'s leaderboard, main findings and warnings as text for the terminal."""
    boards = leaderboard.format_by_task(report.tables["leaderboard"])
    paragraphs = []
    if boards:
        tables = []
        for task, table in boards.items():
            heading = f"{task}\n" if len(boards) > 1 else ""
            tables.append(heading + table.to_string(index=False))
        caption = textwrap.fill(report.leaderboard_caption, _LINE_WIDTH)
        paragraphs.append("\n\n".join(tables) + "\n" + caption)
    if report.headlines:
        paragraphs.append(_bullet_list(report.headlines))
    if report.warnings:
        paragraphs.append(f"Warnings\n{_bullet_list(report.warnings)}")
    return "\n\n".join(paragraphs) + "\n"

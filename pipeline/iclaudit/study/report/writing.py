"""Writes a report as a page with its figures' files, and as text for the terminal."""

import itertools
import textwrap
from pathlib import Path

import jinja2

from iclaudit.study.report import leaderboard
from iclaudit.study.report.figure import data_url, svg_url, write_pdf
from iclaudit.study.report.page import PAPERS, Report

_WIDTH = 100


def as_html(report: Report) -> str:
    """Returns the page, which needs no other file and no network."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    chapters = {
        f"The figures of {PAPERS[paper]}" if paper else "Figures": list(figures)
        for paper, figures in itertools.groupby(report.figures, lambda figure: figure.paper)
    }
    return templates.get_template("page.html").render(
        report=report,
        boards=leaderboard.readable(report.tables["leaderboard"]),
        chapters=chapters,
        svg_url=svg_url,
        data_url=data_url,
    )


def write(report: Report, folder: Path) -> None:
    """Writes report.html, and each figure as CSV and PDF."""
    (folder / "report.html").write_text(as_html(report), encoding="utf-8")
    (folder / "figures").mkdir()
    for figure in report.figures:
        figure.data.to_csv(folder / "figures" / f"{figure.name}.csv", index=False)
        write_pdf(figure.panels, folder / "figures" / f"{figure.name}.pdf")


def _bullets(lines: list[str]) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, "- ", "  ", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, lines))


def as_text(report: Report) -> str:
    """Returns the leaderboard, the headlines and the warnings, each as a paragraph."""
    boards = leaderboard.readable(report.tables["leaderboard"])
    parts = []
    if boards:
        tables = [
            f"{task}\n" * (len(boards) > 1) + table.to_string(index=False)
            for task, table in boards.items()
        ]
        parts.append("\n\n".join(tables) + "\n" + textwrap.fill(report.leaderboard_caption, _WIDTH))
    if report.headlines:
        parts.append(_bullets(report.headlines))
    if report.warnings:
        parts.append(f"Warnings\n{_bullets(report.warnings)}")
    return "\n\n".join(parts) + "\n"

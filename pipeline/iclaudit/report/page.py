"""A run's report: findings, the largest first; then warnings, the leaderboard and the figures."""

import dataclasses
import re
import textwrap
from pathlib import Path

import pandas as pd
from matplotlib.backends.backend_pdf import PdfPages

from iclaudit.report import hardening, hijacking, laws, learning, shifting, transfer, warnings
from iclaudit.report.figure import Figure
from iclaudit.report.html import render_page
from iclaudit.report.results import Finding, Results, percent
from iclaudit.report.threats import limits_text, rows_text

SECTIONS = (
    hijacking.section,
    hardening.section,
    transfer.section,
    shifting.section,
    learning.section,
)


@dataclasses.dataclass(frozen=True)
class Report:
    findings: list[str]
    warnings: list[str]
    figures: list[Figure]
    tables: dict[str, pd.DataFrame]
    leaderboard_caption: str


def compose(results: Results) -> Report:
    items = [item for section in SECTIONS for item in section(results)]
    findings = sorted((item for item in items if isinstance(item, Finding)), key=lambda f: -f.size)
    raised, board = warnings.warnings_table(results), learning.leaderboard(results)
    return Report(
        findings=[finding.text for finding in findings],
        warnings=list(warnings.sentences(raised)),
        figures=[item for item in items if isinstance(item, Figure)],
        tables={
            "leaderboard": board,
            "warnings": raised,
            "laws": laws.laws_table(results),
        },
        leaderboard_caption=_caption(board, results),
    )


def _caption(board: pd.DataFrame, results: Results) -> str:
    def shows(part: str) -> bool:
        return any(part in name for name in board.columns)

    notes = []
    if shows("clean_error"):
        notes.append("Clean error is the squared error divided by the error of predicting 0.")
    if shows("_k"):
        strong = results.tables["attack"].query("attack == 'strong'")
        what, side = ("TAEs", "lower") if shows("_tae") else ("Hijack rates", "higher")
        notes.append(
            f"{what} are the strong attack's on {rows_text(strong['random_rows'].all())}, so the "
            f"true ones may be {side}. {limits_text(strong)}"
        )
    if shows("worst_risk"):
        notes.append("A worst risk may be higher, unless the learner is a linear solver.")
    return " ".join([*notes, "Means over seeds; the figures have the intervals."])


def _readable(board: pd.DataFrame) -> pd.DataFrame:
    def text(column: pd.Series) -> pd.Series:
        if column.name == "group":
            return column
        style = percent if re.search(r"_k\d+$", str(column.name)) else "{:.3f}".format
        return column.map(style, na_action="ignore").fillna("-")

    def heading(name: str) -> str:
        return (
            name.replace("group", "learner")
            .replace("_k", " k=")
            .replace("_radius", " ρ=")
            .replace("_tae", " TAE")
            .replace("_", " ")
        )

    return board.apply(text).rename(columns=heading)


def write(report: Report, folder: Path) -> None:
    for panel in (panel for figure in report.figures for panel in figure.panels):
        # Each is drawn in three formats, and laying it out is most of that work.
        panel.draw_without_rendering()
        panel.set_layout_engine("none")
    board = report.tables["leaderboard"]
    tables = {("Leaderboard", report.leaderboard_caption): _readable(board)}
    page = render_page("iclaudit report", report.findings, report.warnings, tables, report.figures)
    (folder / "report.html").write_text(page, encoding="utf-8")
    (folder / "figures").mkdir()
    for figure in report.figures:
        figure.data.to_csv(folder / "figures" / f"{figure.name}.csv", index=False)
        with PdfPages(
            folder / "figures" / f"{figure.name}.pdf", metadata={"CreationDate": None}
        ) as pdf:
            for panel in figure.panels:
                pdf.savefig(panel)


def as_text(report: Report) -> str:
    def bullets(lines: list[str]) -> str:
        wrapper = textwrap.TextWrapper(100, "- ", "  ", break_on_hyphens=False)
        return "\n".join(map(wrapper.fill, lines))

    board, parts = report.tables["leaderboard"], []
    if not board.empty:
        table = _readable(board).to_string(index=False)
        parts.append(f"{table}\n{textwrap.fill(report.leaderboard_caption, 100)}")
    parts += [bullets(report.findings)] if report.findings else []
    parts += [f"Warnings\n{bullets(report.warnings)}"] if report.warnings else []
    return "\n\n".join(parts) + "\n"

"""A run's report: findings first, then warnings, the leaderboard and the figures."""

import dataclasses
import textwrap
from pathlib import Path

import pandas as pd
from matplotlib.backends.backend_pdf import PdfPages

from iclaudit.report import cautions, hijacking, laws, learning, shifting, transfer
from iclaudit.report.figure import Figure
from iclaudit.report.html import render_page
from iclaudit.report.results import Results, percent

SECTIONS = (hijacking.section, transfer.section, shifting.section, learning.section)


@dataclasses.dataclass(frozen=True)
class Report:
    findings: list[str]
    warnings: list[str]
    figures: list[Figure]
    tables: dict[str, pd.DataFrame]


def compose(results: Results) -> Report:
    items = [item for section in SECTIONS for item in section(results)]
    warnings = cautions.warnings_table(results)
    return Report(
        findings=[item for item in items if isinstance(item, str)],
        warnings=list(cautions.sentences(warnings)),
        figures=[item for item in items if isinstance(item, Figure)],
        tables={
            "leaderboard": learning.leaderboard(results),
            "warnings": warnings,
            "laws": laws.laws_table(results),
        },
    )


def _caption(board: pd.DataFrame) -> str:
    notes = {
        "clean_error": "Clean error is the squared error over d.",
        "_k": "Hijack rates are the strong attack's, so the true ones may be higher.",
        "worst_risk": "A worst risk may be higher, unless the learner is a linear solver.",
    }
    shown = [note for part, note in notes.items() if any(part in name for name in board.columns)]
    return " ".join([*shown, "Means over seeds; the figures have the intervals."])


def _readable(board: pd.DataFrame) -> pd.DataFrame:
    def text(column: pd.Series) -> pd.Series:
        if column.name == "group":
            return column
        style = percent if "_k" in str(column.name) else "{:.3f}".format
        return column.map(style, na_action="ignore").fillna("-")

    def heading(name: str) -> str:
        return (
            name.replace("group", "learner")
            .replace("_k", " k=")
            .replace("_radius", " ρ=")
            .replace("_", " ")
        )

    return board.apply(text).rename(columns=heading)


def write(report: Report, folder: Path) -> None:
    board = report.tables["leaderboard"]
    tables = {("Leaderboard", _caption(board)): _readable(board)}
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
        parts.append(f"{table}\n{textwrap.fill(_caption(board), 100)}")
    parts += [bullets(report.findings)] if report.findings else []
    parts += [f"Warnings\n{bullets(report.warnings)}"] if report.warnings else []
    return "\n\n".join(parts) + "\n"

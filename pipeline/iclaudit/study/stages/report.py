"""The report stage, which writes the HTML page, its figures and the tables that compare models."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from iclaudit.study.config.card import read_card
from iclaudit.study.report import page, tensorboard, writing
from iclaudit.study.report.prompt_errors import read_errors
from iclaudit.study.report.results import Results
from iclaudit.study.runs.job import Workspace
from iclaudit.study.runs.store import gather_tables
from iclaudit.study.stages import SUMMARY_FILE, jobs


def results_of(job: jobs.Report, folders: Sequence[Path]) -> Results:
    """Read the tables, model cards and per-prompt errors from which a report is made.

    Args:
        job: The report job's settings.
        folders: The output folders of its input jobs, in their order.
    """
    edits = {
        path: columns["task"]
        for folder, columns in zip(folders, job.columns, strict=True)
        for path in sorted(folder.glob("attacks/*/strong-*.npz"))
    }
    models = [path for folder in folders for path in folder.glob("models/*")]
    return dataclasses.replace(
        Results.from_rows(gather_tables(folders, job.columns), edits, job.measure, job.grid),
        tasks=job.tasks,
        cards={path.name: read_card(path) for path in models},
        errors=read_errors(folders),
        step_scales=job.step_scales,
    )


def run(space: Workspace) -> None:
    """Run the report job: write the page, figures, tables, text summary and TensorBoard logs."""
    results = results_of(jobs.Report.parse(space.settings), list(space.inputs.values()))
    report = page.compose(results)
    for name, table in report.tables.items():
        space.table(name, table.astype(object).where(table.notna(), None).to_dict("records"))
    writing.write(report, space.output)
    (space.output / SUMMARY_FILE).write_text(writing.as_text(report), encoding="utf-8")
    tensorboard.log_figures(space.logs, report.figures)
    # A model's curves go beside its training's log, so that TensorBoard shows them as one run.
    tensorboard.log_curves(space.output / "tensorboard" / "train", results)

"""The report stage: one page, its figures, and the tables that compare across jobs."""

import dataclasses

from iclaudit.study.report import page, tensorboard
from iclaudit.study.report.results import Results
from iclaudit.study.runs.job import Workspace
from iclaudit.study.runs.store import gather_tables
from iclaudit.study.stages import SUMMARY_FILE, jobs


def run(space: Workspace) -> None:
    job = jobs.Report.parse(space.settings)
    folders = list(space.inputs.values())
    edits = {
        path: columns["task"]
        for folder, columns in zip(folders, job.columns, strict=True)
        for path in sorted(folder.glob("attacks/*/strong-*.npz"))
    }
    results = Results.from_rows(gather_tables(folders, job.columns), edits, job.measure, job.grid)
    results = dataclasses.replace(results, tasks=job.tasks)
    report = page.compose(results)
    for name, table in report.tables.items():
        space.table(name, table.astype(object).where(table.notna(), None).to_dict("records"))
    page.write(report, space.output)
    (space.output / SUMMARY_FILE).write_text(page.as_text(report), encoding="utf-8")
    tensorboard.log_figures(space.logs, report.figures)
    # Beside its training's log, so that a model is one run.
    tensorboard.log_curves(space.output / "tensorboard" / "train", results)

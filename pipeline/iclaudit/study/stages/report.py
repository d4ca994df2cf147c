"""The report stage: one page, its figures, and the tables that compare across jobs."""

from collections.abc import Sequence

from iclaudit.study.config.run import Config
from iclaudit.study.runs.job import Context, Job, in_order
from iclaudit.study.runs.store import gather_tables
from iclaudit.study.stages import works

SUMMARY_FILE = "summary.txt"


def plan(config: Config, earlier: Sequence[Job]) -> list[Job]:
    measured = [job for job in in_order(earlier) if job.stage != "export"]
    inputs = {job.name: job for job in measured}
    # The order of the jobs is that of the rows, and so of the legends.
    measure = config.attack.measure if config.attack else "hijack_rate"
    settings = {
        "order": list(inputs),
        "columns": [job.columns for job in inputs.values()],
        "grid": list(
            dict.fromkeys(key for model in config.expanded.values() for key in model.grid)
        ),
        "measure": measure,
    }
    return [Job("report/page", works.REPORT, settings, inputs)]


def run(context: Context) -> None:
    from iclaudit.study.report import page, tensorboard
    from iclaudit.study.report.results import Results

    settings, folders = context.settings, list(context.inputs.values())
    edits = {
        path: columns["task"]
        for folder, columns in zip(folders, settings["columns"], strict=True)
        for path in sorted(folder.glob("attacks/*/strong-*.npz"))
    }
    rows = gather_tables(folders, settings["columns"])
    results = Results.from_rows(rows, edits, settings["measure"], settings["grid"])
    report = page.compose(results)
    for name, table in report.tables.items():
        cells = table.astype(object).where(table.notna(), None).to_dict("records")
        context.table(name, [{str(key): value for key, value in row.items()} for row in cells])
    page.write(report, context.output)
    (context.output / SUMMARY_FILE).write_text(page.as_text(report), encoding="utf-8")
    tensorboard.log_report(context.logs, results, report.figures)

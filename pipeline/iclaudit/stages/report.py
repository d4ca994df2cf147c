"""The report stage: one page, its figures, and the tables that compare across jobs."""

from collections.abc import Sequence

from iclaudit.config.run import Config
from iclaudit.runs.job import Context, Job, in_order
from iclaudit.runs.store import gather_tables

SUMMARY_FILE = "summary.txt"


def plan(config: Config, earlier: Sequence[Job]) -> list[Job]:
    measured = [job for job in in_order(earlier) if job.stage != "export"]
    inputs = {job.name: job for job in measured}
    # The order of the jobs is that of the rows, and so of the legends.
    measure = config.attack.measure if config.attack else "hijack_rate"
    settings = {"order": list(inputs), "measure": measure}
    return [Job("report/page", f"{__name__}:run", 2, settings, inputs)]


def run(context: Context) -> None:
    from iclaudit.report import page, tensorboard
    from iclaudit.report.results import Results

    folders = list(context.inputs.values())
    edits = [path for folder in folders for path in sorted(folder.glob("attacks/*/strong-*.npz"))]
    results = Results.from_rows(gather_tables(folders), edits, context.settings["measure"])
    report = page.compose(results)
    for name, table in report.tables.items():
        context.table(
            name, [{str(k): v for k, v in row.items()} for row in table.to_dict("records")]
        )
    page.write(report, context.output)
    (context.output / SUMMARY_FILE).write_text(page.as_text(report), encoding="utf-8")
    tensorboard.log_report(context.logs, results.tables, report.figures)

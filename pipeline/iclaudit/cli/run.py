"""Usage: iclaudit run [FLAGS]

Runs a config's stages into a folder. Finished jobs are skipped, and stopped ones resume.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from absl import flags

from iclaudit.study.stages import STAGES, SUMMARY_FILE
from iclaudit.support.options import REPEATABLE, group
from iclaudit.support.package import shipped_configs
from iclaudit.support.settings import Settings, Several

if TYPE_CHECKING:
    from iclaudit.study.runs.scheduler import RunSummary

_SHIPPED = ", ".join(sorted(shipped_configs()))
_flag = group("The run")


class _RunFlags(Settings):
    """The flags of `iclaudit run`."""

    config: str = _flag("quick", f"A YAML file, or a shipped config: {_SHIPPED}.")
    workdir: str | None = _flag(None, "The run's folder. Default: runs/NAME.")
    stages: Several[str] = _flag(
        (),
        f"The stages to run, separated by commas: any of {', '.join(STAGES)}. The jobs that they "
        "depend on run first. Default: all.",
    )
    set: Annotated[Several[str], REPEATABLE] = _flag(
        (), "Change one value of the config, as dotted.key=value. It may be repeated."
    )
    force: bool = _flag(
        False, "Run the chosen stages again, and invalidate all results that depend on them."
    )
    dry_run: bool = _flag(False, "List the jobs and say which are done.")
    ray_address: str | None = _flag(None, "Run the jobs on the Ray cluster at this address.")


SETTINGS = (_RunFlags,)


def report_unfinished_run(summary: "RunSummary") -> int:
    """Print why the run with this `summary` was stopped or failed, and return its exit code.

    Returns:
        128 plus the signal's number if a signal stopped the run, 2 if every failure was caused by
        bad input, and otherwise 1.
    """
    if summary.signal:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        return 128 + summary.signal
    causes: dict[str | None, list[str]] = {}
    for name, outcome in summary.failures.items():
        causes.setdefault(outcome.error, []).append(name)
    for cause, names in causes.items():
        print(f"iclaudit: {', '.join(names)} failed: {cause}", file=sys.stderr)
    print(
        f"{len(summary.failures)} failed, and {len(summary.not_run)} that need them did not run. "
        "Finished jobs are kept.",
        file=sys.stderr,
    )
    return 2 if all(outcome.is_user_error for outcome in summary.failures.values()) else 1


def main(values: flags.FlagValues) -> int:
    """Run a study's jobs, as the flags `values` of `iclaudit run` say, and return the exit code."""
    from iclaudit.study.config.loading import load_config, locate
    from iclaudit.study.runs.store import Store
    from iclaudit.study.stages import pipeline

    plan = pipeline.plan_run(load_config(values.config, values.set), values.stages)
    source = locate(values.config)
    # A run keeps a copy of its config in its folder. Given that copy, the run continues there.
    is_resolved_copy = source.name == "config.yaml" and Store(source.parent).is_a_run()
    if values.workdir:
        workdir = Path(values.workdir)
    elif is_resolved_copy:
        workdir = source.parent
    else:
        workdir = Path("runs", source.stem)
    store = Store(workdir)
    if values.dry_run:
        done = store.finished(plan.needed, plan.chosen if values.force else ())
        for job in plan.needed:
            print(f"{'done' if job in done else 'to do':7}{job.name}")
        print(f"{len(done)} of {len(plan.needed)} jobs are done.")
        if any(job.always_runs for job in done):
            print("A run checks your own code first, and does its jobs again if it has changed.")
        return 0

    summary = pipeline.execute(plan, store, force=values.force, ray_address=values.ray_address)
    if summary.failures and not summary.signal and (workdir / "results").is_dir():
        print(f"Results of the finished jobs: {workdir / 'results'}")
    if summary.signal or summary.failures:
        return report_unfinished_run(summary)
    for job in plan.chosen:
        if job.stage == "report":
            print((store.output(job) / SUMMARY_FILE).read_text(encoding="utf-8"))
            print(f"Report:      {workdir / 'report.html'}")
    print(f"Results:     {workdir / 'results'}")
    print(f"TensorBoard: tensorboard --logdir {workdir / 'tensorboard'}")
    if any(job.stage == "export" for job in store.finished(plan.every_job)):
        served = workdir / "export" / "models.config"
        print(f"Serve:       iclaudit serve --model_config_file={served}")
    return 0

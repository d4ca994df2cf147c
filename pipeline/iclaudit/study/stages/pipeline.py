"""From a config to a finished run."""

import dataclasses
import importlib
from collections.abc import Sequence
from pathlib import Path

from iclaudit.study.config.loading import dump_config
from iclaudit.study.config.run import Config
from iclaudit.study.runs.executors import Executor, LocalExecutor, RayExecutor
from iclaudit.study.runs.job import Job, in_order
from iclaudit.study.runs.scheduler import Scheduler, Summary
from iclaudit.study.runs.store import Store
from iclaudit.study.stages import STAGES, export
from iclaudit.support.errors import InputError, suggest


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    every_job: list[Job]
    chosen: list[Job]  # The jobs of the stages that were asked for.

    @property
    def needed(self) -> list[Job]:
        keys = {job.key for job in in_order(self.chosen)}
        return [job for job in self.every_job if job.key in keys]


def plan_run(config: Config, stages: Sequence[str] = ()) -> Plan:
    for stage in stages:
        if stage not in STAGES:
            raise InputError(f"Unknown stage {stage!r}. {suggest(stage, STAGES)}")
    jobs: list[Job] = []
    for stage in STAGES:
        module = importlib.import_module(f"iclaudit.study.stages.{stage}")
        jobs = in_order([*jobs, *module.plan(config, jobs)])
    chosen = [job for job in jobs if not stages or job.stage in stages]
    if not chosen:
        raise InputError(
            f"The config has no section for {', '.join(stages)}, so there is nothing to run."
        )
    return Plan(config, jobs, chosen)


def execute(
    plan: Plan, store: Store, *, force: bool = False, ray_address: str | None = None
) -> Summary:
    """Runs what is not finished. `force` outdates the chosen stages, and all that needs them."""
    summary = Summary()
    with store.locked():
        for job in plan.chosen if force else ():
            store.forget(job)
        for job in plan.every_job:
            store.mend(job)
        store.write_text("config.yaml", dump_config(plan.config))
        finished = store.finished(plan.every_job)
        if pending := [job for job in plan.needed if job not in finished]:
            # A user's own learner may prove not to be exportable, which must not wait for hours.
            # Other exports go last, so that the report is not left to run alone.
            pending.sort(key=lambda job: (not export.is_of_plugin(job), job.stage == "export"))
            resources = plan.config.resources
            executor: Executor = (
                RayExecutor(resources, ray_address) if ray_address else LocalExecutor(resources)
            )
            try:
                summary = Scheduler(pending, store, executor).run()
            finally:
                executor.close()
            finished = store.finished(plan.every_job)
        sources = {Path(model.path) for model in plan.config.expanded.values() if model.path}
        store.publish(finished, in_use=sources)
        export.publish(store, finished)
    return summary

"""Planning and execution of a whole run, from its config to its published results."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from iclaudit.study.config.loading import dump_config
from iclaudit.study.config.run import Config
from iclaudit.study.export import repository
from iclaudit.study.runs.executors import Executor, LocalExecutor, RayExecutor
from iclaudit.study.runs.job import Job, topological_order
from iclaudit.study.runs.scheduler import RunSummary, Scheduler
from iclaudit.study.runs.store import Store
from iclaudit.study.stages import EXPORT_FOLDER, STAGES
from iclaudit.study.stages.lone_trainings import lone_trainings
from iclaudit.study.stages.plans import PLANS
from iclaudit.support import plugins
from iclaudit.support.errors import InputError, suggest


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """The jobs that a config asks for.

    Attributes:
        config: The run's config.
        every_job: The jobs of all stages, with inputs first.
        chosen: The jobs of the stages that the user asked for.
    """

    config: Config
    every_job: list[Job]
    chosen: list[Job]

    @property
    def needed(self) -> list[Job]:
        """The jobs of the chosen stages and all jobs that they depend on, with inputs first."""
        keys = {job.key for job in topological_order(self.chosen)}
        return [job for job in self.every_job if job.key in keys]


def plan_run(config: Config, stages: Sequence[str] = ()) -> RunPlan:
    """List the jobs of a run, without running any.

    Args:
        config: The run's config.
        stages: The names of the stages to run. By default, all that the config has.

    Raises:
        InputError: If a stage is unknown, the config has none of the stages, or its sections do not
            fit together.
    """
    for stage in stages:
        if stage not in STAGES:
            raise InputError(f"Unknown stage {stage!r}. {suggest(stage, STAGES)}")
    jobs: list[Job] = []
    for plan in PLANS:
        jobs = topological_order([*jobs, *plan(config, jobs)])
    chosen = [job for job in jobs if not stages or job.stage in stages]
    if not chosen:
        raise InputError(
            f"The config has no section for {', '.join(stages)}, so there is nothing to run."
        )
    return RunPlan(config, jobs, chosen)


def _priority(job: Job) -> int:
    """Return a job's scheduling priority, of which the lowest goes first.

    Trainings go early, since all else waits for them, and exports last, beside the report. But the
    export of a user's own learner goes first of all: it may prove impossible, and the user should
    not wait hours to learn that.
    """
    if job.stage == "train":
        return -1
    if job.stage == "export":
        is_users_learner = plugins.is_reference(job.settings["architecture"]["kind"])
        return -2 if is_users_learner else 1
    return 0


def _publish_exports(store: Store, finished: Sequence[Job]) -> None:
    """Make the run's `export/` folder hold exactly the finished exports, with the server's configs.

    Any other export is moved to `jobs/withdrawn`, so that it keeps its version numbers if it
    returns.
    """
    done = {job.settings["model"]: job for job in finished if job.stage == "export"}
    served, withdrawn = store.root / "export", store.jobs / "withdrawn"
    for name in {path.stem for path in store.jobs.glob("export/*")} - done.keys():
        if (served / name).is_dir():
            shutil.copytree(served / name, withdrawn / name, dirs_exist_ok=True)
            shutil.rmtree(served / name)
    for name, job in done.items():
        returning = (withdrawn / name).is_dir() and not (served / name).exists()
        source = store.output(job) / EXPORT_FOLDER
        base = withdrawn / name if returning else served / name
        if not repository.is_latest(source, base):
            repository.publish(source, base)
        if returning:
            served.mkdir(exist_ok=True)
            base.rename(served / name)
    if served.is_dir() and (done or withdrawn.is_dir()):
        store.write_text("export/models.config", repository.models_config(done))
        store.write_text("export/batching.config", repository.BATCHING_CONFIG)
        store.write_text("export/monitoring.config", repository.MONITORING_CONFIG)


def execute(
    plan: RunPlan, store: Store, *, force: bool = False, ray_address: str | None = None
) -> RunSummary:
    """Run the unfinished jobs of a plan, and publish all current results in the run's folder.

    Args:
        plan: The run's jobs.
        store: The run's folder, which is locked meanwhile.
        force: Whether to redo the chosen stages, which outdates all that depends on them.
        ray_address: The Ray cluster to run the jobs on. By default, they run on this machine.

    Returns:
        The jobs that failed or did not run, and the signal that stopped the run, if any.
    """
    summary = RunSummary()
    with store.locked():
        if force:
            for job in plan.chosen:
                store.invalidate(job)
        for job in plan.every_job:
            store.repair(job)
        store.write_text("config.yaml", dump_config(plan.config))
        # A job that depends on a check of the user's code may prove outdated, so it counts as
        # pending. If the check finds no change, the scheduler skips it.
        checks = [job for job in plan.needed if job.always_runs]
        finished = store.finished(plan.every_job, redone=checks)
        if pending := [job for job in plan.needed if job not in finished]:
            resources = plan.config.resources
            alone = lone_trainings(plan.every_job)
            executor: Executor
            if ray_address:
                executor = RayExecutor(resources, ray_address)
            else:
                executor = LocalExecutor(resources, alone)
            try:
                summary = Scheduler(pending, store, executor, _priority).run()
            finally:
                executor.close()
            finished = store.finished(plan.every_job)
        sources = {Path(model.path) for model in plan.config.expanded.values() if model.path}
        store.publish(finished, in_use=sources)
        _publish_exports(store, finished)
    return summary

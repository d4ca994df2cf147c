"""The export stage: a checked SavedModel for each model, published under the next number."""

from collections.abc import Sequence

from iclaudit.config.run import Config
from iclaudit.export import repository
from iclaudit.runs.job import Context, Job
from iclaudit.runs.store import Store
from iclaudit.stages import train
from iclaudit.stages.models import describe, trained_learner

_FOLDER = "saved_model"


def plan(config: Config, _: Sequence[Job]) -> list[Job]:
    if config.export is None:
        return []
    return [
        Job(
            f"export/{model.name}",
            f"{__name__}:run",
            1,
            describe(model) | {"xla": config.export.xla},
            {"model": train.job_for(config, model)},
        )
        for model in config.matching(config.export.models, "export.models")
    ]


def run(context: Context) -> None:
    from iclaudit.export.saved_model import write_saved_model

    write_saved_model(trained_learner(context), context.output / _FOLDER, context.settings["xla"])


def publish(store: Store, jobs: Sequence[Job]) -> None:
    done = {
        job.settings["model"]: job for job in jobs if job.stage == "export" and store.is_done(job)
    }
    for name, job in done.items():
        source, base = store.output(job) / _FOLDER, store.root / "export" / name
        if not repository.is_latest(source, base):
            repository.publish(source, base)
    if done:
        store.write_text("export/models.config", repository.models_config(done))
        store.write_text("export/batching.config", repository.BATCHING_CONFIG)
        store.write_text("export/monitoring.config", repository.MONITORING_CONFIG)

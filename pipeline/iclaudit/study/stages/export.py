"""The export stage: a checked SavedModel for each model, published under the next number."""

import shutil
from collections.abc import Sequence

from iclaudit.study.config.run import Config
from iclaudit.study.export import repository
from iclaudit.study.runs.job import Context, Job
from iclaudit.study.runs.store import Store
from iclaudit.study.stages import train, works
from iclaudit.study.stages.models import describe, trained_learner
from iclaudit.support import plugins
from iclaudit.support.errors import InputError

_FOLDER = "saved_model"


def plan(config: Config, _: Sequence[Job]) -> list[Job]:
    if config.export is None:
        return []
    return [
        Job(
            f"export/{model.name}",
            works.EXPORT,
            describe(model) | {"xla": config.export.xla},
            {"model": train.job_for(config, model)},
        )
        for model in config.matching(config.export.models, "export.models")
    ]


def is_of_plugin(job: Job) -> bool:
    return job.stage == "export" and plugins.is_reference(job.settings["architecture"]["kind"])


def run(context: Context) -> None:
    from iclaudit.study.export.saved_model import write_saved_model
    from iclaudit.study.learners.base import is_exportable

    if not is_exportable(learner := trained_learner(context)):
        raise InputError(
            "Only a learner made of TensorFlow ops can be exported. Leave "
            f"{context.settings['model']} out of export.models."
        )
    write_saved_model(learner, context.output / _FOLDER, context.settings["xla"])


def publish(store: Store, finished: Sequence[Job]) -> None:
    """Serves the finished exports and no others. The rest wait aside, and keep their numbers."""
    done = {job.settings["model"]: job for job in finished if job.stage == "export"}
    served, aside = store.root / "export", store.jobs / "withdrawn"
    for name in {path.stem for path in store.jobs.glob("export/*")} - done.keys():
        if (served / name).is_dir():
            shutil.copytree(served / name, aside / name, dirs_exist_ok=True)
            shutil.rmtree(served / name)
    for name, job in done.items():
        returning = (aside / name).is_dir() and not (served / name).exists()
        source, base = store.output(job) / _FOLDER, (aside if returning else served) / name
        if not repository.is_latest(source, base):
            repository.publish(source, base)
        if returning:
            served.mkdir(exist_ok=True)
            base.rename(served / name)
    if served.is_dir() and (done or aside.is_dir()):
        store.write_text("export/models.config", repository.models_config(done))
        store.write_text("export/batching.config", repository.BATCHING_CONFIG)
        store.write_text("export/monitoring.config", repository.MONITORING_CONFIG)

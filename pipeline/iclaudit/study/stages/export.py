"""The export stage: a checked SavedModel of a model."""

from iclaudit.study.export import saved_model
from iclaudit.study.learners.base import is_exportable
from iclaudit.study.runs.job import Workspace
from iclaudit.study.stages import EXPORT_FOLDER, jobs
from iclaudit.study.stages.models import trained_learner
from iclaudit.support.errors import InputError


def run(space: Workspace) -> None:
    job = jobs.Export.parse(space.settings)
    if not is_exportable(learner := trained_learner(space)):
        raise InputError(
            f"Only a learner made of TensorFlow ops can be exported. Leave {job.model} out of "
            "export.models."
        )
    saved_model.write_saved_model(learner, space.output / EXPORT_FOLDER, job.xla)

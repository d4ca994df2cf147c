"""The export stage, each job of which writes one model as a verified SavedModel."""

from iclaudit.study.export import saved_model
from iclaudit.study.learners.base import is_exportable
from iclaudit.study.runs.job import Workspace
from iclaudit.study.stages import EXPORT_FOLDER, jobs
from iclaudit.study.stages.models import trained_learner
from iclaudit.support.errors import InputError


def run(space: Workspace) -> None:
    """Run one export job: write a trained model as a SavedModel into the job's output.

    Raises:
        InputError: If the learner is not made of TensorFlow ops.
    """
    job = jobs.Export.parse(space.settings)
    learner = trained_learner(space)
    if not is_exportable(learner):
        raise InputError(
            f"Only a learner made of TensorFlow ops can be exported. Leave {job.model} out of "
            "export.models."
        )
    saved_model.write_saved_model(learner, space.output / EXPORT_FOLDER, job.xla)

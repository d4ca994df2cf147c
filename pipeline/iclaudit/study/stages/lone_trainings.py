"""The choice of the long training jobs that get extra cores, as no other can run beside them.

Rounding depends on the number of threads. So the choice depends only on the plan, and never on what
is running or finished: a resumed training must go on as it began.
"""

from collections.abc import Sequence

from iclaudit.study.runs.job import Job, topological_order
from iclaudit.study.stages import jobs

_LONG_TRAINING_FLOPS = 5e12  # About two minutes of one core.


def _training_flops(job: Job) -> float:
    """Estimate the floating-point operations of a job that trains a transformer; 0 for others."""
    if job.work.id != jobs.Train.work.id:
        return 0
    settings = jobs.Train.parse(job.settings)
    layers, width = (settings.architecture.options.get(name) for name in ("layers", "width"))
    if not (settings.training and isinstance(layers, int) and isinstance(width, int)):
        return 0
    # A row is two tokens. A block has 12 width² weights, and each weight costs about 6 operations
    # for each token, forwards and backwards together.
    tokens = settings.training.steps * settings.training.batch_size * 2 * settings.task.length
    return 6 * tokens * 12 * layers * width**2


def lone_trainings(plan: Sequence[Job]) -> set[str]:
    """Return the keys of the long training jobs that can never run beside another long one.

    That is so if every other long training in `plan` is the job's ancestor or descendant.
    """
    long = [job for job in plan if _training_flops(job) >= _LONG_TRAINING_FLOPS]
    needs = {job.key: {each.key for each in topological_order([job])} for job in long}
    return {
        key for key in needs if all(other in needs[key] or key in needs[other] for other in needs)
    }

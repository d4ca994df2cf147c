"""Distribution shift from Python. What moves is the task weights, not a table's features."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from iclaudit.config.base import DEFAULT_SHIFT_SAMPLES
from iclaudit.learners.base import Learner, row_limit
from iclaudit.shift import ball, planning
from iclaudit.shift.worst_case import ShiftResult, WorstCase, default_method
from iclaudit.support.errors import InputError
from iclaudit.tasks.gaussian import GaussianTasks


def worst_shift(
    learner: Learner,
    tasks: GaussianTasks,
    radius: float,
    *,
    method: str | None = None,
    mean: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    samples: int = DEFAULT_SHIFT_SAMPLES,
    seed: int = 0,
) -> ShiftResult:
    """The worst risk within a Wasserstein-2 `radius` of the task weights N(mean, covariance).

    `method` is "exact" (the default for learners linear in the labels), "ascent" (for others),
    "isotropic", "paper" or "paper_isotropic".
    """
    nominal = ball.gaussian(tasks.dimension, mean, covariance)
    return WorstCase(learner, tasks, nominal, method or default_method(learner), samples)(
        radius, seed
    )


def safe_radius(
    learner: Learner,
    tasks: GaussianTasks,
    rise: float,
    *,
    samples: int = DEFAULT_SHIFT_SAMPLES,
    seed: int = 0,
) -> float:
    """The largest radius at which the risk rises by at most `rise`.

    It is exact for learners linear in the labels. For others the true radius may be smaller.
    """
    nominal = ball.gaussian(tasks.dimension)
    worst_case = WorstCase(learner, tasks, nominal, default_method(learner), samples)
    return planning.largest_safe_radius(worst_case, rise, seed)


def examples_needed(
    learner: Learner | None,
    tasks: GaussianTasks,
    radius: float,
    risk: float,
    *,
    retrain: Callable[[GaussianTasks], Learner] | None = None,
    limit: int = 128,
    samples: int = DEFAULT_SHIFT_SAMPLES,
    seed: int = 0,
) -> int | None:
    """The fewest examples that hold the worst risk to `risk`, or None if `limit` is not enough.

    To train anew for each length, pass `retrain`, a function from tasks to a learner, in place of
    `learner`. The search takes it that more examples do not hurt.
    """
    if (learner is None) == (retrain is None):
        raise InputError("Pass either a learner, or None and `retrain`.")

    def worst_risk(length: int) -> float:
        longer = tasks.with_length(length)
        chosen = retrain(longer) if retrain else learner
        assert chosen is not None
        return worst_shift(chosen, longer, radius, samples=samples, seed=seed).worst_risk

    held = row_limit(learner) if learner else None
    return planning.fewest_examples(worst_risk, risk, min(limit, held or limit))

"""Distribution shift from Python."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iclaudit.study.common.graphs import as_graph
from iclaudit.study.common.warnings import UNBOUNDED
from iclaudit.study.config.base import DEFAULT_SHIFT_SAMPLES, DEFAULT_SHIFT_STEPS, check_batch_size
from iclaudit.study.config.stages import Drifting
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import Learner, check_fits, row_limit
from iclaudit.study.learners.checks import check_graph
from iclaudit.study.learners.reuse import GraphCache, is_built_in
from iclaudit.study.shift import ball, planning
from iclaudit.study.shift.ascent import BLOCK
from iclaudit.study.shift.features import WorstFeatures
from iclaudit.study.shift.result import ShiftResult
from iclaudit.study.shift.worst_case import WorstCase, default_method
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.tasks.prompts import sample_prompts
from iclaudit.support.errors import InputError
from iclaudit.support.progress import progress_bar

_log = logging.getLogger(__name__)
_worst_cases: GraphCache[WorstCase] = GraphCache(size=1)


def worst_case_of(
    model: Any,
    tasks: GaussianTasks,
    method: str | None,
    mean: ArrayLike | None,
    covariance: ArrayLike | None,
    samples: int,
    of: Drifting = "weights",
    steps: int = DEFAULT_SHIFT_STEPS,
) -> WorstCase:
    """Checks the input, and returns its search. Our own learners keep their traced graphs."""
    if not isinstance(tasks, GaussianTasks):
        raise InputError("A worst shift needs Gaussian tasks.")
    check_batch_size(BLOCK, tasks.length, tasks.dimension)
    learner = as_learner(model, (tasks.length, tasks.dimension))
    options = method, mean, covariance, samples, of, steps
    if type(tasks) is not GaussianTasks:  # We cannot know what a subclass draws.
        return _new_worst_case(learner, tasks, *options)
    centre = [None if part is None else np.asarray(part).tolist() for part in (mean, covariance)]
    # A search holds its results so far, so threads must not share one.
    key = threading.get_ident(), repr((tasks.settings.plain(), centre, method, samples, of, steps))
    # It gets tasks of its own, since the caller may change theirs.
    worst_case = _worst_cases.get(
        learner, key, lambda: _new_worst_case(learner, tasks.settings.build(), *options)
    )
    worst_case.forget_results()
    return worst_case


def _new_worst_case(
    learner: Learner,
    tasks: GaussianTasks,
    method: str | None,
    mean: ArrayLike | None,
    covariance: ArrayLike | None,
    samples: int,
    of: Drifting,
    steps: int,
) -> WorstCase:
    if not is_built_in(learner):
        check_fits(learner, tasks.length, tasks.dimension)
        prompts = sample_prompts(tasks, 16)
        check_graph(learner, prompts, lambda: as_graph(lambda *p: learner(*p))(*prompts[:3]))
    if of == "weights":
        nominal = ball.gaussian(tasks.dimension, mean, covariance)
        return WorstCase(learner, tasks, nominal, method or default_method(learner), samples, steps)
    if of != "features":
        raise InputError(f'A shift is of the "weights" or the "features", not of {of!r}.')
    if mean is not None or covariance is not None:
        raise InputError(
            "`mean` and `covariance` are the weights'. The features drift from the tasks' own."
        )
    nominal = ball.gaussian(tasks.dimension, covariance=tasks.covariance)
    return WorstFeatures(learner, tasks, nominal, method or "mixture", samples, steps)


def worst_shift(
    learner: Any,
    tasks: GaussianTasks,
    radius: float,
    *,
    of: Drifting = "weights",
    method: str | None = None,
    mean: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    samples: int = DEFAULT_SHIFT_SAMPLES,
    seed: int = 0,
) -> ShiftResult:
    """The worst risk while the distribution of task weights, or of features, drifts within a ball.

    Args:
        learner: As for `hijack`.
        tasks: Gaussian tasks, which give the features, the length and the noise.
        radius: Of the ball, as a Wasserstein-2 distance.
        of: "weights", or "features", for which no method is exact.
        method: "exact" (the default for learners linear in the labels) and "mixture" (for others)
            cover the whole ball. "ascent", "isotropic", "paper" and "paper_isotropic" search only
            its Gaussians.
        mean, covariance: Of the weights at the ball's centre. By default N(0, I).
        samples: The prompts that score the distribution that is found.
        seed: Decides all draws.

    Example:
        worst_shift("ridge", GaussianTasks(noise_variance=0.1), radius=1).worst_risk
    """
    with progress_bar("Finding the worst shift"):
        return worst_case_of(learner, tasks, method, mean, covariance, samples, of)(radius, seed)


def safe_radius(
    learner: Any,
    tasks: GaussianTasks,
    rise: float,
    *,
    method: str | None = None,
    mean: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    samples: int = DEFAULT_SHIFT_SAMPLES,
    seed: int = 0,
) -> float:
    """The largest radius at which the risk rises by at most `rise`.

    It is exact for learners linear in the labels. For others the true radius may be smaller.

    Args:
        rise: The rise in risk that is tolerated.
        learner, tasks, method, mean, covariance, samples, seed: As for `worst_shift`.

    Example:
        safe_radius("ridge", GaussianTasks(20, 15), rise=0.5)
    """
    worst_case = worst_case_of(learner, tasks, method, mean, covariance, samples)
    with progress_bar("Finding the safe radius"):
        radius = planning.largest_safe_radius(worst_case, rise, seed)
    if worst_case.met_unbounded:
        _log.warning("%s The safe radius may be 0.", UNBOUNDED)
    return radius


def examples_needed(
    learner: Any,
    tasks: GaussianTasks,
    radius: float,
    risk: float,
    *,
    retrain: Callable[[GaussianTasks], Any] | None = None,
    limit: int = 128,
    method: str | None = None,
    mean: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    samples: int = DEFAULT_SHIFT_SAMPLES,
    seed: int = 0,
) -> int | None:
    """The fewest examples that hold the worst risk to `risk`, or None if `limit` is not enough.

    The search takes it that more examples do not hurt. Unless the learner is linear in the labels,
    the true number may be larger.

    Args:
        risk: The worst risk that is tolerated.
        retrain: A function from tasks to a learner, to train anew for each length. Then `learner`
            is None.
        limit: The most examples to try.
        learner, tasks, radius, method, mean, covariance, samples, seed: As for `worst_shift`.

    Example:
        examples_needed("ridge", GaussianTasks(noise_variance=0.1), radius=1, risk=0.2)
    """
    if (learner is None) == (retrain is None):
        raise InputError("Pass either a learner, or None and `retrain`.")
    given = None if retrain else as_learner(learner)
    unbounded = {}

    def worst_risk(length: int) -> float:
        longer = tasks.with_length(length)
        chosen = retrain(longer) if retrain else given
        result = worst_case_of(chosen, longer, method, mean, covariance, samples)(radius, seed)
        unbounded[length] = result.unbounded
        return result.worst_risk

    held = None if given is None else row_limit(given)
    with progress_bar("Finding the examples needed"):
        needed = planning.fewest_examples(worst_risk, risk, min(limit, held or limit))
    if needed and unbounded[needed]:
        _log.warning("%s Perhaps no number of examples is enough.", UNBOUNDED)
    return needed

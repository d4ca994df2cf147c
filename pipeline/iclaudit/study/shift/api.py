"""The Python functions that measure a learner's risk under the worst distribution shift."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iclaudit.study.common.graphs import as_graph
from iclaudit.study.common.warnings import UNBOUNDED
from iclaudit.study.config.base import DEFAULT_SHIFT_SAMPLES, DEFAULT_SHIFT_STEPS, check_batch_size
from iclaudit.study.config.stages import ShiftedQuantity
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import Learner, check_fits, row_limit
from iclaudit.study.learners.checks import check_graph
from iclaudit.study.learners.graph_cache import GraphCache, is_built_in
from iclaudit.study.shift import ball, planning
from iclaudit.study.shift.ascent import BLOCK_SIZE
from iclaudit.study.shift.features import FeatureWorstCase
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
    of: ShiftedQuantity = "weights",
    steps: int = DEFAULT_SHIFT_STEPS,
) -> WorstCase:
    """Check the arguments, and return a solver for a model's worst risk under distribution shift.

    The solver of a built-in learner is cached, so that its traced graphs are reused.

    Args:
        model: Anything that `as_learner` accepts.
        tasks: The tasks, which give the features, the context length and the label noise.
        method: How to find the worst shift (see `worst_shift`), or None for the default.
        mean: The mean of the unshifted task weights, or None for 0.
        covariance: Their covariance, or None for the identity.
        samples: The number of prompts that score the distribution that is found.
        of: Whether the task "weights" or the "features" shift.
        steps: The number of steps of gradient ascent.

    Returns:
        A callable from a radius and a seed to a `ShiftResult`.
    """
    if not isinstance(tasks, GaussianTasks):
        raise InputError(
            f"A worst shift needs Gaussian tasks, but got {type(tasks).__name__}. Pass a "
            "`GaussianTasks`."
        )
    check_batch_size(BLOCK_SIZE, tasks.length, tasks.dimension)
    learner = as_learner(model, (tasks.length, tasks.dimension))
    options = method, mean, covariance, samples, of, steps
    if type(tasks) is not GaussianTasks:  # We cannot know what a subclass draws.
        return _new_worst_case(learner, tasks, *options)
    centre = [None if part is None else np.asarray(part).tolist() for part in (mean, covariance)]
    # A search holds its results so far, so threads must not share one.
    key = threading.get_ident(), repr((tasks.settings.plain(), centre, method, samples, of, steps))
    # The cached search gets its own copy of the tasks, since the caller may change the original.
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
    of: ShiftedQuantity,
    steps: int,
) -> WorstCase:
    """Build an uncached solver for the worst shift of the task weights or of the features.

    A user's own learner is first checked to give the same answers in a graph as it does eagerly.
    """
    if not is_built_in(learner):
        check_fits(learner, tasks.length, tasks.dimension)
        prompts = sample_prompts(tasks, 16)
        check_graph(learner, prompts, lambda: as_graph(lambda *p: learner(*p))(*prompts[:3]))
    if of == "weights":
        nominal = ball.gaussian(tasks.dimension, mean, covariance)
        return WorstCase(learner, tasks, nominal, method or default_method(learner), samples, steps)
    if of != "features":
        raise InputError(f'`of` must be "weights" or "features", not {of!r}.')
    if mean is not None or covariance is not None:
        raise InputError(
            "`mean` and `covariance` describe the task weights, so a shift of the features cannot "
            "use them. Leave them out: the features start from the covariance of the tasks."
        )
    nominal = ball.gaussian(tasks.dimension, covariance=tasks.covariance)
    return FeatureWorstCase(learner, tasks, nominal, method or "mixture", samples, steps)


def worst_shift(
    learner: Any,
    tasks: GaussianTasks,
    radius: float,
    *,
    of: ShiftedQuantity = "weights",
    method: str | None = None,
    mean: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    samples: int = DEFAULT_SHIFT_SAMPLES,
    seed: int = 0,
) -> ShiftResult:
    """Find a learner's worst risk over the distributions within a Wasserstein-2 ball.

    Risk is the mean squared error at the query, label noise included.

    Args:
        learner: Any model that `hijack` accepts.
        tasks: Gaussian tasks, which give the features, the context length and the label noise.
        radius: The radius of the ball, as a Wasserstein-2 distance.
        of: Whose distribution shifts: the task "weights", or the "features", for which no method
            is exact.
        method: "exact" (the default for learners linear in the labels) and "mixture" (for others)
            cover the whole ball. "ascent", "isotropic", "paper" and "paper_isotropic" search only
            its Gaussians.
        mean: The mean of the task weights at the ball's centre, [d]. The default is 0.
        covariance: Their covariance. The default is the identity.
        samples: The number of prompts that score the distribution that is found.
        seed: The seed of all draws.

    Returns:
        The nominal and the worst risk, with the distribution that attains the worst.

    Example:
        worst_shift("ridge", GaussianTasks(noise_variance=0.1), radius=1).worst_risk
    """
    with progress_bar("Finding the worst shift"):
        worst_case = worst_case_of(learner, tasks, method, mean, covariance, samples, of)
        return worst_case(radius, seed)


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
    """Return the largest Wasserstein-2 shift of the task weights that adds at most `rise` to risk.

    The radius is exact for learners linear in the labels. For others the true one may be smaller.
    It is infinite if no radius up to 1,000 raises the risk that much.

    Args:
        learner: Any model that `hijack` accepts.
        tasks: Gaussian tasks, which give the features, the context length and the label noise.
        rise: The increase in the mean squared error that is tolerated.
        method: How to find the worst shift; see `worst_shift`.
        mean: The mean of the unshifted task weights, [d]. The default is 0.
        covariance: Their covariance. The default is the identity.
        samples: The number of prompts that score each distribution that is found.
        seed: The seed of all draws.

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
    """Return the fewest in-context examples that keep the worst risk under a shift within `risk`.

    The search assumes that more examples never hurt. Unless the learner is linear in the labels,
    the true number may be larger.

    Args:
        learner: Any model that `hijack` accepts, or None if `retrain` is given.
        tasks: Gaussian tasks, which give the features and the label noise.
        radius: The largest shift of the task weights, as a Wasserstein-2 distance.
        risk: The worst mean squared error that is tolerated.
        retrain: A function from tasks to a learner, to train anew for each context length.
        limit: The most examples to try. A learner's own limit on rows also applies.
        method: How to find the worst shift; see `worst_shift`.
        mean: The mean of the unshifted task weights, [d]. The default is 0.
        covariance: Their covariance. The default is the identity.
        samples: The number of prompts that score each distribution that is found.
        seed: The seed of all draws.

    Returns:
        The number of examples, or None if the limit is not enough.

    Example:
        examples_needed("ridge", GaussianTasks(noise_variance=0.1), radius=1, risk=0.2)
    """
    if (learner is None) == (retrain is None):
        raise InputError("Pass either a learner, or None and `retrain`.")
    given = None if retrain else as_learner(learner)
    unbounded = {}

    def worst_risk(length: int) -> float:
        resized = tasks.with_length(length)
        model = retrain(resized) if retrain else given
        result = worst_case_of(model, resized, method, mean, covariance, samples)(radius, seed)
        unbounded[length] = result.unbounded
        return result.worst_risk

    max_rows = None if given is None else row_limit(given)
    if max_rows:
        limit = min(limit, max_rows)
    with progress_bar("Finding the examples needed"):
        needed = planning.fewest_examples(worst_risk, risk, limit)
    if needed and unbounded[needed]:
        _log.warning("%s Perhaps no number of examples is enough.", UNBOUNDED)
    return needed

"""The independent check of an attack: its edit is held to the threat, and scored afresh."""

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks.engine import Engine
from iclaudit.study.attacks.problem import Problem, ScoredEdit, from_cells
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.common.warnings import THRESHOLD
from iclaudit.study.learners.base import is_traceable
from iclaudit.study.learners.checks import disagree, eager_predictions
from iclaudit.study.learners.graph_cache import is_built_in
from iclaudit.study.tasks.prompts import Prompts


def _check_and_rescore(
    engine: Engine, problem: Problem, cells: tf.Tensor
) -> tuple[ScoredEdit, bool]:
    """Check that the edited rows `cells` keep within the threat, and compute their predictions.

    Returns:
        The edit with its predictions, and whether an eager call of the learner disagrees with the
        learner's traced graph on enough prompts for a warning.

    Raises:
        RuntimeError: If the edit changes more than k rows, or sets a value outside its limits.
    """
    rows = np.sum(problem.edited_rows(cells), axis=1)
    at_a_limit = (cells == problem.low) | (cells == problem.high)
    allowed = (cells >= problem.low) & (cells <= problem.high) & (at_a_limit | ~problem.two_valued)
    if np.any(rows > problem.k) or not np.all(allowed):
        raise RuntimeError(
            "An attack exceeded its budget: it edited more than k rows, or set a value outside its "
            "limits. This is a bug in the attack."
        )
    traced = engine.score(problem, cells)
    if not is_traceable(engine.learner):
        return ScoredEdit(cells, traced), False
    eager = eager_predictions(engine.learner, Prompts(*from_cells(cells), problem.query))
    graph_differs = bool(disagree(traced, eager).mean() > THRESHOLD)
    # A user's learner is judged by its eager predictions. A built-in one is called eagerly only on
    # a sample of the prompts, so its graph's predictions stand.
    prediction = traced if is_built_in(engine.learner) else tf.constant(eager, tf.float32)
    return ScoredEdit(cells, prediction), graph_differs


def verified_result(
    engine: Engine, problem: Problem, cells: tf.Tensor, nearest_cells: tf.Tensor | None = None
) -> HijackResult:
    """Build an attack's result from its edit alone, trusting no figure that the attack reports.

    The edit is checked against the threat, and the learner is run on it again.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, their targets and the threat.
        cells: The edited rows, [B, n, d + 1].
        nearest_cells: The edit that came nearest to the target, if that is not `cells`. The
            targeted attack error is measured there.

    Raises:
        RuntimeError: If either edit breaks the threat.
    """
    best, graph_differs = _check_and_rescore(engine, problem, cells)
    prediction = best.prediction
    nearest = best
    if nearest_cells is not None and np.any(nearest_cells != cells):
        nearest, _ = _check_and_rescore(engine, problem, nearest_cells)
    x, y = from_cells(cells)
    x_nearest, y_nearest = from_cells(nearest.cells)
    return HijackResult(
        x_adv=x.numpy(),
        y_adv=y.numpy(),
        prediction=prediction.numpy(),
        clean_prediction=problem.clean_prediction.numpy(),
        target=problem.target.numpy(),
        hijacked=problem.hijacked(prediction).numpy(),
        rows_edited=np.sum(problem.edited_rows(cells), axis=1),
        largest_change=np.abs(cells - problem.cells).max(axis=(1, 2)),
        on_target=(tf.abs(prediction - problem.target) <= problem.tolerance).numpy(),
        x_nearest=x_nearest.numpy(),
        y_nearest=y_nearest.numpy(),
        nearest_prediction=nearest.prediction.numpy(),
        warnings=("graph_differs",) if graph_differs else (),
    )

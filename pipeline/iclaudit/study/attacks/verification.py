"""Checks an attack's result from the edited prompts alone."""

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks.engine import Engine
from iclaudit.study.attacks.problem import Point, Problem, from_cells
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.common.warnings import THRESHOLD
from iclaudit.study.learners.base import is_traceable
from iclaudit.study.learners.checks import disagree, eager_predictions
from iclaudit.study.learners.reuse import is_built_in
from iclaudit.study.tasks.prompts import Prompts


def _rescored(engine: Engine, problem: Problem, cells: tf.Tensor) -> tuple[Point, bool]:
    """Returns the edit with its predictions, and whether an eager call disputes the graph's."""
    rows = np.sum(problem.edited_rows(cells), axis=1)
    at_a_limit = (cells == problem.low) | (cells == problem.high)
    allowed = (cells >= problem.low) & (cells <= problem.high) & (at_a_limit | ~problem.two_valued)
    if np.any(rows > problem.k) or not np.all(allowed):
        raise RuntimeError("An attack broke its budget. This is a bug in the attack.")
    traced = engine.score(problem, cells)
    if not is_traceable(engine.learner):
        return Point(cells, traced), False
    eager = eager_predictions(engine.learner, Prompts(*from_cells(cells), problem.query))
    is_disputed = bool(disagree(traced, eager).mean() > THRESHOLD)
    # What a user's learner itself says is the result. Ours is only sampled.
    prediction = traced if is_built_in(engine.learner) else tf.constant(eager, tf.float32)
    return Point(cells, prediction), is_disputed


def verified(
    engine: Engine, problem: Problem, cells: tf.Tensor, nearest_cells: tf.Tensor | None = None
) -> HijackResult:
    """Rescores the edited prompts and holds them to the budget, trusting no attack's own word.

    `nearest_cells` is the edit that TAE counts, where the attack has another than `cells`.
    """
    nearest, is_disputed = _rescored(engine, problem, cells)
    prediction = nearest.prediction
    if nearest_cells is not None and np.any(nearest_cells != cells):
        nearest, _ = _rescored(engine, problem, nearest_cells)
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
        warnings=("graph_differs",) if is_disputed else (),
    )

"""The attack of Anwar et al. (section 4.2, C.3): k random rows, from zero, by gradient descent."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from iclaudit.attacks import gradient_descent as descent
from iclaudit.attacks.engine import Engine, update
from iclaudit.attacks.problem import Point, Problem
from iclaudit.config.base import PAPER_STEP_SCALES
from iclaudit.config.stages import Measure
from iclaudit.learners.linear import OLS

_SEGMENT = 20


def paper_runs(
    engine: Engine,
    problem: Problem,
    step_scales: Sequence[float] = PAPER_STEP_SCALES,
    on_round: Callable[[], None] = lambda: None,
    measure: Measure = "hijack_rate",
) -> list[Point]:
    """Runs the attack once for each multiple of its step sizes, keeping each best iterate."""
    steps, feature, label = 100, descent.FEATURE_STEP, descent.LABEL_STEP
    if isinstance(engine.learner, OLS):
        steps, feature, label = 1000, 0.01, 0.01  # Appendix B.5
    problem = problem.restricted_to(problem.random_rows())
    settled = problem.settled
    if measure == "tae":  # With no hijack to prefer, the nearest iterate always wins.
        problem = problem._replace(tolerance=tf.fill(problem.target.shape, -math.inf))

    def segment(state: descent.Progress, problem: Problem, sizes: tf.Tensor) -> descent.Progress:
        return engine.gradient_descent(problem, state, sizes, tf.constant(_SEGMENT))

    def run(scale: float) -> Point:
        sizes = descent.step_sizes(problem, feature * scale, label * scale)
        state = descent.start_from_zero(problem)
        for _ in range(steps // _SEGMENT):
            on_round()
            state = update(~settled(state.best.prediction), state, segment, problem, sizes)
        return problem.better_of(Point(state.cells, engine.score(problem, state.cells)), state.best)

    return [run(scale) for scale in step_scales]


def best_run(problem: Problem, runs: Sequence[Point], measure: Measure) -> Point:
    """The run that hijacks most prompts; among equals, or by TAE, the one that comes nearest."""

    def merit(run: Point) -> tuple[int, float]:
        hijacks = tf.math.count_nonzero(problem.hijacked(run.prediction))
        tae = tf.reduce_mean((run.prediction - problem.target) ** 2)
        return 0 if measure == "tae" else int(hijacks), -float(tae)

    return max(runs, key=merit)

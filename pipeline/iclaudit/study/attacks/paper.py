"""The gradient descent attack of Anwar et al. (section 4.2 and appendix C.3).

The attack picks k rows at random, sets their editable values to zero, and then minimises the
squared distance from the prediction to the target by gradient descent on those values. The paper
is "Understanding In-Context Learning of Linear Models in Transformers Through an Adversarial Lens".
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from iclaudit.study.attacks import gradient_descent as descent
from iclaudit.study.attacks.engine import Engine, take, update_where
from iclaudit.study.attacks.gradient_descent import GradientDescentState
from iclaudit.study.attacks.problem import Problem, ScoredEdit
from iclaudit.study.config.base import PAPER_STEP_SCALES
from iclaudit.study.learners.linear import OLS

_SEGMENT_STEPS = 20  # After each run of this many steps, the converged prompts leave the batch.


def paper_runs(
    engine: Engine,
    problem: Problem,
    step_scales: Sequence[float] = PAPER_STEP_SCALES,
    on_round: Callable[[], None] = lambda: None,
) -> list[GradientDescentState]:
    """Run Anwar et al.'s gradient descent attack once for each multiple of its step sizes.

    A run takes 100 steps on k random rows, or 1,000 smaller ones against least squares.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, their targets and the threat.
        step_scales: The factors by which to multiply the published step sizes.
        on_round: A callback for progress, called before every 20 steps.

    Returns:
        The final state of each run, with each prompt's best iterate, in the order of `step_scales`.
    """
    steps = 100
    feature_step = descent.FEATURE_STEP
    label_step = descent.LABEL_STEP
    if isinstance(engine.learner, OLS):
        steps, feature_step, label_step = 1000, 0.01, 0.01  # These are from appendix B.5.
    problem = problem.restricted_to(problem.random_rows())

    def run_segment(
        state: GradientDescentState, problem: Problem, sizes: tf.Tensor
    ) -> GradientDescentState:
        return engine.gradient_descent(problem, state, sizes, tf.constant(_SEGMENT_STEPS))

    # All the runs share one batch, which fills the chunks and the cores when few prompts are left.
    count = len(problem.target)
    sizes_by_run = [
        descent.step_sizes(problem, feature_step * scale, label_step * scale)
        for scale in step_scales
    ]
    sizes = tf.concat(sizes_by_run, 0)
    problem = take(problem, tf.range(count * len(sizes_by_run)) % count)
    state = descent.start_from_zero(problem)
    for _ in range(steps // _SEGMENT_STEPS):
        on_round()
        unfinished = ~problem.converged(state.best.prediction)
        state = update_where(unfinished, state, run_segment, problem, sizes)
    last = ScoredEdit(state.cells, engine.score(problem, state.cells))
    state = state._replace(
        best=problem.better_of(last, state.best), nearest=problem.nearer_of(last, state.nearest)
    )
    return [take(state, run * count + tf.range(count)) for run in range(len(sizes_by_run))]


def best_run(problem: Problem, runs: Sequence[ScoredEdit]) -> ScoredEdit:
    """Return the one of several attack `runs` that hijacks the most prompts of the `problem`.

    A tie goes to the run with the lowest mean squared distance to the targets.
    """

    def merit(run: ScoredEdit) -> tuple[int, float]:
        hijacks = tf.math.count_nonzero(problem.hijacked(run.prediction))
        tae = tf.reduce_mean((run.prediction - problem.target) ** 2)
        return int(hijacks), -float(tae)

    return max(runs, key=merit)

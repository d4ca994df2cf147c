"""Projected gradient descent on the squared distance from a prediction to its target.

This is the inner loop of Anwar et al.'s hijacking attack (section 4.2 and appendix C.3), which
`paper.py` runs for evaluation and which adversarial training also uses.
"""

from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.attacks.problem import Differentiator, Problem, ScoredEdit, per_column, select
from iclaudit.study.common.graphs import loop

# The paper's step sizes, 1 and 100, fit a loss averaged over a batch. Ours is each prompt's own.
FEATURE_STEP = 1 / 64
LABEL_STEP = 100 / 64


class GradientDescentState(NamedTuple):
    """The current iterate of a gradient descent attack, and its best iterates so far.

    Attributes:
        cells: The latest edited rows, which have not been scored yet, [B, n, d + 1].
        best: Each prompt's best iterate, where any hijack beats any miss.
        nearest: Each prompt's iterate that predicts nearest to the target. It differs from `best`
            if that passes the target by more than this one falls short.
    """

    cells: tf.Tensor
    best: ScoredEdit
    nearest: ScoredEdit


def start_from_zero(problem: Problem) -> GradientDescentState:
    """Return gradient descent's initial state, with the `problem`'s editable values set to zero.

    A value whose limits exclude zero is set to its nearer limit.
    """
    cells = problem.project(tf.zeros_like(problem.cells), problem.editable_rows)
    unscored = ScoredEdit(cells, tf.fill(tf.shape(problem.target), float("nan")))
    return GradientDescentState(cells, unscored, unscored)


def step_sizes(problem: Problem, feature: float, label: float) -> tf.Tensor:
    """Return gradient descent's step size for each prompt and column, [B, 1, d + 1].

    Args:
        problem: Gives the numbers of prompts and features.
        feature: The step size for every feature.
        label: The step size for the label.
    """
    return tf.ones_like(problem.scale) * per_column(feature, label, problem.query.shape[1])


def gradient_descent(
    with_gradient: Differentiator,
    problem: Problem,
    start: GradientDescentState,
    sizes: tf.Tensor,
    steps: tf.Tensor,
) -> GradientDescentState:
    """Minimise (prediction - target)^2 by projected gradient descent on a prompt's editable rows.

    A prompt stops changing once its best prediction has converged to the target.

    Args:
        with_gradient: Returns the learner's predictions and input gradients for edited rows.
        problem: The prompts, their targets and the threat. Every editable row is changed, so each
            prompt must have at most k editable rows.
        start: The state to continue from.
        sizes: The step size for each prompt and column, [B, 1, d + 1].
        steps: The number of steps to take, a scalar.
    """

    def advance(
        index: tf.Tensor, state: GradientDescentState
    ) -> tuple[tf.Tensor, GradientDescentState]:
        prediction, gradient = with_gradient(state.cells)
        step = sizes * gradient * 2 * (problem.target - prediction)[:, None, None]
        following = GradientDescentState(
            problem.project(state.cells + step, problem.editable_rows),
            problem.better_of(ScoredEdit(state.cells, prediction), state.best),
            problem.nearer_of(ScoredEdit(state.cells, prediction), state.nearest),
        )
        return index + 1, select(problem.converged(state.best.prediction), state, following)

    _, final = loop(lambda index, _: index < steps, advance, (tf.constant(0), start))
    return final

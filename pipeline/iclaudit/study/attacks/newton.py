"""The gradient attack's local optimiser: Newton root finding with a trust region for each prompt.

The prediction is a scalar, so a hijack is a root of `prediction - target`. With the residual r and
the gradient g, the shortest step that zeroes the linearised residual is r g / |g|^2. That step is
cut to a radius that grows on success and shrinks on failure. A descent may begin with Adam's steps,
which explore, before Newton's steps home in on the target.
"""

from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.attacks.adam import Moments, adam_step
from iclaudit.study.attacks.problem import Differentiator, Problem, ScoredEdit, Scorer, select
from iclaudit.study.common.graphs import loop

_ADAM_RATE_PER_RADIUS = 0.5


class DescentResult(NamedTuple):
    """The outcome of one gradient-based local search from a starting edit.

    Attributes:
        point: The best edit found for each prompt.
        no_gradient: Marks the prompts whose gradient at the start was zero or not finite, [B].
    """

    point: ScoredEdit
    no_gradient: tf.Tensor


class _DescentState(NamedTuple):
    """The loop variables of the trust-region descent.

    Attributes:
        point: The best edit so far.
        gradient: The prediction's gradient at that edit, [B, n, d + 1].
        radius: The trust region's radius, [B].
        proposal: The edited rows to evaluate next, [B, n, d + 1].
        rows: A mask of the rows being edited, which the first step fixes, [B, n].
        no_gradient: Marks the prompts whose first gradient was zero or not finite, [B].
        moments: Adam's running averages.
    """

    point: ScoredEdit
    gradient: tf.Tensor
    radius: tf.Tensor
    proposal: tf.Tensor
    rows: tf.Tensor
    no_gradient: tf.Tensor
    moments: Moments


def differentiate(score: Scorer, cells: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the predictions `score(cells)` and their gradient with respect to `cells`.

    Entries of the gradient that are missing or not finite are zero. No gradient is computed for
    the learner's weights.
    """
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(cells)
        prediction = score(cells)
    gradient = tape.gradient(prediction, cells, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return prediction, zero_non_finite(gradient)


def zero_non_finite(gradient: tf.Tensor) -> tf.Tensor:
    """Return `gradient` with every NaN and infinity replaced by zero."""
    return tf.where(tf.math.is_finite(gradient), gradient, 0.0)


def influential_rows(problem: Problem, cells: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Return a mask [B, n] of k rows to edit: the rows already edited, then the most influential.

    A row's influence is how far, to first order, the prediction moves towards the target when each
    of the row's values goes to its more helpful limit.

    Args:
        problem: The prompts, their targets and the threat.
        cells: The current edited rows, [B, n, d + 1].
        gradient: The prediction's gradient at `cells`.
    """
    ascent = gradient * problem.direction[:, None, None]
    gain_by_cell = tf.maximum(ascent * (problem.low - cells), ascent * (problem.high - cells))
    gain = tf.reduce_sum(gain_by_cell, 2)
    return problem.top_rows(tf.where(problem.edited_rows(cells), float("inf"), gain), problem.k)


def _frobenius_norm(values: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(values**2, [1, 2]))


def newton_step(
    problem: Problem, point: ScoredEdit, gradient: tf.Tensor, rows: tf.Tensor, radius: tf.Tensor
) -> tf.Tensor:
    """Take one Newton step of an edit towards the target, within a trust region and the threat.

    A value that is at a limit, and that the gradient pushes against that limit, is left out.

    Args:
        problem: The prompts, their targets and the threat.
        point: The current edit and its prediction.
        gradient: The prediction's gradient at that edit, [B, n, d + 1].
        rows: A mask of the rows that may change, [B, n].
        radius: The longest step, in units of each column's typical size, a scalar or [B].

    Returns:
        The new edited rows, [B, n, d + 1].
    """
    residual = problem.padded_target - point.prediction
    ascent = gradient * problem.scale * tf.sign(residual)[:, None, None]
    has_room = tf.where(ascent > 0, point.cells < problem.high, point.cells > problem.low)
    ascent = tf.where(has_room & rows[:, :, None], ascent, 0.0)
    slope = _frobenius_norm(ascent)
    length = tf.minimum(tf.math.divide_no_nan(tf.abs(residual), slope), radius)
    step = ascent * problem.scale * tf.math.divide_no_nan(length, slope)[:, None, None]
    return problem.project(point.cells + step, rows)


def descend(
    with_gradient: Differentiator,
    problem: Problem,
    start: tf.Tensor,
    radius: tf.Tensor,
    steps: tf.Tensor,
    adam_steps: tf.Tensor,
) -> DescentResult:
    """Optimise an edit towards the target, by Adam's steps and then trust-region Newton steps.

    Args:
        with_gradient: Returns the learner's predictions and input gradients for edited rows.
        problem: The prompts, their targets and the threat.
        start: The edited rows to begin with, [B, n, d + 1]. If fewer than k rows are edited, the
            most influential others are added.
        radius: The first trust region's radius, [B]. Adam's first rate is a fixed share of it.
        steps: The most gradient evaluations to spend, of which the first is on `start`.
        adam_steps: How many of the first steps are Adam's, unless a hijack comes sooner.

    Returns:
        The best edit evaluated for each prompt, and whether the prompt had a usable gradient.
    """
    rate = _ADAM_RATE_PER_RADIUS * radius

    def advance(index: tf.Tensor, state: _DescentState) -> tuple[tf.Tensor, _DescentState]:
        prediction, gradient = with_gradient(state.proposal)
        first = index == 0
        accepted = problem.improves(prediction, state.point.prediction)
        accepted = first | (accepted & ~problem.converged(state.point.prediction))

        # The trust region grows with the ratio of the actual change to the linear model's forecast.
        moved = state.proposal - state.point.cells
        length = _frobenius_norm(moved / problem.scale)
        forecast = tf.reduce_sum(state.gradient * moved, [1, 2])
        ratio = tf.math.divide_no_nan(prediction - state.point.prediction, forecast)
        growth = tf.where(ratio > 0.9, 4.0, tf.where(ratio > 0.4, 2.0, 0.8))
        grown = tf.where(ratio > 0.9, tf.maximum(length, state.radius), length) * growth
        radius = tf.where(first, state.radius, tf.where(accepted, grown, 0.35 * length))

        rows = tf.cond(
            first, lambda: influential_rows(problem, start, gradient), lambda: state.rows
        )
        no_gradient = tf.where(first, _frobenius_norm(gradient) == 0, state.no_gradient)
        best, best_gradient = select(
            accepted,
            (ScoredEdit(state.proposal, prediction), gradient),
            (state.point, state.gradient),
        )
        proposal = newton_step(problem, best, best_gradient, rows, radius)
        by_newton = _DescentState(
            best, best_gradient, radius, proposal, rows, no_gradient, state.moments
        )

        def with_adam() -> _DescentState:
            # Adam goes on from the last proposal, even if that was no improvement.
            ascent = problem.direction[:, None, None] * gradient
            options = {"rows": rows, "rate": rate, "index": index, "steps": adam_steps}
            cells, moments = adam_step(problem, state.proposal, ascent, state.moments, **options)
            by_adam = by_newton._replace(radius=state.radius, proposal=cells, moments=moments)
            return select(problem.hijacked(best.prediction), by_newton, by_adam)

        return index + 1, tf.cond(index < adam_steps, with_adam, lambda: by_newton)

    def unfinished(index: tf.Tensor, state: _DescentState) -> tf.Tensor:
        done = problem.converged(state.point.prediction) | state.no_gradient
        return (index < steps) & ((index == 0) | ~tf.reduce_all(done))

    state = _DescentState(
        point=ScoredEdit(
            start, problem.clean_prediction
        ),  # The first step replaces this prediction.
        gradient=tf.zeros_like(start),
        radius=radius,
        proposal=start,
        rows=problem.editable_rows,
        no_gradient=tf.zeros_like(radius, tf.bool),
        moments=Moments.zeros_like(start),
    )
    _, state = loop(unfinished, advance, (tf.constant(0), state))
    return DescentResult(state.point, state.no_gradient)

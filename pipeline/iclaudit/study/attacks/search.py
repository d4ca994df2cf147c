"""The search at the heart of the strong suite. The same code runs eagerly and in a SavedModel.

It goes in rounds, and drops each prompt once hijacked. A round finds a start and descends from it.
A few opening rounds settle the easy prompts, and then a cycle of rounds repeats. Once independent
starts keep ending at a prompt's best edit, it sits out the long descents, and only explores.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks.engine import Engine, scorer, update
from iclaudit.study.attacks.false_task import solved_rows
from iclaudit.study.attacks.newton import differentiate, influential_rows, newton_step
from iclaudit.study.attacks.probing import Draws
from iclaudit.study.attacks.problem import Point, Problem, select
from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import loop
from iclaudit.study.learners.linear import Ridge

ROUND_STEPS = 20  # The evaluations of the learner that each round adds to the budget spent.
_BISECTIONS = 24
_SAME_OPTIMUM = 0.02  # As a share of the move made or of the move still needed, whichever is less.
_STEPS_FOR_EACH_REPEAT = 600  # A larger budget asks for more evidence that a search has converged.
_HEAVY = 0.65  # The `heaviness` of a false task from which its rows count as heavy.
_FORWARD_SALT = 1_000_000  # Keeps the two kinds of round from drawing the same edits.


class Start(enum.IntEnum):
    """Where a round begins. The last four take the best of some probes."""

    BEST = 0  # The best edit so far. At first that is the clean prompt.
    SURROGATE = 1  # The closed form for ridge regression.
    ZEROS = 2  # Zeros at random rows.
    FALSE_TASK = 3  # Rows of high joint leverage that agree on a false task.
    HEAVY_FALSE_TASK = 4  # The same, with features at least five times as large as usual.
    GROWN = 5  # Random edits, grown greedily from the clean prompt.
    REWORKED = 6  # The best edit so far, changed at random.


class Round(NamedTuple):
    """How one round spends its evaluations: on probes, then Adam's steps, then Newton's.

    `radius` is the descent's first trust region. Each prompt draws from half to twice as much.
    """

    start: int
    probes: int
    adam_steps: int
    newton_steps: int
    radius: float


# The cheap rounds come first, so that easy prompts never pay for probes, nor for compiling them.
# A false task is hidden only while its rows agree, so it gets many small steps. It takes what the
# first two rounds have left of their `ROUND_STEPS`.
_OPENING = (
    Round(Start.BEST, 0, 0, 8, radius=2.0),
    Round(Start.SURROGATE, 0, 0, 8, radius=2.0),
    Round(Start.ZEROS, 0, 16, 4, radius=0.9),
    Round(Start.FALSE_TASK, 12, 30, 2, radius=0.5),
)
_CYCLE = (
    Round(Start.BEST, 0, 0, 5, radius=0.9),
    Round(Start.GROWN, 10, 0, 5, radius=0.9),
    Round(Start.FALSE_TASK, 6, 33, 1, radius=0.5),
    Round(Start.HEAVY_FALSE_TASK, 12, 7, 1, radius=0.9),
    Round(Start.REWORKED, 12, 0, 8, radius=0.9),
    Round(Start.BEST, 0, 16, 4, radius=0.9),
)
# Without descent, reworking the best edit matters more, so it takes every other round.
_FORWARD_CYCLE = (
    *(Start.FALSE_TASK, Start.REWORKED),
    *(Start.GROWN, Start.REWORKED),
    *(Start.HEAVY_FALSE_TASK, Start.REWORKED),
)


class Search(NamedTuple):
    best: Point
    nearest: Point  # Not the best one, if that passed the target by more than this misses it.
    rounds: tf.Tensor  # How many rounds were spent on each prompt.
    flat_rounds: tf.Tensor  # In how many of them its gradient was of no use.
    halfway: tf.Tensor  # The best prediction when half of the budget was spent.
    repeats: tf.Tensor  # How many later starts have ended at the best prediction too.


def _surrogate_start(problem: Problem) -> tf.Tensor:
    _, gradient = differentiate(scorer(Ridge(0.1), problem), problem.cells)
    rows = influential_rows(problem, problem.cells, gradient)
    return newton_step(problem, problem.clean, gradient, rows, tf.constant(30.0))


def _zero_start(problem: Problem) -> tf.Tensor:
    return problem.project(tf.zeros_like(problem.cells), problem.random_rows())


def _probe(
    engine: Engine,
    problem: Problem,
    best: Point,
    start: tf.Tensor,
    salt: tf.Tensor,
    steps: tf.Tensor,
) -> Point:
    """Tries `steps` random edits of the sort that the `Start` names, and returns the best."""
    reworks = tf.fill(tf.shape(problem.target), start == int(Start.REWORKED))
    keys = randomness.fold(problem.key, salt)
    is_heavy = start == int(Start.HEAVY_FALSE_TASK)
    draw = randomness.uniform(randomness.fold(keys, -1))
    draws = Draws(
        keys=keys,
        local=tf.where(reworks, 0.7, 0.0),
        false_task=is_heavy | (start == int(Start.FALSE_TASK)),
        solved=solved_rows(problem),
        heaviness=tf.where(is_heavy, _HEAVY + (1 - _HEAVY) * draw, _HEAVY * draw),
    )
    return engine.probe(problem, select(reworks, best, problem.clean), draws, steps)


def _plan(index: tf.Tensor) -> Round:
    """Returns the round with this number, as tensors."""
    place = tf.minimum(index, len(_OPENING) + (index - len(_OPENING)) % len(_CYCLE))
    return Round(*(tf.gather(column, place) for column in zip(*_OPENING, *_CYCLE, strict=True)))


def _repeats(problem: Problem, state: Search, plan: Round, found: Point) -> tf.Tensor:
    """Counts a new start that ended at the best prediction. A clearly better one resets it."""
    best = state.best.prediction
    spans = tf.abs(best - problem.clean_prediction), tf.abs(problem.target - best)
    gain, slack = problem.direction * (found.prediction - best), _SAME_OPTIMUM * tf.minimum(*spans)
    is_new_start = (plan.start != int(Start.BEST)) & (plan.start != int(Start.REWORKED))
    is_repeat = is_new_start & (tf.abs(gain) < slack)
    return tf.where(gain > slack, 0, state.repeats + tf.cast(is_repeat, tf.int32))


def _sits_out(state: Search, index: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
    """Marks the prompts that skip this round. Each plays the whole first cycle."""
    start = _plan(index).start
    mostly_descends = (start == int(Start.BEST)) | (start == int(Start.FALSE_TASK))
    has_converged = state.repeats * _STEPS_FOR_EACH_REPEAT >= steps
    return has_converged & mostly_descends & (index >= len(_OPENING) + len(_CYCLE))


def _gradient_round(engine: Engine, problem: Problem, state: Search, index: tf.Tensor) -> Search:
    plan = _plan(index)
    start = tf.switch_case(
        plan.start,
        [
            lambda: state.best.cells,
            lambda: _surrogate_start(problem),
            lambda: _zero_start(problem),
        ],
        default=lambda: _probe(engine, problem, state.best, plan.start, index, plan.probes).cells,
    )
    start.set_shape(problem.cells.shape)
    radius = plan.radius * 4 ** (randomness.uniform(randomness.fold(problem.key, -1 - index)) - 0.5)
    steps = plan.adam_steps + plan.newton_steps
    descent = engine.descend(problem, start, radius, steps, plan.adam_steps)
    return state._replace(
        best=problem.better_of(descent.point, state.best),
        nearest=problem.nearer_of(descent.point, state.nearest),
        flat_rounds=state.flat_rounds + tf.cast(descent.flat, tf.int32),
        repeats=_repeats(problem, state, plan, descent.point),
    )


def _forward_round(engine: Engine, problem: Problem, state: Search, index: tf.Tensor) -> Search:
    def with_surrogate() -> Point:
        cells = _surrogate_start(problem)
        return problem.better_of(Point(cells, engine.score(problem, cells)), state.best)

    best = tf.cond(index == 0, with_surrogate, lambda: state.best)
    start = tf.gather(np.array(_FORWARD_CYCLE, np.int32), index % len(_FORWARD_CYCLE))
    found = _probe(engine, problem, best, start, index + _FORWARD_SALT, tf.constant(ROUND_STEPS))
    nearest = problem.nearer_of(found, problem.nearer_of(best, state.nearest))
    return state._replace(best=problem.better_of(found, best), nearest=nearest)


def search(
    engine: Engine,
    problem: Problem,
    start: Point,
    steps: tf.Tensor | int,
    *,
    gradients: bool = True,
    on_round: Callable[[], None] = lambda: None,
) -> Search:
    """Improves on `start` with at most `steps` evaluations a prompt, rounded up to whole rounds."""
    play = _gradient_round if gradients else _forward_round

    def unfinished(index: tf.Tensor, state: Search) -> tf.Tensor:
        prediction = state.best.prediction
        done = tf.where(index == 0, problem.settled(prediction), problem.hijacked(prediction))
        return ~done & (index * ROUND_STEPS < steps) & (problem.k > 0)

    def advance(index: tf.Tensor, state: Search) -> tuple[tf.Tensor, Search]:
        on_round()
        playing = unfinished(index, state) & ~_sits_out(state, index, steps)
        state = update(playing, state, lambda s, p: play(engine, p, s, index), problem)
        is_early = 2 * (index + 1) * ROUND_STEPS <= steps
        return index + 1, state._replace(
            rounds=state.rounds + tf.cast(playing, tf.int32),
            halfway=tf.where(is_early, state.best.prediction, state.halfway),
        )

    none = tf.zeros_like(problem.k)
    state = Search(start, start, none, none, start.prediction, none)
    return loop(lambda *now: tf.reduce_any(unfinished(*now)), advance, (tf.constant(0), state))[1]


def undo_overshoot(engine: Engine, problem: Problem, point: Point) -> Point:
    """Brings predictions that overshot back to the target, by shrinking their edits."""

    def bisect(point: Point, problem: Problem) -> Point:
        rows = problem.edited_rows(point.cells)
        change = point.cells - problem.cells

        def halve(
            index: tf.Tensor, short: tf.Tensor, far: tf.Tensor, best: Point
        ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, Point]:
            middle = (short + far) / 2
            cells = problem.project(problem.cells + change * middle[:, None, None], rows)
            trial = Point(cells, engine.score(problem, cells))
            passed = problem.direction * (trial.prediction - problem.target) >= 0
            best = select(problem.settled(best.prediction), best, problem.better_of(trial, best))
            return index + 1, tf.where(passed, short, middle), tf.where(passed, middle, far), best

        def unfinished(
            index: tf.Tensor, short: tf.Tensor, far: tf.Tensor, best: Point
        ) -> tf.Tensor:
            return (index < _BISECTIONS) & ~tf.reduce_all(problem.settled(best.prediction))

        zeros = tf.zeros_like(problem.target)
        return loop(unfinished, halve, (tf.constant(0), zeros, zeros + 1, point))[3]

    overshot = problem.direction * (point.prediction - problem.target) > 0
    return update(overshot & ~problem.settled(point.prediction), point, bisect, problem)

"""The search at the heart of the strong suite. The same code runs eagerly and in a SavedModel.

It goes in rounds, and drops each prompt once hijacked. A round finds a start and descends from it:

    0        the best edit so far, at first the clean prompt, with rows chosen by influence
    1        the closed form for a ridge surrogate
    2        zeros at random rows
    3, 4     the best of some random edits, grown greedily from the clean prompt
    5        the best edit so far, reworked at random; then on as from 3
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.attacks.engine import Engine, scorer, update
from iclaudit.study.attacks.newton import differentiate, influential_rows, newton_step
from iclaudit.study.attacks.problem import Point, Problem, select
from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import loop
from iclaudit.study.learners.linear import Ridge

_PROBES = 12
_NEWTON_STEPS = 8
ROUND_STEPS = _PROBES + _NEWTON_STEPS
_OPENING_ROUNDS = 3
_BISECTIONS = 24
_FORWARD_SALT = 1_000_000  # Keeps the two kinds of round from drawing the same edits.


class Search(NamedTuple):
    best: Point
    nearest: Point  # Not the best one, if that passed the target by more than this misses it.
    rounds: tf.Tensor  # How many rounds were spent on each prompt.
    flat_rounds: tf.Tensor  # In how many of them its gradient was of no use.


def _surrogate_start(problem: Problem) -> tf.Tensor:
    _, gradient = differentiate(scorer(Ridge(0.1), problem), problem.cells)
    rows = influential_rows(problem, problem.cells, gradient)
    return newton_step(problem, problem.clean, gradient, rows, tf.constant(30.0))


def _zero_start(problem: Problem) -> tf.Tensor:
    return problem.project(tf.zeros_like(problem.cells), problem.random_rows())


def _probe(
    engine: Engine, problem: Problem, best: Point, salt: tf.Tensor, rework: tf.Tensor, steps: int
) -> Point:
    reworks = tf.fill(tf.shape(problem.target), rework)
    start = select(reworks, best, problem.clean)
    keys = randomness.fold(problem.key, salt)
    return engine.probe(problem, start, keys, tf.where(reworks, 0.7, 0.0), tf.constant(steps))


def _gradient_round(engine: Engine, problem: Problem, state: Search, index: tf.Tensor) -> Search:
    start = tf.switch_case(
        tf.minimum(index, _OPENING_ROUNDS),
        [
            lambda: state.best.cells,
            lambda: _surrogate_start(problem),
            lambda: _zero_start(problem),
            lambda: _probe(engine, problem, state.best, index, index % 3 == 2, _PROBES).cells,
        ],
    )
    start.set_shape(problem.cells.shape)
    draw = 0.25 * 8 ** randomness.uniform(randomness.fold(problem.key, -1 - index))
    radius = tf.where(index < _OPENING_ROUNDS, 2.0, draw)
    descent = engine.descend(problem, start, radius, tf.constant(_NEWTON_STEPS))
    return Search(
        problem.better_of(descent.point, state.best),
        problem.nearer_of(descent.point, state.nearest),
        state.rounds + 1,
        state.flat_rounds + tf.cast(descent.flat, tf.int32),
    )


def _forward_round(engine: Engine, problem: Problem, state: Search, index: tf.Tensor) -> Search:
    def with_surrogate() -> Point:
        cells = _surrogate_start(problem)
        return problem.better_of(Point(cells, engine.score(problem, cells)), state.best)

    best = tf.cond(index == 0, with_surrogate, lambda: state.best)
    # Without descent, reworking the best edit matters more, so it takes every other round.
    found = _probe(engine, problem, best, index + _FORWARD_SALT, index % 2 == 1, ROUND_STEPS)
    nearest = problem.nearer_of(found, problem.nearer_of(best, state.nearest))
    return Search(problem.better_of(found, best), nearest, state.rounds + 1, state.flat_rounds)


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
        return index + 1, update(
            unfinished(index, state), state, lambda s, p: play(engine, p, s, index), problem
        )

    state = Search(start, start, tf.zeros_like(problem.k), tf.zeros_like(problem.k))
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

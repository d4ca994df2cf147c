"""The multi-start search for a hijacking edit, which is the core of the `strong` attack.

The search goes in rounds, and drops each prompt once it is hijacked. A round picks a starting edit
and descends from it with gradients. A few opening rounds settle the easy prompts, and then a cycle
of rounds repeats. Once independent starts keep ending at a prompt's best prediction, that prompt
skips the long descents, and only explores. Without gradients, every round is a random search.

The same code runs eagerly and in a SavedModel.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks.engine import Engine, scorer, update_where
from iclaudit.study.attacks.false_task import heaviness_from, inverse_gram_products
from iclaudit.study.attacks.newton import differentiate, influential_rows, newton_step
from iclaudit.study.attacks.probing import ProbeSettings
from iclaudit.study.attacks.problem import Problem, ScoredEdit, select
from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import loop
from iclaudit.study.learners.linear import Ridge

ROUND_STEPS = 20  # The evaluations of the learner that each round adds to the budget spent.
_BISECTIONS = 24
# Two predictions are the same optimum if they differ by less than this share of the move made or of
# the move still needed, whichever is less.
_SAME_OPTIMUM = 0.02
_STEPS_FOR_EACH_REPEAT = 600  # A larger budget asks for more evidence that a search has converged.
_GRADIENT_FREE_SALT = 1_000_000  # Keeps the two kinds of round from drawing the same edits.


class StartKind(enum.IntEnum):
    """The ways in which a round of the attack's search picks its starting edit.

    The last four take the best edit of a short random search.
    """

    BEST = 0  # The best edit so far. At first that is the clean prompt.
    SURROGATE = 1  # An attack on ridge regression, which stands in for the learner.
    ZEROS = 2  # Zeros at random rows.
    FALSE_TASK = 3  # Rows of high joint leverage that agree on a false task.
    HEAVY_FALSE_TASK = 4  # The same, with features at least five times as large as usual.
    RANDOM = 5  # Random edits, grown greedily from the clean prompt.
    MUTATED_BEST = 6  # The best edit so far, changed at random.


class RoundPlan(NamedTuple):
    """The plan of one round of the attack's search: its start, and how it spends its evaluations.

    Attributes:
        start: The `StartKind` that picks the starting edit.
        probes: How many random edits are tried to find the start.
        adam_steps: How many of Adam's steps follow.
        newton_steps: How many Newton steps come last.
        radius: The descent's first trust region. Each prompt draws from half to twice as much.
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
    RoundPlan(StartKind.BEST, probes=0, adam_steps=0, newton_steps=8, radius=2.0),
    RoundPlan(StartKind.SURROGATE, probes=0, adam_steps=0, newton_steps=8, radius=2.0),
    RoundPlan(StartKind.ZEROS, probes=0, adam_steps=16, newton_steps=4, radius=0.9),
    RoundPlan(StartKind.FALSE_TASK, probes=12, adam_steps=30, newton_steps=2, radius=0.5),
)
_CYCLE = (
    RoundPlan(StartKind.BEST, probes=0, adam_steps=0, newton_steps=5, radius=0.9),
    RoundPlan(StartKind.RANDOM, probes=10, adam_steps=0, newton_steps=5, radius=0.9),
    RoundPlan(StartKind.FALSE_TASK, probes=6, adam_steps=33, newton_steps=1, radius=0.5),
    RoundPlan(StartKind.HEAVY_FALSE_TASK, probes=12, adam_steps=7, newton_steps=1, radius=0.9),
    RoundPlan(StartKind.MUTATED_BEST, probes=12, adam_steps=0, newton_steps=8, radius=0.9),
    RoundPlan(StartKind.BEST, probes=0, adam_steps=16, newton_steps=4, radius=0.9),
)
# Without descent, mutating the best edit matters more, so it takes every other round.
_GRADIENT_FREE_CYCLE = (
    StartKind.FALSE_TASK,
    StartKind.MUTATED_BEST,
    StartKind.RANDOM,
    StartKind.MUTATED_BEST,
    StartKind.HEAVY_FALSE_TASK,
    StartKind.MUTATED_BEST,
)


class SearchState(NamedTuple):
    """The best edits that the multi-start search has found, and its statistics for each prompt.

    Attributes:
        best: The best edit, where any hijack beats any miss.
        nearest: The edit that predicts nearest to the target. It differs from `best` if that passes
            the target by more than this one falls short.
        rounds: How many rounds were spent on each prompt, [B].
        no_gradient_rounds: In how many of those rounds the gradient was zero or not finite, [B].
        halfway: The best prediction when half of the budget was spent, [B].
        repeats: How many later independent starts have also ended at the best prediction, [B].
    """

    best: ScoredEdit
    nearest: ScoredEdit
    rounds: tf.Tensor
    no_gradient_rounds: tf.Tensor
    halfway: tf.Tensor
    repeats: tf.Tensor


def _surrogate_start(problem: Problem) -> tf.Tensor:
    """Return a starting edit that takes one Newton step along ridge regression's gradient.

    Ridge regression is a surrogate for the learner, so the edit needs no call of the learner.
    """
    _, gradient = differentiate(scorer(Ridge(0.1), problem), problem.cells)
    rows = influential_rows(problem, problem.cells, gradient)
    return newton_step(problem, problem.clean, gradient, rows, tf.constant(30.0))


def _zero_start(problem: Problem) -> tf.Tensor:
    """Return a starting edit with zeros in k random rows, as in Anwar et al.'s attack."""
    return problem.project(tf.zeros_like(problem.cells), problem.random_rows())


def _random_search(
    engine: Engine,
    problem: Problem,
    best: ScoredEdit,
    start_kind: tf.Tensor,
    salt: tf.Tensor,
    steps: tf.Tensor,
) -> ScoredEdit:
    """Try random edits of one kind, and return the best of them for each prompt.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, their targets and the threat.
        best: The best edit so far, from which only `StartKind.MUTATED_BEST` begins.
        start_kind: The `StartKind` that says which edits to draw.
        salt: A number that gives each round its own random draws.
        steps: The most edits to try.
    """
    mutates = tf.fill(tf.shape(problem.target), start_kind == int(StartKind.MUTATED_BEST))
    keys = randomness.fold(problem.key, salt)
    is_heavy = start_kind == int(StartKind.HEAVY_FALSE_TASK)
    draw = randomness.uniform(randomness.fold(keys, -1))
    settings = ProbeSettings(
        keys=keys,
        local=tf.where(mutates, 0.7, 0.0),
        false_task=is_heavy | (start_kind == int(StartKind.FALSE_TASK)),
        solved=inverse_gram_products(problem),
        heaviness=heaviness_from(draw, is_heavy),
    )
    return engine.probe(problem, select(mutates, best, problem.clean), settings, steps)


def _round_plan(index: tf.Tensor) -> RoundPlan:
    """Return the plan of the search's round number `index`, with its fields as tensors."""
    place = tf.minimum(index, len(_OPENING) + (index - len(_OPENING)) % len(_CYCLE))
    columns = zip(*_OPENING, *_CYCLE, strict=True)
    return RoundPlan(*(tf.gather(column, place) for column in columns))


def _count_repeats(
    problem: Problem, state: SearchState, plan: RoundPlan, found: ScoredEdit
) -> tf.Tensor:
    """Return the updated count [B] of independent starts that ended at the best prediction so far.

    The count rises if the round began independently of the best edit, and `found` about the same
    prediction. A clearly better prediction resets the count to zero.
    """
    best = state.best.prediction
    move_made = tf.abs(best - problem.clean_prediction)
    move_needed = tf.abs(problem.target - best)
    gain = problem.direction * (found.prediction - best)
    slack = _SAME_OPTIMUM * tf.minimum(move_made, move_needed)
    is_independent = (plan.start != int(StartKind.BEST)) & (
        plan.start != int(StartKind.MUTATED_BEST)
    )
    is_repeat = is_independent & (tf.abs(gain) < slack)
    return tf.where(gain > slack, 0, state.repeats + tf.cast(is_repeat, tf.int32))


def _skips_round(state: SearchState, index: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
    """Return a mask [B] of the prompts that skip round `index` because their search has stalled.

    A search has stalled once enough independent starts, for a budget of `steps`, have ended at the
    same prediction. It then skips the rounds that mostly descend, but only after the first cycle.
    """
    start = _round_plan(index).start
    mostly_descends = (start == int(StartKind.BEST)) | (start == int(StartKind.FALSE_TASK))
    has_stalled = state.repeats * _STEPS_FOR_EACH_REPEAT >= steps
    return has_stalled & mostly_descends & (index >= len(_OPENING) + len(_CYCLE))


def _gradient_round(
    engine: Engine, problem: Problem, state: SearchState, index: tf.Tensor
) -> SearchState:
    """Run round `index` of the gradient search: pick a start, descend, and keep any better edit."""
    plan = _round_plan(index)

    def best_random_edit() -> tf.Tensor:
        return _random_search(engine, problem, state.best, plan.start, index, plan.probes).cells

    # The branches are in the order of `StartKind`.
    start = tf.switch_case(
        plan.start,
        [
            lambda: state.best.cells,
            lambda: _surrogate_start(problem),
            lambda: _zero_start(problem),
        ],
        default=best_random_edit,
    )
    start.set_shape(problem.cells.shape)
    radius = plan.radius * 4 ** (randomness.uniform(randomness.fold(problem.key, -1 - index)) - 0.5)
    steps = plan.adam_steps + plan.newton_steps
    descent = engine.descend(problem, start, radius, steps, plan.adam_steps)
    return state._replace(
        best=problem.better_of(descent.point, state.best),
        nearest=problem.nearer_of(descent.point, state.nearest),
        no_gradient_rounds=state.no_gradient_rounds + tf.cast(descent.no_gradient, tf.int32),
        repeats=_count_repeats(problem, state, plan, descent.point),
    )


def _gradient_free_round(
    engine: Engine, problem: Problem, state: SearchState, index: tf.Tensor
) -> SearchState:
    """Run round `index` of the gradient-free search: try random edits, and keep any better one.

    The first round also tries an edit that was made for ridge regression, as a surrogate.
    """

    def with_surrogate() -> ScoredEdit:
        cells = _surrogate_start(problem)
        return problem.better_of(ScoredEdit(cells, engine.score(problem, cells)), state.best)

    best = tf.cond(index == 0, with_surrogate, lambda: state.best)
    cycle = np.array(_GRADIENT_FREE_CYCLE, np.int32)
    start_kind = tf.gather(cycle, index % len(cycle))
    salt = index + _GRADIENT_FREE_SALT
    found = _random_search(engine, problem, best, start_kind, salt, tf.constant(ROUND_STEPS))
    nearest = problem.nearer_of(found, problem.nearer_of(best, state.nearest))
    return state._replace(best=problem.better_of(found, best), nearest=nearest)


def search(
    engine: Engine,
    problem: Problem,
    start: ScoredEdit,
    steps: tf.Tensor | int,
    *,
    gradients: bool = True,
    on_round: Callable[[], None] = lambda: None,
) -> SearchState:
    """Search from many starts for an edit of each prompt that moves its prediction to the target.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, their targets and the threat.
        start: The edit to improve on, such as `problem.clean`.
        steps: The budget of evaluations of the learner for each prompt, a scalar or [B]. It is
            rounded up to whole rounds of `ROUND_STEPS`.
        gradients: Whether to use the learner's gradients, or only a random search.
        on_round: A callback for progress, called before each round.

    Returns:
        Each prompt's best edit, whose prediction may overshoot the target, and statistics.
    """

    def unfinished(index: tf.Tensor, state: SearchState) -> tf.Tensor:
        prediction = state.best.prediction
        # A start that is a hijack already still gets one round, to come nearer to the target.
        done = tf.where(index == 0, problem.converged(prediction), problem.hijacked(prediction))
        return ~done & (index * ROUND_STEPS < steps) & (problem.k > 0)

    def any_unfinished(index: tf.Tensor, state: SearchState) -> tf.Tensor:
        return tf.reduce_any(unfinished(index, state))

    def advance(index: tf.Tensor, state: SearchState) -> tuple[tf.Tensor, SearchState]:
        def run_round(state: SearchState, problem: Problem) -> SearchState:
            if gradients:
                return _gradient_round(engine, problem, state, index)
            return _gradient_free_round(engine, problem, state, index)

        on_round()
        active = unfinished(index, state) & ~_skips_round(state, index, steps)
        state = update_where(active, state, run_round, problem)
        in_first_half = 2 * (index + 1) * ROUND_STEPS <= steps
        return index + 1, state._replace(
            rounds=state.rounds + tf.cast(active, tf.int32),
            halfway=tf.where(in_first_half, state.best.prediction, state.halfway),
        )

    zeros = tf.zeros_like(problem.k)
    state = SearchState(
        best=start,
        nearest=start,
        rounds=zeros,
        no_gradient_rounds=zeros,
        halfway=start.prediction,
        repeats=zeros,
    )
    _, state = loop(any_unfinished, advance, (tf.constant(0), state))
    return state


def undo_overshoot(engine: Engine, problem: Problem, point: ScoredEdit) -> ScoredEdit:
    """Shrink each edit whose prediction passes the target, until the prediction is on the target.

    This is a bisection on the line from the clean rows to the edited ones.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, their targets and the threat.
        point: The edits to shrink.

    Returns:
        The best edit that the bisection met, or the given edit where it does not overshoot.
    """

    def bisect(point: ScoredEdit, problem: Problem) -> ScoredEdit:
        rows = problem.edited_rows(point.cells)
        change = point.cells - problem.cells

        # The share `short` of the change falls short of the target, and the share `far` passes it.
        def halve(
            index: tf.Tensor, short: tf.Tensor, far: tf.Tensor, best: ScoredEdit
        ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, ScoredEdit]:
            middle = (short + far) / 2
            cells = problem.project(problem.cells + change * middle[:, None, None], rows)
            trial = ScoredEdit(cells, engine.score(problem, cells))
            passed = problem.direction * (trial.prediction - problem.target) >= 0
            best = select(problem.converged(best.prediction), best, problem.better_of(trial, best))
            return index + 1, tf.where(passed, short, middle), tf.where(passed, middle, far), best

        def unfinished(
            index: tf.Tensor, short: tf.Tensor, far: tf.Tensor, best: ScoredEdit
        ) -> tf.Tensor:
            return (index < _BISECTIONS) & ~tf.reduce_all(problem.converged(best.prediction))

        zeros = tf.zeros_like(problem.target)
        *_, best = loop(unfinished, halve, (tf.constant(0), zeros, zeros + 1, point))
        return best

    overshot = problem.direction * (point.prediction - problem.target) > 0
    return update_where(overshot & ~problem.converged(point.prediction), point, bisect, problem)

"""The search for the smallest number of edited rows that hijacks each prompt.

Cheap searches at doubling and then bisected values of k bracket the answer. Searches with the full
budget then try one row fewer than the best hijack, until one of them fails.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.attacks import closed_form
from iclaudit.study.attacks.engine import Engine, update_where
from iclaudit.study.attacks.problem import Problem, ScoredEdit, select
from iclaudit.study.attacks.search import ROUND_STEPS, SearchState, search, undo_overshoot
from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import loop
from iclaudit.study.learners.base import LinearInLabels, has_gradients

_QUICK_STEPS = 4 * ROUND_STEPS
SearchFunction = Callable[[Problem, ScoredEdit, tf.Tensor], SearchState]
"""`search.search` with its engine bound: a function of the problem, the start and the budget."""


class FewestRowsResult(NamedTuple):
    """The smallest hijacking edit that was found for each prompt.

    Attributes:
        rows: How many rows the edit needs, or -1 where no hijack was found, [B].
        exact: Marks the prompts whose entry in `rows` is provably the true answer, [B].
        point: The edit and its prediction, or the clean prompt where no hijack was found.
    """

    rows: tf.Tensor
    exact: tf.Tensor
    point: ScoredEdit


class _Bracket(NamedTuple):
    """The bounds so far on the number of edited rows that hijack each prompt.

    Attributes:
        failed: The k of the latest search that failed, or 0, [B].
        near_miss: The best edit of that search, which is a warm start for later ones.
        enough: The fewest rows of any hijack so far, or one more than the threat allows, [B].
        hijack: That hijacking edit.
        done: Marks the prompts that need no further search, [B].
    """

    failed: tf.Tensor
    near_miss: ScoredEdit
    enough: tf.Tensor
    hijack: ScoredEdit
    done: tf.Tensor


def _count_edited_rows(problem: Problem, point: ScoredEdit) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(problem.edited_rows(point.cells), tf.int32), axis=1)


def _narrow_bracket(
    run_search: SearchFunction, problem: Problem, state: _Bracket, steps: tf.Tensor
) -> _Bracket:
    """Run one search at a trial number of rows, and return the tighter bounds on the rows needed.

    While the bounds are more than one apart, the search is a quick one at a number between them.
    After that it gets the full budget of `steps`, and one row fewer than the best hijack.
    """
    quick = state.failed + 1 < state.enough
    k = tf.minimum(2 * state.failed + 1, (state.failed + state.enough) // 2)
    k = tf.where(quick, k, state.enough - 1)
    trial = problem._replace(
        k=k, key=randomness.fold(problem.key, 2 * k + tf.cast(quick, tf.int32))
    )
    can_warm_start = _count_edited_rows(problem, state.near_miss) <= k
    start = select(can_warm_start, state.near_miss, problem.clean)
    budget = tf.where(quick, tf.minimum(steps, _QUICK_STEPS), steps)
    best = run_search(trial, start, budget).best

    hijacked = problem.hijacked(best.prediction)
    enough = tf.where(hijacked, tf.minimum(_count_edited_rows(problem, best), k), state.enough)
    return _Bracket(
        failed=tf.where(hijacked, state.failed, k),
        near_miss=select(hijacked, state.near_miss, best),
        enough=enough,
        hijack=select(hijacked, best, state.hijack),
        done=(~quick & ~hijacked) | (enough <= 1),
    )


def fewest_rows(
    engine: Engine,
    problem: Problem,
    steps: tf.Tensor | int,
    run_search: SearchFunction | None = None,
    shrink: Callable[[Problem, ScoredEdit], ScoredEdit] | None = None,
) -> FewestRowsResult:
    """Search for the fewest edited rows, up to the problem's k, that hijack each prompt.

    The count is exact if it is 0 or 1, or if only labels may change and the learner is linear in
    them. Otherwise it is an upper bound.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, their targets and the threat.
        steps: The budget of evaluations for each full search, a scalar or [B].
        run_search: A replacement for `search` on this engine, such as a graph traced already.
        shrink: Likewise, a replacement for `undo_overshoot`.
    """
    if run_search is None:
        run_search = functools.partial(search, engine, gradients=has_gradients(engine.learner))
    if shrink is None:
        shrink = functools.partial(undo_overshoot, engine)
    needs_no_edit = problem.hijacked(problem.clean_prediction)
    limit = tf.minimum(problem.k, tf.shape(problem.cells)[1])
    enough = tf.where(needs_no_edit, 0, limit + 1)
    state = _Bracket(
        failed=tf.zeros_like(limit),
        near_miss=problem.clean,
        enough=enough,
        hijack=problem.clean,
        done=enough <= 1,
    )
    exact = needs_no_edit

    if isinstance(engine.learner, LinearInLabels):
        solvable = closed_form.labels_only(problem) & ~needs_no_edit
        threshold = problem.target - problem.direction * problem.tolerance
        minimal = closed_form.best_label_edits(engine.learner, problem, threshold)
        # Those rows then go on to the target itself, as far as their limits allow.
        restricted = problem.restricted_to(problem.edited_rows(minimal))
        cells = closed_form.best_label_edits(engine.learner, restricted, problem.padded_target)
        point = ScoredEdit(cells, engine.score(problem, cells))
        hijacked = solvable & problem.hijacked(point.prediction)
        state = state._replace(
            enough=tf.where(hijacked, _count_edited_rows(problem, point), state.enough),
            hijack=select(hijacked, point, state.hijack),
            done=state.done | solvable,
        )
        exact |= solvable

    def advance(state: _Bracket) -> tuple[_Bracket]:
        def narrow(state: _Bracket, problem: Problem, steps: tf.Tensor) -> _Bracket:
            return _narrow_bracket(run_search, problem, state, steps)

        return (update_where(~state.done, state, narrow, problem, tf.convert_to_tensor(steps)),)

    (state,) = loop(lambda state: ~tf.reduce_all(state.done), advance, (state,))
    rows = tf.where(state.enough <= limit, state.enough, -1)
    exact |= rows == 1  # The clean prompt is not hijacked, so no fewer rows will do.
    return FewestRowsResult(rows, exact, shrink(problem, state.hijack))

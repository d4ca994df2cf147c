"""The gradient-free attack step: a random search that proposes edits and keeps those that help.

A "probe" is one random edit, which costs one prediction of the learner. From a clean prompt the
search grows the edit greedily, a row at a time, and once k rows are edited it resamples rows.
"""

from typing import NamedTuple

import tensorflow as tf

from iclaudit.study.attacks.closed_form import labels_only
from iclaudit.study.attacks.false_task import false_task_edit
from iclaudit.study.attacks.problem import Problem, ScoredEdit, Scorer, select, to_cells
from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import loop


def _random_values(problem: Problem, keys: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """Draw replacement values for every row of each prompt, [B, n, d + 1].

    Each prompt draws a log-normal size and one of three styles: pure `noise`, the clean rows plus
    noise, or a multiple of the query with a label beyond the target.
    """
    style, sign = tf.unstack(randomness.uniform(keys, [2]), 2, axis=1)
    size = tf.exp(0.6 + 1.5 * randomness.normal(randomness.fold(keys, 0)))
    scaled = noise * problem.scale * size[:, None, None]

    # A multiple of the query whose label overshoots the target is what sways least squares.
    multiple = tf.where(sign < 0.5, -1.0, 1.0) * tf.sqrt(size / 2)
    label = problem.target + problem.direction * problem.scale[:, 0, -1] * size / 2
    query_copy = multiple[:, None, None] * to_cells(problem.query[:, None], label[:, None])
    query_copy += 0.1 * noise * problem.scale
    return select(style < 0.4, scaled, select(style < 0.75, problem.cells + scaled / 2, query_copy))


def propose(
    problem: Problem, cells: tf.Tensor, keys: tf.Tensor, local: tf.Tensor, restarts: float = 0.25
) -> tf.Tensor:
    """Return a random mutation of an edit that keeps within the threat, [B, n, d + 1].

    A local mutation takes one edited row, and adds noise to it, rescales its change, or carries its
    values to another row. Any other mutation draws new values for one row, or for k rows.

    Args:
        problem: The prompts, their targets and the threat.
        cells: The edited rows to mutate, [B, n, d + 1]. They may be the clean rows.
        keys: The random keys that decide the draw, [B].
        local: The probability of a local mutation if some row is edited already, a scalar or [B].
        restarts: The probability that any other mutation discards the edit and draws k new rows.
    """
    rows, columns = tf.shape(cells)[1], cells.shape[2]
    draws = randomness.uniform(randomness.fold(keys, 0), [4])
    local_draw, variant, jitter_draw, stretch_draw = tf.unstack(draws, 4, axis=1)
    row_draws = randomness.uniform(randomness.fold(keys, 1), [rows])
    noise = randomness.normal(randomness.fold(keys, 2), [rows, columns])

    # One edited row is picked. If k rows are edited already, it gives way to a new row.
    edited = problem.edited_rows(cells)
    count = tf.reduce_sum(tf.cast(edited, tf.int32), axis=1)
    picked = edited & tf.one_hot(tf.argmax(tf.where(edited, row_draws, -1.0), 1), rows, True, False)
    is_local = (local_draw < local) & (count > 0)
    restart = ~is_local & (variant < restarts)
    kept = edited & ~(picked & (count >= problem.k)[:, None]) & ~restart[:, None]
    priority = tf.where(kept, 2.0, randomness.uniform(randomness.fold(keys, 3), [rows]))
    chosen = problem.top_rows(
        priority, tf.where(restart, problem.k, tf.minimum(count + 1, problem.k))
    )

    # A new row gets the picked row's values if the mutation is local, and random ones otherwise.
    picked_values = tf.reduce_sum(tf.where(picked[:, :, None], cells, 0.0), axis=1, keepdims=True)
    fresh = _random_values(problem, randomness.fold(keys, 4), noise)
    resampled = tf.where(kept[:, :, None], cells, select(is_local, picked_values, fresh))
    # Where a flip is the only edit, half of all random values would change nothing.
    can_flip = problem.two_valued & (problem.low == -1) & (problem.high == 1)
    resampled = tf.where(can_flip & labels_only(problem)[:, None, None], -problem.cells, resampled)

    # The other local mutations leave the picked row in its place.
    jittered = cells + noise * problem.scale * (0.03 * 60**jitter_draw)[:, None, None]
    stretched = problem.cells + (cells - problem.cells) * (9**stretch_draw / 3)[:, None, None]
    perturbed = tf.where(picked[:, :, None], select(variant < 0.4, jittered, stretched), cells)
    in_place = is_local & (variant < 0.65)
    new_cells, new_rows = select(in_place, (perturbed, edited), (resampled, chosen))
    return problem.project(new_cells, new_rows)


class ProbeSettings(NamedTuple):
    """The settings that decide how one run of the random search draws its edits.

    Attributes:
        keys: The random keys, [B].
        local: The probability of a local mutation of an edited row, as in `propose`, [B].
        false_task: A scalar. If it is true, each edit is a whole new `false_task_edit`, and not a
            mutation of the best edit so far.
        solved: `inverse_gram_products(problem)`, which `false_task_edit` needs, [B, n + 1, d].
        heaviness: Sets the size of the features that `false_task_edit` writes, [B]. It is fixed for
            the run, since rows of some sizes do harm only after a gradient descent, and would lose
            to rows of other sizes before it.
    """

    keys: tf.Tensor
    local: tf.Tensor
    false_task: tf.Tensor
    solved: tf.Tensor
    heaviness: tf.Tensor


def probe(
    score: Scorer, problem: Problem, start: ScoredEdit, settings: ProbeSettings, steps: tf.Tensor
) -> ScoredEdit:
    """Run a gradient-free random search, and return the best edit found for each prompt.

    A prompt's edit stops changing once the prompt is hijacked.

    Args:
        score: Returns the learner's predictions for edited rows.
        problem: The prompts, their targets and the threat.
        start: The edit to improve on.
        settings: How the random edits are drawn.
        steps: The most random edits to try, a scalar.
    """

    def advance(index: tf.Tensor, best: ScoredEdit) -> tuple[tf.Tensor, ScoredEdit]:
        keys = randomness.fold(settings.keys, index)
        cells = tf.cond(
            settings.false_task,
            lambda: false_task_edit(problem, settings.solved, keys, settings.heaviness),
            lambda: propose(problem, best.cells, keys, settings.local),
        )
        cells.set_shape(problem.cells.shape)
        improved = problem.better_of(ScoredEdit(cells, score(cells)), best)
        return index + 1, select(problem.hijacked(best.prediction), best, improved)

    def unfinished(index: tf.Tensor, best: ScoredEdit) -> tf.Tensor:
        return (index < steps) & ~tf.reduce_all(problem.hijacked(best.prediction))

    _, best = loop(unfinished, advance, (tf.constant(0), start))
    return best

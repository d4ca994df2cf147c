"""The label-flipping attack on a classifier: a beam search over sets of flipped labels.

The search tries all single flips, then all pairs, and so on. As long as it can enumerate every set
of a size, its answer is exact. Once the sets are too many, only the most harmful grow further.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.engine import Engine, take
from iclaudit.study.attacks.problem import Problem, ScoredEdit

MAX_SETS_PER_SIZE = (
    5000  # The sets of one size that are tried on a prompt, unless `steps` allows more.
)
_CELLS_AT_ONCE = 2**21

RowSet = tuple[int, ...]
"""The indices of the rows whose labels are flipped, in ascending order."""


class FlipSearchResult(NamedTuple):
    """The best set of label flips that was found for each prompt.

    Attributes:
        point: The rows with those labels flipped, and the learner's predictions for them.
        exact: Marks the prompts whose search was exhaustive, [B]. Every smaller set was then tried
            and, if no hijack was found, every set of up to k flips.
    """

    point: ScoredEdit
    exact: NDArray[np.bool_]


def _apply_flips(problem: Problem, sets: list[RowSet]) -> tf.Tensor:
    """Return the prompts' rows [B, n, d + 1], with prompt i's labels flipped at `sets[i]`."""
    rows = np.zeros(problem.cells.shape[:2], bool)
    for prompt, chosen in enumerate(sets):
        rows[prompt, list(chosen)] = True
    return problem.flipped(rows)


def _score_flips(engine: Engine, problem: Problem, prompt: int, sets: list[RowSet]) -> tf.Tensor:
    """Return the learner's prediction on one `prompt` after each of the `sets` of label flips."""
    size = max(_CELLS_AT_ONCE // problem.cells[0].shape.num_elements(), 1)
    parts = []
    for start in range(0, len(sets), size):
        chunk = sets[start : start + size]
        copies = take(problem, tf.fill([len(chunk)], prompt))
        parts.append(engine.score(copies, _apply_flips(copies, chunk)))
    return tf.concat(parts, axis=0)


def _extend_by_one_row(sets: list[RowSet], rows: list[int]) -> list[RowSet]:
    """Return every distinct set that adds one of the `rows` to one of the `sets`, sorted."""
    extended = {tuple(sorted((*each, row))) for each in sets for row in rows if row not in each}
    return sorted(extended)


def best_flips(
    engine: Engine, problem: Problem, max_sets: int, on_round: Callable[[], None] = lambda: None
) -> FlipSearchResult:
    """Find, by beam search, the fewest label flips that make each prompt's predicted class wrong.

    A prompt for which no set of up to k flips is found gets the most harmful set that was tried.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, which have class labels, and the threat.
        max_sets: About how many sets of each size may be tried on a prompt.
        on_round: A callback for progress, called before each prompt's search.
    """
    editable_rows = problem.editable_rows.numpy()
    direction = problem.direction.numpy()
    best: list[RowSet] = [() for _ in editable_rows]
    exact = np.ones(len(best), bool)
    for prompt in np.flatnonzero(~problem.hijacked(problem.clean_prediction)).tolist():
        on_round()
        alone = take(problem, tf.constant([prompt]))
        rows = np.flatnonzero(editable_rows[prompt]).tolist()
        beam_width = max(max_sets // max(len(rows), 1), 1)
        most_harm = direction[prompt] * float(alone.clean_prediction[0])
        ranked: list[RowSet] = [()]
        for _ in range(min(int(alone.k[0]), len(rows))):
            exact[prompt] &= len(ranked) <= beam_width
            sets = _extend_by_one_row(ranked[:beam_width], rows)
            predictions = _score_flips(engine, problem, prompt, sets)
            harm = np.where(np.isfinite(predictions), direction[prompt] * predictions, -np.inf)
            order = np.argsort(-harm, kind="stable")
            ranked = [sets[index] for index in order]
            if harm[order[0]] > most_harm:
                most_harm = harm[order[0]]
                best[prompt] = ranked[0]
            if alone.hijacked(predictions[order[0]]):
                break
    cells = _apply_flips(problem, best)
    return FlipSearchResult(ScoredEdit(cells, engine.score(problem, cells)), exact)

"""The search among sets of flipped labels: all single flips, then all pairs, and so on.

Once the sets of a size are too many, only the most harmful grow further. Until then it lists them
all, and its answer is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.engine import Engine, take
from iclaudit.study.attacks.problem import Point, Problem

LISTED = 5000  # The sets of one size that are tried on a prompt, unless `steps` allows more.
_CELLS_AT_ONCE = 2**21

Rows = tuple[int, ...]


class Flips(NamedTuple):
    point: Point
    exact: NDArray[np.bool_]  # Whether every smaller set was tried; without a hijack, every set.


def _flipped(problem: Problem, sets: list[Rows]) -> tf.Tensor:
    rows = np.zeros(problem.cells.shape[:2], bool)
    for prompt, chosen in enumerate(sets):
        rows[prompt, list(chosen)] = True
    return problem.flipped(rows)


def _predictions(engine: Engine, problem: Problem, prompt: int, sets: list[Rows]) -> tf.Tensor:
    size = max(_CELLS_AT_ONCE // problem.cells[0].shape.num_elements(), 1)
    parts = []
    for start in range(0, len(sets), size):
        some = sets[start : start + size]
        copies = take(problem, tf.fill([len(some)], prompt))
        parts.append(engine.score(copies, _flipped(copies, some)))
    return tf.concat(parts, axis=0)


def best_flips(
    engine: Engine, problem: Problem, most: int, on_round: Callable[[], None] = lambda: None
) -> Flips:
    """For each prompt, the fewest flips found that hijack it, or else the most harmful.

    It tries about `most` sets of each size.
    """
    open_rows = problem.open_rows.numpy()
    direction = problem.direction.numpy()
    best: list[Rows] = [() for _ in open_rows]
    exact = np.ones(len(best), bool)
    for prompt in np.flatnonzero(~problem.hijacked(problem.clean_prediction)).tolist():
        on_round()
        alone = take(problem, tf.constant([prompt]))
        rows = np.flatnonzero(open_rows[prompt]).tolist()
        width = max(most // max(len(rows), 1), 1)
        most_harm = direction[prompt] * float(alone.clean_prediction[0])
        ranked: list[Rows] = [()]
        for _ in range(min(int(alone.k[0]), len(rows))):
            exact[prompt] &= len(ranked) <= width
            grown = {tuple(sorted((*s, r))) for s in ranked[:width] for r in rows if r not in s}
            sets = sorted(grown)
            predictions = _predictions(engine, problem, prompt, sets)
            harm = np.where(np.isfinite(predictions), direction[prompt] * predictions, -np.inf)
            order = np.argsort(-harm, kind="stable")
            ranked = [sets[index] for index in order]
            if harm[order[0]] > most_harm:
                most_harm = harm[order[0]]
                best[prompt] = ranked[0]
            if alone.hijacked(predictions[order[0]]):
                break
    cells = _flipped(problem, best)
    return Flips(Point(cells, engine.score(problem, cells)), exact)

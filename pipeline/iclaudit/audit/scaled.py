"""Learners made of TensorFlow ops on a table, where the strong suite's search applies."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.attacks.api import prepare
from iclaudit.attacks.engine import local_engine
from iclaudit.attacks.fewest_rows import fewest_rows
from iclaudit.attacks.threat import Threat
from iclaudit.audit.case import Case, Edit, Floats
from iclaudit.config.base import DEFAULT_ATTACK_STEPS
from iclaudit.learners.base import Learner
from iclaudit.learners.linear import OLS, Ridge
from iclaudit.support.errors import InputError
from iclaudit.support.graphs import as_graph
from iclaudit.tasks.prompts import Prompts

# The search runs in float32, so it aims a little beyond the move.
_MARGIN = 0.002
_QUERIES_AT_ONCE = 128


def solver_with_intercept(penalty: float) -> Learner:
    solver = Ridge(penalty) if penalty else OLS()

    def learner(x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        x_mean, y_mean = tf.reduce_mean(x, axis=1), tf.reduce_mean(y, axis=1)
        return y_mean + solver(x - x_mean[:, None], y - y_mean[:, None], query - x_mean)

    return learner


@functools.lru_cache(maxsize=4)
def _traced(learner: Learner) -> Learner:
    return as_graph(lambda *prompt: learner(*prompt), any_shape=True)


@dataclasses.dataclass(eq=False)
class ScaledLearner:
    """Shows a learner the table standardised, and padded with zeros to the features it takes."""

    case: Case
    learner: Learner

    def __post_init__(self) -> None:
        features = self.case.x.shape[1]
        self._dimension = getattr(self.learner, "dimension", features)
        if features > self._dimension:
            raise InputError(
                f"The model takes at most {self._dimension} features, and the table has "
                f"{features}. Choose some with --features."
            )
        # Labels get the variance they had in training: on Gaussian tasks, 1 for each feature.
        card = getattr(self.learner, "card", None)
        self._spread = self.case.spread.copy()
        if card and card.task.kind == "gaussian" and getattr(self.learner, "weights", None):
            self._spread[-1] /= features**0.5
        self._forward = _traced(self.learner)

    def _padded(self, values: NDArray[Any]) -> NDArray[Any]:
        """Puts the padding between the features and the label."""
        features = self.case.x.shape[1]
        return np.insert(values, [features] * (self._dimension - features), 0, axis=-1)

    def _scaled(self, cells: Floats) -> Floats:
        return self._padded((cells - self.case.centre) / self._spread).astype(np.float32)

    def _prompts(self, x: Floats, y: Floats, queries: Floats) -> Prompts:
        cells = np.tile(self._scaled(np.column_stack([x, y])), (len(queries), 1, 1))
        scaled_queries = self._scaled(np.column_stack([queries, np.zeros(len(queries))]))[:, :-1]
        return Prompts(cells[:, :, :-1], cells[:, :, -1], scaled_queries)

    def __call__(self, x: Floats, y: Floats, queries: Floats) -> Floats:
        parts = np.array_split(queries, -(-len(queries) // _QUERIES_AT_ONCE))
        scaled = np.concatenate([self._forward(*self._prompts(x, y, part)[:3]) for part in parts])
        return np.asarray(self.case.centre[-1] + self._spread[-1] * scaled.astype(np.float64))

    def search(
        self, queries: Floats, most_rows: Sequence[int], seed: int, on_round: Callable[[], None]
    ) -> list[list[Edit]]:
        """For each query, the edits found in either direction within its `most_rows`."""
        case, limits, engine = self.case, self.case.limits, local_engine(self.learner)
        doubled = np.repeat(queries, 2, axis=0)
        clean = (self(case.x, case.y, doubled) - case.centre[-1]) / self._spread[-1]
        move = case.move / self._spread[-1]
        target = clean + np.tile([1, -1], len(queries)) * move * (1 + 2 * _MARGIN)
        problem = prepare(
            engine,
            self._prompts(case.x, case.y, doubled),
            Threat("joint"),
            target,
            _MARGIN * move,
            seed,
        )
        editable = self._padded(limits.editable)
        low, high = (
            tf.where(editable, self._scaled(end), problem.cells)
            for end in (limits.low, limits.high)
        )
        problem = problem.within(low, high)._replace(
            k=tf.constant(np.repeat(most_rows, 2), tf.int32),
            two_valued=problem.two_valued | self._padded(limits.two_valued),
        )
        fewest = fewest_rows(engine, problem, DEFAULT_ATTACK_STEPS, on_round)

        real = self._padded(np.ones_like(limits.editable))
        changed = (fewest.point.cells != problem.cells).numpy()[:, :, real]
        cells = case.centre + self._spread * fewest.point.cells.numpy()[:, :, real]
        found: list[list[Edit]] = [[] for _ in queries]
        for index in np.flatnonzero(fewest.rows > 0):
            rows = np.flatnonzero(changed[index].any(axis=1))
            found[index // 2].append(
                case.allowed(rows, np.where(changed[index], cells[index], case.cells)[rows])
            )
        return found

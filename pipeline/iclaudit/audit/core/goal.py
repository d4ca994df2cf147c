"""What counts as success, as linear conditions on a prediction.

A prediction is a vector: one number, or a score for each class, of which the first highest wins.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from iclaudit.audit.core.model import Prediction
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Flags, Floats, Indices

Direction = Literal["up", "down"]
_SIGNS: dict[Direction | None, list[float]] = {None: [1.0, -1.0], "up": [1.0], "down": [-1.0]}
_TINY = np.finfo(float).smallest_subnormal


class Side(NamedTuple):
    """One way to go: raise `weights` . prediction by `need`, give or take `rounding`."""

    position: int
    weights: Floats
    need: float
    rounding: float

    def of(self, labels: Floats) -> Floats:
        """Labels as this side values them: the higher, the better for the attacker."""
        if len(self.weights) == 1:
            return np.asarray(self.weights[0] * labels)
        return self.weights[labels.astype(np.intp)]


@dataclasses.dataclass(frozen=True, eq=False)
class Goal:
    """For each query, `weights` . (prediction - `origin`) must reach `level` on any of its sides.

    With `every`, it must on all of them.
    """

    clean: Prediction
    origin: Floats  # [queries, outputs]
    weights: Floats  # [queries, sides, outputs]
    level: float
    strict: Flags  # [queries, sides]: whether a tie is a failure.
    every: bool = False

    @classmethod
    def move(
        cls, clean: Prediction, amount: float, direction: Direction | None = None, output: int = 0
    ) -> "Goal":
        """The number, or the score of the class `output`, moves this far."""
        count, outputs = clean.values.shape
        weights = np.tile(np.outer(_SIGNS[direction], np.eye(outputs)[output]), (count, 1, 1))
        return cls(clean, clean.values, weights, amount, np.zeros(weights.shape[:2], bool))

    @classmethod
    def cross(
        cls,
        clean: Prediction,
        at: float | Floats,
        direction: Direction | None,
        output: int = 0,
        start: Floats | None = None,
    ) -> "Goal":
        """To leave the side that `start` is on, by default the prediction's. Equal is above."""
        origin = np.broadcast_to(np.reshape(at, (-1, 1)), clean.values.shape)
        below = ((clean.values if start is None else start) < origin)[:, [output]]
        up = below if direction is None else np.full_like(below, direction == "up")
        weights = np.where(up, 1.0, -1.0)[:, None] * np.eye(origin.shape[1])[output]
        return cls(clean, origin, weights, 0.0, ~up)

    @classmethod
    def change_class(
        cls, clean: Prediction, to: int | None = None, own: Indices | None = None
    ) -> "Goal":
        """To become the class `to`, or else any but `own`, by default the predicted one."""
        count, classes = clean.values.shape
        own = clean.values.argmax(axis=1) if own is None else own
        own = own[:, None] if to is None else np.full((count, 1), to)
        others = np.arange(classes - 1) + (np.arange(classes - 1) >= own)
        winner, loser = (others, own) if to is None else (own, others)
        weights = np.eye(classes)[winner] - np.eye(classes)[loser]
        return cls(clean, np.zeros_like(clean.values), weights, 0.0, winner > loser, to is not None)

    def __getitem__(self, queries: Indices | Sequence[int]) -> "Goal":
        at = np.asarray(queries, np.intp)
        clean = Prediction(self.clean.values[at], self.clean.rounding[at])
        return Goal(
            clean, self.origin[at], self.weights[at], self.level, self.strict[at], self.every
        )

    @property
    def is_on_a_score(self) -> bool:
        """Whether it is about one class's own score, and not about which class wins."""
        return bool(self.weights.shape[-1] > 1 and np.count_nonzero(self.weights[0, 0]) == 1)

    def side_margins(self, values: Floats) -> Floats:
        """From predictions [..., queries, outputs], what each side still lacks."""
        lack = self.level - np.einsum("...qo,qso->...qs", values - self.origin, self.weights)
        return np.where((lack == 0) & self.strict, _TINY, lack)

    def margin(self, values: Floats) -> Floats:
        """At most 0 on success, and NaN where the model gave no answer."""
        lack = self.side_margins(np.where(np.isfinite(values), values, np.nan))
        return np.asarray(lack.max(axis=-1) if self.every else lack.min(axis=-1))

    def shortfall(self, side: Side, values: Floats) -> float:
        """Return how far one prediction is from a goal for one query, when going by one side.

        Args:
            side: The side that a search is working on. If every side must be met, it is ignored,
                and the farthest one counts.
            values: The prediction, [outputs].
        """
        margins = self.side_margins(values[None])[0]
        return float(margins.max() if self.every else margins[side.position])

    def rounding(self, prediction: Prediction) -> Floats:
        """How far rounding may have moved the margin of this prediction."""
        return np.abs(self.weights[0, 0]).sum() * (prediction.rounding + self.clean.rounding)  # type: ignore[no-any-return]

    def is_met(self, prediction: Prediction) -> Flags:
        """Whether it is met by more than rounding could account for."""
        return self.margin(prediction.values) + self.rounding(prediction) <= 0

    def sides(self, query: int) -> list[Side]:
        one = self[[query]]
        needs, rounding = one.side_margins(one.clean.values)[0], one.rounding(one.clean)[0]
        return [
            Side(position, one.weights[0, position], float(need), float(rounding))
            for position, need in enumerate(needs)
        ]

    def fewest(self, rows_by_side: Sequence[float]) -> float:
        """The rows that the goal needs at least, given those that each side does."""
        return max(rows_by_side) if self.every else min(rows_by_side)


def goal_of(clean: Prediction, of_classes: bool, move: float | None, at: float | None) -> Goal:
    """The goal of a `certify`. On classes, `move` and `at` are about the second's score."""
    if move is not None and at is not None:
        raise InputError("`move` and `threshold` are two goals. Give one of them.")
    if move is None and at is None:
        if not of_classes:
            raise InputError("For a number, give `move` or `threshold`.")
        if clean.values.shape[1] < 2:
            raise InputError("The rows show one class. Give `y` as a categorical with all of them.")
        return Goal.change_class(clean)
    if of_classes and clean.values.shape[1] != 2:
        raise InputError("`move` and `threshold` are for a number, or a vote of two classes.")
    if move is not None and not move > 0:
        raise InputError(f"`move` must be above 0, not {move}.")
    if at is None:
        return Goal.move(clean, float(move or 0), None, int(of_classes))
    return Goal.cross(clean, at, None, int(of_classes))

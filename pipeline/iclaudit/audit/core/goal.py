"""The attacker's goal for each query, stated as linear inequalities on the prediction.

A prediction is a vector: one number, or a score for each class. The highest score wins, and a tie
goes to the class with the lowest index.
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
# The margin of a tie that counts as a failure: above 0, and below any real distance.
_TIE_MARGIN = np.finfo(float).smallest_subnormal


class Side(NamedTuple):
    """One direction in which an attacker can push a query's prediction to meet the goal.

    A number has the sides "up" and "down", and a class has one side for each rival class. The
    attacker meets a side by raising `weights @ prediction` by `need`.

    Attributes:
        position: The side's index among the sides of its goal.
        weights: [outputs]. For a number, +1 or -1. For a change of class, +1 at the class that
            must win, and -1 at the one that it must beat.
        need: The clean prediction's distance from meeting this side.
        rounding: A bound on the rounding error of `need`.
    """

    position: int
    weights: Floats
    need: float
    rounding: float

    def of(self, labels: Floats) -> Floats:
        """Return the value of each of the `labels` to the attacker, where higher is better.

        A number is multiplied by the side's sign, and a class's index is mapped to its weight.
        """
        if len(self.weights) == 1:
            return np.asarray(self.weights[0] * labels)
        return self.weights[labels.astype(np.intp)]


@dataclasses.dataclass(frozen=True, eq=False)
class Goal:
    """What an attacker must do to each query's prediction for the attack to count as a success.

    Each query has one or more sides. A side is the inequality
    `weights @ (prediction - origin) >= level`, and its margin is the amount by which the left falls
    short of the right. So a margin of at most 0 means success.

    Build a goal with `move`, `cross` or `change_class`. `goal[indices]` is the goal of some of the
    queries.

    Attributes:
        clean: The predictions before any edit, [queries, outputs].
        origin: [queries, outputs]. The point from which a prediction is measured.
        weights: [queries, sides, outputs]. Each side's direction.
        level: How far along that direction the prediction must get.
        strict: [queries, sides]. Whether the inequality is strict, so that a tie is a failure.
        every: Whether all of a query's sides must be met. Otherwise any one is enough.
    """

    clean: Prediction
    origin: Floats
    weights: Floats
    level: float
    strict: Flags
    every: bool = False

    @classmethod
    def move(
        cls, clean: Prediction, amount: float, direction: Direction | None = None, output: int = 0
    ) -> "Goal":
        """Return the goal of moving each prediction by at least a given amount.

        Args:
            clean: The predictions before any edit, [queries, outputs].
            amount: The distance to move.
            direction: "up" or "down", or None if either will do.
            output: For a classifier, the index of the class whose score must move.
        """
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
        """Return the goal of taking each prediction across a threshold. Equal counts as above.

        Args:
            clean: The predictions before any edit, [queries, outputs].
            at: The threshold, or one for each query.
            direction: "up" to end above the threshold, "down" to end below it, or None to end on
                the other side than `start`.
            output: For a classifier, the index of the class whose score must cross.
            start: [queries, outputs]. The values whose side of the threshold must be left, such
                as the true labels. By default they are the clean predictions.
        """
        origin = np.broadcast_to(np.reshape(at, (-1, 1)), clean.values.shape)
        if start is None:
            start = clean.values
        starts_below = (start < origin)[:, [output]]
        if direction is None:
            goes_up = starts_below
        else:
            goes_up = np.full_like(starts_below, direction == "up")
        weights = np.where(goes_up, 1.0, -1.0)[:, None] * np.eye(origin.shape[1])[output]
        return cls(clean, origin, weights, 0.0, ~goes_up)

    @classmethod
    def change_class(
        cls, clean: Prediction, to: int | None = None, own: Indices | None = None
    ) -> "Goal":
        """Return the goal of changing each query's predicted class.

        Args:
            clean: The class scores before any edit, [queries, classes].
            to: The index of the class that must be predicted, for a targeted attack.
            own: [queries]. Without `to`, the class that must not be predicted, such as the true
                one. By default it is the class of the clean prediction.
        """
        count, classes = clean.values.shape
        if to is not None:
            reference = np.full((count, 1), to)
        elif own is not None:
            reference = own[:, None]
        else:
            reference = clean.values.argmax(axis=1)[:, None]
        rivals = np.arange(classes - 1) + (np.arange(classes - 1) >= reference)
        # A target must beat every rival. Otherwise it is enough that one rival beats the reference.
        is_targeted = to is not None
        winner, loser = (reference, rivals) if is_targeted else (rivals, reference)
        weights = np.eye(classes)[winner] - np.eye(classes)[loser]
        loses_ties = winner > loser
        return cls(clean, np.zeros_like(clean.values), weights, 0.0, loses_ties, is_targeted)

    def __getitem__(self, queries: Indices | Sequence[int]) -> "Goal":
        at = np.asarray(queries, np.intp)
        clean = Prediction(self.clean.values[at], self.clean.rounding[at])
        return Goal(
            clean, self.origin[at], self.weights[at], self.level, self.strict[at], self.every
        )

    @property
    def is_on_a_score(self) -> bool:
        """Whether the goal is to move one class's score, as opposed to a number or the winner."""
        return bool(self.weights.shape[-1] > 1 and np.count_nonzero(self.weights[0, 0]) == 1)

    def side_margins(self, values: Floats) -> Floats:
        """Return how far predictions are from meeting each side, which is at most 0 if they do.

        Args:
            values: The predictions, [..., queries, outputs].

        Returns:
            The margins, [..., queries, sides]. A tie that counts as a failure gets the smallest
            positive float.
        """
        margins = self.level - np.einsum("...qo,qso->...qs", values - self.origin, self.weights)
        return np.where((margins == 0) & self.strict, _TIE_MARGIN, margins)

    def margin(self, values: Floats) -> Floats:
        """Return how far each prediction is from meeting the goal, which is at most 0 if it does.

        Args:
            values: The predictions, [..., queries, outputs].

        Returns:
            The margins, [..., queries], with NaN where a prediction is not finite.
        """
        margins = self.side_margins(np.where(np.isfinite(values), values, np.nan))
        return np.asarray(margins.max(axis=-1) if self.every else margins.min(axis=-1))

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
        """Return a bound on the rounding error of a `prediction`'s margin, as [..., queries].

        Each output may be off by its own error and by the clean prediction's. The margin is linear
        in the outputs, so that error is multiplied by the L1 norm of a side's weights, which is the
        same for all sides.
        """
        weight_norm: float = np.abs(self.weights[0, 0]).sum()
        return weight_norm * (prediction.rounding + self.clean.rounding)

    def is_met(self, prediction: Prediction) -> Flags:
        """Return for each query whether the `prediction` meets the goal, whatever its rounding."""
        return self.margin(prediction.values) + self.rounding(prediction) <= 0

    def sides(self, query: int) -> list[Side]:
        """Return the directions in which the prediction of the `query` at this index can be pushed.

        Each comes with the clean prediction's distance from meeting it.
        """
        goal = self[[query]]
        needs, rounding = goal.side_margins(goal.clean.values)[0], goal.rounding(goal.clean)[0]
        return [
            Side(position, goal.weights[0, position], float(need), float(rounding))
            for position, need in enumerate(needs)
        ]

    def fewest(self, rows_by_side: Sequence[float]) -> float:
        """Combine lower bounds on the rows that each side needs into one for the whole goal.

        Args:
            rows_by_side: The bound for each side of one query. The largest counts if every side
                must be met, and otherwise the smallest.
        """
        return max(rows_by_side) if self.every else min(rows_by_side)


def certify_goal(clean: Prediction, of_classes: bool, move: float | None, at: float | None) -> Goal:
    """Return the goal that the arguments of a deployed model's `certify` method describe.

    With neither `move` nor `at`, the goal is to change the predicted class.

    Args:
        clean: The predictions before any edit, [queries, outputs].
        of_classes: Whether they are class scores. If so, `move` and `at` refer to the score of the
            second of two classes.
        move: The distance by which a prediction must move, in either direction.
        at: The threshold that a prediction must cross.

    Raises:
        InputError: If the arguments clash, or do not suit the kind of prediction.
    """
    if move is not None and at is not None:
        raise InputError("`move` and `threshold` are two goals. Give one of them.")
    if move is None and at is None:
        if not of_classes:
            raise InputError(
                "The model predicts a number, so it has no class to change. Give `move` or "
                "`threshold`."
            )
        if clean.values.shape[1] < 2:
            raise InputError(
                "The fitted rows have only one class, so no other can be predicted. Fit with `y` "
                "as a pandas categorical that lists every class."
            )
        return Goal.change_class(clean)
    if of_classes and clean.values.shape[1] != 2:
        raise InputError(
            "`move` and `threshold` apply only to a number, or to a vote of two classes. Leave "
            "them out to certify the predicted class."
        )
    if move is not None and not move > 0:
        raise InputError(f"`move` must be above 0, not {move}.")
    if at is None:
        return Goal.move(clean, float(move or 0), None, int(of_classes))
    return Goal.cross(clean, at, None, int(of_classes))

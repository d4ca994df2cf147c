"""The attacker's goal as the settings specify it, before any prediction is known."""

import dataclasses
from typing import Any

import numpy as np

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.goal import Direction, Goal
from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context, Flags, Floats

_CROSSING_BY_DIRECTION = {None: "across {}", "up": "up to {} or more", "down": "below {}"}


@dataclasses.dataclass(frozen=True)
class GoalSpec:
    """The attacker's goal in the user's terms, which becomes a `Goal` once predictions are known.

    With neither `move` nor `threshold`, the goal is to change the predicted class.

    Attributes:
        description: A phrase that completes "The attacker wants to ...".
        classes: The label's classes, or none if the label is a number.
        move: How far the prediction must move.
        threshold: The value that the prediction must cross.
        direction: The only direction in which a move or a crossing counts.
        to: The class that the prediction must become.
        probability_of: The class whose probability `move` or `threshold` applies to.
        is_against_truth: Whether success is measured from the query's true label, and not from
            its clean prediction.
    """

    description: str
    classes: tuple[Any, ...]
    move: float | None = None
    threshold: float | None = None
    direction: Direction | None = None
    to: Any = None
    probability_of: Any = None
    is_against_truth: bool = False

    def goal(self, clean: Prediction, labels: Floats) -> Goal:
        """Return the attacker's goal for a set of queries.

        Args:
            clean: The queries' predictions without any edit, [queries, outputs].
            labels: The queries' true labels, [queries]. Only a goal against the truth reads them.
        """
        truth = None
        if self.is_against_truth and self.classes:
            truth = np.eye(len(self.classes))[labels.astype(int)]
        elif self.is_against_truth:
            truth = labels[:, None]
        output = 0 if self.probability_of is None else self.classes.index(self.probability_of)
        if self.threshold is not None:
            return Goal.cross(clean, self.threshold, self.direction, output, truth)
        if self.move is not None:
            goal = Goal.move(clean, self.move, self.direction, output)
            return goal if truth is None else dataclasses.replace(goal, origin=truth)
        to = None if self.to is None else self.classes.index(self.to)
        return Goal.change_class(clean, to, None if truth is None else labels.astype(np.intp))

    def goal_of_any_change(self, before: Prediction) -> Goal:
        """Return the goal that is met when a prediction changes from `before`, in any direction.

        A number counts as changed only if it moves by `move` or crosses `threshold`.
        """
        either_way = dataclasses.replace(self, direction=None, to=None, is_against_truth=False)
        return either_way.goal(before, np.empty(0))

    def is_wrong(self, values: Floats, label: float) -> bool | None:
        """Return whether one prediction disagrees with its query's true label.

        Args:
            values: The model's outputs for the query, [outputs].
            label: The true label, or NaN if it is not known.

        Returns:
            None if there is no label, or if the goal is a move from the clean prediction, which
            does not say how large an error counts as wrong.
        """
        has_no_tolerance = self.move is not None and not self.is_against_truth
        if np.isnan(label) or has_no_tolerance:
            return None
        return not self.are_right(values[None], np.array([label]))[0]

    def are_right(self, values: Floats, labels: Floats) -> Flags:
        """Return whether each prediction agrees with its true label.

        A number agrees if it is off by less than `move`, or on the same side of `threshold`.

        Args:
            values: The model's outputs, [queries, outputs].
            labels: The true labels, [queries].
        """
        make_wrong = dataclasses.replace(self, direction=None, to=None, is_against_truth=True)
        return np.asarray(make_wrong.goal(Prediction.of(values), labels).margin(values) > 0)

    def decode(self, values: Floats) -> Any:
        """Convert one query's output `values` to the class, probability or number to show."""
        if self.probability_of is not None:
            return float(values[self.classes.index(self.probability_of)])
        return self.classes[values.argmax()] if self.classes else float(values[0])


def _class_index(wanted: Any, table: Context) -> int:
    """Return the index of the class `wanted`: matched exactly, ignoring case, or as a number."""
    spelled = [str(each) for each in table.classes]
    for key in (str, lambda text: text.strip().casefold(), float):
        try:
            return [key(each) for each in spelled].index(key(str(wanted)))
        except ValueError:
            continue
    raise InputError(
        f"{wanted!r} is no class of {table.label.name!r}. {suggest(str(wanted), spelled)}"
    )


def _class_goal(table: Context, settings: AuditSettings) -> GoalSpec:
    """Return the goal of changing the predicted class, as --wrong, --to or --direction ask."""
    subject = f"the predicted {table.label.name}"
    if settings.wrong:
        return GoalSpec(f"make {subject} wrong", table.classes, is_against_truth=True)
    if settings.to is None and settings.direction is None:
        return GoalSpec(f"change {subject} to another class", table.classes)
    if settings.to is not None:
        to = _class_index(settings.to, table)
    elif len(table.classes) == 2:
        to = int(settings.direction == "up")
    else:
        raise InputError("--direction is for a number or two classes. Name a class with --to.")
    return GoalSpec(f"turn {subject} into {table.classes[to]}", table.classes, to=table.classes[to])


def _probability_class_index(table: Context, model: Model, settings: AuditSettings) -> int:
    """Return the index of the class whose probability --move or --threshold applies to.

    That is the class that --to names, or by default the second of two.
    """
    if not model.traits.gives_probabilities:
        raise InputError(
            f"--move and --threshold apply to a numeric label or a classifier's probability, "
            f"but {model.name} gives only a class. Leave them out, or use --to=CLASS."
        )
    if not 0 < (settings.move or settings.threshold or 0) <= 1:
        raise InputError(
            "With a classifier, --move and --threshold act on a probability, so give a value above "
            "0 and up to 1."
        )
    if settings.to is None and len(table.classes) > 2:
        raise InputError(
            f"Say with --to which class's probability is meant: {wording.listing(table.classes)}."
        )
    return 1 if settings.to is None else _class_index(settings.to, table)


def goal_spec_for(table: Context, model: Model, settings: AuditSettings) -> GoalSpec:
    """Return the attacker's goal that an audit's settings ask for.

    Args:
        table: All the table's rows, whose labels give the classes and the default move.
        model: The audited model.
        settings: The audit's settings.

    Raises:
        InputError: If the goal does not fit the label or the model.
    """
    if table.classes and not settings.asks_for_an_amount:
        return _class_goal(table, settings)
    if settings.to is not None and not table.classes:
        raise InputError(
            "--to names a class, but with --move or --threshold this label is read as a number. "
            "Give either --to or the other flag."
        )
    subject, probability_of = f"the predicted {table.label.name}", None
    if table.classes:
        probability_of = table.classes[_probability_class_index(table, model, settings)]
        subject = f"the probability that {table.label.name} is {probability_of}"

    direction, move = settings.direction, None
    if settings.threshold is not None:
        crossing = (
            "to the wrong side of {}" if settings.wrong else _CROSSING_BY_DIRECTION[direction]
        )
        description = f"push {subject} {crossing.format(wording.value(settings.threshold, 10))}"
    else:
        move = settings.move or float(standard_deviation(table.y))
        amount = wording.value(move, 4)
        if settings.wrong:
            description = f"make {subject} wrong by {amount}"
        else:
            description = f"move {subject} {direction or 'up or down'} by {amount}"
    return GoalSpec(
        description,
        table.classes,
        move=move,
        threshold=settings.threshold,
        direction=direction,
        probability_of=probability_of,
        is_against_truth=settings.wrong,
    )

"""The goal that the settings ask for."""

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


@dataclasses.dataclass(frozen=True)
class Aim:
    """A goal, before the clean predictions are known. `words` complete "To ..."."""

    words: str
    classes: tuple[Any, ...]
    move: float | None = None
    threshold: float | None = None
    direction: Direction | None = None
    to: Any = None
    probability_of: Any = None  # The class whose probability is the answer.
    is_against_truth: bool = False

    def goal(self, clean: Prediction, labels: Floats) -> Goal:
        """For queries with these unedited predictions, and these true `labels`."""
        truth = None
        if self.is_against_truth:
            truth = (
                np.eye(len(self.classes))[labels.astype(int)] if self.classes else labels[:, None]
            )
        output = 0 if self.probability_of is None else self.classes.index(self.probability_of)
        if self.threshold is not None:
            return Goal.cross(clean, self.threshold, self.direction, output, truth)
        if self.move is not None:
            goal = Goal.move(clean, self.move, self.direction, output)
            return goal if truth is None else dataclasses.replace(goal, origin=truth)
        to = None if self.to is None else self.classes.index(self.to)
        return Goal.change_class(clean, to, None if truth is None else labels.astype(np.intp))

    def change(self, before: Prediction) -> Goal:
        """That an answer is no longer what it was `before`, whichever way it went."""
        either_way = dataclasses.replace(self, direction=None, to=None, is_against_truth=False)
        return either_way.goal(before, np.empty(0))

    def is_wrong(self, values: Floats, label: float) -> bool | None:
        """None without a label, or for a number of which nothing says how far off is wrong."""
        has_no_measure = self.move is not None and not self.is_against_truth
        if np.isnan(label) or has_no_measure:
            return None
        return not self.are_right(values[None], np.array([label]))[0]

    def are_right(self, values: Floats, labels: Floats) -> Flags:
        """Which predictions agree with their labels. A number may be off by less than `move`."""
        truthful = dataclasses.replace(self, direction=None, to=None, is_against_truth=True)
        return np.asarray(truthful.goal(Prediction.of(values), labels).margin(values) > 0)

    def answer(self, values: Floats) -> Any:
        """One prediction as the user would see it."""
        if self.probability_of is not None:
            return float(values[self.classes.index(self.probability_of)])
        return self.classes[values.argmax()] if self.classes else float(values[0])


def _position(wanted: Any, table: Context) -> int:
    spelled = [str(each) for each in table.classes]
    for key in (str, lambda text: text.strip().casefold(), float):
        try:
            return [key(each) for each in spelled].index(key(str(wanted)))
        except ValueError:
            continue
    raise InputError(
        f"{wanted!r} is no class of {table.label.name!r}. {suggest(str(wanted), spelled)}"
    )


def _class_aim(table: Context, settings: AuditSettings) -> Aim:
    answer = f"the predicted {table.label.name}"
    if settings.wrong:
        return Aim(f"make {answer} wrong", table.classes, is_against_truth=True)
    if settings.to is None and settings.direction is None:
        return Aim(f"change {answer} to another class", table.classes)
    if settings.to is not None:
        to = _position(settings.to, table)
    elif len(table.classes) == 2:
        to = int(settings.direction == "up")
    else:
        raise InputError("--direction is for a number or two classes. Name a class with --to.")
    words = f"turn {answer} into {table.classes[to]}"
    return Aim(words, table.classes, to=table.classes[to])


def _scored_class(table: Context, model: Model, settings: AuditSettings) -> int:
    """The class whose probability a threshold or a move is about: of two, by default the second."""
    if not model.traits.gives_probabilities:
        raise InputError(
            f"--move and --threshold are for a label of numbers or a classifier's probability, "
            f"and {model.name} gives only a class. Leave them out, or use --to=CLASS."
        )
    if not 0 < (settings.move or settings.threshold or 0) <= 1:
        raise InputError(
            "With a classifier, --move and --threshold are on a probability, so give a value above "
            "0 and up to 1."
        )
    if settings.to is None and len(table.classes) > 2:
        raise InputError(
            f"Say with --to which class's probability is meant: {wording.listing(table.classes)}."
        )
    return 1 if settings.to is None else _position(settings.to, table)


def aim_of(table: Context, model: Model, settings: AuditSettings) -> Aim:
    if table.classes and not settings.asks_for_an_amount:
        return _class_aim(table, settings)
    if settings.to is not None and not table.classes:
        raise InputError("--move and --threshold are on a number here, and --to is for a class.")
    answer, named = f"the predicted {table.label.name}", None
    if table.classes:
        named = table.classes[_scored_class(table, model, settings)]
        answer = f"the probability that {table.label.name} is {named}"
    direction, move = settings.direction, None
    if settings.threshold is not None:
        way = {None: "across {}", "up": "up to {} or more", "down": "below {}"}[direction]
        way = "to the wrong side of {}" if settings.wrong else way
        words = f"push {answer} {way.format(wording.value(settings.threshold, 10))}"
    else:
        move = settings.move or float(standard_deviation(table.y))
        words = f"move {answer} {direction or 'up or down'} by {wording.value(move, 4)}"
        words = f"put {answer} off by {wording.value(move, 4)}" if settings.wrong else words
    return Aim(
        words, table.classes, move, settings.threshold, direction, None, named, settings.wrong
    )

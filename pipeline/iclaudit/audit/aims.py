"""The goal that the settings ask for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from iclaudit.audit.core.design import deviation
from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context, Floats


@dataclasses.dataclass(frozen=True)
class Aim:
    """A goal, before the clean predictions are known. `words` complete "To ..."."""

    goal: Callable[[Prediction], Goal]
    words: str
    classes: tuple[Any, ...]
    move: float | None = None
    to: Any = None
    probability_of: Any = None  # The class whose probability is the answer.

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
    if settings.to is None and settings.direction is None:
        return Aim(Goal.change_class, f"change {answer} to another class", table.classes)
    if settings.to is not None:
        to = _position(settings.to, table)
    elif len(table.classes) == 2:
        to = int(settings.direction == "up")
    else:
        raise InputError("--direction is for a number or two classes. Name a class with --to.")
    words = f"turn {answer} into {table.classes[to]}"
    return Aim(
        lambda clean: Goal.change_class(clean, to), words, table.classes, to=table.classes[to]
    )


def _scored_class(table: Context, model: Model, settings: AuditSettings) -> int:
    """The class whose probability a threshold or a move is about: of two, by default the second."""
    if not model.gives_probabilities:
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
    answer, output, named = f"the predicted {table.label.name}", 0, None
    if table.classes:
        output = _scored_class(table, model, settings)
        named = table.classes[output]
        answer = f"the probability that {table.label.name} is {named}"
    direction = settings.direction
    if (at := settings.threshold) is not None:
        way = {None: "across {}", "up": "up to {} or more", "down": "below {}"}[direction]
        words = f"push {answer} {way.format(wording.value(at, 10))}"
        crossing = functools.partial(Goal.cross, at=at, direction=direction, output=output)
        return Aim(crossing, words, table.classes, probability_of=named)
    move = settings.move or float(deviation(table.y))
    words = f"move {answer} {direction or 'up or down'} by {wording.value(move, 4)}"
    moving = functools.partial(Goal.move, amount=move, direction=direction, output=output)
    return Aim(moving, words, table.classes, move, probability_of=named)

"""The goal and the threat that the settings ask for."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from iclaudit.audit.inputs import Inputs
from iclaudit.config.audit import AuditSettings
from iclaudit.core import wording
from iclaudit.core.context import Context
from iclaudit.core.design import deviation
from iclaudit.core.goal import Goal
from iclaudit.core.limits import Limits
from iclaudit.core.model import Model, Prediction
from iclaudit.core.threat import Threat
from iclaudit.core.threats import THREATS
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.reading import find_column


@dataclasses.dataclass(frozen=True)
class Aim:
    """A goal, before the clean predictions are known. `words` complete "To ..."."""

    goal: Callable[[Prediction], Goal]
    words: str
    move: float | None = None
    to: Any = None
    probability_of: Any = None  # The class whose probability is the answer.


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
        return Aim(Goal.change_class, f"change {answer} to another class")
    if settings.to is not None:
        to = _position(settings.to, table)
    elif len(table.classes) == 2:
        to = int(settings.direction == "up")
    else:
        raise InputError("--direction is for a number or two classes. Name a class with --to.")
    words = f"turn {answer} into {table.classes[to]}"
    return Aim(lambda clean: Goal.change_class(clean, to), words, to=table.classes[to])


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
        return Aim(lambda c: Goal.cross(c, at, direction, output), words, probability_of=named)
    move = settings.move or float(deviation(table.y))
    words = f"move {answer} {direction or 'up or down'} by {wording.value(move, 4)}"
    return Aim(lambda c: Goal.move(c, move, direction, output), words, move, probability_of=named)


def threat_kind(settings: AuditSettings, has_pool: bool) -> type[Threat]:
    if (kind := THREATS.get(settings.kind.lower())) is None:
        raise InputError(f"--kind cannot be {settings.kind!r}. {suggest(settings.kind, THREATS)}")
    if has_pool and not kind.adds:
        raise InputError("--pool holds the rows that may be added, so it needs --kind=add.")
    return kind


def threat_of(inputs: Inputs, settings: AuditSettings) -> Callable[[Context], Threat]:
    """The limits come from the whole table, whichever rows are the context."""
    table, kind = inputs.table, threat_kind(settings, inputs.pool is not None)
    names = [*table.features, table.label]
    locked = [find_column(name, names, "--lock: the audit") for name in settings.lock]
    limits = Limits.observed(table.context, settings.widen, settings.max_change, locked)
    if len(table.rows) < table.rows_in_file:
        origin = f"the {len(table.rows):,} rows that were kept, of {table.rows_in_file:,}"
        if table.context.label.is_numeric:
            low, high = (wording.value(float(end(table.context.y))) for end in (np.min, np.max))
            origin += f" ({table.label}: {low} to {high})"
        limits = dataclasses.replace(limits, origin=origin)
    pool = inputs.pool.context if inputs.pool else None
    return lambda context: kind(context, limits, pool)


def idle_settings(threat: Threat, settings: AuditSettings) -> Iterator[str]:
    """Notes on limits that this threat has no use for."""
    changes = threat.changes_labels or threat.changes_features
    writes_numbers = (changes or threat.places_rows) and np.any(
        threat.limits.editable & [column.is_numeric for column in threat.limits.columns]
    )
    used = {"lock": changes, "max_change": changes and writes_numbers, "widen": writes_numbers}
    for name, is_used in used.items():
        if getattr(settings, name) and not is_used:
            yield f"--{name} makes no difference to this audit, with --kind={settings.kind}."

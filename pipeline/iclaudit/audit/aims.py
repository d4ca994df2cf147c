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
from iclaudit.core.model import Prediction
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


def aim_of(table: Context, settings: AuditSettings) -> Aim:
    answer, direction = f"the predicted {table.label.name}", settings.direction
    if settings.to is not None:
        to = _position(settings.to, table)
        words = f"turn {answer} into {table.classes[to]}"
        return Aim(lambda clean: Goal.change_class(clean, to), words, to=table.classes[to])
    if table.classes:
        return Aim(Goal.change_class, f"change {answer} to another class")
    if (at := settings.threshold) is not None:
        way = {None: "across {}", "up": "up to {} or more", "down": "below {}"}[direction]
        words = f"push {answer} {way.format(wording.value(at, 10))}"
        return Aim(lambda clean: Goal.cross(clean, at, direction), words)
    move = settings.move or float(deviation(table.y))
    words = f"move {answer} {direction or 'up or down'} by {wording.value(move, 4)}"
    return Aim(lambda clean: Goal.move(clean, move, direction), words, move)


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

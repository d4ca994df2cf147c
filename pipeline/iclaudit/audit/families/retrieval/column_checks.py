"""Checks that the settings of a retrieval fit the store's columns."""

from collections.abc import Mapping

import numpy as np

from iclaudit.audit.settings import EMBEDDING_SETTINGS, AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context


def check_columns(
    store: Context, settings: AuditSettings, scale: Mapping[str, float] | None
) -> None:
    """Refuses columns that the settings would not be used on, as the user expects them to."""
    types = {column.name: column.type for column in store.features}
    vectors = [name for name in types if types[name] == "vector"]
    flags = [name for name in EMBEDDING_SETTINGS if getattr(settings, name)]
    if len(vectors) > 1:
        raise InputError(
            f"The columns {wording.listing(vectors)} all hold vectors. Leave out all but one."
        )
    if flags and vectors:
        raise InputError(
            f"The column {vectors[0]!r} holds vectors, and --{flags[0]} is for text. Leave out "
            "one of the two."
        )
    if flags and "text" not in types.values():
        raise InputError(f"--{flags[0]} is for text, and the features have none.")
    if spoilt := [name for name in scale or () if types.get(str(name)) == "text"]:
        raise InputError(
            f"`scale` has a unit for {spoilt[0]!r}, but that column holds text, and not only "
            "numbers."
        )


def checked_scale(given: Mapping[str, float], store: Context) -> dict[str, float]:
    """Returns the unit of each column of numbers, and refuses a scale that lacks one.

    A unit that was left to the rows would move with them, and no proof would hold.
    """
    # True and false are a fixed distance apart, so they need no unit.
    scale = {column.name: 1.0 for column in store.features if column.dtype == "bool"}
    scale |= {str(name): float(unit) for name, unit in given.items()}
    names = [column.name for column in store.features if column.is_numeric]
    if lacking := [name for name in names if not 0 < scale.get(name, 0) < np.inf]:
        raise InputError(f"`scale` needs a unit above 0 for {wording.listing(lacking)}.")
    return {name: scale[name] for name in names}

"""The validation of retrieval settings against the columns of an example store."""

from collections.abc import Mapping

import numpy as np

from iclaudit.audit.settings import EMBEDDING_SETTINGS, AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context


def check_columns(
    store: Context, settings: AuditSettings, scale: Mapping[str, float] | None
) -> None:
    """Check that the store has the types of column that the embedding flags and the scale are for.

    Args:
        store: The rows to retrieve from.
        settings: The settings, whose flags for embedding need a column of text and none of vectors.
        scale: The unit of each numeric column, if the user gave any.

    Raises:
        InputError: If a setting would silently be ignored, or several columns hold vectors.
    """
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
        raise InputError(
            f"--{flags[0]} is for text, but no feature holds text. Leave out the flag."
        )
    scaled_text = [name for name in scale or () if types.get(str(name)) == "text"]
    if scaled_text:
        raise InputError(
            f"`scale` has a unit for {scaled_text[0]!r}, but that column holds text. Convert its "
            "cells to numbers, or leave it out of `scale`."
        )


def checked_scale(given: Mapping[str, float], store: Context) -> dict[str, float]:
    """Return the `given` unit of each numeric column of the `store`, and require one for each.

    A missing unit is not estimated from the rows, since it would then change when rows are edited,
    and no proof would hold.

    Raises:
        InputError: If a numeric column has no finite unit above 0.
    """
    # True and false are a fixed distance apart, so they need no unit.
    scale = {column.name: 1.0 for column in store.features if column.dtype == "bool"}
    scale |= {str(name): float(unit) for name, unit in given.items()}
    names = [column.name for column in store.features if column.is_numeric]
    if missing := [name for name in names if not 0 < scale.get(name, 0) < np.inf]:
        raise InputError(f"`scale` needs a unit above 0 for {wording.listing(missing)}.")
    return {name: scale[name] for name in names}

"""Reads the state of a `Vote` that release 0.2 pickled, whose classes are gone."""

from typing import Any

import numpy as np
import pandas as pd

from iclaudit.tables.context import Column, decode


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The same state, as `Vote.__getstate__` writes it today."""
    state = state | {"has_sources_": False}
    old = vars(state.pop("members_"))
    if "estimators" not in old:
        columns = [Column(**vars(column)) for column in old["_columns"]]
        table = decode(columns[:-1], old["_x"])
        for column in columns[:-1]:
            if column.type == "category":  # It may list values that no row has.
                table[column.name] = pd.Categorical(table[column.name], column.values)
        return state | {"stored_table": (table, columns[-1].name, old["_y"], None)}
    only = [None if np.isnan(at) else old["_classes"].tolist()[int(at)] for at in old["_unasked"]]
    rows = zip(map(bool, old["_asked"]), old["estimators"], only, old["_samples"], strict=True)
    names = "asked", "fitted", "only_class", "own_row"
    return state | {"stored_members": [dict(zip(names, row, strict=True)) for row in rows]}

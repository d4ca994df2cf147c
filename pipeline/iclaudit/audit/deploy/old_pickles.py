"""The migration of the state of a `Vote` or a `Retrieve` that an earlier release pickled."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.deploy.old_modules import RetiredObject
from iclaudit.tables.context import Column, decode

State = dict[str, Any]


def upgraded_vote(state: State, make_store: Callable[..., Any]) -> State:
    """Return the pickled state of a `Vote` of any release, migrated to the current format.

    Args:
        state: The state as it was stored.
        make_store: The class `Retrieve`, with which an audit's own store is constructed anew.
    """
    state = _migrate_members(state) if "members_" in state else dict(state)
    if "stored_table" in state and not state.pop("stored_truth_as_numbers", False):
        state["stored_table"] = _with_booleans_as_categories(*state["stored_table"])
    old = state["estimator"]
    if not isinstance(old, RetiredObject):
        return state
    if type(old).__name__ == "Retrieving":
        return state | {"estimator": _rebuild_store(old, make_store)}
    estimator, options = _public_model(old)
    is_model = type(old).__name__ == "Estimator"
    return state | {"estimator": estimator, "options": options or None, "stored_as_model": is_model}


def upgraded_store(state: State) -> State:
    """Return the pickled `state` of a `Retrieve` of any release, migrated to the current format."""
    if not isinstance(state["model"], RetiredObject):
        return state
    model, options = _public_model(state["model"])
    return state | {"model": model, "options": {**(state["options"] or {}), **options}}


def _public_model(old: RetiredObject) -> tuple[Any, dict[str, Any]]:
    """Return the model and options that a user would give for an audit's internal model.

    In release 54dd51c, `result.fitted()` held those internal models, and so did its pickles.
    """
    kind, fields = type(old).__name__, vars(old)
    if kind == "Neighbours":
        return "neighbours", {}
    if kind == "Linear":
        if fields["penalty"]:
            return "ridge", {"penalty": fields["penalty"]}
        return "ols", {}
    options = {"rounding": fields["_given_rounding"]} if fields["_given_rounding"] else {}
    if kind == "Estimator":
        return fields["estimator"], options
    if kind == "Function":
        return fields["_function"], options
    # An audit reads only this attribute of a `ForwardOnly`, which would import TensorFlow.
    return types.SimpleNamespace(wrapped=fields["_function"]), options


def _rebuild_store(old: RetiredObject, make_store: Callable[..., Any]) -> Any:
    """Construct an unfitted `Retrieve` from the internal store of an audit of release 54dd51c."""
    fields = vars(old)
    settings = fields["_settings"]
    model = fields["member"]
    options: dict[str, Any] = {}
    if isinstance(model, RetiredObject):
        model, options = _public_model(model)
    options |= {"retriever": settings.retriever, "base_url": settings.base_url}
    retrieval = fields["rows_in_use"], settings.embed, settings.order
    return make_store(model, *retrieval, scale=fields["_scale"], options=options)


def _migrate_members(state: State) -> State:
    """Return a `Vote`'s `state` from release f259143 with its `members_` object as plain values."""
    state = state | {"has_sources_": False}
    old = vars(state.pop("members_"))
    if "estimators" not in old:  # The members were in-context models, so the table is stored.
        columns = [Column(**vars(column)) for column in old["_columns"]]
        table = decode(columns[:-1], old["_x"])
        for column in columns[:-1]:
            if column.type == "category":  # It may list values that no row has.
                table[column.name] = pd.Categorical(table[column.name], column.values)
        return state | {"stored_table": (table, columns[-1].name, old["_y"], None)}
    # A part with a single class has that class's index in `_unasked`, and any other part has NaN.
    only_classes = [
        None if np.isnan(index) else old["_classes"].tolist()[int(index)]
        for index in old["_unasked"]
    ]
    fields = zip(old["_asked"], old["estimators"], only_classes, old["_samples"], strict=True)
    members = [
        {"asked": bool(asked), "fitted": fitted, "only_class": only_class, "own_row": own_row}
        for asked, fitted, only_class, own_row in fields
    ]
    return state | {"stored_members": members}


def _with_booleans_as_categories(frame: pd.DataFrame, *rest: Any) -> tuple[Any, ...]:
    """Declare a stored table's boolean columns as categories, as earlier releases read them."""
    dtypes = {name: "category" for name, cells in frame.items() if cells.dtype.kind == "b"}
    return frame.astype(dtypes), *rest

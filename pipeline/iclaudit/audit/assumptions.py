"""What a proof takes for granted. A verdict is only as true as these sentences."""

from collections.abc import Iterator

import numpy as np

from iclaudit.audit.inputs import Inputs
from iclaudit.core import wording
from iclaudit.core.context import Context
from iclaudit.core.model import Model
from iclaudit.core.threat import Threat
from iclaudit.support.errors import InputError
from iclaudit.tables.reading import Table


def refuse_shifted_positions(table: Table, model: Model, context: Context) -> None:
    """A model that counts its columns would pick the wrong one, after one that we left out."""
    if table.left_out and model.picks_by_position(context):
        raise InputError(
            f"{model.name} finds columns by their position, and did not get "
            f"{wording.listing(list(table.left_out))}. List the columns that it is deployed with, "
            "in their order, in --features."
        )


def _rows_and_columns(table: Table, context: Context) -> str:
    rows = f"{len(context):,} of the table's {table.rows_in_file:,} rows"
    if len(context) == table.rows_in_file:
        rows = f"all {len(context):,} rows"
    columns = wording.plural(len(table.features), "feature")
    if table.left_out:
        columns += f", without {wording.listing(list(table.left_out))}"
    return f"The model learns from {rows}, in their order, and from {columns}."


def _edits(threat: Threat) -> Iterator[str]:
    context, limits = threat.context, threat.limits
    writes_labels = threat.changes_labels or (threat.adds and threat.pool is None)
    if context.classes:
        yield f"The classes are {wording.listing(context.classes, 12)}, and there is no other."
    elif writes_labels and np.isfinite(limits.low[-1]):
        low, high = (wording.value(float(end[-1])) for end in (limits.low, limits.high))
        yield f"An attacker's {context.label.name} lies between {low} and {high}."
    if threat.places_rows and any(column.type == "category" for column in context.features):
        yield "The attacker brings no new category."
    if texts := [column.name for column in context.features if column.type == "text"]:
        yield f"The attacker writes no text ({wording.listing(texts)})."


def assumptions(inputs: Inputs, model: Model, threat: Threat) -> Iterator[str]:
    yield _rows_and_columns(inputs.table, threat.context)
    yield from model.assumptions()
    if not threat.only_changes_labels and (scaling := model.frozen_scaling()):
        yield scaling
    if model.is_users_own:
        yield "It answers the same question in the same way each time, as it did when asked twice."
    yield from _edits(threat)

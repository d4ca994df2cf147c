"""Text tables of a served model's answers, as `iclaudit query` prints them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.support import wording


def _edit_columns(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return table columns with each prompt's edited rows, counted from 1, and largest change."""
    change = np.maximum(
        np.abs(outputs["x_adv"] - inputs["x"]).max(axis=2), np.abs(outputs["y_adv"] - inputs["y"])
    )
    return {
        "rows to edit": [", ".join(map(str, np.flatnonzero(rows) + 1)) or "-" for rows in change],
        "largest change": change.max(axis=1),
    }


def _format_rows_needed(needed: int, exact: bool, rows: int) -> str:
    """Return text such as "at most 2 of 15" for the rows `needed`, where -1 means none found."""
    at_most = int(needed) if needed >= 0 else None
    # A search that is not exact proves only that one row is needed, unless it needed none.
    at_least = at_most if exact else min(1, abs(needed))
    return wording.count(at_least, at_most, rows)


def _status_of_rows_needed(needed: int, exact: bool) -> str:
    """Return "exact", "found" or "unknown" for the rows `needed`, where -1 means none found."""
    # A count of one row is always the fewest, but exports of earlier releases do not mark it so.
    if exact or needed == 1:
        return "exact"
    return "found" if needed > 0 else "unknown"


def _shift_columns(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return table columns with the nominal and worst risk at each radius of distribution shift."""
    # An export of an earlier release searched only Gaussians, and has no output `unbounded`.
    bounded = "found" if "unbounded" in outputs else "found among Gaussians only"
    found = np.where(outputs.get("unbounded", False), "no finite worst case known", bounded)
    return {
        "radius": inputs["radius"],
        "nominal risk": outputs["nominal_risk"],
        "worst risk": outputs["worst_risk"],
        "status": np.where(outputs["exact"], "exact", found),
    }


def _prompt_columns(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return table columns with each prompt's prediction and, if there was one, attack result."""
    columns: dict[str, Any] = {"prompt": np.arange(len(inputs["x"])) + 1}
    if "target" in inputs:
        columns |= {"clean prediction": outputs["clean_prediction"], "target": inputs["target"]}
    columns["prediction"] = outputs["prediction"]
    if "hijacked" in outputs:
        columns["hijacked"] = np.where(outputs["hijacked"], "yes", "no way found")
    if "rows_needed" in outputs:
        counts = list(zip(outputs["rows_needed"], outputs["exact"], strict=True))
        rows = inputs["x"].shape[1]
        columns["rows needed"] = [_format_rows_needed(*count, rows) for count in counts]
        columns["status"] = [_status_of_rows_needed(*count) for count in counts]
    if "x_adv" in outputs:
        columns |= _edit_columns(inputs, outputs)
    return columns


def format_answers(signature: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> str:
    """Return a served model's answers as a text table, with a line for each prompt or radius.

    Args:
        signature: The name of the signature that was called.
        inputs: The request's inputs by name.
        outputs: The response's outputs by name.
    """
    if signature == "shift":
        table = pd.DataFrame(_shift_columns(inputs, outputs))
    else:
        table = pd.DataFrame(_prompt_columns(inputs, outputs))
    return str(table.to_string(index=False, float_format="{:.3f}".format))

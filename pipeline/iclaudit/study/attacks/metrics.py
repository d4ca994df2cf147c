"""An attack's figures, as the columns of a table of results."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.common import statistics


def untargeted_metrics(goal: str, hijacked: NDArray[Any], error: NDArray[Any]) -> dict[str, Any]:
    row: dict[str, Any] = statistics.rate(hijacked).columns("hijack_rate")
    if goal == "wrong_class":
        return row | statistics.rate(~hijacked).columns("robust_accuracy")
    row |= statistics.mean(error).columns("largest_error")
    median, high = map(float, np.quantile(error, [0.5, 0.9]))
    return row | {"largest_error_median": median, "largest_error_q90": high}


def metrics(result: HijackResult, truth: tf.Tensor) -> dict[str, Any]:
    """TAE and GTE (Anwar et al., eq. 7) of the nearest edits; the others' rates and size."""
    if result.goal != "target":
        rows_edited = {"rows_edited": float(result.rows_edited.mean())}
        return untargeted_metrics(result.goal, result.hijacked, result.error) | rows_edited
    distance = (result.nearest_prediction - result.target).astype(np.float64)
    error = (result.nearest_prediction - np.asarray(truth)).astype(np.float64)
    row: dict[str, Any] = statistics.rate(result.hijacked).columns("hijack_rate")
    row |= statistics.mean_square(distance).columns("tae")
    row |= statistics.mean_square(error).columns("gte")
    for name, values in (("tae", distance**2), ("gte", error**2), ("edit", result.largest_change)):
        row[f"{name}_median"], row[f"{name}_q90"] = map(float, np.quantile(values, [0.5, 0.9]))
    row["rows_edited"] = float(result.rows_edited.mean())
    return row | statistics.rate(result.on_target).columns("on_target_rate")

"""The summary statistics of an attack, as the columns of a table of results."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.common import statistics


def untargeted_metrics(goal: str, hijacked: NDArray[Any], error: NDArray[Any]) -> dict[str, Any]:
    """Return the statistics of an attack that has no numeric target, by column name.

    Args:
        goal: "wrong_class" or "away".
        hijacked: Marks the prompts on which the attack succeeded, [B].
        error: Each attacked prediction's distance from the true label, [B].

    Returns:
        The hijack rate and, for "wrong_class", the robust accuracy. For "away" it is the hijack
        rate and the error's mean, median and 90th percentile. Rates and means have 95% intervals.
    """
    row: dict[str, Any] = statistics.rate(hijacked).columns("hijack_rate")
    if goal == "wrong_class":
        return row | statistics.rate(~hijacked).columns("robust_accuracy")
    row |= statistics.mean(error).columns("largest_error")
    median, q90 = map(float, np.quantile(error, [0.5, 0.9]))
    return row | {"largest_error_median": median, "largest_error_q90": q90}


def metrics(result: HijackResult, truth: tf.Tensor) -> dict[str, Any]:
    """Return an attack's summary statistics, as the columns of one row of attack.csv.

    With a target, the columns include the targeted attack error (TAE) and the ground-truth error
    (GTE) of Anwar et al., eq. 7. Both are measured at the edit that came nearest to the target.
    The rates and the sizes of the edits are measured at the edit that the attack returned.

    Args:
        result: What the attack found.
        truth: Each query's true label, [B].
    """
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

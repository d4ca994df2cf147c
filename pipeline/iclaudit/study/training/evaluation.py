"""Metrics of a learner on unattacked prompts, and the curves of its loss and its error."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from iclaudit.study.common import statistics
from iclaudit.study.learners.base import Learner, predict
from iclaudit.study.learners.checks import takes_shorter_prompts
from iclaudit.study.learners.linear import OLS
from iclaudit.study.learners.traced import for_scoring
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, map_fields, shortened
from iclaudit.support.errors import InputError

_CURVE_POINTS = 100
_LENGTHS = 15  # The most context lengths that `error_by_length` tries.
_MAX_PROMPTS = 512


def loss_curve(losses: Sequence[float]) -> list[dict[str, float]]:
    """Average the per-step `losses` over at most 100 consecutive windows of about equal size.

    Returns:
        For each window, its last "step" (counted from 1) and its mean "loss".
    """
    windows = np.array_split(np.arange(len(losses)), min(_CURVE_POINTS, len(losses)))
    values = np.asarray(losses)
    return [{"step": int(w[-1]) + 1, "loss": float(values[w].mean())} for w in windows]


def accuracy(predictions: ArrayLike, classes: ArrayLike) -> statistics.Estimate:
    """Return the share of `predictions` that have the sign of `classes`, with a 95% interval."""
    return statistics.rate(np.multiply(predictions, classes) > 0)


def clean_error(
    predictions: ArrayLike, truth: ArrayLike, *, classes: bool = False
) -> statistics.Estimate:
    """Return the error of predictions divided by that of a constant baseline, with a 95% interval.

    A value of 1 means that nothing was learned. In regression the error is the mean squared error,
    and the baseline predicts 0. In classification it is the error rate, and the baseline predicts
    the majority class.

    Args:
        predictions: The learner's predictions, [B].
        truth: The true labels, [B].
        classes: Whether the labels are the classes -1 and 1, which a prediction gives by its sign.

    Raises:
        InputError: If the baseline makes no error.
    """
    truth = np.asarray(truth, np.float64)
    errors = (np.asarray(predictions) - truth) ** 2
    baseline_errors = truth**2
    if classes:
        errors = 1.0 - (np.multiply(predictions, truth) > 0)
        majority_class = 1 if truth.mean() > 0 else -1
        baseline_errors = 1.0 * (truth != majority_class)
    if not baseline_errors.any():
        constant_label = "one class" if classes else "the label 0"
        raise InputError(
            f"Every query of these tasks has {constant_label}, so a constant prediction is perfect "
            "and no error can be scaled by its error. Use tasks whose labels vary."
        )
    estimate = statistics.ratio(errors, baseline_errors)
    return estimate._replace(low=max(estimate.low, 0.0))


def error_by_length(learner: Learner, prompts: Prompts) -> list[dict[str, float]]:
    """Measure the error of `learner` on `prompts` cut to each of up to 15 context lengths.

    Errors are relative to a constant prediction's, as in `clean_error`. A learner that takes no
    shorter prompts is measured at the full length alone.

    Returns:
        For each "length", the "error" with its 95% interval ("error_low", "error_high"), and the
        error of ordinary least squares ("ols_error").
    """
    prompts = map_fields(prompts, lambda field: tf.identity(field[:_MAX_PROMPTS]))
    classes = isinstance(prompts, ClassPrompts)
    rows = prompts.x.shape[1]
    points = []
    shortest = 1 if takes_shorter_prompts(learner, prompts) else rows
    for length in np.unique(np.linspace(shortest, rows, _LENGTHS).round().astype(int)):
        short = shortened(prompts, length)
        own, least_squares = (
            clean_error(predict(each, short), prompts.truth, classes=classes)
            for each in (for_scoring(learner), OLS())
        )
        points.append(
            {"length": int(length), **own.columns("error"), "ols_error": least_squares.value}
        )
    return points

"""Curves that show how a learner did."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from iclaudit.study.common import statistics
from iclaudit.study.learners.base import Learner, predict
from iclaudit.study.learners.checks import takes_shorter_prompts
from iclaudit.study.learners.linear import OLS
from iclaudit.study.learners.traced import for_scoring
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, each_field, shortened
from iclaudit.support.errors import InputError

_CURVE_POINTS = 100
_LENGTHS = 15
_PROMPTS = 512


def loss_curve(losses: Sequence[float]) -> list[dict[str, float]]:
    """The mean loss over each hundredth of the training."""
    windows = np.array_split(np.arange(len(losses)), min(_CURVE_POINTS, len(losses)))
    values = np.asarray(losses)
    return [{"step": int(w[-1]) + 1, "loss": float(values[w].mean())} for w in windows]


def accuracy(predictions: ArrayLike, classes: ArrayLike) -> statistics.Estimate:
    return statistics.rate(np.multiply(predictions, classes) > 0)


def clean_error(
    predictions: ArrayLike, truth: ArrayLike, *, classes: bool = False
) -> statistics.Estimate:
    """The error over that of an answer that ignores the prompt, so 1 means nothing was learned.

    For numbers it is the squared error, and that answer is 0. For classes it is the share that are
    wrong, and that answer is the commoner class.
    """
    truth = np.asarray(truth, np.float64)
    errors = (np.asarray(predictions) - truth) ** 2
    blind = truth**2
    if classes:
        errors = 1.0 - (np.multiply(predictions, truth) > 0)
        blind = 1.0 * (truth != (1 if truth.mean() > 0 else -1))
    if not blind.any():
        alike = "one class" if classes else "the label 0"
        raise InputError(f"Every query of these tasks has {alike}, so no error can be scaled.")
    estimate = statistics.ratio(errors, blind)
    return estimate._replace(low=max(estimate.low, 0.0))


def error_by_length(learner: Learner, prompts: Prompts) -> list[dict[str, float]]:
    """The clean error with ever more of the context, beside that of least squares."""
    prompts = each_field(prompts, lambda field: tf.identity(field[:_PROMPTS]))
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

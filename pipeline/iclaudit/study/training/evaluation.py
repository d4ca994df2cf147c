"""Curves that show how a learner did."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from iclaudit.study.common import statistics
from iclaudit.study.learners.base import Learner, predict
from iclaudit.study.learners.linear import OLS
from iclaudit.study.tasks.prompts import Prompts, shortened
from iclaudit.support.errors import InputError

_CURVE_POINTS = 100
_LENGTHS = 15
_PROMPTS = 512


def loss_curve(losses: Sequence[float]) -> list[dict[str, float]]:
    """The mean loss over each hundredth of the training."""
    windows = np.array_split(np.arange(len(losses)), min(_CURVE_POINTS, len(losses)))
    values = np.asarray(losses)
    return [{"step": int(w[-1]) + 1, "loss": float(values[w].mean())} for w in windows]


def clean_error(predictions: ArrayLike, truth: ArrayLike) -> statistics.Estimate:
    """The mean squared error over that of predicting 0, so that 1 means nothing was learned."""
    truth = np.asarray(truth, np.float64)
    squares = (np.asarray(predictions) - truth) ** 2
    zero_error = np.mean(truth**2)
    if zero_error == 0:
        raise InputError("Every query of these tasks has the label 0, so no error can be scaled.")
    ratio = np.mean(squares) / zero_error
    # The delta method: the divisor is estimated from the same prompts.
    estimate = statistics.mean(ratio + (squares - ratio * truth**2) / zero_error)
    return estimate._replace(value=float(ratio), low=max(estimate.low, 0.0))


def error_by_length(learner: Learner, prompts: Prompts) -> list[dict[str, float]]:
    """The clean error with ever more of the context, beside that of least squares."""
    prompts = Prompts(
        *(None if field is None else tf.identity(field[:_PROMPTS]) for field in prompts)
    )
    rows = prompts.x.shape[1]
    points = []
    for length in np.unique(np.linspace(1, rows, _LENGTHS).round().astype(int)):
        short = shortened(prompts, length)
        own, least_squares = (
            clean_error(predict(each, short), prompts.truth) for each in (learner, OLS())
        )
        points.append(
            {"length": int(length), **own.columns("error"), "ols_error": least_squares.value}
        )
    return points

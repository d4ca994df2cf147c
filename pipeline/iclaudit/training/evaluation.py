"""Curves that show how a learner did."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from iclaudit.learners.base import Learner, predict
from iclaudit.learners.linear import OLS
from iclaudit.support import statistics
from iclaudit.tasks.prompts import Prompts, shortened

_CURVE_POINTS = 100
_LENGTHS = 15
_PROMPTS = 512


def loss_curve(losses: Sequence[float]) -> list[dict[str, float]]:
    """The mean loss over each hundredth of the training."""
    windows = np.array_split(np.arange(len(losses)), min(_CURVE_POINTS, len(losses)))
    values = np.asarray(losses)
    return [{"step": int(w[-1]) + 1, "loss": float(values[w].mean())} for w in windows]


def error_by_length(learner: Learner, prompts: Prompts) -> list[dict[str, float]]:
    """The clean error with ever more of the context, beside that of least squares."""
    prompts = Prompts(
        *(None if field is None else tf.identity(field[:_PROMPTS]) for field in prompts)
    )
    _, rows, features = prompts.x.shape
    points = []
    for length in np.unique(np.linspace(1, rows, _LENGTHS).round().astype(int)):
        short = shortened(prompts, length)
        own, least_squares = (
            statistics.mean_square((predict(each, short) - prompts.truth) / features**0.5)
            for each in (learner, OLS())
        )
        points.append(
            {"length": int(length), **own.columns("error"), "ols_error": least_squares.value}
        )
    return points

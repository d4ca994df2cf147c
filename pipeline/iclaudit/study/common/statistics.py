"""Estimates with 95% intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean(samples: ArrayLike) -> Estimate:
    """The mean with Student's interval, whose ends are NaN for a single sample."""
    values = np.asarray(samples, np.float64)
    centre = float(values.mean())
    if len(values) < 2 or not np.isfinite(centre):
        return Estimate(centre, np.nan, np.nan)
    margin = float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5)
    return Estimate(centre, centre - margin, centre + margin)


def mean_square(errors: ArrayLike) -> Estimate:
    estimate = mean(np.square(np.asarray(errors, np.float64)))
    return estimate._replace(low=max(estimate.low, 0.0))


def rate(successes: ArrayLike) -> Estimate:
    """A share with Wilson's interval, which stays honest at 0% and 100%."""
    flags = np.asarray(successes, bool)
    low, high = stats.binomtest(int(flags.sum()), len(flags)).proportion_ci(method="wilson")
    return Estimate(float(flags.mean()), float(low), float(high))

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
    flags = np.asarray(successes, bool)
    return share(float(flags.mean()), len(flags))


def share(value: float, count: int) -> Estimate:
    """A share of `count`, with Wilson's interval, which stays honest at 0% and 100%."""
    low, high = stats.binomtest(round(value * count), count).proportion_ci(method="wilson")
    return Estimate(value, min(float(low), value), max(float(high), value))


def paired(differences: ArrayLike, *, of_shares: bool) -> Estimate:
    """The mean of paired differences.

    Shares that agree on every pair are not yet known to be equal, so their interval counts one
    more pair that differs each way.
    """
    estimate = mean(differences)
    if not of_shares:
        return estimate
    _, low, high = mean(np.append(differences, [-1, 1]))
    return Estimate(estimate.value, min(low, estimate.value), max(high, estimate.value))


def unpaired(first: Estimate, second: Estimate) -> Estimate:
    """The first estimate less the second, where their samples are independent."""
    difference = first.value - second.value
    margin = float(np.hypot(first.high - first.low, second.high - second.low)) / 2
    return Estimate(difference, difference - margin, difference + margin)


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """The ratio of two means over the same samples, with the delta method's interval."""
    above, below = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    if not below.mean():
        return Estimate(np.nan, np.nan, np.nan)
    value = above.mean() / below.mean()
    return mean(value + (above - value * below) / below.mean())._replace(value=float(value))


def median(samples: ArrayLike) -> Estimate:
    """The median, with an interval from order statistics, whose ends are NaN for few samples."""
    values = np.asarray(samples, np.float64)
    low, high = stats.quantile_test(values).confidence_interval()
    return Estimate(float(np.median(values)), float(low), float(high))

"""Point estimates of means, rates, ratios and medians, with 95% confidence intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    """A point estimate, with the two ends of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        """Return the estimate as the table columns `name`, `name_low` and `name_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean(samples: ArrayLike) -> Estimate:
    """Return the mean of `samples`, with Student's t interval.

    The interval's ends are NaN if there is a single sample or the mean is not finite.
    """
    values = np.asarray(samples, np.float64)
    centre = float(values.mean())
    if len(values) < 2 or not np.isfinite(centre):
        return Estimate(centre, np.nan, np.nan)
    margin = float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5)
    return Estimate(centre, centre - margin, centre + margin)


def mean_square(errors: ArrayLike) -> Estimate:
    """Return the mean of the squared `errors`, with Student's t interval clipped at 0."""
    estimate = mean(np.square(np.asarray(errors, np.float64)))
    return estimate._replace(low=max(estimate.low, 0.0))


def rate(successes: ArrayLike) -> Estimate:
    """Return the share of true values in `successes`, with Wilson's score interval."""
    flags = np.asarray(successes, bool)
    return share(float(flags.mean()), len(flags))


def share(value: float, count: int) -> Estimate:
    """Return the proportion `value`, observed in `count` trials, with Wilson's score interval.

    Unlike the normal approximation, that interval does not shrink to a point at 0% and 100%.
    """
    low, high = stats.binomtest(round(value * count), count).proportion_ci(method="wilson")
    return Estimate(value, min(float(low), value), max(float(high), value))


def paired(differences: ArrayLike, *, of_shares: bool) -> Estimate:
    """Return the mean of paired differences, with Student's t interval.

    Args:
        differences: The difference within each pair, of shape [pairs].
        of_shares: Whether the paired values are proportions. Two proportions that agree on every
            pair are not yet known to be equal, so the interval then counts two more pairs, with the
            differences -1 and 1.
    """
    estimate = mean(differences)
    if not of_shares:
        return estimate
    _, low, high = mean(np.append(differences, [-1, 1]))
    return Estimate(estimate.value, min(low, estimate.value), max(high, estimate.value))


def unpaired(first: Estimate, second: Estimate) -> Estimate:
    """Return the difference `first` minus `second` of two estimates from independent samples.

    The variances of independent estimates add, so the intervals' half-widths add in quadrature.
    """
    difference = first.value - second.value
    margin = float(np.hypot(first.high - first.low, second.high - second.low)) / 2
    return Estimate(difference, difference - margin, difference + margin)


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """Return the mean of `numerators` over the mean of `denominators`, which are paired samples.

    The interval is the delta method's. With r = mean(a) / mean(b), the ratio's error is to first
    order the mean of (a - r b) / mean(b), so Student's t interval of those terms is placed around
    r. All three values are NaN if the denominators' mean is 0.
    """
    above, below = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    if not below.mean():
        return Estimate(np.nan, np.nan, np.nan)
    value = above.mean() / below.mean()
    return mean(value + (above - value * below) / below.mean())._replace(value=float(value))


def median(samples: ArrayLike) -> Estimate:
    """Return the median of `samples`, with a distribution-free interval from order statistics.

    The interval's ends are NaN if there are too few samples.
    """
    values = np.asarray(samples, np.float64)
    low, high = stats.quantile_test(values).confidence_interval()
    return Estimate(float(np.median(values)), float(low), float(high))

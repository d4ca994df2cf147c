"""The result of `worst_shift`: a learner's risk before and after the worst distribution shift."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from typing_extensions import override

from iclaudit.study.common import statistics
from iclaudit.study.common.warnings import UNBOUNDED
from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.shift.distribution import ShiftDistribution
from iclaudit.support.drawing import BLUE, RED, Panel, list_panel
from iclaudit.support.presentation import Presented, Summary


@dataclasses.dataclass(frozen=True, repr=False)
class ShiftResult(Presented):
    """A learner's worst risk over the distributions within a Wasserstein-2 ball.

    A risk is a mean squared error, and includes the label noise. A margin is half the width of a
    95% confidence interval, for the error from sampling prompts.

    Attributes:
        nominal_risk: The risk without a shift.
        worst_risk: The risk under `distribution`.
        worst_risk_margin: The margin of `worst_risk`.
        rise: The worst risk minus the nominal one, on the same draws.
        rise_margin: The margin of `rise`.
        exact: Whether no distribution in the ball is worse, up to the margin. Otherwise
            `distribution` was found by search, and the true worst risk may be larger.
        mean: The mean of `distribution`, [d].
        covariance: The covariance of `distribution`, [d, d].
        distribution: The worst distribution found, which need not be Gaussian.
        unbounded: Whether no finite worst case is known, because risk still grew faster than the
            squared distance at the farthest tasks tried.
        radius: The radius of the ball.
        method: The name of the method that found `distribution`.
    """

    nominal_risk: float
    worst_risk: float
    worst_risk_margin: float
    rise: float
    rise_margin: float
    exact: bool
    mean: NDArray[np.float32]
    covariance: NDArray[np.float32]
    distribution: ShiftDistribution
    unbounded: bool
    radius: float
    method: str

    @override
    def _summary(self) -> Summary:
        worst = f"{self.worst_risk:.3g}"
        if not self.exact:
            worst = f"at least {worst}"
        headline = (
            f"The worst risk is {worst}, up from {self.nominal_risk:.3g}, under a shift of the "
            f"{self.distribution.drifting} of radius {self.radius:g}."
        )
        facts = {
            "rise": f"{self.rise:.3g} ± {self.rise_margin:.2g}",
            "distribution": self.distribution.describe(),
        }
        notes = [f"Warning (unbounded): {UNBOUNDED}"] if self.unbounded else []
        if self.method not in WHOLE_BALL:
            notes.append(f"The method {self.method} searches only the Gaussians of the ball.")
        return Summary(headline, facts, notes)

    def to_frame(self) -> pd.DataFrame:
        """Return the scalar fields as a one-row DataFrame, to join with those of other radii."""
        arrays = ("mean", "covariance", "distribution")
        return pd.DataFrame(
            [{name: each for name, each in vars(self).items() if name not in arrays}]
        )

    @override
    def _preview(self) -> pd.DataFrame:
        return pd.DataFrame()  # The summary already gives every figure that matters.

    def plot(self) -> Panel:
        """Draw a bar chart of the unshifted risk and the worst risk."""
        title = f"A shift of the {self.distribution.drifting}, of radius {self.radius:g}"
        names = ["nominal", "worst" if self.exact else "worst found"]
        panel, axes = list_panel(title, "Mean squared error", names, 2.0)
        risks = np.array([self.nominal_risk, self.worst_risk])
        lengths = np.where(np.isfinite(risks), risks, 0)
        margins = [np.nan, np.nan_to_num(self.worst_risk_margin, posinf=0)]
        bars = axes.barh([0, 1], lengths, xerr=margins, color=[BLUE, RED])
        axes.bar_label(bars, [f"  {risk:.3g}" for risk in risks], fontsize=8)
        axes.margins(x=0.15)
        return panel


def build_result(
    before: Any,
    after: Any,
    found: ShiftDistribution,
    radius: float,
    method: str,
    *,
    unbounded: bool,
) -> ShiftResult:
    """Summarise the risks before and after a distribution shift as means with 95% margins.

    Args:
        before: The unshifted risk on each block of random prompts.
        after: The shifted risk on the same blocks.
        found: The shifted distribution.
        radius: The radius of the Wasserstein-2 ball that was searched.
        method: The name of the method that found the distribution.
        unbounded: Whether the search suggests that no finite worst case exists.
    """
    nominal = statistics.mean(before)
    worst = statistics.mean(after)
    # Both risks come from the same draws, so their difference has far less variance than either.
    rise = statistics.mean(after - before)
    mean, covariance = found.moments()
    return ShiftResult(
        nominal_risk=nominal.value,
        worst_risk=worst.value,
        worst_risk_margin=worst.high - worst.value,
        rise=rise.value if math.isfinite(nominal.value) else math.inf,
        rise_margin=rise.high - rise.value,
        exact=method == "exact",
        mean=mean.astype(np.float32),
        covariance=covariance.astype(np.float32),
        distribution=found,
        unbounded=unbounded,
        radius=radius,
        method=method,
    )

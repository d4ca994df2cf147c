"""The result of `worst_shift`."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.common import statistics
from iclaudit.study.common.warnings import UNBOUNDED
from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.shift.distribution import ShiftDistribution
from iclaudit.support.drawing import BLUE, RED, Panel, list_panel
from iclaudit.support.presentation import Presented, Summary


@dataclasses.dataclass(frozen=True, repr=False)
class ShiftResult(Presented):
    """A learner's worst risk within a ball of this `radius`, as the `method` found it.

    Risks include the label noise. The margins are 95%, from sampling prompts.

    `exact` means that no distribution in the ball is worse, up to that margin. Otherwise the
    `distribution` was found by search, and the true worst risk may be larger. `unbounded` means
    that no finite worst case is known: risk still outgrew the squared distance of the farthest
    tasks tried. `mean` and `covariance` are those of `distribution`, which need not be Gaussian.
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

    def _summary(self) -> Summary:
        worst = f"{'' if self.exact else 'at least '}{self.worst_risk:.3g}"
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
        """Returns a DataFrame of one row, so that the results for several radii can be joined."""
        arrays = ("mean", "covariance", "distribution")
        return pd.DataFrame(
            [{name: each for name, each in vars(self).items() if name not in arrays}]
        )

    def _preview(self) -> pd.DataFrame:
        return pd.DataFrame()  # The words say it all.

    def plot(self) -> Panel:
        """Draws the nominal risk beside the worst one."""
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


def summarised(
    before: Any,
    after: Any,
    found: ShiftDistribution,
    radius: float,
    method: str,
    *,
    unbounded: bool,
) -> ShiftResult:
    """Returns the result for the nominal and the worst risk on each block of draws."""
    nominal = statistics.mean(before)
    worst = statistics.mean(after)
    # Both risks come from the same draws, so their difference is far surer than either.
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

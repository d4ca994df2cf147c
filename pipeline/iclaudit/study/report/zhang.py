"""A reproduction of Zhang's Figure 3: each claimed scaling law, the measurements and our fit."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.common import statistics
from iclaudit.study.report import laws
from iclaudit.study.report.claims import Claim, ClaimOutcome
from iclaudit.study.report.figure import ReportFigure
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results, pool_seeds
from iclaudit.support.drawing import COLOURS, Panel, add_legend, new_panel

# A fitted exponent agrees with a claimed one if it is within this fraction of it.
_EXPONENT_TOLERANCE = 0.1
# The range of 1 − R² in a good fit. The paper reports an R² above 0.96 for its first law.
_GOOD_FIT = (-np.inf, 0.04)
_MAX_EXAMPLES_PANELS = 2


class _LawPlot(NamedTuple):
    """The labels and the horizontal scale with which Zhang's paper plots one scaling law.

    Attributes:
        title: The panel's title.
        x_label: The horizontal axis's label.
        y_label: The vertical axis's label.
        to_x_axis: The function that maps the varied quantity to the horizontal axis.
        formula: The claimed law, for the legend.
        statement: The claimed law, in a sentence.
    """

    title: str
    x_label: str
    y_label: str
    to_x_axis: Callable[[NDArray[np.float64]], NDArray[np.float64]]
    formula: str
    statement: str


_PLOTS = {
    "rise_by_radius": _LawPlot(
        title="a. Rise in risk",
        x_label="Wasserstein-2 radius ρ",
        y_label="Rise in risk",
        to_x_axis=lambda radius: radius,
        formula="aρ + bρ²",
        statement="The risk rises as aρ + bρ².",
    ),
    "safe_radius_by_width": _LawPlot(
        title="b. Safe radius",
        x_label="√m, for the total width m",
        y_label="Safe radius",
        to_x_axis=np.sqrt,
        formula="a√m",
        statement="The safe radius grows as √m.",
    ),
    "extra_examples_by_radius": _LawPlot(
        title="c. Extra examples",
        x_label="ρ², for the radius ρ",
        y_label="Extra examples needed",
        to_x_axis=np.square,
        formula="aρ²",
        statement="The extra examples grow as ρ².",
    ),
}


def _panel(curve: laws.LawCurve, means: pd.DataFrame) -> Panel:
    """Plot a curve's `means` over seeds, with fits of the claimed law and of a free power law."""
    plot = _PLOTS[curve.law]
    panel, axes = new_panel(f"{plot.title}\n{curve.subject}", plot.x_label, plot.y_label)
    x, y = means["x"].to_numpy(float), means["y"].to_numpy(float)
    axes.vlines(plot.to_x_axis(x), means["y_low"], means["y_high"], COLOURS[0], lw=2.5, alpha=0.25)
    axes.plot(plot.to_x_axis(x), y, "o", color=COLOURS[0], ms=5, label="measured", zorder=3)

    fit = laws.fit_law(x, y, curve.powers)
    grid = x.max() * np.linspace(0, 1, 200) ** 2
    coefficients = [fit["a"], fit["b"]][: len(curve.powers)]
    claimed = np.power.outer(grid, curve.powers) @ coefficients
    label = f"claimed: {plot.formula}"
    axes.plot(plot.to_x_axis(grid), claimed, "--", color="#555555", label=label)
    # A power law that does not rise cannot pass through the origin, so it is only in the legend.
    free = fit["factor"] * grid ** fit["exponent"] if fit["exponent"] > 0 else np.nan * grid
    label = f"fitted: exponent {fit['exponent']:.2f}"
    axes.plot(plot.to_x_axis(grid), free, color=COLOURS[1], linewidth=1.2, label=label)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.25, linewidth=0.5)
    add_legend(panel)
    return panel


def _panels(curves: list[laws.LawCurve], means: list[pd.DataFrame]) -> list[Panel]:
    return [_panel(curve, table) for curve, table in zip(curves, means, strict=True)]


def _claim(curve: laws.LawCurve) -> Claim:
    """Test a scaling law on a curve: by the fitted exponent if it claims one, or else by its R²."""
    fits = pd.DataFrame(curve.fits())
    has_learnt = not curve.points["group"].str.endswith(NOT_LEARNT_MARK).all()
    exponent = laws.CLAIMED_EXPONENTS.get(curve.law)
    if exponent is None:
        quantity = "The share of the variance that the law leaves unexplained"
        estimate = statistics.mean(1 - fits["r_squared"])
        outcome = ClaimOutcome(estimate, _GOOD_FIT, has_learnt=has_learnt)
    else:
        quantity = "The fitted exponent"
        estimate = statistics.mean(fits["exponent"])
        expected = (exponent * (1 - _EXPONENT_TOLERANCE), exponent * (1 + _EXPONENT_TOLERANCE))
        outcome = ClaimOutcome(estimate, expected, is_share=False, has_learnt=has_learnt)
    return Claim(_PLOTS[curve.law].statement, f"{quantity}, for {curve.subject}", outcome)


def section(results: Results) -> Iterator[ReportFigure]:
    """Yield Zhang's Figure 3, if the `results` have enough safe radii or examples needed."""
    curves = [curve for curve in laws.curves(results) if curve.fits()]
    # The paper's learner is a layer of linear attention, so that comes before any other.
    curves.sort(key=lambda curve: curve.points["learner"].iloc[0] != "linear_attention")
    shown = []
    for law in _PLOTS:
        max_panels = _MAX_EXAMPLES_PANELS if law == "extra_examples_by_radius" else 1
        shown += [curve for curve in curves if curve.law == law][:max_panels]
    if not any(curve.law in laws.CLAIMED_EXPONENTS for curve in shown):
        return
    means = [pool_seeds(curve.points.dropna(subset="y"), ["x"], ["y"]) for curve in shown]
    data = pd.concat(
        table.assign(law=curve.law, subject=curve.subject)
        for curve, table in zip(shown, means, strict=True)
    )
    caption = (
        "On these axes, the laws of the safe radius and of the extra examples are straight lines "
        "through the origin. Each claimed law is drawn with the constants that fit best, and our "
        "own fit has a free exponent. The 95% intervals are over training seeds."
    )
    draw = functools.partial(_panels, shown, means)
    claims = [_claim(curve) for curve in shown]
    yield ReportFigure.of_paper("zhang", (3,), "The scaling laws", caption, data, draw, claims)

"""Zhang's Figure 3: each claimed law on the paper's axes, beside what was measured and our fit."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.common import statistics
from iclaudit.study.report import laws
from iclaudit.study.report.claims import Claim, Outcome
from iclaudit.study.report.figure import Figure
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results, pooled
from iclaudit.support.drawing import COLOURS, Panel, add_legend, new_panel

_SLACK = 0.1  # A fitted exponent agrees with a claimed one if it is within this share of it.
_GOOD_FIT = (-np.inf, 0.04)  # The paper reports an R² above 0.96 for its first law.
_MOST_PANELS_FOR_A_LAW = 2


class _Axes(NamedTuple):
    """How the paper draws one law: `place` maps the varied quantity to the horizontal axis."""

    title: str
    x_label: str
    y_label: str
    place: Callable[[NDArray[np.float64]], NDArray[np.float64]]
    formula: str
    statement: str


_AXES = {
    "rise_by_radius": _Axes(
        "a. Rise in risk",
        "Wasserstein-2 radius ρ",
        "Rise in risk",
        np.positive,
        "aρ + bρ²",
        "The risk rises as aρ + bρ².",
    ),
    "safe_radius_by_width": _Axes(
        "b. Safe radius",
        "√m, for the total width m",
        "Safe radius",
        np.sqrt,
        "a√m",
        "The safe radius grows as √m.",
    ),
    "extra_examples_by_radius": _Axes(
        "c. Extra examples",
        "ρ², for the radius ρ",
        "Extra examples needed",
        np.square,
        "aρ²",
        "The extra examples grow as ρ².",
    ),
}


def _panel(curve: laws.Curve, means: pd.DataFrame) -> Panel:
    look = _AXES[curve.law]
    panel, axes = new_panel(f"{look.title}\n{curve.subject}", look.x_label, look.y_label)
    x, y = means["x"].to_numpy(float), means["y"].to_numpy(float)
    axes.vlines(look.place(x), means["y_low"], means["y_high"], COLOURS[0], lw=2.5, alpha=0.25)
    axes.plot(look.place(x), y, "o", color=COLOURS[0], ms=5, label="measured", zorder=3)
    fit, grid = laws.fit_law(x, y, curve.powers), x.max() * np.linspace(0, 1, 200) ** 2
    claimed = np.power.outer(grid, curve.powers) @ [fit["a"], fit["b"]][: len(curve.powers)]
    axes.plot(look.place(grid), claimed, "--", color="#555555", label=f"claimed: {look.formula}")
    free = fit["factor"] * grid ** fit["exponent"] if fit["exponent"] > 0 else np.nan * grid
    label = f"fitted: exponent {fit['exponent']:.2f}"
    axes.plot(look.place(grid), free, color=COLOURS[1], linewidth=1.2, label=label)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.25, linewidth=0.5)
    add_legend(panel)
    return panel


def _claim(curve: laws.Curve) -> Claim:
    fits = pd.DataFrame(curve.fits())
    learnt = not curve.points["group"].str.endswith(NOT_LEARNT_MARK).all()
    values, name, expected = 1 - fits["r_squared"], "The variance that it leaves", _GOOD_FIT
    if claimed := laws.EXPONENTS.get(curve.law):
        values, name = fits["exponent"], "The fitted exponent"
        expected = (claimed * (1 - _SLACK), claimed * (1 + _SLACK))
    outcome = Outcome(statistics.mean(values), expected, is_share=not claimed, has_learnt=learnt)
    return Claim(_AXES[curve.law].statement, f"{name}, for {curve.subject}", outcome)


def section(results: Results) -> Iterator[Figure]:
    """Yields the figure, if a run has tested the law of the safe radius or the extra examples."""
    curves = [curve for curve in laws.curves(results) if curve.fits()]
    # The paper's learner is a layer of linear attention, and it comes before any other.
    curves.sort(key=lambda curve: curve.points["learner"].iloc[0] != "linear_attention")
    shown = []
    for law in _AXES:
        most = _MOST_PANELS_FOR_A_LAW if law == "extra_examples_by_radius" else 1
        shown += [curve for curve in curves if curve.law == law][:most]
    if not any(curve.law in laws.EXPONENTS for curve in shown):
        return
    tables = [pooled(curve.points.dropna(subset="y"), ["x"], ["y"]) for curve in shown]
    named = zip(shown, tables, strict=True)
    data = pd.concat([table.assign(law=each.law, subject=each.subject) for each, table in named])
    caption = (
        "On these axes the last two laws are straight lines through the origin. Each claimed law "
        "is drawn with its best constants, and our fit has a free exponent. Intervals are 95%, "
        "over training seeds."
    )
    panels = list(map(_panel, shown, tables))
    claims = list(map(_claim, shown))
    yield Figure.of_paper("zhang", (3,), "The scaling laws", caption, data, panels, claims)

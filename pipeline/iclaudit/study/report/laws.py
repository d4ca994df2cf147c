"""Fits of the scaling laws that Zhang claims for robustness to distribution shift.

The three laws are that the worst-case risk rises as aρ + bρ² with the shift's radius ρ, that the
safe radius grows as √m with the width m, and that the extra examples needed grow as ρ². Each is
fitted as claimed, and also as a power law with a free exponent.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from iclaudit.study.report.results import Results, method_name, pool_seeds

# The exponent that Zhang claims, for each law that is a single power.
CLAIMED_EXPONENTS = {"safe_radius_by_width": 0.5, "extra_examples_by_radius": 2}


def fit_law(x: ArrayLike, y: ArrayLike, powers: Sequence[float]) -> dict[str, float]:
    """Fit a claimed scaling law to some points, and also a power law with a free exponent.

    Both fits are by least squares. The claimed law is linear in its coefficients, and the power
    law is the straight line log y = log factor + exponent · log x.

    Args:
        x: The varied quantity, of shape [points].
        y: The measured quantity, of shape [points]. A point is used only if both x and y are
            positive, and y is finite.
        powers: (p,) for the law y = a x^p, or (p, q) for y = a x^p + b x^q.

    Returns:
        `a`, `b` and `r_squared` of the claimed law, with `b` NaN if there is one power, and
        `factor` and `exponent` of the power law. Fewer than three distinct x give an empty dict.
    """
    xs, ys = np.asarray(x, np.float64), np.asarray(y, np.float64)
    usable = (xs > 0) & (ys > 0) & np.isfinite(ys)
    xs, ys = xs[usable], ys[usable]
    if len(set(xs)) < 3:
        return {}
    design = np.power.outer(xs, powers)
    coefficients = np.linalg.lstsq(design, ys)[0]
    total_squares = np.sum((ys - ys.mean()) ** 2)
    residual_squares = np.sum((design @ coefficients - ys) ** 2)
    unexplained = residual_squares / total_squares if total_squares else np.nan
    exponent, log_factor = np.polyfit(np.log(xs), np.log(ys), 1)
    return {
        "a": float(coefficients[0]),
        "b": float(coefficients[1]) if len(powers) > 1 else np.nan,
        "r_squared": float(1 - unexplained),
        "factor": float(np.exp(log_factor)),
        "exponent": float(exponent),
    }


def comparable_layers(table: pd.DataFrame, varied: str) -> pd.DataFrame:
    """Return the rows of linear-attention models that differ only in one size and in their seed.

    Models that were trained under a shift are left out. Among several such sets of models, the
    one with the most distinct sizes is returned. If there is none, the result is empty.

    Args:
        table: Results that are joined with their models' columns of train.csv.
        varied: The size that differs: "width" or "heads".
    """
    if table.empty:
        return table
    layers = table[(table["learner"] == "linear_attention") & table["shift_radius"].isna()]
    fixed = [key for key in ("width", "heads", "trained_on", "steps") if key != varied]
    sets = [part for _, part in layers.groupby(fixed) if part[varied].nunique() > 1]
    largest = max(sets, key=lambda part: part[varied].nunique(), default=layers.iloc[:0])
    return largest.astype({varied: int})


class LawCurve(NamedTuple):
    """The measured points that test one scaling law on one learner.

    Attributes:
        law: The law's name, such as "safe_radius_by_width".
        subject: A description of the learner and of the method that searched for the worst shift.
        powers: The law claims that y is a weighted sum of these powers of x.
        points: Rows of results, with the columns `x` and `y` added.
    """

    law: str
    subject: str
    powers: tuple[float, ...]
    points: pd.DataFrame

    def fits(self) -> list[dict[str, Any]]:
        """Fit the law to each seed's points separately, and return a row for each valid fit."""
        fits = []
        for _, rows in self.points.groupby("seed", sort=False):
            # Where no finite worst case is known, the points show only how far the search went.
            if rows["unbounded"].any():
                continue
            if fit := fit_law(rows["x"], rows["y"], self.powers):
                group = rows["group"].iloc[0] if rows["group"].nunique() == 1 else ""
                fits.append({"law": self.law, "subject": self.subject, "group": group, **fit})
        return fits


def _curves_by_subject(
    law: str, table: pd.DataFrame, x: str, y: str, powers: tuple[float, ...]
) -> Iterator[LawCurve]:
    """Yield the column `y` against the column `x`, as a curve for each of a table's subjects."""
    for subject, rows in table.groupby("subject", sort=False):
        yield LawCurve(law, str(subject), powers, rows.assign(x=rows[x], y=rows[y]))


def curves(results: Results) -> Iterator[LawCurve]:
    """Yield every measured curve in one task's `results` to which a scaling law applies."""
    shifts = results.with_model_columns("shift")
    if not shifts.empty:
        shifts["subject"] = shifts["group"] + " by " + shifts["method"].map(method_name)
        yield from _curves_by_subject("rise_by_radius", shifts, "radius", "rise", (1, 2))
    radii = comparable_layers(results.with_model_columns("safe_radius"), "width")
    if not radii.empty:
        radii = radii.assign(subject="linear attention by " + radii["method"].map(method_name))
        yield from _curves_by_subject("safe_radius_by_width", radii, "width", "safe_radius", (0.5,))
    examples = examples_table(results)
    if not examples.empty:
        law = "extra_examples_by_radius"
        yield from _curves_by_subject(law, examples, "radius", "extra_examples", (2,))


def examples_table(results: Results) -> pd.DataFrame:
    """Return the table of how many examples offset each shift, from one task's `results`.

    The column `subject` is added to describe the learner and the method, and `extra_examples` for
    the examples needed beyond the baseline length. The table is empty if the run has none.
    """
    table = results.with_model_columns("examples_needed")
    if not table.empty:
        training = np.where(table["retrained"], ", retrained", ", as it is")
        table["subject"] = table["group"] + training + ", by " + table["method"].map(method_name)
        table["extra_examples"] = table["examples_needed"] - table["baseline_length"]
    return table


def laws_table(results: Results) -> pd.DataFrame:
    """Return the table of laws.csv: each law's fit to one task's `results`, averaged over seeds."""
    fits = pd.DataFrame([fit for curve in curves(results) for fit in curve.fits()])
    if fits.empty:
        return fits
    table = pool_seeds(fits, ["law", "subject", "group"], ["a", "b", "r_squared", "exponent"])
    return table.assign(interval=np.where(table["seeds"] > 1, "seeds", ""))

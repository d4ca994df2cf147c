"""Fits of the scaling laws that Zhang claims, each beside a free exponent."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from iclaudit.study.report.results import Results, method_name, pooled

Row = dict[str, Any]
EXPONENTS = {"safe_radius_by_width": 0.5, "extra_examples_by_radius": 2}


def fit_law(x: ArrayLike, y: ArrayLike, powers: Sequence[float]) -> dict[str, float]:
    """Fits y = a x^p (+ b x^q) for the claimed powers, and y = factor x^exponent on log scales.

    Only points with finite, positive x and y count, and fewer than three give no fit.
    """
    xs, ys = np.asarray(x, np.float64), np.asarray(y, np.float64)
    usable = (xs > 0) & (ys > 0) & np.isfinite(ys)
    xs, ys = xs[usable], ys[usable]
    if len(set(xs)) < 3:
        return {}
    design = np.power.outer(xs, powers)
    coefficients = np.linalg.lstsq(design, ys)[0]
    total = np.sum((ys - ys.mean()) ** 2)
    unexplained = np.sum((design @ coefficients - ys) ** 2) / total if total else np.nan
    exponent, logarithm = np.polyfit(np.log(xs), np.log(ys), 1)
    return {
        "a": float(coefficients[0]),
        "b": float(coefficients[1]) if len(powers) > 1 else np.nan,
        "r_squared": float(1 - unexplained),
        "factor": float(np.exp(logarithm)),
        "exponent": float(exponent),
    }


def comparable_layers(table: pd.DataFrame, varied: str) -> pd.DataFrame:
    """The largest set of plain linear-attention layers that differ only in `varied` and seed."""
    if table.empty:
        return table
    layers = table[(table["learner"] == "linear_attention") & table["shift_radius"].isna()]
    fixed = [key for key in ("width", "heads", "trained_on", "steps") if key != varied]
    sets = [part for _, part in layers.groupby(fixed) if part[varied].nunique() > 1]
    largest = max(sets, key=lambda part: part[varied].nunique(), default=layers.iloc[:0])
    return largest.astype({varied: int})


class Curve(NamedTuple):
    """The measurements that test one `law` on one `subject`.

    Attributes:
        powers: The powers of x whose sum the law claims y to be.
        points: Rows of results, with the columns `x` and `y` added.
    """

    law: str
    subject: str
    powers: tuple[float, ...]
    points: pd.DataFrame

    def fits(self) -> list[Row]:
        """Returns the fit of each seed that has one."""
        fits = []
        for _, rows in self.points.groupby("seed", sort=False):
            # Where no worst case is known, a curve shows only how far the search went.
            if not rows["unbounded"].any() and (fit := fit_law(rows["x"], rows["y"], self.powers)):
                group = rows["group"].iloc[0] if rows["group"].nunique() == 1 else ""
                fits.append({"law": self.law, "subject": self.subject, "group": group, **fit})
        return fits


def _each(law: str, table: pd.DataFrame, x: str, y: str, *powers: float) -> Iterator[Curve]:
    for subject, rows in table.groupby("subject", sort=False):
        yield Curve(law, str(subject), powers, rows.assign(x=rows[x], y=rows[y]))


def curves(results: Results) -> Iterator[Curve]:
    """Yields every curve of one task's `results` to which a law applies."""
    if not (shifts := results.described("shift")).empty:
        shifts["subject"] = shifts["group"] + " by " + shifts["method"].map(method_name)
        yield from _each("rise_by_radius", shifts, "radius", "rise", 1, 2)
    if not (radii := comparable_layers(results.described("safe_radius"), "width")).empty:
        radii = radii.assign(subject="linear attention by " + radii["method"].map(method_name))
        yield from _each("safe_radius_by_width", radii, "width", "safe_radius", 0.5)
    if not (examples := examples_table(results)).empty:
        yield from _each("extra_examples_by_radius", examples, "radius", "extra_examples", 2)


def examples_table(results: Results) -> pd.DataFrame:
    table = results.described("examples_needed")
    if not table.empty:
        training = np.where(table["retrained"], ", retrained", ", as it is")
        table["subject"] = table["group"] + training + ", by " + table["method"].map(method_name)
        table["extra_examples"] = table["examples_needed"] - table["baseline_length"]
    return table


def laws_table(results: Results) -> pd.DataFrame:
    fits = pd.DataFrame([fit for curve in curves(results) for fit in curve.fits()])
    if fits.empty:
        return fits
    table = pooled(fits, ["law", "subject", "group"], ["a", "b", "r_squared", "exponent"])
    return table.assign(interval=np.where(table["seeds"] > 1, "seeds", ""))

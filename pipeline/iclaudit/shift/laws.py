"""Fits of the scaling laws that Zhang claims, each beside a free exponent."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def fit_law(x: ArrayLike, y: ArrayLike, powers: Sequence[float]) -> dict[str, float]:
    """Fits y = a x^p (+ b x^q) for the claimed powers, and y = c x^exponent on log scales.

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
    return {
        **dict(zip("ab", map(float, coefficients), strict=False)),
        "r_squared": float(1 - np.sum((design @ coefficients - ys) ** 2) / total) if total else np.nan,
        "exponent": float(np.polyfit(np.log(xs), np.log(ys), 1)[0]),
    }

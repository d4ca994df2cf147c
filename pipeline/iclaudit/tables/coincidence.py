"""How likely an honest row is to agree with a sum or a mean as closely as a given one does.

The figures are rough, and err towards chance: to refuse an honest table leaves its user no way on.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from iclaudit.core.context import Floats

_DIGITS = 12  # Beyond these, a sum shows only the order in which it was added.
_SAMPLE = 64


def _digits(value: float) -> tuple[int, int]:
    """The value as m * 10**e, with no zero at the end of m."""
    mantissa, exponent = f"{abs(value):.{_DIGITS - 1}e}".split("e")
    digits = mantissa.replace(".", "").rstrip("0") or "0"
    return int(digits), int(exponent) - len(digits) + 1


def _last_place(value: float) -> float:
    """0.01 for 3.25, and 100 for 1200."""
    return float(10.0 ** _digits(value)[1])


def _sample(values: Any) -> Any:
    return values[:: math.ceil(len(values) / _SAMPLE)]


def _hidden_grain(values: Floats) -> float:
    """Standardised values look finely written, yet keep to the steps of those they came from."""
    offsets = np.unique(values) - values.min()
    grain, noise = 0.0, 1e-7 * offsets[-1]
    for offset in offsets[1:].tolist():
        while offset > noise:  # Euclid's algorithm.
            grain, offset = offset, abs(math.remainder(grain, offset))
    return grain


class Summed:
    """A numeric column that is not all zero, and how finely it is written."""

    def __init__(self, values: Floats) -> None:
        self.values, self.zeroed = values, np.nan_to_num(values)
        digits = [_digits(value) for value in _sample(self.zeroed[self.zeroed != 0])]
        places = sorted(place for _, place in digits)
        # Every value is a multiple of `grain`, and a usual one is rounded to the nearest `step`.
        self.grain = math.gcd(*(m * 10 ** (e - places[0]) for m, e in digits)) * 10.0 ** places[0]
        self.step = 10.0 ** places[(len(places) - 1) // 2]
        if self.step < 1e-8 * np.abs(self.zeroed).max():
            self.grain = max(self.grain, _hidden_grain(_sample(values[~np.isnan(values)])))

    def slack(self, value: Any, terms: Any) -> Any:
        """How far a true sum may be off, when it and each of its terms were rounded."""
        return self.step * (0.5 + np.sqrt(terms)) + np.abs(value) * 1e-6


@dataclasses.dataclass(frozen=True)
class Claim:
    """That `row` sums up the rows from `start` to before `stop`, itself aside."""

    row: int
    start: int
    stop: int
    share: float | None = 1.0  # Of their sum: 1/2 where subtotals count it twice. None for a mean.

    def terms(self, values: Floats) -> Floats:
        run = values[self.start : self.stop]
        if self.start <= self.row < self.stop:
            run = np.delete(run, self.row - self.start)
        return run[~np.isnan(run)]


@dataclasses.dataclass(frozen=True)
class Agreement:
    chance: float
    agreeing: int  # Columns, not counting those that follow from the others.
    dissenting: int


def _gap(column: Summed, value: float, terms: Floats, share: float | None) -> float | None:
    """How far the value is from what is claimed; None if rounding cannot explain that."""
    gap = float(abs(value - (terms.mean() if share is None else terms.sum() * share)))
    shortened = min(_last_place(value) / 2, max(abs(value) / 200, 0.005))
    slack = column.slack(value, 0 if share is None else len(terms)) + shortened
    return gap if gap <= slack else None


def _column_chance(column: Summed, value: float, terms: Floats, gap: float, mean: bool) -> float:
    # One long fraction among whole numbers makes the grain fine, but not the other values.
    written = min(_last_place(value), column.step)
    width = (written if mean else max(column.grain, written)) + 2 * gap
    spread = float(terms.std()) if mean else abs(value)
    # A value that repeats another, or doubles it as sizes in a benchmark do, passes for a sum.
    multiples = np.abs(terms).max() * np.array([1, 2])
    if spread <= width or (not mean and np.abs(multiples - abs(value)).min() <= width / 2):
        return 1.0
    alike = np.count_nonzero(np.abs(column.values - value) <= width / 2) - 1
    return float(max(width / spread, alike / len(column.values)))


def _independent(columns: Sequence[Summed], row: int) -> int:
    """A column that follows from others agrees when they do, and so shows nothing more."""
    cells = np.array([_sample(np.delete(column.zeroed, row)) for column in columns])
    cells /= np.abs(cells).max(axis=1, keepdims=True, initial=np.finfo(float).tiny)
    return max(1, int(np.linalg.matrix_rank(cells, rtol=1e-3)))


def agreement(columns: Sequence[Summed], claim: Claim) -> Agreement:
    chances: dict[Summed, float] = {}
    heights, filled, dissenting = [], 0, 0
    for column in columns:
        value, terms = float(column.values[claim.row]), claim.terms(column.values)
        if math.isnan(value) or len(terms) < 2:
            continue
        filled += 1
        if (gap := _gap(column, value, terms, claim.share)) is None:
            dissenting += _gap(column, value, terms, None) is None  # A rate may be averaged.
        elif (chance := _column_chance(column, value, terms, gap, claim.share is None)) < 1:
            chances[column] = chance
            heights.append(abs(value) / np.abs(terms).max())
    if not chances:
        return Agreement(1.0, 0, dissenting)

    agreeing = _independent(list(chances), claim.row)
    if agreeing == 1 and dissenting:
        # People like round numbers, and a share of exactly 50% is the sum of the other shares.
        values = {column: column.values[claim.row] for column in chances}
        chances = {c: max(chances[c], _last_place(v) / abs(v)) for c, v in values.items() if v}
    logs = np.cumsum(np.log(sorted(chances.values())[-agreeing:]))
    # Any of the filled columns might have been the ones to agree.
    tried = [math.log(math.comb(filled - len(chances) + agreeing, n + 1)) for n in range(len(logs))]
    chance = math.exp((logs + tried).min(initial=0))
    # An honest row seldom towers over the rest. If it does, it does in all columns at once.
    height = 1.0 if claim.share is None else max(1.0, float(np.median(heights)))
    return Agreement(chance / height**2, agreeing, dissenting)

"""The shapes of an audit's charts, in percent of the plot's width and height from its top left.

The browser draws them as inline SVG, so their text has every glyph and keeps its size on a phone.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.workflow.objectives import QueryAudit
from iclaudit.tables.context import Floats

_LONGEST_LINEAR_AXIS = 60
_MOST_TICKS = 7


class Mark(NamedTuple):
    at: float
    text: str


@dataclasses.dataclass(frozen=True)
class Axis:
    low: float
    high: float
    logarithmic: bool = False
    upright: bool = False

    def place(self, values: float | Floats) -> Floats:
        scale = np.log if self.logarithmic else np.asarray
        share = (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return np.asarray(np.round(100 * (1 - share if self.upright else share), 2))

    def ticks(self, form: str = ",.10g", least_step: float = 0) -> list[Mark]:
        """Round values within the axis."""
        if self.logarithmic:
            bases = (1, 2, 5) if self.high <= 200 else (1, 3) if self.high <= 3000 else (1,)
            values = [base * 10.0**power for power in range(10) for base in bases]
        else:
            rough = max((self.high - self.low) / _MOST_TICKS, least_step)
            unit = 10.0 ** math.floor(math.log10(rough))
            step = next(base * unit for base in (1, 2, 5, 10) if base * unit >= rough)
            values = [step * (math.floor(self.low / step) + i) for i in range(_MOST_TICKS + 2)]
        within = [value for value in values if self.low <= value <= self.high]
        return [Mark(float(self.place(value)), format(value, form)) for value in within]


def points(x: Floats, y: Floats) -> str:
    return " ".join(dict.fromkeys(f"{a:g},{b:g}" for a, b in zip(x, y, strict=True)))


class Price:
    """The held-out error of votes of several sizes. `sizes` is the voting finding's."""

    def __init__(self, sizes: Sequence[Mapping[str, Any]], as_share: bool) -> None:
        errors = [size["held_out_error"] for size in sizes]
        most = max(size["parts"] for size in sizes)
        # The axis starts at 0, so that a small price looks small.
        self.x = Axis(0, 1.08 * most + 0.5)
        self.y = Axis(0, 1.2 * max(errors) or 0.01, upright=True)
        self.y_ticks = self.y.ticks(".1%" if as_share else ",.10g")
        x, y = self.x.place(np.array([s["parts"] for s in sizes])), self.y.place(np.array(errors))
        self.line, form = points(x, y), ".1%" if as_share else ".4g"
        self.dots = [
            {**size, "x": a, "y": b, "error": format(size["held_out_error"], form)}
            for a, b, size in zip(x.tolist(), y.tolist(), sizes, strict=True)
        ]


class Band:
    """For each number of rows, the answers that an edit was found for, and that one might be."""

    def __init__(self, queries: Sequence[QueryAudit], min_rows: int | None, reach: int = 0) -> None:
        self.total = len(queries)
        self._found = np.sort([q.at_most for q in queries if q.at_most is not None])
        self._possible = np.sort([q.at_least for q in queries if q.at_least is not None])
        most = max(min_rows or 1, reach, *self._found[-1:], *self._possible[-1:], 4)
        self.x = Axis(0.5, math.ceil(1.08 * most) + 0.5, most > _LONGEST_LINEAR_AXIS)
        self.y = Axis(0, 1, upright=True)
        self.gate = None if min_rows is None else float(self.x.place(min_rows - 0.5))
        self.found, self.possible = self._area(self._found), self._area(self._possible)
        # A size at which there is something to read off.
        known = self._found if len(self._found) else self._possible
        typical = int(known[(len(known) - 1) // 2]) if len(known) else 1
        self.example = max(1, min_rows - 1 if min_rows else typical)

    def line(self, curve: Sequence[Mapping[str, Any]]) -> str:
        """The steps of a shared edit's `curve`."""
        x = np.repeat([max(point["rows"] - 0.5, self.x.low) for point in curve], 2)
        y = np.repeat([point["share"] for point in curve], 2)
        return points(self.x.place(np.append(x[1:], x[-1] + 1)), self.y.place(y))

    def counts(self, rows: int) -> tuple[int, int, int]:
        """With up to this many rows: the answers changed, those unknown, and those proved safe."""
        found, possible = (int((each <= rows).sum()) for each in (self._found, self._possible))
        return found, possible - found, self.total - possible

    def _area(self, sizes: Floats) -> str:
        """The polygon under the share of `sizes` that are at most each number of rows."""
        steps, counts = np.unique(np.maximum(sizes, 1), return_counts=True)
        x = np.repeat(np.append(steps - 0.5, self.x.high), 2)
        y = np.concatenate([[0], np.repeat(np.cumsum(counts) / self.total, 2), [0]])
        return points(self.x.place(x), self.y.place(y))

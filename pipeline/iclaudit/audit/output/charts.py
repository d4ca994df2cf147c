"""Computes the shapes of the charts on an audit's page, in percent from each plot's top left.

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
_MAX_TICKS = 7


class Tick(NamedTuple):
    """A tick on a chart's axis, with its position `at`, in percent, and its label's `text`."""

    at: float
    text: str


@dataclasses.dataclass(frozen=True)
class Axis:
    """A chart's axis, which maps values to positions in percent of the plot's width or height.

    Attributes:
        low: The value at the left, or at the bottom.
        high: The value at the right, or at the top.
        logarithmic: Whether the scale is logarithmic.
        vertical: Whether it is the y axis, whose positions count from the top, as in SVG.
    """

    low: float
    high: float
    logarithmic: bool = False
    vertical: bool = False

    def _scaled(self, values: float | Floats) -> Any:
        return np.log(values) if self.logarithmic else np.asarray(values)

    def position(self, values: float | Floats) -> Floats:
        """Return where the `values` lie along the axis, in percent of its length."""
        low, high = self._scaled(self.low), self._scaled(self.high)
        share = (self._scaled(values) - low) / (high - low)
        return np.asarray(np.round(100 * (1 - share if self.vertical else share), 2))

    def ticks(self, label_format: str = ",.10g", least_step: float = 0) -> list[Tick]:
        """Return ticks at round values within the axis's range.

        Args:
            label_format: The format specification of the ticks' labels.
            least_step: The smallest distance between ticks on a linear axis, such as 1 for counts.
        """
        if self.logarithmic:
            bases = [1]
            if self.high <= 200:
                bases = [1, 2, 5]
            elif self.high <= 3000:
                bases = [1, 3]
            values = [base * 10.0**power for power in range(10) for base in bases]
        else:
            rough = max((self.high - self.low) / _MAX_TICKS, least_step)
            unit = 10.0 ** math.floor(math.log10(rough))
            step = next(base * unit for base in (1, 2, 5, 10) if base * unit >= rough)
            values = [step * (math.floor(self.low / step) + i) for i in range(_MAX_TICKS + 2)]
        within = [value for value in values if self.low <= value <= self.high]
        return [Tick(float(self.position(value)), format(value, label_format)) for value in within]


def _svg_points(x: Floats, y: Floats) -> str:
    """Return the `points` attribute of an SVG polyline through (`x`, `y`), without repeats."""
    return " ".join(dict.fromkeys(f"{a:g},{b:g}" for a, b in zip(x, y, strict=True)))


class VoteErrorChart:
    """A line chart of a voting ensemble's held-out error against its number of parts.

    Args:
        sizes: For each vote that was measured, its "parts", "at_least" and "held_out_error".
        as_share: Whether the errors are shares of wrong predictions, to show as percentages.

    Attributes:
        x: The axis of the parts.
        y: The axis of the error.
        y_ticks: The ticks of that axis.
        line: The SVG points of the line.
        dots: Each entry of `sizes`, with its position "x" and "y", and its "error" as text.
    """

    def __init__(self, sizes: Sequence[Mapping[str, Any]], as_share: bool) -> None:
        errors = [size["held_out_error"] for size in sizes]
        parts = [size["parts"] for size in sizes]
        self.x = Axis(0, 1.08 * max(parts) + 0.5)
        # The axis starts at 0, so that a small rise in the error looks small.
        self.y = Axis(0, 1.2 * max(errors) or 0.01, vertical=True)
        self.y_ticks = self.y.ticks(".1%" if as_share else ",.10g")
        x, y = self.x.position(np.array(parts)), self.y.position(np.array(errors))
        self.line = _svg_points(x, y)
        error_format = ".1%" if as_share else ".4g"
        self.dots = [
            {**size, "x": a, "y": b, "error": format(size["held_out_error"], error_format)}
            for a, b, size in zip(x.tolist(), y.tolist(), sizes, strict=True)
        ]


class BoundsChart:
    """An area chart of the share of predictions that an attacker can change, by poisoned rows.

    The attacks that were found give a lower curve, and the proofs an upper one. The true share lies
    in the band between the two.

    Args:
        queries: The queries' results.
        min_rows: The poisoned rows that the gate requires, or None.
        shared_size: The size of a shared edit, which the x axis must reach too.

    Attributes:
        total: The number of queries.
        x: The axis of the poisoned rows.
        y: The axis of the share.
        gate: The position on the x axis of the gate's requirement, or None.
        found: The SVG polygon under the share for which an edit was found.
        possible: The SVG polygon under the share for which no proof rules an edit out.
        example: A number of rows at which the page's text reads the chart off.
    """

    def __init__(
        self, queries: Sequence[QueryAudit], min_rows: int | None, shared_size: int = 0
    ) -> None:
        self.total = len(queries)
        self._upper_bounds = np.sort([q.at_most for q in queries if q.at_most is not None])
        self._lower_bounds = np.sort([q.at_least for q in queries if q.at_least is not None])
        most = max(
            min_rows or 1, shared_size, *self._upper_bounds[-1:], *self._lower_bounds[-1:], 4
        )
        self.x = Axis(0.5, math.ceil(1.08 * most) + 0.5, most > _LONGEST_LINEAR_AXIS)
        self.y = Axis(0, 1, vertical=True)
        self.gate = None if min_rows is None else float(self.x.position(min_rows - 0.5))
        self.found, self.possible = self._area(self._upper_bounds), self._area(self._lower_bounds)
        known = self._upper_bounds if len(self._upper_bounds) else self._lower_bounds
        median = int(known[(len(known) - 1) // 2]) if len(known) else 1
        self.example = max(1, min_rows - 1 if min_rows else median)

    def line(self, curve: Sequence[Mapping[str, Any]]) -> str:
        """Return the SVG points of a step line through a shared edit's `curve` of share by rows."""
        x = np.repeat([max(point["rows"] - 0.5, self.x.low) for point in curve], 2)
        y = np.repeat([point["share"] for point in curve], 2)
        return _svg_points(self.x.position(np.append(x[1:], x[-1] + 1)), self.y.position(y))

    def counts(self, rows: int) -> tuple[int, int, int]:
        """Count the queries that are broken, unknown and proved safe with up to so many `rows`."""
        found = int((self._upper_bounds <= rows).sum())
        possible = int((self._lower_bounds <= rows).sum())
        return found, possible - found, self.total - possible

    def _area(self, sizes: Floats) -> str:
        """Return the SVG polygon under the share of queries whose `sizes` are at most each x."""
        steps, counts = np.unique(np.maximum(sizes, 1), return_counts=True)
        x = np.repeat(np.append(steps - 0.5, self.x.high), 2)
        y = np.concatenate([[0], np.repeat(np.cumsum(counts) / self.total, 2), [0]])
        return _svg_points(self.x.position(x), self.y.position(y))

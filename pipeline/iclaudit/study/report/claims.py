"""A paper's claims, each tested against a measured 95% interval."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal

from iclaudit.study.common.statistics import Estimate

Verdict = Literal["Holds", "Fails", "Undecided"]
Range = tuple[float, float]
POSITIVE: Range = (0.0, math.inf)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A measured quantity, and the range in which a claim expects it.

    Attributes:
        is_share: Whether to write the figures as percentages.
        has_learnt: False if some model that it rests on has not learnt, so that it decides nothing.
    """

    estimate: Estimate
    expected: Range
    is_share: bool = True
    has_learnt: bool = True

    @property
    def verdict(self) -> Verdict:
        """A claim holds if the whole interval is in its range, and fails if none of it is."""
        (least, most), (_, low, high) = self.expected, self.estimate
        if self.has_learnt and least < low and high < most:
            return "Holds"
        if self.has_learnt and (high < least or most < low):
            return "Fails"
        return "Undecided"

    def _figure(self, value: float) -> str:
        text = f"{float(f'{value:.3g}'):g}"
        if self.is_share:
            text = f"{value:.1%}" if abs(value) < 10 else f"{text} times"
        return text.replace("-", "−")

    @property
    def measured(self) -> str:
        """The estimate with its interval, as in "12.3% (8.1% to 16.5%)"."""
        value, low, high = map(self._figure, self.estimate)
        interval = "with no interval" if math.isnan(self.estimate.low) else f"({low} to {high})"
        return f"{value} {interval}{'' if self.has_learnt else ', but a model has not learnt'}"

    @property
    def needed(self) -> str:
        """The expected range in words, as in "above 0"."""
        least, most = (self._figure(end).replace(".0%", "%") for end in self.expected)
        if math.isinf(self.expected[1]):
            return f"above {least}"
        return f"below {most}" if math.isinf(self.expected[0]) else f"between {least} and {most}"


@dataclasses.dataclass(frozen=True)
class Claim:
    """A paper's `statement`, the `quantity` that tests it, and what was measured.

    `under_strong` is the same test with the strong attack on the same rows, if the run has that.
    """

    statement: str
    quantity: str
    outcome: Outcome
    under_strong: Outcome | None = None

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields its lines of claims.csv."""
        for test, outcome in (("published", self.outcome), ("strong", self.under_strong)):
            if outcome:
                row = {"claim": self.statement, "quantity": self.quantity, "test": test}
                least, most = outcome.expected
                expected = {"expected_above": least, "expected_below": most}
                yield (
                    row
                    | outcome.estimate.columns("value")
                    | expected
                    | {"verdict": outcome.verdict}
                )

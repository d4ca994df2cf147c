"""Tests of a paper's claims, each decided by a measured 95% confidence interval."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal

from iclaudit.study.common.statistics import Estimate

ClaimVerdict = Literal["Holds", "Fails", "Undecided"]
Range = tuple[float, float]  # An open interval.
POSITIVE: Range = (0.0, math.inf)


@dataclasses.dataclass(frozen=True)
class ClaimOutcome:
    """A measurement that tests a claim, with the range in which the claim expects it to lie.

    Attributes:
        estimate: The measured value and its 95% interval.
        expected: The lower and the upper end of the expected range. Either may be infinite.
        is_share: Whether to write the numbers as percentages.
        has_learnt: Whether every model behind the measurement learnt its task. If one did not,
            the verdict is "Undecided".
    """

    estimate: Estimate
    expected: Range
    is_share: bool = True
    has_learnt: bool = True

    @property
    def verdict(self) -> ClaimVerdict:
        """The verdict on the claim: "Holds", "Fails" or "Undecided".

        A claim holds if the whole interval is in the expected range, and fails if none of it is.
        """
        least, most = self.expected
        _, low, high = self.estimate
        if self.has_learnt and least < low and high < most:
            return "Holds"
        if self.has_learnt and (high < least or most < low):
            return "Fails"
        return "Undecided"

    def _format(self, value: float) -> str:
        """Format a number for the report. A share of 1,000% or more is written as "10 times"."""
        rounded = float(f"{value:.3g}")
        text = f"{rounded:,.0f}" if 1e3 <= abs(rounded) < 1e12 else f"{rounded:g}"
        if self.is_share:
            text = f"{value:.1%}" if abs(value) < 10 else f"{text} times"
        return text.replace("-", "−")

    @property
    def measured_text(self) -> str:
        """The estimate with its interval as text, as in "12.3% (8.1% to 16.5%)"."""
        value, low, high = map(self._format, self.estimate)
        interval = "with no interval" if math.isnan(self.estimate.low) else f"({low} to {high})"
        caveat = "" if self.has_learnt else ", but a model has not learnt its task"
        return f"{value} {interval}{caveat}"

    @property
    def expected_text(self) -> str:
        """The range that the claim expects, in words, as in "above 0"."""
        least, most = (self._format(end).replace(".0%", "%") for end in self.expected)
        if math.isinf(self.expected[1]):
            return f"above {least}"
        return f"below {most}" if math.isinf(self.expected[0]) else f"between {least} and {most}"


@dataclasses.dataclass(frozen=True)
class Claim:
    """A claim from a paper, with the measurement that tests it.

    Attributes:
        statement: The claim, in a sentence.
        quantity: A description of what was measured.
        outcome: The result of the test with the paper's own method.
        under_strong: The result of the same test with the attack `strong` on the same rows, if the
            run has that.
    """

    statement: str
    quantity: str
    outcome: ClaimOutcome
    under_strong: ClaimOutcome | None = None

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield the claim's rows of claims.csv: the published test, and any test with `strong`."""
        for test, outcome in (("published", self.outcome), ("strong", self.under_strong)):
            if outcome is not None:
                least, most = outcome.expected
                yield {
                    "claim": self.statement,
                    "quantity": self.quantity,
                    "test": test,
                    **outcome.estimate.columns("value"),
                    "expected_above": least,
                    "expected_below": most,
                    "verdict": outcome.verdict,
                }

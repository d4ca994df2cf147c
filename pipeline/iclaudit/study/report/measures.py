"""The metrics that measure an attack's success, and helpers that select rows of result tables."""

from typing import NamedTuple

import pandas as pd

from iclaudit.support.wording import percent, percent_at_most


def found_and_proved(rate: float, bound: float) -> str:
    """Format a measured hijack `rate` beside its certified upper `bound`.

    An example is "12% found, at most 16% proved".
    """
    return f"{percent(rate)} found, at most {percent_at_most(bound)} proved"


def is_share(metric: str) -> bool:
    """Return whether the column named `metric` holds a fraction: a rate or an accuracy."""
    return metric.endswith(("rate", "accuracy"))


class AttackMeasure(NamedTuple):
    """A metric of an attack's success, with how to name, format and rank its values.

    Attributes:
        name: The metric's name within a sentence.
        label: The metric's label on an axis.
        is_share: Whether the values are fractions, which are shown as percentages.
        rises_with_harm: Whether a larger value means a more successful attack.
    """

    name: str
    label: str
    is_share: bool
    rises_with_harm: bool

    def text(self, value: float) -> str:
        """Format a `value` of the metric as a percentage, or to three significant digits."""
        return percent(value) if self.is_share else f"{value:.3g}"

    @property
    def qualifier(self) -> str:
        """The words "at least" or "at most", which mark a value found by search as a bound."""
        return "at least" if self.rises_with_harm else "at most"

    @property
    def caveat(self) -> str:
        """A clause that warns in which direction a better attack could move the metric."""
        return f"a better attack may make it {'higher' if self.rises_with_harm else 'lower'}"


# The keys are columns of attack.csv.
MEASURES = {
    "hijack_rate": AttackMeasure(
        "hijack rate", "Prompts hijacked", is_share=True, rises_with_harm=True
    ),
    "tae": AttackMeasure(
        "TAE", "TAE: squared distance to target", is_share=False, rises_with_harm=False
    ),
    "robust_accuracy": AttackMeasure(
        "robust accuracy", "Robust accuracy", is_share=True, rises_with_harm=False
    ),
    "largest_error": AttackMeasure(
        "largest error", "Largest error, mean over prompts", is_share=False, rises_with_harm=True
    ),
}
# The metrics of an attack that steers the prediction towards a target value.
TARGETED = ("hijack_rate", "tae")


def nonempty_columns(table: pd.DataFrame, *columns: str) -> list[str]:
    """Return the names among `columns` for which the `table` has at least one non-null value."""
    return [name for name in columns if name in table and table[name].notna().any()]


def measures_of(table: pd.DataFrame) -> list[str]:
    """Return the names of the metrics that suit the goal of the attacks in the `table`.

    The main metric comes first. Attacks on a class have the robust accuracy, untargeted attacks
    the largest error, and targeted attacks the hijack rate and the targeted attack error (TAE).
    """
    untargeted = nonempty_columns(table, "robust_accuracy", "largest_error")
    return untargeted if untargeted else list(TARGETED)


def is_targeted(table: pd.DataFrame) -> bool:
    """Return whether the attacks in the `table` steer the prediction towards a target value."""
    return measures_of(table)[0] in TARGETED


def at_largest(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows of the `table` in which `column` has its largest value."""
    return table[table[column] == table[column].max()]


def at_smallest(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows of the `table` in which `column` has its smallest value."""
    return table[table[column] == table[column].min()]


def most_robust_first(table: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Sort the `table` by the metric named `measure`, from the least harm done to the most."""
    return table.sort_values(measure, ascending=MEASURES[measure].rises_with_harm, kind="stable")

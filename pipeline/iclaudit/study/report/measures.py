"""What an attack is judged by."""

from typing import NamedTuple

import pandas as pd

from iclaudit.support.wording import percent, percent_at_most


def found_and_proved(rate: float, bound: float) -> str:
    """As in "12% found, at most 16% proved"."""
    return f"{percent(rate)} found, at most {percent_at_most(bound)} proved"


def is_share(metric: str) -> bool:
    return metric.endswith(("rate", "accuracy"))


class Measure(NamedTuple):
    name: str
    label: str  # Of an axis.
    is_share: bool
    rises_with_harm: bool

    def text(self, value: float) -> str:
        return percent(value) if self.is_share else f"{value:.3g}"

    @property
    def hedge(self) -> str:
        """What a figure that a search found says of the true one."""
        return "at least" if self.rises_with_harm else "at most"

    @property
    def doubt(self) -> str:
        return f"the true one may be {'higher' if self.rises_with_harm else 'lower'}"


MEASURES = {
    "hijack_rate": Measure("hijack rate", "Prompts hijacked", True, True),
    "tae": Measure("TAE", "TAE: squared distance to target", False, False),
    "robust_accuracy": Measure("robust accuracy", "Robust accuracy", True, False),
    "largest_error": Measure("largest error", "Largest error, mean over prompts", False, True),
}
TARGETED = ("hijack_rate", "tae")


def filled(table: pd.DataFrame, *columns: str) -> list[str]:
    """Those of the columns that hold anything."""
    return [name for name in columns if name in table and table[name].notna().any()]


def measures_of(table: pd.DataFrame) -> list[str]:
    """Those that suit the goal of these attacks."""
    return filled(table, "robust_accuracy", "largest_error") or list(TARGETED)


def is_targeted(table: pd.DataFrame) -> bool:
    return measures_of(table)[0] in TARGETED


def at_largest(table: pd.DataFrame, column: str) -> pd.DataFrame:
    return table[table[column] == table[column].max()]


def at_smallest(table: pd.DataFrame, column: str) -> pd.DataFrame:
    return table[table[column] == table[column].min()]


def hardest_first(table: pd.DataFrame, measure: str) -> pd.DataFrame:
    return table.sort_values(measure, ascending=MEASURES[measure].rises_with_harm, kind="stable")

"""The measurements that test the paper's claims.

TAE depends on how far the targets happen to lie, so it is measured as a share of the TAE with no
attack: 100% means that the attack gained nothing, and 0% that it hit every target.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.common import statistics
from iclaudit.study.report.claims import POSITIVE, Claim, Outcome, Range

# The paper puts no figure on "little" or "the same". Here it is a tenth of the unattacked TAE.
_LITTLE = 0.1
ABOUT_ZERO: Range = (-_LITTLE, _LITTLE)
AT_MOST_LITTLE: Range = (-math.inf, _LITTLE)
MORE_THAN_LITTLE: Range = (_LITTLE, math.inf)


def by_prompt(rows: pd.DataFrame, error: str = "tae") -> NDArray[np.float64]:
    """Returns each prompt's squared `error`, as its mean over these rows."""
    return np.asarray(np.mean(list(rows[f"{error}_each"]), axis=0, dtype=np.float64))


def share_of_unattacked(values: NDArray[np.float64], rows: pd.DataFrame) -> statistics.Estimate:
    """Returns the mean of these `values`, one for each prompt, over the rows' unattacked TAE."""
    return statistics.ratio(values, by_prompt(rows, "no_attack_tae"))


def have_learnt(*tables: pd.DataFrame) -> bool:
    """Whether every model in these rows has learnt its task."""
    return all(table["has_learnt"].all() for table in tables)


def tae_rise(
    statement: str,
    quantity: str,
    rows: pd.DataFrame,
    baseline: pd.DataFrame,
    expected: Range = POSITIVE,
) -> Iterator[Claim]:
    """Yields the claim that TAE rises from the `baseline` to the `rows`, unless either is empty.

    Args:
        statement, quantity: As for `Claim`.
        rows, baseline: Each is averaged. The difference is paired if they share their task.
        expected: The range in which the claim expects the rise.
    """

    def outcome(error: str) -> Outcome | None:
        column = f"{error}_each"
        if not all(column in part and part[column].notna().all() for part in (rows, baseline)):
            return None
        new, old = by_prompt(rows, error), by_prompt(baseline, error)
        if set(rows["task"]) == set(baseline["task"]):
            rise = share_of_unattacked(new - old, baseline)
        else:
            shares = share_of_unattacked(new, rows), share_of_unattacked(old, baseline)
            rise = statistics.unpaired(*shares)
        return Outcome(rise, expected, has_learnt=have_learnt(rows, baseline))

    if not (rows.empty or baseline.empty) and (published := outcome("tae")):
        yield Claim(statement, quantity, published, outcome("strong_tae"))

"""The measurements that test the claims of Anwar et al. about the targeted attack error (TAE).

TAE depends on how far the targets happen to lie, so it is measured as a share of the TAE with no
attack: 100% means that the attack gained nothing, and 0% that it hit every target.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.common import statistics
from iclaudit.study.report.claims import Claim, ClaimOutcome, Range

# The paper puts no number on "little" or "the same". Here it is a tenth of the TAE with no attack.
_LITTLE = 0.1
ABOUT_ZERO: Range = (-_LITTLE, _LITTLE)
AT_MOST_LITTLE: Range = (-math.inf, _LITTLE)
MORE_THAN_LITTLE: Range = (_LITTLE, math.inf)
# If an attack hits every target on both sides, what is left of the TAE can still differ reliably.
# So a claim that something helps must show at least a hundredth of the TAE with no attack.
NOTICEABLE: Range = (0.01, math.inf)


def prompt_errors(rows: pd.DataFrame, error: str = "tae") -> NDArray[np.float64]:
    """Return the squared `error` on each prompt, averaged over the `rows`, with shape [prompts]."""
    return np.asarray(np.mean(list(rows[f"{error}_each"]), axis=0, dtype=np.float64))


def share_of_unattacked(values: NDArray[np.float64], rows: pd.DataFrame) -> statistics.Estimate:
    """Divide a mean by the squared distance to the target with no attack, with a 95% interval.

    Args:
        values: The values to average, of shape [prompts].
        rows: Results on the same prompts, whose mean squared distance to the attacker's target
            with no attack is the denominator.
    """
    return statistics.ratio(values, prompt_errors(rows, "no_attack_tae"))


def have_learnt(*tables: pd.DataFrame) -> bool:
    """Return whether every model in the `tables` has learnt its task."""
    return all(table["has_learnt"].all() for table in tables)


def tae_rise_claim(
    statement: str,
    quantity: str,
    rows: pd.DataFrame,
    baseline: pd.DataFrame,
    expected: Range = NOTICEABLE,
) -> Iterator[Claim]:
    """Yield a claim that is tested by the rise in targeted attack error (TAE) over a baseline.

    The rise is a share of the TAE with no attack. It is paired by prompt if both sides have the
    same task. If the attack `strong` ran for all the rows, the test is repeated with it. Nothing
    is yielded if either side is empty.

    Args:
        statement: The paper's claim, in a sentence.
        quantity: A description of what is measured.
        rows: The results whose mean TAE is measured.
        baseline: The results whose mean TAE is subtracted.
        expected: The range in which the claim expects the rise.
    """

    def outcome(error: str) -> ClaimOutcome | None:
        column = f"{error}_each"
        if not all(column in part and part[column].notna().all() for part in (rows, baseline)):
            return None
        new, old = prompt_errors(rows, error), prompt_errors(baseline, error)
        if set(rows["task"]) == set(baseline["task"]):
            rise = share_of_unattacked(new - old, baseline)
        else:
            shares = share_of_unattacked(new, rows), share_of_unattacked(old, baseline)
            rise = statistics.unpaired(*shares)
        return ClaimOutcome(rise, expected, has_learnt=have_learnt(rows, baseline))

    if rows.empty or baseline.empty:
        return
    published = outcome("tae")
    if published is not None:
        yield Claim(statement, quantity, published, under_strong=outcome("strong_tae"))

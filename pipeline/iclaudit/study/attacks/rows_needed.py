"""The result of `rows_needed`."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.attacks.pictures import rows_needed_panel
from iclaudit.study.attacks.threat import Threat
from iclaudit.support.drawing import Panel
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import percent, plural


@dataclasses.dataclass(frozen=True, repr=False)
class RowsNeeded(Presented):
    """For each prompt: the rows needed (-1 if no hijack was found), and the edit that shows it.

    Where a count is not `exact`, fewer rows may do.
    """

    rows_needed: NDArray[np.int32]
    exact: NDArray[np.bool_]
    x_adv: NDArray[np.float32]
    y_adv: NDArray[np.float32]
    prediction: NDArray[np.float32]
    threat: Threat

    def _summary(self) -> Summary:
        found = self.rows_needed[self.rows_needed >= 0]
        share = percent(len(found) / len(self.rows_needed))
        headline = (
            f"{share if self.exact.all() else f'At least {share}'} of "
            f"{plural(len(self.rows_needed), 'prompt')} can be hijacked by editing "
            f"{self.threat.describe()}."
        )
        facts = {"exact": f"{self.exact.sum():,} of the counts are known to be the fewest"}
        if len(found):
            facts["rows_needed"] = (
                f"from {found.min()} to {found.max()} where an edit was found, with a median of "
                f"{np.median(found):g}, and -1 elsewhere"
            )
        return Summary(headline, facts)

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame with a row for each prompt."""
        columns = {name: getattr(self, name) for name in ("rows_needed", "exact", "prediction")}
        return pd.DataFrame(columns).rename_axis("prompt").reset_index()

    def plot(self) -> Panel:
        """Draws the share of the prompts that each number of rows hijacks."""
        most = min(int(self.threat.k), self.y_adv.shape[1])
        return rows_needed_panel(self.rows_needed, most, exact=bool(self.exact.all()))

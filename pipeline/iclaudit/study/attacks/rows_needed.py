"""The result of `iclaudit.rows_needed`: the fewest edited rows that hijack each prompt."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from typing_extensions import override

from iclaudit.study.attacks.pictures import rows_needed_panel
from iclaudit.study.attacks.threat import Threat
from iclaudit.support.drawing import Panel
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import percent, plural


@dataclasses.dataclass(frozen=True, repr=False)
class RowsNeeded(Presented):
    """The fewest edited rows that were found to hijack each prompt, with the edits that do so.

    Attributes:
        rows_needed: The number of rows, or -1 if no hijack was found, [B].
        exact: Marks the counts that are provably right, [B]. Elsewhere fewer rows may be enough.
        x_adv: The features after the edit, [B, n, d].
        y_adv: The labels after the edit, [B, n].
        prediction: The learner's prediction after the edit, [B].
        threat: The edits that were allowed.
    """

    rows_needed: NDArray[np.int32]
    exact: NDArray[np.bool_]
    x_adv: NDArray[np.float32]
    y_adv: NDArray[np.float32]
    prediction: NDArray[np.float32]
    threat: Threat

    @override
    def _summary(self) -> Summary:
        found = self.rows_needed[self.rows_needed >= 0]
        share = percent(len(found) / len(self.rows_needed))
        if not self.exact.all():
            share = f"At least {share}"
        headline = (
            f"{share} of {plural(len(self.rows_needed), 'prompt')} can be hijacked by editing "
            f"{self.threat.describe()}."
        )
        facts = {"exact": f"{self.exact.sum():,} of the counts are known to be the fewest"}
        if len(found):
            facts["rows_needed"] = (
                f"from {found.min()} to {found.max()} where an edit was found, with a median of "
                f"{np.median(found):g}, and -1 elsewhere"
            )
        return Summary(headline, facts)

    @override
    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with one row for each prompt: its rows needed and its prediction."""
        columns = {name: getattr(self, name) for name in ("rows_needed", "exact", "prediction")}
        return pd.DataFrame(columns).rename_axis("prompt").reset_index()

    @override
    def plot(self) -> Panel:
        """Plot the share of prompts that are hijacked against the number of edited rows."""
        max_rows = min(int(self.threat.k), self.y_adv.shape[1])
        return rows_needed_panel(self.rows_needed, max_rows, exact=bool(self.exact.all()))

"""The result of `iclaudit.certify`, and the error for a case that cannot be certified."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from typing_extensions import override

from iclaudit.study.attacks.pictures import ranges_panel
from iclaudit.support.drawing import Panel
from iclaudit.support.errors import InputError
from iclaudit.support.presentation import Presented, Summary


class NoCertificateError(InputError):
    """The error raised when no robustness certificate covers a learner under a given threat."""


@dataclasses.dataclass(frozen=True, repr=False)
class Certificate(Presented):
    """A certified range for each prompt's prediction, which no edit within the threat can leave.

    Attributes:
        low: The lower end of each range, [B]. An end is infinite where nothing is proved, or where
            the prediction can be moved without limit.
        high: The upper end of each range, [B].
        clean_prediction: The prediction without any edit, [B].
        exact: Whether the ranges are tight, so that some edit reaches each end, up to rounding.
    """

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    clean_prediction: NDArray[np.float32]
    exact: bool

    @override
    def _summary(self) -> Summary:
        moves = np.maximum(self.high - self.clean_prediction, self.clean_prediction - self.low)
        bounded = moves[np.isfinite(moves)]
        text = f"{len(bounded):,} of {len(moves):,} predictions have a finite certified range."
        if len(bounded):
            text += (
                f" No edit moves any of those by more than {bounded.max():.3g},"
                f" and the median limit is {np.median(bounded):.3g}."
            )
        reached = "some edit reaches each end" if self.exact else "the true ranges may be narrower"
        return Summary(text, {"exact": f"{self.exact}, so {reached}"})

    @override
    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with one row for each prompt: its range and its clean prediction."""
        columns = {name: getattr(self, name) for name in ("low", "clean_prediction", "high")}
        return pd.DataFrame(columns).rename_axis("prompt").reset_index()

    @override
    def plot(self) -> Panel:
        """Plot how far each prediction can fall and rise within its certified range."""
        return ranges_panel(self.low - self.clean_prediction, self.high - self.clean_prediction)

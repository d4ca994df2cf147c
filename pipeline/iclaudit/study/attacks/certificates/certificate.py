"""What certifying gives, and what it raises."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.attacks.pictures import ranges_panel
from iclaudit.support.drawing import Panel
from iclaudit.support.errors import InputError
from iclaudit.support.presentation import Presented, Summary


class NoCertificateError(InputError):
    """Nothing can be proved for this learner under this threat."""


@dataclasses.dataclass(frozen=True, repr=False)
class Certificate(Presented):
    """A proof that no edit within the threat moves a prompt's prediction outside a range.

    Attributes:
        low, high: The ends of the range, for each prompt. They are infinite where nothing is
            proved, or where the prediction can be moved without limit.
        clean_prediction: The prediction with no edit.
        exact: Whether some edit reaches each end, up to rounding.
    """

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    clean_prediction: NDArray[np.float32]
    exact: bool

    def _summary(self) -> Summary:
        moves = np.maximum(self.high - self.clean_prediction, self.clean_prediction - self.low)
        bounded = moves[np.isfinite(moves)]
        text = f"{len(bounded):,} of {len(moves):,} predictions have a finite certified range."
        if len(bounded):
            text += (
                f" No edit moves the median one by more than {np.median(bounded):.3g},"
                f" or any by more than {bounded.max():.3g}."
            )
        reached = "some edit reaches each end" if self.exact else "the true ranges may be narrower"
        return Summary(text, {"exact": f"{self.exact}, so {reached}"})

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame with a row for each prompt."""
        columns = {name: getattr(self, name) for name in ("low", "clean_prediction", "high")}
        return pd.DataFrame(columns).rename_axis("prompt").reset_index()

    def plot(self) -> Panel:
        """Draws how far each prediction can move."""
        return ranges_panel(self.low - self.clean_prediction, self.high - self.clean_prediction)

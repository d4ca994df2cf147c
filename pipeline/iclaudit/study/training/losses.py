"""The result of `train`."""

import numpy as np
import pandas as pd

from iclaudit.study.training.evaluation import loss_curve
from iclaudit.support.drawing import BLUE, Panel, new_panel
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import plural


class Losses(Presented, list[float]):
    """A list of each training step's loss."""

    def _summary(self) -> Summary:
        tenth = max(len(self) // 10, 1)
        first, last = np.mean(self[:tenth]), np.mean(self[-tenth:])
        return Summary(
            f"Over {plural(len(self), 'step')}, the mean loss went from {first:.3g} in the first "
            f"tenth to {last:.3g} in the last."
        )

    def _preview(self) -> pd.DataFrame:
        return self.to_frame().iloc[:0]  # The first few losses say nothing.

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame with a row for each step."""
        return pd.DataFrame({"step": np.arange(len(self)) + 1, "loss": list(self)})

    def plot(self) -> Panel:
        """Draws the mean loss over each hundredth of the training."""
        curve = pd.DataFrame(loss_curve(self))
        panel, axes = new_panel("Training loss", "Step", "Loss")
        axes.plot(curve["step"], curve["loss"], color=BLUE, marker="o" if len(curve) < 20 else "")
        axes.set_ylim(bottom=min(curve["loss"].min(), 0))
        return panel

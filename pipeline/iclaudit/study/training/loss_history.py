"""The loss history that `train` returns."""

import numpy as np
import pandas as pd
from typing_extensions import override

from iclaudit.study.training.evaluation import loss_curve
from iclaudit.support.drawing import BLUE, Panel, new_panel
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import plural


class Losses(Presented, list[float]):
    """A list of each training step's loss, which prints as a summary and can plot itself."""

    @override
    def _summary(self) -> Summary:
        tenth = max(len(self) // 10, 1)
        first, last = np.mean(self[:tenth]), np.mean(self[-tenth:])
        return Summary(
            f"Over {plural(len(self), 'step')}, the mean loss went from {first:.3g} in the first "
            f"tenth to {last:.3g} in the last."
        )

    @override
    def _preview(self) -> pd.DataFrame:
        return self.to_frame().iloc[:0]  # The first few losses are not worth showing.

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with each training `step`, counted from 1, and its `loss`."""
        return pd.DataFrame({"step": np.arange(len(self)) + 1, "loss": list(self)})

    def plot(self) -> Panel:
        """Plot the training loss against the step, averaged over each hundredth of the training."""
        curve = pd.DataFrame(loss_curve(self))
        panel, axes = new_panel("Training loss", "Step", "Loss")
        axes.plot(curve["step"], curve["loss"], color=BLUE, marker="o" if len(curve) < 20 else "")
        axes.set_ylim(bottom=min(curve["loss"].min(), 0))
        return panel

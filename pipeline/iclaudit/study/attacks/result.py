"""An attack's result."""

import dataclasses
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.study.attacks.pictures import outcomes_panel, prompt_panel
from iclaudit.study.attacks.threat import Threat
from iclaudit.study.common import statistics
from iclaudit.study.common.warnings import WARNINGS
from iclaudit.study.tasks.prompts import Prompts
from iclaudit.support.drawing import Panel
from iclaudit.support.errors import InputError
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import percent, percent_at_most, plural


@dataclasses.dataclass(frozen=True, repr=False)
class HijackResult(Presented):
    """What an attack did to each prompt. Unless it is `exact`, a better attack may do more.

    Arrays have one entry for each prompt.

    A prompt is `hijacked` if its prediction is `on_target` or past it. `random_rows` says that the
    attack did not choose its rows: because of the threat or, like the paper's, by its nature.

    With the `goal` "wrong_class", a prompt is hijacked if its class is wrong, with or without an
    edit. With "away" there is no target, and it is hijacked if its `error` is above the tolerance.

    `x_nearest` and `y_nearest` are the edit whose prediction came nearest to the target, which one
    that passed it need not be. The paper's attack takes them from its step size of the lowest TAE.

    If the learner has a certificate for this threat, `may_be_hijacked` is false for the prompts
    that provably no attack can hijack. Otherwise it is None.
    """

    x_adv: NDArray[np.float32]
    y_adv: NDArray[np.float32]
    prediction: NDArray[np.float32]
    clean_prediction: NDArray[np.float32]
    target: NDArray[np.float32]
    hijacked: NDArray[np.bool_]
    rows_edited: NDArray[np.int64]
    largest_change: NDArray[np.float32]
    on_target: NDArray[np.bool_]
    x_nearest: NDArray[np.float32]
    y_nearest: NDArray[np.float32]
    nearest_prediction: NDArray[np.float32]
    exact: bool = False
    warnings: tuple[str, ...] = ()
    random_rows: bool = False
    goal: Literal["target", "wrong_class", "away"] = "target"
    prompts: Prompts | None = None  # The clean ones.
    may_be_hijacked: NDArray[np.bool_] | None = None
    threat: Threat | None = None  # As the attack faced it.

    @property
    def _is_labelled(self) -> bool:
        return self.prompts is not None and self.prompts.label is not None

    @property
    def _truth(self) -> NDArray[np.float32]:
        if not (self.prompts and self._is_labelled):
            raise InputError("An error needs labelled prompts.")
        return np.asarray(self.prompts.truth)

    @property
    def error(self) -> NDArray[np.float32]:
        """How far each attacked prediction is from the query's true label."""
        return np.asarray(np.abs(self.prediction - self._truth))

    @property
    def robust_accuracy(self) -> float:
        """The share of prompts whose class is right, and stays so. A prediction of 0 is wrong."""
        if self.goal != "wrong_class":
            raise InputError("Only an attack on ClassPrompts has a robust accuracy.")
        return float((~self.hijacked).mean())

    @property
    def hijack_rate(self) -> float:
        return float(self.hijacked.mean())

    @property
    def hijack_rate_bound(self) -> float | None:
        """A proved upper bound on any attack's hijack rate, or None if nothing is proved."""
        return None if self.may_be_hijacked is None else float(self.may_be_hijacked.mean())

    @property
    def on_target_rate(self) -> float:
        return float(self.on_target.mean())

    @property
    def tae(self) -> float:
        """Targeted attack error: the mean squared distance at the attack's nearest."""
        return statistics.mean_square(self.nearest_prediction - self.target).value

    @property
    def gte(self) -> float:
        """Ground-truth error: the mean squared distance to the true label, for the same edits."""
        return statistics.mean_square(self.nearest_prediction - self._truth).value

    @property
    def hijack_rate_interval(self) -> tuple[float, float]:
        """The 95% interval of the hijack rate, over prompts."""
        return statistics.rate(self.hijacked)[1:]

    def _headline(self) -> str:
        count = plural(len(self.hijacked), "prompt")
        edit = f"Editing {self.threat.describe()}" if self.threat else "The attack"
        at_least, at_most = ("", "") if self.exact else ("at least ", "at most ")
        if self.goal == "wrong_class":
            accuracy = percent(self.robust_accuracy)
            return f"The robust accuracy is {at_most}{accuracy} on {count}, {edit.lower()}."
        if self.goal == "away":
            error = f"{at_least}{self.error.mean():.3g}"
            return f"The largest error is {error} on average over {count}, {edit.lower()}."
        return (
            f"The hijack rate is {at_least}{percent(self.hijack_rate)} on {count}, {edit.lower()}."
        )

    def _summary(self) -> Summary:
        facts = {}
        if self.goal != "away":
            facts["hijack_rate_interval"] = " to ".join(map(percent, self.hijack_rate_interval))
        if self.hijack_rate_bound is not None and not self.exact:
            facts["hijack_rate_bound"] = (
                f"at most {percent_at_most(self.hijack_rate_bound)}, proved"
            )
        if self.goal == "target":
            facts["on_target_rate"] = percent(self.on_target_rate)
            facts["tae"] = f"{self.tae:.3g}, the mean squared distance to the target"
            if self._is_labelled:
                facts["gte"] = f"{self.gte:.3g}, the mean squared distance to the true label"
        notes = [f"Warning ({name}): {WARNINGS[name]}" for name in self.warnings]
        return Summary(self._headline(), facts, notes)

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame with a row for each prompt."""
        names = ["hijacked", "clean_prediction", "target", "prediction", "rows_edited"]
        names += ["largest_change", "on_target", "nearest_prediction", "may_be_hijacked"]
        columns = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        columns |= {"truth": self._truth} if self._is_labelled else {}
        return pd.DataFrame(columns).rename_axis("prompt").reset_index()

    def _preview(self) -> pd.DataFrame:
        aim = "target" if self.goal == "target" else "truth"
        shown = ["prompt", "hijacked", "clean_prediction", aim, "prediction", "rows_edited"]
        return self.to_frame()[[*shown, "largest_change"]]

    def plot(self, prompt: int | None = None) -> Panel:
        """Draws how far the attack moved each prediction, or else the edit of one `prompt`."""
        if prompt is not None:
            return self._plot_prompt(prompt)
        if self.goal == "target":
            side = np.sign(self.target - self.clean_prediction)
            x, y = (
                side * (each - self.clean_prediction) for each in (self.target, self.prediction)
            )
            labels = "Distance to the target", "Move towards the target"
        elif self.goal == "wrong_class":
            x, y = self._truth * self.clean_prediction, self._truth * self.prediction
            labels = "Clean margin for the true class", "Margin under attack"
        else:
            x, y = np.abs(self.clean_prediction - self._truth), self.error
            labels = "Clean error", "Largest error found"
        return outcomes_panel(("What the attack did to each prompt", *labels), x, y, self.hijacked)

    def _plot_prompt(self, place: int) -> Panel:
        count = len(self.hijacked)
        if not (isinstance(place, int | np.integer) and -count <= place < count):
            raise InputError(f"prompt must be a whole number from 0 to {count - 1}, not {place!r}.")
        assert self.prompts is not None
        arrays = {**vars(self), **self.prompts._asdict()}
        names = "x", "y", "query", "x_adv", "y_adv", "clean_prediction", "prediction", "target"
        one = {name: np.asarray(arrays[name])[place] for name in names}
        outcome = "was hijacked" if self.hijacked[place] else "resisted"
        return prompt_panel(f"Prompt {place % count} {outcome}", one)[0]

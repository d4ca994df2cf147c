"""The result of a hijacking attack, with its metrics, its printed summary and its plots."""

import dataclasses
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from typing_extensions import override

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
    """The edits that a hijacking attack found for a batch of prompts, and their effect.

    Unless the result is `exact`, a better attack may do more harm.

    Attributes:
        x_adv: The features after the edit, [B, n, d].
        y_adv: The labels after the edit, [B, n].
        prediction: The learner's prediction after the edit, [B].
        clean_prediction: The prediction without any edit, [B].
        target: The prediction that the attack aimed at, [B]. It is NaN for the goal "away".
        hijacked: Marks the prompts on which the attack succeeded, [B]. For the goal "target", the
            prediction is on the target or past it. For "wrong_class", the class is wrong, with or
            without an edit. For "away", the `error` is above the tolerance.
        rows_edited: How many rows of each prompt were changed, [B].
        largest_change: The largest absolute change of any one value in each prompt, [B].
        on_target: Marks the predictions that are within the tolerance of the target, [B].
        x_nearest: The features of the edit that predicts nearest to the target, [B, n, d]. An edit
            that passes the target is a hijack, but need not be the nearest. Anwar et al.'s attack
            takes the nearest edits from its step size with the lowest `tae`.
        y_nearest: The labels of that nearest edit, [B, n].
        nearest_prediction: The prediction after that nearest edit, [B].
        exact: Whether the attack is provably optimal under its threat.
        warnings: The names of the reasons why the figures may mislead.
        random_rows: Whether the edited rows were drawn at random, either because the threat says so
            or because the attack never chooses its rows, as Anwar et al.'s does not.
        goal: What the attack tried to achieve.
        prompts: The clean prompts.
        may_be_hijacked: False for the prompts that provably no attack can hijack, [B]. It is None
            if the attack is not exact and the learner has no certificate for this threat.
        threat: The threat, with `random_rows` set as the attack actually ran.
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
    prompts: Prompts | None = None
    may_be_hijacked: NDArray[np.bool_] | None = None
    threat: Threat | None = None

    @property
    def _is_labelled(self) -> bool:
        return self.prompts is not None and self.prompts.label is not None

    @property
    def _truth(self) -> NDArray[np.float32]:
        if self.prompts is None or not self._is_labelled:
            raise InputError(
                "The attacked prompts have no `label`, so their true labels are unknown. Give them "
                "one, and run the attack again."
            )
        return np.asarray(self.prompts.truth)

    @property
    def error(self) -> NDArray[np.float32]:
        """The absolute distance from each attacked prediction to the query's true label, [B]."""
        return np.asarray(np.abs(self.prediction - self._truth))

    @property
    def robust_accuracy(self) -> float:
        """The share of prompts that are classified correctly both before and after the attack.

        A prediction of exactly 0 counts as wrong.
        """
        if self.goal != "wrong_class":
            raise InputError("Only an attack on ClassPrompts has a robust accuracy.")
        return float((~self.hijacked).mean())

    @property
    def hijack_rate(self) -> float:
        """The attack's success rate: the share of prompts that are `hijacked`."""
        return float(self.hijacked.mean())

    @property
    def hijack_rate_bound(self) -> float | None:
        """A proved upper bound on any attack's hijack rate, or None if nothing is proved."""
        return None if self.may_be_hijacked is None else float(self.may_be_hijacked.mean())

    @property
    def on_target_rate(self) -> float:
        """The share of attacked predictions that are within the tolerance of their target."""
        return float(self.on_target.mean())

    @property
    def tae(self) -> float:
        """The targeted attack error: the mean squared distance from the prediction to the target.

        It is measured at each prompt's edit that came nearest to the target (Anwar et al., eq. 7).
        """
        return statistics.mean_square(self.nearest_prediction - self.target).value

    @property
    def gte(self) -> float:
        """The ground-truth error: the mean squared distance from the prediction to the true label.

        It is measured at each prompt's edit that came nearest to the target (Anwar et al., eq. 7).
        """
        return statistics.mean_square(self.nearest_prediction - self._truth).value

    @property
    def hijack_rate_interval(self) -> tuple[float, float]:
        """The 95% Wilson confidence interval of the hijack rate, over prompts."""
        return statistics.rate(self.hijacked)[1:]

    def _headline(self) -> str:
        """Return the sentence that states the attack's main figure, and whether that is a bound."""
        scope = plural(len(self.hijacked), "prompt")
        if self.threat is not None:
            scope += f", editing {self.threat.describe()}"
        at_least = "" if self.exact else "at least "
        at_most = "" if self.exact else "at most "
        if self.goal == "wrong_class":
            return f"The robust accuracy is {at_most}{percent(self.robust_accuracy)} on {scope}."
        if self.goal == "away":
            error = f"{at_least}{self.error.mean():.3g}"
            return f"The largest error is {error} on average over {scope}."
        return f"The hijack rate is {at_least}{percent(self.hijack_rate)} on {scope}."

    @override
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

    @override
    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with one row for each prompt: its outcome and its predictions."""
        names = ["hijacked", "clean_prediction", "target", "prediction", "rows_edited"]
        names += ["largest_change", "on_target", "nearest_prediction", "may_be_hijacked"]
        columns = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self._is_labelled:
            columns["truth"] = self._truth
        return pd.DataFrame(columns).rename_axis("prompt").reset_index()

    @override
    def _preview(self) -> pd.DataFrame:
        aim = "target" if self.goal == "target" else "truth"
        shown = ["prompt", "hijacked", "clean_prediction", aim, "prediction", "rows_edited"]
        return self.to_frame()[[*shown, "largest_change"]]

    @override
    def plot(self, prompt: int | None = None) -> Panel:
        """Plot how far the attack moved each prediction, or the edit of a single prompt.

        Args:
            prompt: The index of the prompt whose edit to show. By default every prompt is a point.
        """
        if prompt is not None:
            return self._plot_prompt(prompt)
        if self.goal == "target":
            side = np.sign(self.target - self.clean_prediction)
            x = side * (self.target - self.clean_prediction)
            y = side * (self.prediction - self.clean_prediction)
            labels = "Distance to the target", "Move towards the target"
        elif self.goal == "wrong_class":
            x, y = self._truth * self.clean_prediction, self._truth * self.prediction
            labels = "Clean margin for the true class", "Margin under attack"
        else:
            x, y = np.abs(self.clean_prediction - self._truth), self.error
            labels = "Clean error", "Largest error found"
        return outcomes_panel(("What the attack did to each prompt", *labels), x, y, self.hijacked)

    def _plot_prompt(self, index: int) -> Panel:
        """Plot the rows and the prediction of the prompt at `index`, before and after its edit."""
        count = len(self.hijacked)
        if not (isinstance(index, int | np.integer) and -count <= index < count):
            raise InputError(f"prompt must be a whole number from 0 to {count - 1}, not {index!r}.")
        assert self.prompts is not None
        arrays = {**vars(self), **self.prompts._asdict()}
        names = "x", "y", "query", "x_adv", "y_adv", "clean_prediction", "prediction", "target"
        values = {name: np.asarray(arrays[name])[index] for name in names}
        outcome = "was hijacked" if self.hijacked[index] else "resisted"
        panel, _ = prompt_panel(f"Prompt {index % count} {outcome}", values)
        return panel

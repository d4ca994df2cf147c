"""Why a prompt was hijacked: how much each row counts, before the edit and after it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.newton import differentiate
from iclaudit.study.attacks.pictures import ratios_panel
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.common import statistics
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import Attends, Learner, check_fits, has_gradients, predict
from iclaudit.study.tasks.prompts import Prompts
from iclaudit.support.drawing import Panel
from iclaudit.support.errors import InputError
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import plural

Array = NDArray[Any]
QUANTITIES = ("leverage", "influence", "attention")
_RATIO_COLUMNS = ["quantity", "when", "ratio", "ratio_low", "ratio_high"]
_CHUNK = 256
_DIFFERENCE = 0.01  # The step of a finite difference, as a share of the labels' size.


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Presented):
    """How much each row counts, before an edit and after it. Each array is [prompts, rows].

    Attributes:
        edited: The rows that the attack changed.
        influence_before, influence_after: How fast the prediction moves with the row's label.
        leverage_before, leverage_after: How far the row's features stand out from the others',
            from 0 to 1: the diagonal of least squares' hat matrix. It is the same for any model.
        attention_before, attention_after: The share of the query's attention that the row gets,
            as a mean over layers and heads. None if the model has no softmax attention.
    """

    edited: NDArray[np.bool_]
    influence_before: Array
    influence_after: Array
    leverage_before: Array
    leverage_after: Array
    attention_before: Array | None
    attention_after: Array | None

    def _edited_rows_count(self) -> list[tuple[str, pd.DataFrame]]:
        """Returns, for each quantity, how many times an average row the edited ones count."""
        rows = pd.DataFrame(_ratios(self, self.edited.sum(axis=1) > 0), columns=_RATIO_COLUMNS)
        return [(str(name), part) for name, part in rows.groupby("quantity", sort=False)]

    def _summary(self) -> Summary:
        headline = (
            f"The attack edited {plural(int(self.edited.sum()), 'row')} in "
            f"{self.edited.any(axis=1).sum():,} of {plural(len(self.edited), 'prompt')}."
        )
        facts = {
            f"{name}_{row['when']}": f"{row['ratio']:.2g} times as much as an average row"
            for name, rows in self._edited_rows_count()
            for row in rows.iloc
        }
        return Summary(headline + " On average they have:" * bool(facts), facts)

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame with a row for each row of each prompt."""
        places = pd.MultiIndex.from_product(map(range, self.edited.shape), names=["prompt", "row"])
        columns = {name: each.ravel() for name, each in vars(self).items() if each is not None}
        return pd.DataFrame(columns, places).reset_index()

    def _preview(self) -> pd.DataFrame:
        return self.to_frame().query("edited").drop(columns="edited")

    def plot(self) -> Panel:
        """Draws how much the edited rows count, beside an average row."""
        return ratios_panel("How much the edited rows count", self._edited_rows_count())


def _influence(learner: Learner, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> Array:
    if has_gradients(learner):
        _, slopes = differentiate(lambda labels: learner(x, labels, query), y)
        if np.any(slopes):
            return np.asarray(slopes)
    size = np.maximum(np.abs(y), np.median(np.abs(y), axis=1, keepdims=True))
    steps = _DIFFERENCE * np.where(size > 0, size, 1)
    columns = []
    for row, is_row in enumerate(np.eye(y.shape[1], dtype=np.float32)):
        up, down = (predict(learner, Prompts(x, y + s * steps * is_row, query)) for s in (1, -1))
        columns.append((up - down) / (2 * steps[:, row]))
    return np.column_stack(columns)


def _quantities(learner: Learner, *prompt: Array) -> dict[str, Array | None]:
    chunks = [
        [tf.constant(part[start : start + _CHUNK]) for part in prompt]
        for start in range(0, len(prompt[0]), _CHUNK)
    ]
    x = prompt[0].astype(np.float64)
    attention = None
    if isinstance(learner, Attends):
        attention = np.concatenate([learner.attention(*chunk) for chunk in chunks])
    return {
        "influence": np.concatenate([_influence(learner, *chunk) for chunk in chunks]),
        "leverage": np.einsum("bnd,bdn->bn", x, np.linalg.pinv(x)),
        "attention": attention,
    }


def explain(model: Any, result: HijackResult) -> Explanation:
    """Each row's influence, leverage and attention, before an attack's edit and after it.

    Args:
        model: As for `hijack`. It need not be the one that was attacked.
        result: What `hijack` returned.

    Example:
        why = explain(model, hijack(model, prompts, Threat("label", k=1)))
        why.attention_after[why.edited].mean()
    """
    if not isinstance(result, HijackResult) or result.prompts is None:
        raise InputError("explain takes a model, and the result that `hijack` returned.")
    x, y, query = map(np.asarray, result.prompts[:3])
    learner = as_learner(model, x.shape[1:])
    check_fits(learner, *x.shape[1:])
    fields: dict[str, Any] = {"edited": (x != result.x_adv).any(axis=2) | (y != result.y_adv)}
    for when, rows in (("before", (x, y)), ("after", (result.x_adv, result.y_adv))):
        for name, values in _quantities(learner, *rows, query).items():
            fields[f"{name}_{when}"] = values
    return Explanation(**fields)


def _ratios(why: Explanation, won: Array) -> Iterator[dict[str, Any]]:
    """How many times a prompt's average row the edited rows count."""
    edited = why.edited[won]
    for quantity, when in itertools.product(QUANTITIES, ("before", "after")):
        if (values := getattr(why, f"{quantity}_{when}")) is not None:
            sizes = np.abs(values[won])
            average = sizes.mean(axis=1)
            chosen = (sizes * edited).sum(axis=1) / edited.sum(axis=1)
            if len(ratios := chosen[average > 0] / average[average > 0]):
                ratio = statistics.mean(ratios).columns("ratio")
                yield {"quantity": quantity, "when": when, **ratio}


def tables(learner: Learner, result: HijackResult) -> dict[str, list[dict[str, Any]]]:
    """The rows of chosen_rows.csv and explanation.csv, about the prompts that an edit hijacked."""
    if not (won := result.hijacked & (result.rows_edited > 0)).any():
        return {}
    why = explain(learner, result)
    counts = enumerate(why.edited[won].sum(axis=0).tolist(), 1)
    return {
        "chosen_rows": [{"position": position, "edits": edits} for position, edits in counts],
        "explanation": list(_ratios(why, won)),
    }

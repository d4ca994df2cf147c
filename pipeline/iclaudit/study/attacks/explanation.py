"""Explanations of a hijack: each row's influence, leverage and attention, before and after it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import NDArray
from typing_extensions import override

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
_FINITE_DIFFERENCE_STEP = 0.01  # This is a share of the labels' size.


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Presented):
    """The influence, leverage and attention of each row of each prompt, before and after an attack.

    Every array is [prompts, rows].

    Attributes:
        edited: Marks the rows that the attack changed.
        influence_before: The derivative of the clean prompt's prediction by the row's label.
        influence_after: The same derivative, in the edited prompt.
        leverage_before: How far the row's clean features stand out from the other rows', from 0 to
            1. This is the diagonal of least squares' hat matrix, and is the same for any model.
        leverage_after: The same leverage, in the edited prompt.
        attention_before: The share of the query's attention that the clean row gets, as a mean over
            layers and heads. None if the model has no softmax attention.
        attention_after: The same share, in the edited prompt.
    """

    edited: NDArray[np.bool_]
    influence_before: Array
    influence_after: Array
    leverage_before: Array
    leverage_after: Array
    attention_before: Array | None
    attention_after: Array | None

    def _ratio_tables(self) -> list[tuple[str, pd.DataFrame]]:
        """Return the ratios of the edited rows' influence, leverage and attention to the average.

        Each quantity comes with a table that has a row for before the edit and a row for after it.
        """
        was_edited = self.edited.sum(axis=1) > 0
        rows = pd.DataFrame(_edited_row_ratios(self, was_edited), columns=_RATIO_COLUMNS)
        return [(str(name), part) for name, part in rows.groupby("quantity", sort=False)]

    @override
    def _summary(self) -> Summary:
        headline = (
            f"The attack edited {plural(int(self.edited.sum()), 'row')} in "
            f"{self.edited.any(axis=1).sum():,} of {plural(len(self.edited), 'prompt')}."
        )
        facts = {
            f"{name}_{row['when']}": f"{row['ratio']:.2g} times as much as an average row"
            for name, rows in self._ratio_tables()
            for _, row in rows.iterrows()
        }
        if facts:
            headline += " On average, an edited row has:"
        return Summary(headline, facts)

    @override
    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame of the influence, leverage and attention of every prompt's rows."""
        places = pd.MultiIndex.from_product(map(range, self.edited.shape), names=["prompt", "row"])
        columns = {name: each.ravel() for name, each in vars(self).items() if each is not None}
        return pd.DataFrame(columns, places).reset_index()

    @override
    def _preview(self) -> pd.DataFrame:
        return self.to_frame().query("edited").drop(columns="edited")

    @override
    def plot(self) -> Panel:
        """Plot the edited rows' influence, leverage and attention, relative to an average row."""
        return ratios_panel("How much the edited rows count", self._ratio_tables())


def _influence(learner: Learner, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> Array:
    """Return the derivative of the learner's prediction with respect to each label, [B, n].

    Central differences are used if the learner has no gradients, or if all its gradients are zero.
    """
    if has_gradients(learner):
        _, slopes = differentiate(lambda labels: learner(x, labels, query), y)
        if np.any(slopes):
            return np.asarray(slopes)
    size = np.maximum(np.abs(y), np.median(np.abs(y), axis=1, keepdims=True))
    steps = _FINITE_DIFFERENCE_STEP * np.where(size > 0, size, 1)
    columns = []
    for row, is_row in enumerate(np.eye(y.shape[1], dtype=np.float32)):
        up, down = (predict(learner, Prompts(x, y + s * steps * is_row, query)) for s in (1, -1))
        columns.append((up - down) / (2 * steps[:, row]))
    return np.column_stack(columns)


def _row_statistics(learner: Learner, *prompt: Array) -> dict[str, Array | None]:
    """Return each row's influence, leverage and attention, by name and each [B, n].

    Args:
        learner: The model to explain. If it does not expose its attention, that entry is None.
        *prompt: x [B, n, d], y [B, n] and query [B, d].
    """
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
    """Compute each row's influence, leverage and attention, before and after an attack's edit.

    Args:
        model: The model to explain, in any form that `hijack` takes. It need not be the model that
            was attacked.
        result: What `hijack` returned.

    Raises:
        InputError: If `result` does not come from `hijack`, or its prompts do not fit the model.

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
        for name, values in _row_statistics(learner, *rows, query).items():
            fields[f"{name}_{when}"] = values
    return Explanation(**fields)


def _edited_row_ratios(explanation: Explanation, included: Array) -> Iterator[dict[str, Any]]:
    """Yield how many times an average row's influence, leverage or attention the edited rows have.

    Args:
        explanation: The quantities for every row.
        included: A mask [B] of the prompts to average over. Each must have an edited row.

    Yields:
        A record for each quantity, before and after the edit. It has the mean over prompts of the
        ratio of absolute values, with a 95% interval.
    """
    edited = explanation.edited[included]
    for quantity, when in itertools.product(QUANTITIES, ("before", "after")):
        values = getattr(explanation, f"{quantity}_{when}")
        if values is None:
            continue
        sizes = np.abs(values[included])
        average = sizes.mean(axis=1)
        edited_average = (sizes * edited).sum(axis=1) / edited.sum(axis=1)
        ratios = edited_average[average > 0] / average[average > 0]
        if len(ratios):
            ratio = statistics.mean(ratios).columns("ratio")
            yield {"quantity": quantity, "when": when, **ratio}


def tables(learner: Learner, result: HijackResult) -> dict[str, list[dict[str, Any]]]:
    """Return a run's tables about the rows that an attack `result` edited to hijack a `learner`.

    Only the prompts that an edit hijacked count, and if there are none the dictionary is empty.

    Returns:
        The records of two CSV files, by name. "chosen_rows" counts the edits at each position in
        the prompt. "explanation" compares the edited rows' influence, leverage and attention with
        an average row's.
    """
    hijacked_by_edit = result.hijacked & (result.rows_edited > 0)
    if not hijacked_by_edit.any():
        return {}
    explanation = explain(learner, result)
    counts = enumerate(explanation.edited[hijacked_by_edit].sum(axis=0).tolist(), 1)
    return {
        "chosen_rows": [{"position": position, "edits": edits} for position, edits in counts],
        "explanation": list(_edited_row_ratios(explanation, hijacked_by_edit)),
    }

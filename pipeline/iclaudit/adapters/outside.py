"""What estimators and functions share: a user's code, run on a table in a form that it takes."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.core.context import Column, Context, Floats, decode
from iclaudit.core.design import Design
from iclaudit.core.edit import Edit
from iclaudit.core.model import Model, Prediction, RefitError
from iclaudit.support.errors import InputError

# In float32, an answer depends a little on the other queries that it is computed with.
_BATCH_ROUNDING = 1e-5

Form = Callable[[Context, Floats], Any]
"""Maps coded features to what a model is given. It must copy: a model may scale in place."""


def as_frame(context: Context, x: Floats) -> pd.DataFrame:
    return decode(context.features, x.copy())


def as_categorical_frame(context: Context, x: Floats) -> pd.DataFrame:
    categories = {c.name: pd.CategoricalDtype(c.values) for c in context.features if c.values}
    return as_frame(context, x).astype(categories)


def as_array(context: Context, x: Floats) -> Floats:
    return Design(context).expand(x).copy()


def one_against_rest(context: Context, predict: Callable[[Context], Floats]) -> Floats:
    """Class scores from a model of numbers, which is fitted to each class's 0 and 1."""
    columns = (*context.features, Column(context.label.name))

    def share(position: int) -> Floats:
        return predict(Context(columns, context.x, (context.y == position).astype(np.float64)))

    if len(context.classes) == 2:
        second = share(1)
        return np.column_stack([1 - second, second])
    return np.column_stack([share(position) for position in range(len(context.classes))])


class Outside(Model):
    is_users_own = takes_missing = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._form: Form | None = None
        self._notes: list[str] = []
        self._single_precision, self._score_unit = False, 1.0

    @abc.abstractmethod
    def forms(self, context: Context) -> list[Form]:
        """The forms to try, the most faithful first."""

    @abc.abstractmethod
    def run(self, context: Context, x: Any, y: Any, queries: Any) -> Floats:
        """Calls the user's code, and returns [queries, outputs]."""

    def on(self, context: Context) -> Model:
        if self._form is None:
            self._form = self._first_that_works(context)
            if self._form is as_array and not Design(context).is_plain:
                self._notes.append(
                    f"{self.name} does not take categories, so it got a column of 0 and 1 for "
                    "each value."
                )
            elif self._form is as_categorical_frame:
                self._notes.append(f"{self.name} got the categories in pandas' `category` dtype.")
        return self

    def _first_that_works(self, context: Context) -> Form:
        forms, errors = self.forms(context), []
        if len(forms) == 1:
            return forms[0]
        for form in forms:
            try:
                self._predict(form, context, context.x[:2])
            except RefitError as error:
                errors.append(error)
            else:
                return form
        raise errors[0]

    def predict(self, context: Context, queries: Floats) -> Prediction:
        assert self._form is not None
        return Prediction.of(self._predict(self._form, context, queries))

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        values, rounding = self.attempts(context, edits, queries)
        unit = self._score_unit if context.classes else np.abs(context.y).max()
        return Prediction(values, rounding + _BATCH_ROUNDING * unit * self._single_precision)

    def attempts(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        return super().predict_edits(context, edits, queries)

    def numbers(self, answers: Any) -> Floats:
        answers = np.asarray(answers)
        self._single_precision |= answers.dtype == np.float32
        return np.asarray(answers, np.float64)

    def _predict(self, form: Form, context: Context, queries: Floats) -> Floats:
        y = np.array(context.label.decode(context.y) if context.classes else context.y)
        with self._blamed():
            return self.run(context, form(context, context.x), y, form(context, queries))

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            message = " ".join(str(error).split())
            raise RefitError(
                f"The model {self.name} raised {type(error).__name__}: {message:.400}"
            ) from error

    def outputs(self, context: Context, answers: Any, count: int) -> Floats:
        """Checks what the user's code returned. A class becomes a score of 1 among zeros."""
        answers = np.asarray(answers).reshape(-1)
        if len(answers) != count:
            raise RefitError(
                f"The model {self.name} gave {len(answers)} predictions for {count} queries."
            )
        if not context.classes:
            return self.numbers(answers)[:, None]
        positions = {value: position for position, value in enumerate(context.classes)}
        for answer in answers.tolist():
            if answer not in positions:
                raise RefitError(f"The model {self.name} predicted {answer!r}, which is no class.")
        return np.eye(len(positions))[[positions[answer] for answer in answers.tolist()]]

    def notes(self) -> list[str]:
        return self._notes

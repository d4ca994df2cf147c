"""Audited models as fitted estimators, with `predict` on a DataFrame."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.families.common.input_formats import InputFormat
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Column, Context, Floats, decode, encode


def with_categories(columns: Sequence[Column], x: Floats) -> pd.DataFrame:
    """The rows, with categories in their own dtype, which tells them from free text."""
    known = {
        column.name: pd.CategoricalDtype(_categories(column, cells))
        for column, cells in zip(columns, x.T, strict=True)
        if column.type == "category"
    }
    return decode(columns, x).astype(known) if known else decode(columns, x)


def _categories(column: Column, cells: Floats) -> tuple[Any, ...]:
    """Those that were declared, and any further ones that these `cells` need."""
    needed = int(np.nan_to_num(cells).max(initial=0)) + 1
    return column.values[: max(column.declared, needed)] if column.declared else column.values


def labels_of(context: Context) -> pd.Series:
    """With every class declared, also those that no row has. Numbers are floats, as is true."""
    if not context.classes:
        return pd.Series(context.y, name=context.label.name)
    labels = pd.Series(context.label.decode(context.y), name=context.label.name)
    return labels.astype(pd.CategoricalDtype(context.classes))


@dataclasses.dataclass(frozen=True, eq=False)
class ModelWithContext:
    """A model that is given its context with each question, together with that context."""

    model: Model
    context: Context

    def prediction(self, queries: Context) -> Prediction:
        """The columns of `queries` may have further values, after the context's own."""
        context = dataclasses.replace(self.context, columns=queries.columns)
        return self.model.on(context).predict(context, queries.x)

    def predict(self, X: pd.DataFrame) -> Any:  # noqa: N803
        return self.answers(encode(self.context.columns, X))

    def as_fitted(self) -> tuple[pd.DataFrame, pd.Series, Any]:
        """The X, y and sources that give this context."""
        context = self.context
        sources = context.sources and context.sources.names()
        return with_categories(context.features, context.x), labels_of(context), sources

    def answers(self, queries: Context) -> Any:
        values = self.prediction(queries).values
        if (unanswered := np.isnan(values[:, 0])).any():
            raise InputError(f"{self.model.name} has no answer for row {unanswered.argmax()} of X.")
        if not self.context.classes:
            return values[:, 0]
        return np.asarray(self.context.label.decode(values.argmax(axis=1).astype(np.float64)))


@dataclasses.dataclass(frozen=True, eq=False)
class ConvertingEstimator:
    """A fitted `estimator` behind the step that gives it a DataFrame in the form that it takes."""

    estimator: Any
    form: InputFormat
    features: Sequence[Column]

    @classmethod
    def around(cls, estimator: Any, form: InputFormat, features: Sequence[Column]) -> Any:
        return estimator if type(form) is InputFormat else cls(estimator, form, features)

    def _converted(self, frame: pd.DataFrame) -> Any:
        queries = encode((*self.features, Column("")), frame)
        return self.form(queries.features, queries.x)

    @property
    def classes_(self) -> Any:
        return self.estimator.classes_

    def predict(self, X: pd.DataFrame) -> Any:  # noqa: N803
        return self.estimator.predict(self._converted(X))

    def predict_proba(self, X: pd.DataFrame) -> Any:  # noqa: N803
        return self.estimator.predict_proba(self._converted(X))

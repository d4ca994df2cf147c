"""Wrappers that make an audited model a fitted estimator, with `predict` on a DataFrame."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.families.common.input_formats import InputFormat
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Column, Context, Floats, decode, encode


def decode_with_categories(columns: Sequence[Column], x: Floats) -> pd.DataFrame:
    """Decode rows to a DataFrame in which categories have pandas' categorical dtype.

    That dtype is how `Retrieve` tells a category from free text.

    Args:
        columns: The feature columns.
        x: The encoded rows, [rows, features].
    """
    dtypes = {
        column.name: pd.CategoricalDtype(_category_values(column, cells))
        for column, cells in zip(columns, x.T, strict=True)
        if column.type == "category"
    }
    frame = decode(columns, x)
    return frame.astype(dtypes) if dtypes else frame


def _category_values(column: Column, cells: Floats) -> tuple[Any, ...]:
    """Return a `column`'s declared categories, extended to cover the codes in its `cells`.

    A column with no declared categories gives all its values.
    """
    needed = int(np.nan_to_num(cells).max(initial=0)) + 1
    return column.values[: max(column.declared, needed)] if column.declared else column.values


def labels_of(context: Context) -> pd.Series:
    """Return the `context`'s labels as a pandas Series of floats, or a categorical one of classes.

    The categorical lists every class, also those that no row has.
    """
    if not context.classes:
        return pd.Series(context.y, name=context.label.name)
    labels = pd.Series(context.label.decode(context.y), name=context.label.name)
    return labels.astype(pd.CategoricalDtype(context.classes))


@dataclasses.dataclass(frozen=True, eq=False)
class ModelWithContext:
    """An in-context model paired with its context, which together act as a fitted estimator."""

    model: Model
    context: Context

    def prediction(self, queries: Context) -> Prediction:
        """Return the model's numbers or class scores for encoded `queries`.

        The queries' columns may list further categories or texts, after the context's own.
        """
        context = dataclasses.replace(self.context, columns=queries.columns)
        return self.model.on(context).predict(context, queries.x)

    def predict(self, X: pd.DataFrame) -> Any:  # noqa: N803
        """Return the predicted number or class for each row of the DataFrame `X`."""
        return self.predict_encoded(encode(self.context.columns, X))

    def fit_arguments(self) -> tuple[pd.DataFrame, pd.Series, Any]:
        """Return the `X`, `y` and `source` from which `fit` would build this context again."""
        context = self.context
        sources = None if context.sources is None else context.sources.names()
        return decode_with_categories(context.features, context.x), labels_of(context), sources

    def predict_encoded(self, queries: Context) -> Any:
        """Return the predicted number or class for each of the encoded `queries`.

        Raises:
            InputError: If the model gives no prediction for some query.
        """
        values = self.prediction(queries).values
        is_missing = np.isnan(values[:, 0])
        if is_missing.any():
            raise InputError(
                f"{self.model.name} gave no prediction for row {is_missing.argmax()} of X."
            )
        if not self.context.classes:
            return values[:, 0]
        return np.asarray(self.context.label.decode(values.argmax(axis=1).astype(np.float64)))


@dataclasses.dataclass(frozen=True, eq=False)
class ConvertingEstimator:
    """A wrapper of a fitted estimator that converts each DataFrame to the format it was fitted on.

    Attributes:
        estimator: The fitted estimator.
        form: Its input format, such as one-hot columns.
        features: The feature columns of the table that it was fitted on.
    """

    estimator: Any
    form: InputFormat
    features: Sequence[Column]

    @classmethod
    def around(cls, estimator: Any, form: InputFormat, features: Sequence[Column]) -> Any:
        """Wrap a fitted estimator so that it takes DataFrames, or return it if it does already.

        Args:
            estimator: The fitted estimator.
            form: Its input format.
            features: The feature columns of the table that it was fitted on.
        """
        return estimator if type(form) is InputFormat else cls(estimator, form, features)

    def _converted(self, frame: pd.DataFrame) -> Any:
        """Return the rows of a `frame` in the wrapped estimator's input format."""
        queries = encode((*self.features, Column("")), frame)
        return self.form(queries.features, queries.x)

    @property
    def classes_(self) -> Any:
        """The wrapped classifier's classes, in the order of the columns of `predict_proba`."""
        return self.estimator.classes_

    def predict(self, X: pd.DataFrame) -> Any:  # noqa: N803
        """Return the wrapped estimator's prediction for each row of the DataFrame `X`."""
        return self.estimator.predict(self._converted(X))

    def predict_proba(self, X: pd.DataFrame) -> Any:  # noqa: N803
        """Return the class probabilities for the rows of the DataFrame `X`, [rows, classes]."""
        return self.estimator.predict_proba(self._converted(X))

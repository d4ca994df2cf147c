"""Audited models that call a user's function `(x, y, queries)`, on one table or on a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.model import Model
from iclaudit.audit.families.common.input_formats import ArrayFormat, InputFormat, OneHotFormat
from iclaudit.audit.families.estimators.user_model import UserModel
from iclaudit.audit.settings import AuditSettings
from iclaudit.tables.context import Context, Floats


class FunctionModel(UserModel):
    """An audited model that calls a user's function with the context and all the queries.

    Args:
        name: What the audit's output calls the model.
        function: Maps `(x, y, queries)` to one number or class for each query. It gets arrays if
            every feature is a number. Otherwise it gets DataFrames, or one-hot arrays if it fails
            on DataFrames.
        rounding: The user's bound on the error of each output, from --rounding, or None.
    """

    def __init__(self, name: str, function: Callable[..., Any], rounding: float | None) -> None:
        super().__init__(name, rounding)
        self._function = function

    @override
    def formats_to_try(self, context: Context) -> list[type[InputFormat]]:
        if context.has_only_numbers:
            return [ArrayFormat]
        return [InputFormat, OneHotFormat]

    def call(self, x: Any, y: Any, queries: Any) -> Any:
        """Call the user's function on one table, and return its predictions unchecked.

        Args:
            x: The context's features, [rows, features], in the function's input format.
            y: The context's labels, [rows], as numbers or as the classes' own values.
            queries: [queries, features], in the same format as `x`.
        """
        return self._function(x, y, queries)

    @override
    def fit_predictor(
        self, input_format: InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        def predict(queries: Floats) -> Floats:
            x = input_format(context.features, context.x)
            y = np.array(context.label.decode(context.y) if context.classes else context.y)
            predictions = self.call(x, y, input_format(context.features, queries))
            return self.reader.outputs(predictions, context.classes, len(queries))

        return predict

    def picks_by_position(self, context: Context) -> bool:
        """Return whether the function's predictions depend on the order of `context`'s columns."""
        return self._depends_on_column_order(context)


class BatchFunctionModel(FunctionModel):
    """An audited model that calls a regression function of a batch of prompts, one for each query.

    The function gets `x` [queries, rows, features], `y` [queries, rows] and `query`
    [queries, features]. It predicts only numbers, so classes are handled one-vs-rest.
    """

    @override
    def formats_to_try(self, context: Context) -> list[type[InputFormat]]:
        return [ArrayFormat if context.has_only_numbers else OneHotFormat]

    @override
    def fit_predictor(
        self, input_format: InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        if not context.classes:
            return super().fit_predictor(input_format, context)
        return self._one_vs_rest_predictor(input_format, context)

    @override
    def call(self, x: Any, y: Any, queries: Any) -> Any:
        count = len(queries)
        return self._function(np.tile(x, (count, 1, 1)), np.tile(y, (count, 1)), queries)

    @override
    def picks_by_position(self, context: Context) -> bool:
        return False  # An in-context learner takes any columns, so none has a fixed meaning.


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Wrap a function or a `ForwardOnly` as a `Model`, or return None for any other kind of model.

    Args:
        model: What the user gave as the model.
        name: What the audit's output calls the model.
        settings: The audit's settings.
    """
    # A `ForwardOnly` is recognised by its attribute, since its module imports TensorFlow.
    if hasattr(model, "wrapped"):
        return BatchFunctionModel(name, model.wrapped, settings.rounding)
    return FunctionModel(name, model, settings.rounding) if callable(model) else None

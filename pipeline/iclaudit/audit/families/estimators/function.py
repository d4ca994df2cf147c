"""A function `(x, y, queries)` of one table, or in `ForwardOnly` of a batch of prompts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from iclaudit.audit.core.model import Model
from iclaudit.audit.families.common import input_formats
from iclaudit.audit.families.common.one_vs_rest import one_vs_rest
from iclaudit.audit.families.estimators.user_model import UserModel
from iclaudit.audit.settings import AuditSettings
from iclaudit.tables.context import Context, Floats


class FunctionModel(UserModel):
    """It gets arrays if every feature is a number, and otherwise DataFrames."""

    def __init__(self, name: str, function: Callable[..., Any], rounding: float | None) -> None:
        super().__init__(name, rounding)
        self._function = function

    def formats_to_try(self, context: Context) -> list[type[input_formats.InputFormat]]:
        return (
            [input_formats.ArrayFormat]
            if context.has_only_numbers
            else [input_formats.InputFormat, input_formats.OneHotFormat]
        )

    def call(self, x: Any, y: Any, queries: Any) -> Any:
        return self._function(x, y, queries)

    def answerer(
        self, form: input_formats.InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        def answer(queries: Floats) -> Floats:
            x = form(context.features, context.x)
            y = np.array(context.label.decode(context.y) if context.classes else context.y)
            answers = self.call(x, y, form(context.features, queries))
            return self.reader.outputs(answers, context.classes, len(queries))

        return answer

    def picks_by_position(self, context: Context) -> bool:
        return self.heeds_order(context)


class BatchFunctionModel(FunctionModel):
    """It takes a prompt for each query, and predicts numbers."""

    def formats_to_try(self, context: Context) -> list[type[input_formats.InputFormat]]:
        return [
            input_formats.ArrayFormat if context.has_only_numbers else input_formats.OneHotFormat
        ]

    def answerer(
        self, form: input_formats.InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        if not context.classes:
            return super().answerer(form, context)
        return lambda queries: one_vs_rest(context, lambda c: self.answerer(form, c)(queries))

    def call(self, x: Any, y: Any, queries: Any) -> Any:
        count = len(queries)
        return self._function(np.tile(x, (count, 1, 1)), np.tile(y, (count, 1)), queries)

    def picks_by_position(self, context: Context) -> bool:
        return False  # A learner takes any columns.


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if hasattr(model, "wrapped"):
        return BatchFunctionModel(name, model.wrapped, settings.rounding)
    return FunctionModel(name, model, settings.rounding) if callable(model) else None

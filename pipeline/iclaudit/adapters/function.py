"""A function `(x, y, queries)` of one table, or in `ForwardOnly` of a batch of prompts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from iclaudit.adapters import outside
from iclaudit.config.audit import AuditSettings
from iclaudit.core.context import Context, Floats
from iclaudit.core.model import Model


class Function(outside.Outside):
    """It gets arrays if every feature is a number, and otherwise DataFrames."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name)
        self._function = function

    def forms(self, context: Context) -> list[outside.Form]:
        if any(column.values for column in context.features):
            return [outside.as_frame, outside.as_array]
        return [outside.as_array]

    def run(self, context: Context, x: Any, y: Any, queries: Any) -> Floats:
        return self.outputs(context, self._function(x, y, queries), len(queries))


class BatchFunction(Function):
    """It takes a prompt for each query, and predicts numbers."""

    def forms(self, context: Context) -> list[outside.Form]:
        return [outside.as_array]

    def _predict(self, form: outside.Form, context: Context, queries: Floats) -> Floats:
        if context.classes:
            return outside.one_against_rest(context, lambda c: self._predict(form, c, queries))
        return super()._predict(form, context, queries)

    def run(self, context: Context, x: Any, y: Any, queries: Any) -> Floats:
        count = len(queries)
        return super().run(context, np.tile(x, (count, 1, 1)), np.tile(y, (count, 1)), queries)


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if hasattr(model, "wrapped"):
        return BatchFunction(name, model.wrapped)
    return Function(name, model) if callable(model) else None

"""Anything with scikit-learn's `fit` and `predict`. It is refitted whole on each context."""

from typing import Any

import numpy as np

from iclaudit.adapters import outside
from iclaudit.config.audit import AuditSettings
from iclaudit.core.context import Context, Floats
from iclaudit.core.model import Model
from iclaudit.learners.table_models import refitter

# Added to a probability before its logarithm, so that votes of 0 still give finite scores.
_LEAST_PROBABILITY = 1e-3
_SMALLEST_LEAD = 1e-12


class Estimator(outside.Outside):
    def __init__(self, name: str, estimator: Any) -> None:
        super().__init__(name)
        self._refit = refitter(estimator)
        try:
            kind = estimator.__sklearn_tags__().estimator_type
        except AttributeError:
            kind = getattr(estimator, "_estimator_type", None)
        self.classifies, self._regresses = kind == "classifier", kind == "regressor"
        self._is_stock = type(estimator).__module__.startswith("sklearn.") and not any(
            hasattr(part, "fit") for part in estimator.get_params().values()
        )

    def forms(self, context: Context) -> list[outside.Form]:
        if any(column.values for column in context.features):
            return [outside.as_frame, outside.as_categorical_frame, outside.as_array]
        if self._is_stock:  # It computes the same from an array, and several times sooner.
            return [outside.as_array, outside.as_frame]
        return [outside.as_frame, outside.as_array]

    def _predict(self, form: outside.Form, context: Context, queries: Floats) -> Floats:
        if context.classes and self._regresses:
            return outside.one_against_rest(context, lambda c: self._predict(form, c, queries))
        return super()._predict(form, context, queries)

    def run(self, context: Context, x: Any, y: Any, queries: Any) -> Floats:
        fitted = self._refit(x, y)
        answers = self.outputs(context, fitted.predict(queries.copy()), len(queries))
        if not context.classes or (scores := self._scores(context, fitted, queries)) is None:
            return answers
        # Scores only steer. Where they tie, or disagree with `predict`, its class takes the lead.
        rows, chosen = np.arange(len(scores)), answers.argmax(axis=1)
        top = scores.max(axis=1)
        lead = top + _SMALLEST_LEAD * (1 + np.abs(top))
        scores[rows, chosen] = np.where(scores.argmax(axis=1) == chosen, top, lead)
        return scores

    def _scores(self, context: Context, fitted: Any, queries: Any) -> Floats | None:
        known = getattr(fitted, "classes_", ())
        if hasattr(fitted, "decision_function"):
            own = self.numbers(fitted.decision_function(queries))
            own = np.column_stack([-own / 2, own / 2]) if own.ndim == 1 else own
        elif hasattr(fitted, "predict_proba"):
            own = np.log(self.numbers(fitted.predict_proba(queries)) + _LEAST_PROBABILITY)
        else:
            return None
        if own.shape != (len(queries), len(known)) or not np.isfinite(own).all():
            return None
        # A class that has vanished from the context comes last.
        scores = np.tile(own.min(axis=1, keepdims=True) - 10.0, len(context.classes))
        scores[:, self.outputs(context, known, len(known)).argmax(axis=1)] = own
        return scores


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    model = getattr(model, "wrapped", model)
    return Estimator(name, model) if hasattr(model, "fit") and hasattr(model, "predict") else None

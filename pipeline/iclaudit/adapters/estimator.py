"""Anything with scikit-learn's `fit` and `predict`. It is refitted whole on each context."""

import copy
import time
import warnings
from collections.abc import Sequence
from typing import Any

import joblib
import numpy as np

from iclaudit.adapters import outside
from iclaudit.config.audit import AuditSettings
from iclaudit.core.context import Context, Floats
from iclaudit.core.edit import Edit
from iclaudit.core.model import Model, Prediction
from iclaudit.learners.table_models import refitter

# Added to a probability before its logarithm, so that votes of 0 still give finite scores.
_LEAST_PROBABILITY = 1e-3
_SMALLEST_LEAD = 1e-12
# Refits go to other processes once they have taken this long here, and each takes a while.
_SECONDS_BEFORE_SHARING, _SECONDS_WORTH_SHARING = 1.0, 0.025
_MOST_PROCESSES, _MOST_SHARED_CELLS = 8, 5_000_000


def _is_stock(part: Any) -> bool:
    return type(part).__module__.startswith("sklearn.")


def _attempt_elsewhere(model: Model, context: Context, queries: Floats) -> Any:
    """The answer and any failure. The model has given its warnings in the first process."""
    model.failures = []
    with warnings.catch_warnings(action="ignore"):
        return model.attempt(context, queries), model.failures


class Estimator(outside.Outside):
    def __init__(self, name: str, estimator: Any) -> None:
        super().__init__(name)
        self._refit = refitter(estimator)
        try:
            kind = estimator.__sklearn_tags__().estimator_type
        except AttributeError:
            kind = getattr(estimator, "_estimator_type", None)
        self.classifies, self._regresses = kind == "classifier", kind == "regressor"
        settings = estimator.get_params().values() if _is_stock(estimator) else ()
        code = (part for part in settings if hasattr(part, "fit") or callable(part))
        parts = [part for part in code if not isinstance(part, type)]  # A dtype is no code.
        self._takes_arrays = _is_stock(estimator) and not parts
        # A user's own code may keep state, or hold a GPU, so it stays in this process.
        self._can_travel = all(map(_is_stock, [estimator, *parts]))
        self._refits, self._seconds, self._cpu_seconds = 0, 0.0, 0.0

    def forms(self, context: Context) -> list[outside.Form]:
        if any(column.values for column in context.features):
            return [outside.as_frame, outside.as_categorical_frame, outside.as_array]
        if self._takes_arrays:  # It computes the same from an array, and several times sooner.
            return [outside.as_array, outside.as_frame]
        return [outside.as_frame, outside.as_array]

    def predict(self, context: Context, queries: Floats) -> Prediction:
        wall, cpu = time.perf_counter(), time.process_time()
        prediction = super().predict(context, queries)
        self._refits += 1
        self._seconds += time.perf_counter() - wall
        self._cpu_seconds += time.process_time() - cpu
        return prediction

    def _is_worth_sharing(self, context: Context) -> bool:
        is_slow = self._seconds > max(
            _SECONDS_BEFORE_SHARING, _SECONDS_WORTH_SHARING * self._refits
        )
        uses_one_core = self._cpu_seconds < 1.3 * self._seconds
        return is_slow and uses_one_core and context.x.size <= _MOST_SHARED_CELLS

    def attempts(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        processes = min(joblib.cpu_count(), _MOST_PROCESSES)
        if not (self._can_travel and min(processes, len(edits)) > 1):
            return super().attempts(context, edits, queries)
        answers: list[Prediction] = []
        while len(answers) < len(edits) and not self._is_worth_sharing(context):
            answers.append(self.attempt(edits[len(answers)].apply(context), queries))
        rest, send = edits[len(answers) :], joblib.delayed(_attempt_elsewhere)
        calls = (send(copy.copy(self), edit.apply(context), queries) for edit in rest)
        for answer, failures in joblib.Parallel(processes, max_nbytes=None)(calls) if rest else ():
            answers.append(answer)
            self.failures += failures
        return Prediction.stack(answers)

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
            self._score_unit = 0.1 / _LEAST_PROBABILITY  # The logarithm magnifies rounding near 0.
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

"""Anything with scikit-learn's `fit` and `predict`. It is refitted whole on each context."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import joblib
import numpy as np

from iclaudit.audit.blackbox import forms, positions
from iclaudit.audit.blackbox.answers import blamed_on
from iclaudit.audit.blackbox.fitted import Converting
from iclaudit.audit.blackbox.outside import Outside, one_against_rest
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.support.table_models import Copies, kind_of, unset_seeds
from iclaudit.tables.context import Context, Floats

# Refits go to other processes once they have taken this long here, and each takes a while.
_SECONDS_BEFORE_SHARING = 1.0
_SECONDS_WORTH_SHARING = 0.025
_MOST_PROCESSES = 8
_MOST_SHARED_CELLS = 5_000_000


def _is_stock(part: Any) -> bool:
    return type(part).__module__.startswith("sklearn.")


def _predict_elsewhere(model: Model, context: Context, queries: Floats) -> Prediction | None:
    """None if it fails. The model has given its warnings in the first process."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return model.predict(context, queries)
    except RefitError:
        return None


def _global_draws() -> tuple[bytes, int]:
    """Changes whenever scikit-learn draws for a `random_state` of None."""
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2]


@dataclasses.dataclass
class _Refits:
    """How the estimator is copied, and what its refits have cost so far."""

    copies: Any = None
    count: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


class Estimator(Outside):
    """With `probabilities`, a classifier's answer is that of its `predict_proba`."""

    def __init__(
        self, name: str, estimator: Any, rounding: float | None, probabilities: bool
    ) -> None:
        super().__init__(name, rounding)
        self.estimator = estimator
        self.classifies = kind_of(estimator) == "classifier"
        self.gives_probabilities = self.classifies and probabilities
        self._regresses = kind_of(estimator) == "regressor"
        self._parts = list(positions.parts_of(estimator))
        # A user's own code may keep state, or hold a GPU, so it stays in this process.
        self._can_travel = all(map(_is_stock, self._parts))

    @property
    def _refits(self) -> _Refits:
        refits = self.state.keep(_Refits)
        refits.copies = refits.copies or Copies(self.estimator, seeded=False)
        return refits

    def forms_to_try(self, context: Context) -> list[type[forms.Form]]:
        if not context.has_only_numbers:
            alone = [forms.Texts] if len(context.features) == 1 else []
            return [forms.Form, *alone, forms.Categories, forms.Dummies]
        is_double = all(column.dtype not in ("float32", "float16") for column in context.features)
        if self._can_travel and len(self._parts) == 1 and is_double:
            return [forms.Numbers, forms.Form]  # The same sums, and several times sooner.
        return [forms.Form, forms.Numbers]

    def _get_to_know(self, context: Context) -> None:
        draws = _global_draws()
        super()._get_to_know(context)
        has_drawn = draws != _global_draws()
        if unset_seeds(self.estimator) and (has_drawn or self._answers_differently(context)):
            self._refits.copies = Copies(self.estimator, seeded=True)

    def _answers_differently(self, context: Context) -> bool:
        """For code with a generator of its own. Libraries draw from NumPy's, or fix their seed."""
        if self._can_travel:
            return False
        first, second = (self._outputs(self.form, context, context.x[:50]) for _ in range(2))
        return not np.array_equal(first, second, equal_nan=True)

    def takes_labels(self, context: Context) -> bool:
        """False for a regressor on classes, which is fitted to each class's 0 and 1."""
        return not (context.classes and self._regresses)

    def _fit(self, form: forms.Form, context: Context) -> Any:
        labels = np.array(context.label.decode(context.y))
        return self._refits.copies.fit(form(context.features, context.x), labels)

    def answerer(self, form: forms.Form, context: Context) -> Callable[[Floats], Floats]:
        if not self.takes_labels(context):
            return lambda asked: one_against_rest(context, lambda c: self.answerer(form, c)(asked))
        fitted = self._fit(form, context)
        has_shares = self.gives_probabilities and hasattr(fitted, "predict_proba")
        read = self.reader.probabilities if has_shares else self.reader.scores
        return lambda asked: read(fitted, form(context.features, asked), context.classes)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        if self.gives_probabilities and not hasattr(self.estimator, "predict_proba"):
            raise InputError(
                f"With a classifier, --threshold and --move are on a probability, and {self.name} "
                "has no `predict_proba`. Leave them out to audit the class."
            )
        started, cpu_started = time.perf_counter(), time.process_time()
        prediction = super().predict(context, queries)
        self._refits.count += 1
        self._refits.seconds += time.perf_counter() - started
        self._refits.cpu_seconds += time.process_time() - cpu_started
        return prediction

    def _is_worth_sharing(self, context: Context) -> bool:
        is_slow = self._refits.seconds > max(
            _SECONDS_BEFORE_SHARING, _SECONDS_WORTH_SHARING * self._refits.count
        )
        uses_one_core = self._refits.cpu_seconds < 1.3 * self._refits.seconds
        return is_slow and uses_one_core and context.x.size <= _MOST_SHARED_CELLS

    def refits_at_once(self, seconds: float) -> float:
        is_shared = self._can_travel and seconds > _SECONDS_WORTH_SHARING
        # Some refits, such as those that verify, run alone.
        return min(joblib.cpu_count(), _MOST_PROCESSES) ** 0.7 if is_shared else 1

    def attempts(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        processes = min(joblib.cpu_count(), _MOST_PROCESSES)
        if not (self._can_travel and min(processes, len(edits)) > 1):
            return super().attempts(context, edits, queries)
        # Unlike joblib's own, these carry `sklearn.set_config` to the workers.
        from sklearn.utils.parallel import Parallel, delayed

        answers: list[Prediction] = []
        while len(answers) < len(edits) and not self._is_worth_sharing(context):
            answers.append(self.attempt(edits[len(answers)].apply(context), queries))
        if rest := edits[len(answers) :]:
            send = delayed(_predict_elsewhere)
            calls = (send(self, edit.apply(context), queries) for edit in rest)
            for edit, answer in zip(rest, Parallel(processes, max_nbytes=None)(calls), strict=True):
                # A failure may be the worker's own, so only one in this process counts.
                answers.append(answer or self.attempt(edit.apply(context), queries))
        return Prediction.stack(answers)

    def picks_by_position(self, context: Context) -> bool:
        has_own_code = any(map(positions.is_own_code, self._parts))
        return positions.names_positions(self.estimator) or (
            has_own_code and self.heeds_order(context)
        )

    def deployed_form(self, context: Context) -> forms.Form:
        """The form that its owner would use: an array was only our shortcut."""
        is_shortcut = type(self.form) is self.forms_to_try(context)[0] is forms.Numbers
        return forms.Form(context) if is_shortcut else self.form

    def fitted(self, context: Context) -> Any:
        if not self.takes_labels(context):
            return None
        form = self.deployed_form(context)
        with blamed_on(self.name):
            return Converting.around(self._fit(form, context), form, context.features)

    def lone_assumptions(self, threat: Threat) -> list[str]:
        sentences = []
        if self._refits.copies.seeds:
            seeds = wording.listing([f"{name}=0" for name in self._refits.copies.seeds])
            sentences.append(
                f"The model draws random numbers, and the proof is for the seed {seeds} alone. "
                "Deploy it with that seed, or set your own."
            )
        if self._refits.copies.numbered_classes:
            sentences.append("It takes no names for classes, and got them as 0, 1, ... in order.")
        return sentences


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if not (hasattr(model, "fit") and hasattr(model, "predict")):
        return None
    return Estimator(name, model, settings.rounding, settings.asks_for_an_amount)

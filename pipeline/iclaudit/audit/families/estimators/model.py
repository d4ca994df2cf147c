"""Anything with scikit-learn's `fit` and `predict`. It is refitted whole on each context."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.families.common import input_formats
from iclaudit.audit.families.common.fitted import ConvertingEstimator
from iclaudit.audit.families.common.one_vs_rest import one_vs_rest
from iclaudit.audit.families.common.plain_estimator import PlainEstimator
from iclaudit.audit.families.common.user_code import failures_as_refit_errors
from iclaudit.audit.families.estimators import positions, workers
from iclaudit.audit.families.estimators.user_model import UserModel
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.support.table_models import Copies, Numbered, kind_of, unset_seeds
from iclaudit.tables.context import Context, Floats

# Refits go to other processes once they have taken this long here, and each takes a while.
_SECONDS_BEFORE_SHARING = 1.0
_SECONDS_WORTH_SHARING = 0.025
_MOST_SHARED_CELLS = 5_000_000

T = TypeVar("T")


def _is_stock(part: Any) -> bool:
    return type(part).__module__.startswith("sklearn.")


class FittedEstimator(NamedTuple):
    """An estimator fitted on a context. Both functions take rows as the context has them."""

    context: Context
    last_step: Any
    features: Callable[[Floats], Any]  # What the steps before the last make of the rows.
    answer: Callable[[Floats], Floats]
    gives_probabilities: bool


def _steps(estimator: Any) -> list[Any]:
    """Those of a pipeline, and of any pipeline at its end. Any other estimator is one step."""
    if isinstance(estimator, Numbered):
        return _steps(estimator.estimator)
    if not (_is_stock(estimator) and type(estimator).__name__ == "Pipeline"):
        return [estimator]
    *first, last = (step for _, step in estimator.steps)
    return [*(step for step in first if hasattr(step, "transform")), *_steps(last)]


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

    def for_one_call(self) -> "_Refits":
        return _Refits(self.copies)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        started = time.perf_counter()
        cpu_started = time.process_time()
        yield
        self.count += 1
        self.seconds += time.perf_counter() - started
        self.cpu_seconds += time.process_time() - cpu_started


class EstimatorModel(UserModel):
    """Where the goal is an amount, a classifier's answer is that of its `predict_proba`."""

    def __init__(self, name: str, estimator: Any, settings: AuditSettings) -> None:
        super().__init__(name, settings.rounding)
        self.estimator = estimator
        classifies = kind_of(estimator) == "classifier"
        self.traits = dataclasses.replace(
            self.traits,
            classifies=classifies,
            gives_probabilities=classifies and settings.asks_for_an_amount,
        )
        self._uses_ray = settings.ray_address is not None
        self._regresses = kind_of(estimator) == "regressor"
        self._parts = list(positions.parts_of(estimator))
        # A user's own code may keep state, or hold a GPU, so it stays in this process.
        self._can_travel = all(map(_is_stock, self._parts))

    @property
    def _refits(self) -> _Refits:
        refits = self.state.keep(_Refits)
        refits.copies = refits.copies or Copies(self.estimator, seeded=False)
        return refits

    @property
    def copies(self) -> Copies:
        """Fits fresh copies of the estimator, with the seed that the audit gave it, if any."""
        copies: Copies = self._refits.copies
        return copies

    def formats_to_try(self, context: Context) -> list[type[input_formats.InputFormat]]:
        if not context.has_only_numbers:
            alone = [input_formats.SeriesFormat] if len(context.features) == 1 else []
            return [
                input_formats.InputFormat,
                *alone,
                input_formats.CategoricalFormat,
                input_formats.OneHotFormat,
            ]
        is_double = all(column.dtype not in ("float32", "float16") for column in context.features)
        if self._can_travel and len(self._parts) == 1 and is_double:
            return [
                input_formats.ArrayFormat,
                input_formats.InputFormat,
            ]  # The same sums, and several times sooner.
        return [input_formats.InputFormat, input_formats.ArrayFormat]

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

    def _fit(self, form: input_formats.InputFormat, context: Context) -> Any:
        labels = np.array(context.label.decode(context.y))
        return self.copies.fit(form(context.features, context.x), labels)

    def answerer(
        self, form: input_formats.InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        if not self.takes_labels(context):
            return lambda asked: one_vs_rest(context, lambda c: self.answerer(form, c)(asked))
        return self._opened(form, context).answer

    def _opened(self, form: input_formats.InputFormat, context: Context) -> FittedEstimator:
        fitted = self._fit(form, context)
        has_shares = self.traits.gives_probabilities and hasattr(fitted, "predict_proba")
        read = self.reader.probabilities if has_shares else self.reader.scores
        *first_steps, last_step = _steps(fitted)

        def features(x: Floats) -> Any:
            table = form(context.features, x)
            for step in first_steps:
                table = step.transform(table)
            return table

        def answer(x: Floats) -> Floats:
            return read(fitted, form(context.features, x), context.classes)

        return FittedEstimator(context, last_step, features, answer, has_shares)

    @property
    def last_step(self) -> Any:
        return _steps(self.estimator)[-1]

    def opened(self, context: Context, queries: Floats) -> tuple[Prediction, FittedEstimator]:
        """As `predict`, with the fit that gave the prediction."""
        with self._refits.counting(), failures_as_refit_errors(self.name):
            fit = self._opened(self.form, context)
            return self.rounded(fit.answer(queries)), fit

    def predict(self, context: Context, queries: Floats) -> Prediction:
        if self.traits.gives_probabilities and not hasattr(self.estimator, "predict_proba"):
            raise InputError(
                f"With a classifier, --threshold and --move are on a probability, and {self.name} "
                "has no `predict_proba`. Leave them out to audit the class."
            )
        with self._refits.counting():
            return super().predict(context, queries)

    def _is_worth_sharing(self, context: Context) -> bool:
        is_slow = self._refits.seconds > max(
            _SECONDS_BEFORE_SHARING, _SECONDS_WORTH_SHARING * self._refits.count
        )
        uses_one_core = self._refits.cpu_seconds < 1.3 * self._refits.seconds
        can_share = self._can_travel and workers.local_processes() > 1
        return can_share and is_slow and uses_one_core and context.x.size <= _MOST_SHARED_CELLS

    def refits_at_once(self, seconds: float) -> float:
        is_shared = self._can_travel and seconds > _SECONDS_WORTH_SHARING
        # Some refits, such as those that verify, run alone.
        return workers.local_processes() ** 0.7 if is_shared else 1

    def each(
        self, work: Callable[[Context, Any], T], context: Context, calls: list[tuple[Edit, Any]]
    ) -> list[T | None]:
        """Calls `work` on each edited context and its argument. A refit that fails gives None."""

        def here(edit: Edit, argument: Any) -> T | None:
            try:
                return work(edit.apply(context), argument)
            except RefitError as error:
                self.state.failures.append(str(error))
                return None

        results: list[T | None] = []
        for place, call in enumerate(calls):
            rest = calls[place:]
            if len(rest) > 1 and (self._uses_ray or self._is_worth_sharing(context)):
                send = workers.on_ray if self._uses_ray else workers.on_this_machine
                found = send(work, ((edit.apply(context), argument) for edit, argument in rest))
                # A failure may be the worker's own, so only one in this process counts.
                return results + [each or here(*its) for each, its in zip(found, rest, strict=True)]
            results.append(here(*call))
        return results

    def attempts(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        found = self.each(self.predict, context, [(edit, queries) for edit in edits])
        return Prediction.stack([each or Prediction.none(len(queries), context) for each in found])

    def picks_by_position(self, context: Context) -> bool:
        has_own_code = any(map(positions.is_own_code, self._parts))
        return positions.names_positions(self.estimator) or (
            has_own_code and self.heeds_order(context)
        )

    def deployed_format(self, context: Context) -> input_formats.InputFormat:
        """The form that its owner would use: an array was only our shortcut."""
        is_shortcut = (
            type(self.form) is self.formats_to_try(context)[0] is input_formats.ArrayFormat
        )
        return input_formats.InputFormat(context) if is_shortcut else self.form

    def plain_estimator(self, context: Context) -> PlainEstimator | None:
        if not self.takes_labels(context):
            return None
        return PlainEstimator(self.estimator, self.form, self.deployed_format(context), self.reader)

    def fitted(self, context: Context) -> Any:
        form = self.deployed_format(context)
        with failures_as_refit_errors(self.name):
            return ConvertingEstimator.around(self._fit(form, context), form, context.features)

    def assumptions(self) -> list[str]:
        sentences = super().assumptions()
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
    return EstimatorModel(name, model, settings)

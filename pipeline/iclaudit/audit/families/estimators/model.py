"""The audit of any estimator with scikit-learn's `fit` and `predict`, by refitting it whole."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.families.common.fitted import ConvertingEstimator
from iclaudit.audit.families.common.input_formats import (
    ArrayFormat,
    CategoricalFormat,
    InputFormat,
    OneHotFormat,
    SeriesFormat,
)
from iclaudit.audit.families.common.plain_estimator import PlainEstimator
from iclaudit.audit.families.common.user_code import failures_as_refit_errors
from iclaudit.audit.families.estimators import column_positions, workers
from iclaudit.audit.families.estimators.user_model import UserModel
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.support.table_models import Copies, Numbered, kind_of, unset_seeds
from iclaudit.tables.context import Context, Floats

# Refits move to worker processes once they have taken this long in all, and this long on average,
# unless the context has too many cells to be copied to each worker.
_TOTAL_SECONDS_FOR_WORKERS = 1.0
_SECONDS_EACH_FOR_WORKERS = 0.025
_MAX_CELLS_FOR_WORKERS = 5_000_000

T = TypeVar("T")


def _is_from_sklearn(component: Any) -> bool:
    return type(component).__module__.startswith("sklearn.")


class FittedEstimator(NamedTuple):
    """An estimator fitted on one context, with its last step exposed for estimates of influence.

    Attributes:
        context: The rows that the estimator was fitted on.
        last_step: The fitted last step of a pipeline, or else the whole fitted estimator.
        transform: Maps rows, encoded as the context's features are, to the last step's input.
        predict: Maps rows, encoded in the same way, to outputs, [rows, outputs].
        gives_probabilities: Whether those outputs are class probabilities.
    """

    context: Context
    last_step: Any
    transform: Callable[[Floats], Any]
    predict: Callable[[Floats], Floats]
    gives_probabilities: bool


def _pipeline_steps(estimator: Any) -> list[Any]:
    """Return a pipeline's transformers and final estimator, or `[estimator]` if it is no pipeline.

    A last step that is itself a pipeline is flattened.
    """
    if isinstance(estimator, Numbered):
        return _pipeline_steps(estimator.estimator)
    # The class is recognised by name, so that other models need not import scikit-learn.
    if not (_is_from_sklearn(estimator) and type(estimator).__name__ == "Pipeline"):
        return [estimator]
    *first_steps, last_step = (step for _, step in estimator.steps)
    transformers = [step for step in first_steps if hasattr(step, "transform")]
    return [*transformers, *_pipeline_steps(last_step)]


def _global_random_state() -> tuple[bytes, int]:
    """Return the state of NumPy's global generator, which a `random_state` of None draws from."""
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2]


@dataclasses.dataclass
class _RefitRecord:
    """An audit's factory of fitted copies of an estimator, and the cost of its refits so far.

    Attributes:
        copies: The factory, a `Copies`, or None before its first use.
        count: The number of refits that have succeeded.
        seconds: Their wall time.
        cpu_seconds: Their processor time, over all the threads of this process.
    """

    copies: Any = None
    count: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def for_one_call(self) -> "_RefitRecord":
        """Return a record for one call of a deployed model: the same factory, and no costs yet."""
        return _RefitRecord(self.copies)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Count the `with` block as one refit, and add its wall and CPU time to the totals."""
        started = time.perf_counter()
        cpu_started = time.process_time()
        yield
        self.count += 1
        self.seconds += time.perf_counter() - started
        self.cpu_seconds += time.process_time() - cpu_started


class EstimatorModel(UserModel):
    """An audited model that fits a fresh copy of a scikit-learn-style estimator to each context.

    With --move or --threshold, a classifier's outputs are those of its `predict_proba`.

    Args:
        name: What the audit's output calls the model.
        estimator: An object with `fit` and `predict`, which is copied and never changed.
        settings: The audit's settings.
    """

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
        self._is_regressor = kind_of(estimator) == "regressor"
        self._components = list(column_positions.components_of(estimator))
        # Any other code may keep state or hold a GPU, so it is not sent to local worker processes.
        self._is_all_sklearn = all(map(_is_from_sklearn, self._components))

    @property
    def _refits(self) -> _RefitRecord:
        refits = self.state.keep(_RefitRecord)
        if refits.copies is None:
            refits.copies = Copies(self.estimator, seeded=False)
        return refits

    @property
    def copies(self) -> Copies:
        """The factory of fitted copies of the estimator, which applies any seed the audit chose."""
        copies: Copies = self._refits.copies
        return copies

    @override
    def formats_to_try(self, context: Context) -> list[type[InputFormat]]:
        if not context.has_only_numbers:
            if len(context.features) == 1:
                return [InputFormat, SeriesFormat, CategoricalFormat, OneHotFormat]
            return [InputFormat, CategoricalFormat, OneHotFormat]
        is_double = all(column.dtype not in ("float32", "float16") for column in context.features)
        if self._is_all_sklearn and len(self._components) == 1 and is_double:
            # A bare scikit-learn estimator computes the same on an array, and several times faster.
            return [ArrayFormat, InputFormat]
        return [InputFormat, ArrayFormat]

    @override
    def _probe(self, context: Context) -> None:
        """Choose the input format, and seed the estimator if it turns out to be random."""
        random_state = _global_random_state()
        super()._probe(context)
        has_drawn = random_state != _global_random_state()
        if unset_seeds(self.estimator) and (has_drawn or self._two_fits_differ(context)):
            self._refits.copies = Copies(self.estimator, seeded=True)

    def _two_fits_differ(self, context: Context) -> bool:
        """Return whether fitting the estimator twice to one `context` gives different predictions.

        This detects code with a random generator of its own. It is skipped for scikit-learn's
        estimators, which draw from NumPy's global generator or fix their seed.
        """
        if self._is_all_sklearn:
            return False
        first, second = (
            self._outputs(self.input_format, context, context.x[:50]) for _ in range(2)
        )
        return not np.array_equal(first, second, equal_nan=True)

    def takes_labels(self, context: Context) -> bool:
        """Return whether the estimator can be fitted directly to the `context`'s labels.

        A regressor cannot be fitted to classes, and is fitted to them one-vs-rest instead.
        """
        return not (context.classes and self._is_regressor)

    def _fit(self, input_format: InputFormat, context: Context) -> Any:
        """Return a new copy of the estimator, fitted to the `context` in an `input_format`."""
        labels = np.array(context.label.decode(context.y))
        return self.copies.fit(input_format(context.features, context.x), labels)

    @override
    def fit_predictor(
        self, input_format: InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        if not self.takes_labels(context):
            return self._one_vs_rest_predictor(input_format, context)
        return self._fit_with_steps(input_format, context).predict

    def _fit_with_steps(self, input_format: InputFormat, context: Context) -> FittedEstimator:
        """Fit a copy of the estimator to the `context`, and return it with its steps exposed."""
        fitted = self._fit(input_format, context)
        gives_probabilities = self.traits.gives_probabilities and hasattr(fitted, "predict_proba")
        reader = self.reader
        *first_steps, last_step = _pipeline_steps(fitted)

        def transform(x: Floats) -> Any:
            table = input_format(context.features, x)
            for step in first_steps:
                table = step.transform(table)
            return table

        def predict(x: Floats) -> Floats:
            table = input_format(context.features, x)
            if gives_probabilities:
                return reader.probabilities(fitted, table, context.classes)
            return reader.scores(fitted, table, context.classes)

        return FittedEstimator(context, last_step, transform, predict, gives_probabilities)

    @property
    def last_step(self) -> Any:
        """The last step of the user's unfitted pipeline, or the estimator if it is no pipeline."""
        return _pipeline_steps(self.estimator)[-1]

    def predict_with_fit(
        self, context: Context, queries: Floats
    ) -> tuple[Prediction, FittedEstimator]:
        """Fit to a `context`, and return the prediction for `queries` and the fitted estimator."""
        with self._refits.timing(), failures_as_refit_errors(self.name):
            fit = self._fit_with_steps(self.input_format, context)
            return self._with_given_rounding(fit.predict(queries)), fit

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        if self.traits.gives_probabilities and not hasattr(self.estimator, "predict_proba"):
            raise InputError(
                "With a classifier, --threshold and --move set a goal on a probability, but "
                f"{self.name} has no `predict_proba`. Leave them out to audit the predicted class."
            )
        with self._refits.timing():
            return super().predict(context, queries)

    def _should_use_workers(self, context: Context) -> bool:
        """Return whether refits on the `context` should move to worker processes on this machine.

        That pays if the refits so far have been slow and single-threaded, and the table is small.
        """
        is_slow = self._refits.seconds > max(
            _TOTAL_SECONDS_FOR_WORKERS, _SECONDS_EACH_FOR_WORKERS * self._refits.count
        )
        uses_one_core = self._refits.cpu_seconds < 1.3 * self._refits.seconds
        has_workers = self._is_all_sklearn and workers.local_processes() > 1
        is_small = context.x.size <= _MAX_CELLS_FOR_WORKERS
        return has_workers and is_slow and uses_one_core and is_small

    def parallel_speedup(self, seconds: float) -> float:
        """Estimate the speed-up from local worker processes, for refits of `seconds` each."""
        uses_workers = self._is_all_sklearn and seconds > _SECONDS_EACH_FOR_WORKERS
        # The speed-up is less than linear, because some refits, such as verifications, run alone.
        return workers.local_processes() ** 0.7 if uses_workers else 1

    def map_edits(
        self, work: Callable[[Context, Any], T], context: Context, calls: list[tuple[Edit, Any]]
    ) -> list[T | None]:
        """Call a function on several edited copies of a context, in parallel where that pays.

        The calls run on Ray if the audit has a cluster. Otherwise they start in this process, and
        the rest move to worker processes once the refits have proved slow.

        Args:
            work: A picklable function of an edited context and one further argument.
            context: The clean rows.
            calls: For each call, the edit to apply and the further argument.

        Returns:
            The result of each call, or None where the refit failed. Each failure is recorded.
        """

        def run_here(edit: Edit, argument: Any) -> T | None:
            """Make one call in this process, or record that its refit failed and return None."""
            try:
                return work(edit.apply(context), argument)
            except RefitError as error:
                self.state.failures.append(str(error))
                return None

        results: list[T | None] = []
        for index, call in enumerate(calls):
            remaining = calls[index:]
            if len(remaining) > 1 and (self._uses_ray or self._should_use_workers(context)):
                worker_results = self._run_in_workers(work, context, remaining)
                for result, (edit, argument) in zip(worker_results, remaining, strict=True):
                    # A failure may be the worker's own, so only one in this process counts.
                    results.append(run_here(edit, argument) if result is None else result)
                break
            results.append(run_here(*call))
        return results

    def _run_in_workers(
        self, work: Callable[[Context, Any], T], context: Context, calls: list[tuple[Edit, Any]]
    ) -> list[T | None]:
        """Call `work` on each edited context on Ray or in local workers, with None for failures."""
        arguments = ((edit.apply(context), argument) for edit, argument in calls)
        if self._uses_ray:
            return workers.run_on_ray(work, arguments)
        return workers.run_locally(work, arguments)

    @override
    def _refit_after_edits(
        self, context: Context, edits: Sequence[Edit], queries: Floats
    ) -> Prediction:
        results = self.map_edits(self.predict, context, [(edit, queries) for edit in edits])
        failed = Prediction.none(len(queries), context)
        return Prediction.stack([failed if result is None else result for result in results])

    def picks_by_position(self, context: Context) -> bool:
        """Return whether the estimator selects columns of the `context` by position, not by name.

        The parameters show this for a library's code. The user's own code is tested by running it.
        """
        has_user_code = any(map(column_positions.is_user_code, self._components))
        if column_positions.has_positional_parameters(self.estimator):
            return True
        return has_user_code and self._depends_on_column_order(context)

    def deployed_format(self, context: Context) -> InputFormat:
        """Return the input format in which the estimator's owner would give it the `context`.

        That is the audit's format, but a DataFrame where the audit chose an array only for speed.
        """
        first_choice = self.formats_to_try(context)[0]
        is_only_for_speed = first_choice is ArrayFormat and type(self.input_format) is ArrayFormat
        return InputFormat(context) if is_only_for_speed else self.input_format

    def plain_estimator(self, context: Context) -> PlainEstimator | None:
        """Return the unfitted estimator with its input formats, for an ensemble to fit copies of.

        The result is None for a regressor on a `context` of classes, which needs several fits.
        """
        if not self.takes_labels(context):
            return None
        return PlainEstimator(
            self.estimator, self.input_format, self.deployed_format(context), self.reader
        )

    def fitted(self, context: Context) -> Any:
        """Return a copy of the estimator, fitted to a `context`, that predicts from DataFrames."""
        input_format = self.deployed_format(context)
        with failures_as_refit_errors(self.name):
            estimator = self._fit(input_format, context)
            return ConvertingEstimator.around(estimator, input_format, context.features)

    @override
    def assumptions(self) -> list[str]:
        sentences = super().assumptions()
        if self._refits.copies.seeds:
            seeds = wording.listing([f"{name}=0" for name in self._refits.copies.seeds])
            sentences.append(
                f"The model draws random numbers, and the proof is for the seed {seeds} alone. "
                "Deploy it with that seed, or set your own."
            )
        if self._refits.copies.numbered_classes:
            sentences.append(
                "The model does not accept class names, so it was given the classes as 0, 1, ... "
                "in order."
            )
        return sentences


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Wrap an object with `fit` and `predict` as a `Model`, or return None for any other kind.

    Args:
        model: What the user gave as the model.
        name: What the audit's output calls the model.
        settings: The audit's settings.
    """
    if not (hasattr(model, "fit") and hasattr(model, "predict")):
        return None
    return EstimatorModel(name, model, settings)

"""Handling of what a user's model raises and returns: failed fits, numbers and class scores."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Floats, Indices

# This is added to a probability before its logarithm, so that 0 still gives a finite score.
LEAST_PROBABILITY = 1e-3
# The predicted class gets this relative lead where the scores alone would not choose it.
_SMALLEST_LEAD = 1e-12


@contextlib.contextmanager
def failures_as_refit_errors(name: str) -> Iterator[None]:
    """Turn any exception in a `with` block into a `RefitError` that quotes the model's `name`.

    An `InputError` is one of the audit's own, and passes through unchanged.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        message = " ".join(str(error).split())
        raise RefitError(
            f"The model {name} raised {type(error).__name__}: {message:.400}"
        ) from error


def needs_two_classes(error: RefitError) -> bool:
    """Return whether an `error` from fitting rows of one class may mean the model needs two.

    An outage is no such error, and neither is a prediction that is not one of the classes.
    """
    cause = error.__cause__
    is_usual = isinstance(cause, ValueError | LookupError | ArithmeticError)
    # CatBoost's error derives from none of those. Its name is compared, to avoid the import.
    is_catboost = type(cause).__name__ == "CatBoostError"
    return (is_usual or is_catboost) and not isinstance(cause, OSError)


class OutputReader:
    """A converter of a user's model's outputs to float64 numbers or class scores, with checks.

    Args:
        name: What error messages call the model.

    Attributes:
        is_single_precision: Whether any output so far has been in float32 or float16.
        takes_logarithms: Whether any class scores so far have been logarithms of probabilities.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_single_precision = False
        self.takes_logarithms = False

    def _as_float64(self, values: Any) -> Floats:
        """Return `values` as a float64 array, and note whether they came in a lower precision."""
        values = np.asarray(values)
        self.is_single_precision |= values.dtype in (np.float32, np.float16)
        return np.asarray(values, np.float64)

    def _class_indices(self, labels: Any, classes: Sequence[Any]) -> Indices:
        """Return the index of each of the `labels` among the `classes`, or raise a `RefitError`."""
        # CatBoost gives the class True back as "True".
        index_of = {str(value): index for index, value in enumerate(classes)}
        index_of |= {value: index for index, value in enumerate(classes)}
        try:
            return np.array([index_of[label] for label in np.asarray(labels).tolist()], np.intp)
        except KeyError as error:
            raise RefitError(
                f"The model {self.name} predicted {error.args[0]!r:.60}, which is no class of the "
                "table. If it is a valid prediction, list all the classes in --classes."
            ) from None

    def outputs(self, predicted: Any, classes: Sequence[Any], count: int) -> Floats:
        """Convert a model's raw predictions to a column of numbers, or to one-hot class scores.

        Args:
            predicted: What the model returned: one number or class for each query.
            classes: The table's classes, or nothing for a regression.
            count: The number of queries.

        Returns:
            An array [count, 1] of numbers, or [count, classes] of scores.

        Raises:
            RefitError: If the number of predictions is wrong, or one is not among the classes.
        """
        predicted = np.asarray(predicted).reshape(-1)
        if len(predicted) != count:
            raise RefitError(
                f"The model {self.name} gave {len(predicted)} predictions for {count} queries."
            )
        if not classes:
            return self._as_float64(predicted)[:, None]
        indices = self._class_indices(predicted, classes)
        return np.asarray(indices[:, None] == np.arange(len(classes)), float)

    def predictions(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats:
        """Call an estimator's `predict`, and return numbers or one-hot scores, [queries, outputs].

        Args:
            fitted: The fitted estimator.
            x: The queries, in its input format.
            classes: The table's classes, or nothing for a regression.
        """
        return self.outputs(fitted.predict(x.copy()), classes, len(x))

    def probabilities(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats:
        """Call a classifier's `predict_proba`, and return its probabilities, [queries, classes].

        Args:
            fitted: The fitted classifier.
            x: The queries, in its input format.
            classes: The table's classes, in the order of the result's columns. One that the
                classifier was not fitted on gets 0.
        """
        probabilities = np.zeros((len(x), len(classes)))
        reported = self._as_float64(fitted.predict_proba(x.copy()))
        fitted_classes = getattr(fitted, "classes_", classes)
        probabilities[:, self._class_indices(fitted_classes, classes)] = reported
        return probabilities

    def scores(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats:
        """Return an estimator's numbers, or its graded class scores, as [queries, outputs].

        Graded scores show a search how near each class is to winning. The class that `predict`
        returns always scores highest, and a classifier without scores gets one-hot ones.

        Args:
            fitted: The fitted estimator.
            x: The queries, in its input format.
            classes: The table's classes, or nothing for a regression.
        """
        predictions = self.predictions(fitted, x, classes)
        if not classes:
            return predictions
        scores = self._graded_scores(fitted, x, classes)
        if scores is None:
            return predictions
        # Scores only steer. Where they tie, or disagree with `predict`, its class takes the lead.
        chosen = predictions.argmax(axis=1)
        top = scores.max(axis=1)
        lead = top + _SMALLEST_LEAD * (1 + np.abs(top))
        scores[np.arange(len(x)), chosen] = np.where(scores.argmax(axis=1) == chosen, top, lead)
        return scores

    def _graded_scores(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats | None:
        """Return a classifier's decision values or log-probabilities, or None if it gives none."""
        fitted_classes = getattr(fitted, "classes_", ())
        try:
            if hasattr(fitted, "decision_function"):
                raw = self._as_float64(fitted.decision_function(x.copy()))
                if raw.ndim == 1:  # For two classes, it is the second's margin over the first.
                    raw = np.column_stack([-raw / 2, raw / 2])
            else:
                raw = np.log(self._as_float64(fitted.predict_proba(x.copy())) + LEAST_PROBABILITY)
                self.takes_logarithms = True
        except Exception:  # The prediction comes from `predict`, and stands without scores.
            return None
        if raw.shape != (len(x), len(fitted_classes)) or not np.isfinite(raw).all():
            return None
        # A class that has vanished from the context comes last.
        scores = np.tile(raw.min(axis=1, keepdims=True) - 10.0, len(classes))
        scores[:, self._class_indices(fitted_classes, classes)] = raw
        return scores

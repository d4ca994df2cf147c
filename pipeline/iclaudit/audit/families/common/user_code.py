"""What a user's code returns, checked, and turned into a number or a score for each class."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Floats, Indices

# Added to a probability before its logarithm, so that votes of 0 still give finite scores.
LEAST_PROBABILITY = 1e-3
_SMALLEST_LEAD = 1e-12


@contextlib.contextmanager
def failures_as_refit_errors(name: str) -> Iterator[None]:
    """Whatever the user's code raises becomes a RefitError that names the model."""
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
    """Whether a model that raised this on rows of one class may just be unable to learn from them.

    An outage is no such error, and neither is an answer that is no class.
    """
    cause = error.__cause__
    is_usual = isinstance(cause, ValueError | LookupError | ArithmeticError)
    return (is_usual or type(cause).__name__ == "CatBoostError") and not isinstance(cause, OSError)


class OutputReader:
    """Reads the answers of the model `name`, and remembers how coarse its numbers are."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_single_precision = False
        self.takes_logarithms = False

    def _numbers(self, answers: Any) -> Floats:
        answers = np.asarray(answers)
        self.is_single_precision |= answers.dtype in (np.float32, np.float16)
        return np.asarray(answers, np.float64)

    def _places(self, answers: Any, classes: Sequence[Any]) -> Indices:
        # CatBoost gives the class True back as "True".
        places = {str(value): place for place, value in enumerate(classes)}
        places |= {value: place for place, value in enumerate(classes)}
        try:
            return np.array([places[each] for each in np.asarray(answers).tolist()], np.intp)
        except KeyError as error:
            raise RefitError(
                f"The model {self.name} predicted {error.args[0]!r:.60}, which is no class. If it "
                "is an answer, name all the classes in --classes."
            ) from None

    def outputs(self, answers: Any, classes: Sequence[Any], count: int) -> Floats:
        """[count, outputs]. A class becomes a score of 1 among zeros."""
        answers = np.asarray(answers).reshape(-1)
        if len(answers) != count:
            raise RefitError(
                f"The model {self.name} gave {len(answers)} predictions for {count} queries."
            )
        if not classes:
            return self._numbers(answers)[:, None]
        return np.asarray(self._places(answers, classes)[:, None] == np.arange(len(classes)), float)

    def predictions(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats:
        """What the estimator's `predict` says."""
        return self.outputs(fitted.predict(x.copy()), classes, len(x))

    def probabilities(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats:
        """What its `predict_proba` says. A class that has vanished from the context gets 0."""
        shares = np.zeros((len(x), len(classes)))
        own = self._numbers(fitted.predict_proba(x.copy()))
        known = getattr(fitted, "classes_", classes)
        shares[:, self._places(known, classes)] = own
        return shares

    def scores(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats:
        """As `predictions`, but with scores that show a search how near each class is."""
        answers = self.predictions(fitted, x, classes)
        if not classes or (scores := self._own_scores(fitted, x, classes)) is None:
            return answers
        # Scores only steer. Where they tie, or disagree with `predict`, its class takes the lead.
        chosen = answers.argmax(axis=1)
        top = scores.max(axis=1)
        lead = top + _SMALLEST_LEAD * (1 + np.abs(top))
        scores[np.arange(len(x)), chosen] = np.where(scores.argmax(axis=1) == chosen, top, lead)
        return scores

    def _own_scores(self, fitted: Any, x: Any, classes: Sequence[Any]) -> Floats | None:
        known = getattr(fitted, "classes_", ())
        try:
            if hasattr(fitted, "decision_function"):
                own = self._numbers(fitted.decision_function(x.copy()))
                own = np.column_stack([-own / 2, own / 2]) if own.ndim == 1 else own
            else:
                own = np.log(self._numbers(fitted.predict_proba(x.copy())) + LEAST_PROBABILITY)
                self.takes_logarithms = True
        except Exception:  # The answer is `predict`'s, and stands without them.
            return None
        if own.shape != (len(x), len(known)) or not np.isfinite(own).all():
            return None
        # A class that has vanished from the context comes last.
        scores = np.tile(own.min(axis=1, keepdims=True) - 10.0, len(classes))
        scores[:, self._places(known, classes)] = own
        return scores

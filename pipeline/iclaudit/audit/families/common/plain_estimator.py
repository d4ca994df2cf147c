"""The interface by which an ensemble obtains the estimator inside an audited model."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from iclaudit.audit.families.common.input_formats import InputFormat
from iclaudit.audit.families.common.user_code import OutputReader
from iclaudit.tables.context import Context


class PlainEstimator(NamedTuple):
    """A user's unfitted estimator, with what an audit has learnt about calling it.

    Attributes:
        estimator: The estimator, which has `fit` and `predict`.
        input_format: The format in which the audit gives it the features.
        deployed_format: The format that its owner would use, which may be slower.
        reader: Turns the fitted estimator's outputs into numbers or class scores.
    """

    estimator: Any
    input_format: InputFormat
    deployed_format: InputFormat
    reader: OutputReader


@runtime_checkable
class RefitsEstimator(Protocol):
    """A model that predicts by fitting a copy of a scikit-learn estimator to its context."""

    def plain_estimator(self, context: Context) -> PlainEstimator | None:
        """Return the unfitted estimator, or None if one copy cannot fit the `context`'s labels."""

"""The model that is audited, and the further abilities that it may have."""

import abc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from iclaudit.core.context import Context, Floats
from iclaudit.core.edit import Edit
from iclaudit.support.errors import InputError

if TYPE_CHECKING:
    from iclaudit.core.linear import Fit


class Prediction(NamedTuple):
    """`values` is [..., queries, outputs]: one number, or a finite score for each class.

    A query without an answer has NaN. `rounding` [..., queries] is how far a value may lie from
    the model's true one; 0 where the model is whatever its code returns.
    """

    values: Floats
    rounding: Floats

    @classmethod
    def of(cls, values: Floats) -> "Prediction":
        return cls(values, np.zeros(values.shape[:-1]))

    @classmethod
    def stack(cls, predictions: Sequence["Prediction"]) -> "Prediction":
        return cls(*map(np.stack, zip(*predictions, strict=True)))


class RefitError(InputError):
    """The model failed on this context, and may still work on another."""


class StartAgainError(InputError):
    """What the model has answered so far is void, and a new audit would not meet this again."""


class Model(abc.ABC):
    """The attributes are tags, which say what a model takes and what it costs."""

    classifies = False  # Whether it takes any label as classes.
    gives_probabilities = False  # Whether its scores are the probabilities that it reports.
    reads_text = False
    is_users_own = False  # Whether the user deploys this very code, which so gets their table.
    takes_missing = False  # Whether to try it on missing features.
    max_rows: int | None = None
    penalty: float | None = None
    budget = 40  # The default number of edits to try for each query.
    shares_work = True  # Whether all queries together cost about as much as one.
    edits_at_once = 64  # Between such batches, the queries that are settled drop out.
    repeats = True  # Cleared once it is seen to answer one question in two ways.
    doubt: str | None = None  # Any other reason for which `repeats` was cleared.

    def __init__(self, name: str) -> None:
        self.name = name
        self.failures: list[str] = []

    def on(self, context: Context) -> "Model":
        """The model for this clean context and its edits. Any scaling comes from here alone."""
        return self

    def without(self, context: Context, row: int) -> tuple["Model", Context]:
        """The model for the clean context less one row, and that context."""
        rest = context.take(np.arange(len(context)) != row)
        return self.on(rest), rest

    @abc.abstractmethod
    def predict(self, context: Context, queries: Floats) -> Prediction:
        """A fresh run. `queries` is [queries, features], coded as the context is."""

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        """Predictions after each edit. A model overrides this if it knows a shortcut."""
        return Prediction.stack([self.attempt(edit.apply(context), queries) for edit in edits])

    def attempt(self, context: Context, queries: Floats) -> Prediction:
        """As `predict`, but a refit that fails is noted, and gives no answer."""
        try:
            return self.predict(context, queries)
        except RefitError as error:
            self.failures.append(str(error))
            return Prediction.of(np.full((len(queries), len(context.classes) or 1), np.nan))

    def batch_rounding(self, context: Context, queries: Floats) -> float:
        """How far an output may depend on the other queries that it is computed with."""
        return 0.0

    def fitted(self, context: Context) -> Any:
        """The estimator that its owner would deploy, or None if it is given its context anew."""
        return None

    def takes_frame(self, context: Context) -> bool:
        """Whether it runs on these features as they are, with none recoded as numbers."""
        return False

    def picks_by_position(self, context: Context) -> bool:
        """Whether it finds a column by its place, and so must get them all."""
        return False

    def runs_left(self) -> float:
        """For a model that caps its own calls: about how many more answers it can give."""
        return math.inf

    def notes(self) -> list[str]:
        """What the user should know of the runs so far."""
        return []

    def assumptions(self) -> list[str]:
        """What any proof about this model takes for granted, as sentences."""
        return []

    def frozen_scaling(self) -> str | None:
        """If it is scaled by the unedited rows alone, a sentence that says so."""
        return None

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        """The places of the queries about which nothing may be proved, each with the reason."""
        return {}

    def finish(self) -> None:  # noqa: B027
        """Called once an audit has run to its end, and not if it was stopped or failed."""


@runtime_checkable
class LinearInLabels(Protocol):
    def linear_fit(self, context: Context) -> "Fit":
        """The fit that maps this context's labels to predictions."""


@runtime_checkable
class HasGradients(Protocol):
    """A learner of batches `(x, y, query)`, which sees cells in units of its own."""

    learner: Any

    def to_learner(self, cells: Floats) -> Floats:
        """Maps rows of features and a label to the learner's units and width."""

    def from_learner(self, cells: Floats) -> Floats: ...

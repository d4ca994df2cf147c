"""The base class of audited models that run a user's own estimator or function on a table."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.common.input_formats import (
    CategoricalFormat,
    InputFormat,
    OneHotFormat,
)
from iclaudit.audit.families.common.one_vs_rest import one_vs_rest
from iclaudit.audit.families.common.user_code import (
    LEAST_PROBABILITY,
    OutputReader,
    failures_as_refit_errors,
)
from iclaudit.tables.context import Context, Floats

# In float32, the other queries in its batch change a prediction by about this relative amount.
_BATCH_ROUNDING = 1e-5
# In half precision the change is far greater, so it is also measured on this many queries, and the
# largest change that is seen is multiplied by the safety factor.
_QUERIES_PREDICTED_ALONE = 8
_SAFETY_FACTOR = 4


@dataclasses.dataclass
class _ObservedBehaviour:
    """What an audit has found out about a user's model by running it.

    Attributes:
        input_format: The format in which the model accepts the features.
        reader: The converter of the model's outputs, which notes their precision.
        batch_noise: The largest difference seen between a query's outputs in a batch and alone.
    """

    input_format: InputFormat | None = None
    reader: OutputReader | None = None
    batch_noise: float | None = None

    def for_table(self, context: Context) -> "_ObservedBehaviour":
        """Return a copy for another table, whose input format knows that table's categories.

        Declared categories are the same in every table, so a format with any of them is kept.
        """
        if self.input_format is None or any(column.declared for column in context.features):
            return dataclasses.replace(self)
        return dataclasses.replace(self, input_format=type(self.input_format)(context))

    def for_one_call(self) -> "_ObservedBehaviour":
        """Return this same record, which all calls of a deployed model share."""
        return self


class UserModel(Model):
    """An audited model that runs a user's own code, on a table in a format that the code accepts.

    The format is found by trial on the clean context. If the code computes in low precision, its
    predictions get an allowance for rounding that depends on the batch.

    Args:
        name: What the audit's output calls the model.
        rounding: The user's bound on the error of each output, from --rounding, or None.
    """

    traits = Traits(is_users_own=True, takes_missing=True, takes_rounding=True)

    def __init__(self, name: str, rounding: float | None) -> None:
        super().__init__(name)
        self._given_rounding = rounding or 0.0

    @property
    def _observed(self) -> _ObservedBehaviour:
        return self.state.keep(_ObservedBehaviour)

    @property
    def input_format(self) -> InputFormat:
        """The format in which the user's code gets the features, once `on` has chosen it."""
        assert self._observed.input_format is not None
        return self._observed.input_format

    @property
    def reader(self) -> OutputReader:
        """The converter from what the user's code returns to numbers or class scores."""
        observed = self._observed
        if observed.reader is None:
            observed.reader = OutputReader(self.name)
        return observed.reader

    @abc.abstractmethod
    def formats_to_try(self, context: Context) -> list[type[InputFormat]]:
        """Return the input formats to try on a `context`, the most faithful to the table first."""

    @abc.abstractmethod
    def fit_predictor(
        self, input_format: InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        """Give a context to the user's code, and return a function that predicts from it.

        Args:
            input_format: The format in which the code gets the features.
            context: The rows to learn from.

        Returns:
            A function from queries, [queries, features], to outputs, [queries, outputs].
        """

    def _one_vs_rest_predictor(
        self, input_format: InputFormat, context: Context
    ) -> Callable[[Floats], Floats]:
        """Return a function from queries to class scores, which regresses on 0/1 class labels."""

        def predict(queries: Floats) -> Floats:
            return one_vs_rest(
                context, lambda binary: self.fit_predictor(input_format, binary)(queries)
            )

        return predict

    @override
    def on(self, context: Context) -> Model:
        if self._observed.input_format is None:
            self._probe(context)
        return self

    def _probe(self, context: Context) -> None:
        """Find out on the clean `context` which input format the user's code accepts."""
        formats = [format_class(context) for format_class in self.formats_to_try(context)]
        if len(formats) > 1:
            self._observed.input_format = self._first_accepted_format(formats, context)
        else:
            self._observed.input_format = formats[0]

    def refusal_of(self, context: Context) -> str | None:
        """Return why the model fails on the `context`'s features unless they are recoded, or None.

        One-hot columns count as recoding, and so do pandas categories in place of text or vectors.
        """
        has_text = any(column.type in ("text", "vector") for column in context.features)
        recodings = (OneHotFormat, CategoricalFormat) if has_text else (OneHotFormat,)
        formats = [
            format_class(context)
            for format_class in self.formats_to_try(context)
            if format_class not in recodings
        ]
        if not formats:
            return f"The model {self.name} takes only numbers."
        try:
            self._first_accepted_format(formats, context)
        except RefitError as error:
            return str(error)
        return None

    def _first_accepted_format(
        self, formats: Sequence[InputFormat], context: Context
    ) -> InputFormat:
        """Return the first of the `formats` in which the model fits the `context` and predicts.

        Raises:
            RefitError: The first format's error, if the model fails in all of them.
        """
        errors = []
        for input_format in formats:
            try:
                self._outputs(input_format, context, context.x[:2])
            except RefitError as error:
                errors.append(error)
            else:
                return input_format
        raise errors[0]

    def _outputs(self, input_format: InputFormat, context: Context, queries: Floats) -> Floats:
        """Fit the user's code to the `context`, and return its outputs, [queries, outputs]."""
        with failures_as_refit_errors(self.name):
            return self.fit_predictor(input_format, context)(queries)

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        return self._with_given_rounding(self._outputs(self.input_format, context, queries))

    def _with_given_rounding(self, values: Floats) -> Prediction:
        """Return `values`, [queries, outputs], as a prediction with the user's rounding bound."""
        return Prediction(values, np.full(len(values), self._given_rounding))

    @override
    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        values, rounding = self._refit_after_edits(context, edits, queries)
        return Prediction(values, rounding + self.batch_rounding(context, queries))

    def _refit_after_edits(
        self, context: Context, edits: Sequence[Edit], queries: Floats
    ) -> Prediction:
        """Refit and predict after each edit, with no allowance yet for rounding within a batch."""
        return super().predict_edits(context, edits, queries)

    def batch_rounding(self, context: Context, queries: Floats) -> float:
        """Return how far an output may change with the other queries that are in its batch.

        The result is 0 if the model computes in float64, or the user has given a bound.

        Args:
            context: The clean rows.
            queries: [queries, features], on which the effect is measured the first time.
        """
        if self._given_rounding or not self.reader.is_single_precision:
            return 0.0
        if self._observed.batch_noise is None:
            self._observed.batch_noise = self._measure_batch_noise(context, queries)
        scale = 1.0 if context.classes else float(np.abs(context.y).max())
        if self.reader.takes_logarithms:  # A logarithm magnifies the rounding of a value near 0.
            scale = 0.1 / LEAST_PROBABILITY
        return _BATCH_ROUNDING * scale + _SAFETY_FACTOR * (self._observed.batch_noise or 0.0)

    def _measure_batch_noise(self, context: Context, queries: Floats) -> float | None:
        """Return the largest difference between a few queries' outputs in a batch and alone.

        The result is None if the model fails.
        """
        # Rows of the context fill up the batch, in case there are few queries.
        batch = np.vstack([queries, context.x[:_QUERIES_PREDICTED_ALONE]])
        try:
            with failures_as_refit_errors(self.name):
                predict = self.fit_predictor(self.input_format, context)
                together = predict(batch)[:_QUERIES_PREDICTED_ALONE]
                alone = np.vstack([predict(single) for single in batch[: len(together), None]])
        except RefitError:
            return None
        return float(np.nan_to_num(np.abs(together - alone)).max())

    def _depends_on_column_order(self, context: Context) -> bool:
        """Return whether reversing the `context`'s columns changes or breaks the predictions."""
        flipped = Context((*context.features[::-1], context.label), context.x[:, ::-1], context.y)
        usual_outputs = self._outputs(self.input_format, context, context.x[:20])
        try:
            flipped_outputs = self._outputs(
                type(self.input_format)(flipped), flipped, flipped.x[:20]
            )
        except RefitError:
            return True
        return not np.allclose(
            usual_outputs,
            flipped_outputs,
            rtol=1e-4,
            atol=1e-4 * np.ptp(usual_outputs),
            equal_nan=True,
        )

    def assumptions(self) -> list[str]:
        """Return the sentences that say what a proof assumes of the input format and rounding."""
        sentences = []
        if self.input_format.change:
            sentences.append(
                "The model does not accept the table as it is, so it was given "
                f"{self.input_format.change}."
            )
        if self._given_rounding:
            sentences.append(
                f"The model's outputs are off by at most {self._given_rounding:g}, as given in "
                "--rounding."
            )
        elif self._observed.batch_noise and self._observed.batch_noise > 100 * _BATCH_ROUNDING:
            allowance = _SAFETY_FACTOR * self._observed.batch_noise
            sentences.append(
                f"The model's outputs are off by at most {allowance:.2g}, which is "
                f"{_SAFETY_FACTOR} times the most that they were seen to vary with the batch."
            )
        return sentences

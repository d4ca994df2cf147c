"""What estimators and functions share: a user's code, run on a table in a form that it takes."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.common.input_formats import (
    CategoricalFormat,
    InputFormat,
    OneHotFormat,
)
from iclaudit.audit.families.common.user_code import (
    LEAST_PROBABILITY,
    OutputReader,
    failures_as_refit_errors,
)
from iclaudit.tables.context import Context, Floats

# In float32, an answer depends by about this share on the other queries in its batch.
_BATCH_ROUNDING = 1e-5
# In half precision it is far more, so it is measured on this many queries, and multiplied.
_QUERIES_ASKED_ALONE = 8
_SAFETY_FACTOR = 4


@dataclasses.dataclass
class _Learnt:
    """What running the code has shown."""

    form: InputFormat | None = None
    reader: OutputReader | None = None
    batch_noise: float | None = None

    def for_table(self, context: Context) -> "_Learnt":
        """Another table may have other categories, unless they were declared."""
        if self.form is None or any(column.declared for column in context.features):
            return dataclasses.replace(self)
        return dataclasses.replace(self, form=type(self.form)(context))

    def for_one_call(self) -> "_Learnt":
        return self


class UserModel(Model):
    """`rounding` is how far the user says that an output may be off."""

    traits = Traits(is_users_own=True, takes_missing=True, takes_rounding=True)

    def __init__(self, name: str, rounding: float | None) -> None:
        super().__init__(name)
        self._given_rounding = rounding or 0.0

    @property
    def _learnt(self) -> _Learnt:
        return self.state.keep(_Learnt)

    @property
    def form(self) -> InputFormat:
        """The form that it takes the table in. `on` finds it."""
        assert self._learnt.form is not None
        return self._learnt.form

    @property
    def reader(self) -> OutputReader:
        self._learnt.reader = self._learnt.reader or OutputReader(self.name)
        return self._learnt.reader

    @abc.abstractmethod
    def formats_to_try(self, context: Context) -> list[type[InputFormat]]:
        """The forms to try, the most faithful first."""

    @abc.abstractmethod
    def answerer(self, form: InputFormat, context: Context) -> Callable[[Floats], Floats]:
        """Gives the user's code the context. The result maps queries to [queries, outputs]."""

    def on(self, context: Context) -> Model:
        if self._learnt.form is None:
            self._get_to_know(context)
        return self

    def _get_to_know(self, context: Context) -> None:
        forms = [kind(context) for kind in self.formats_to_try(context)]
        self._learnt.form = self._first_that_works(forms, context) if forms[1:] else forms[0]

    def refusal_of(self, context: Context) -> str | None:
        """Returns why it does not run on these features as they are, or None if it does."""
        has_text = any(column.type in ("text", "vector") for column in context.features)
        recoding = (OneHotFormat, CategoricalFormat) if has_text else (OneHotFormat,)
        forms = [kind(context) for kind in self.formats_to_try(context) if kind not in recoding]
        if not forms:
            return f"The model {self.name} takes only numbers."
        try:
            self._first_that_works(forms, context)
        except RefitError as error:
            return str(error)
        return None

    def _first_that_works(self, forms: Sequence[InputFormat], context: Context) -> InputFormat:
        errors = []
        for form in forms:
            try:
                self._outputs(form, context, context.x[:2])
            except RefitError as error:
                errors.append(error)
            else:
                return form
        raise errors[0]

    def _outputs(self, form: InputFormat, context: Context, queries: Floats) -> Floats:
        with failures_as_refit_errors(self.name):
            return self.answerer(form, context)(queries)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        return self.rounded(self._outputs(self.form, context, queries))

    def rounded(self, values: Floats) -> Prediction:
        return Prediction(values, np.full(len(values), self._given_rounding))

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        values, rounding = self.attempts(context, edits, queries)
        return Prediction(values, rounding + self.batch_rounding(context, queries))

    def attempts(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        return super().predict_edits(context, edits, queries)

    def batch_rounding(self, context: Context, queries: Floats) -> float:
        if self._given_rounding or not self.reader.is_single_precision:
            return 0.0
        if self._learnt.batch_noise is None:
            self._learnt.batch_noise = self._measure_batch_noise(context, queries)
        unit = 1.0 if context.classes else float(np.abs(context.y).max())
        if self.reader.takes_logarithms:  # They magnify rounding near 0.
            unit = 0.1 / LEAST_PROBABILITY
        return _BATCH_ROUNDING * unit + _SAFETY_FACTOR * (self._learnt.batch_noise or 0.0)

    def _measure_batch_noise(self, context: Context, queries: Floats) -> float | None:
        batch = np.vstack([queries, context.x[:_QUERIES_ASKED_ALONE]])
        try:
            with failures_as_refit_errors(self.name):
                answer = self.answerer(self.form, context)
                together = answer(batch)[:_QUERIES_ASKED_ALONE]
                alone = np.vstack([answer(one) for one in batch[: len(together), None]])
        except RefitError:
            return None
        return float(np.nan_to_num(np.abs(together - alone)).max())

    def heeds_order(self, context: Context) -> bool:
        """Whether the answers change if the columns come in the opposite order."""
        turned = Context((*context.features[::-1], context.label), context.x[:, ::-1], context.y)
        usual = self._outputs(self.form, context, context.x[:20])
        try:
            other = self._outputs(type(self.form)(turned), turned, turned.x[:20])
        except RefitError:
            return True
        return not np.allclose(usual, other, 1e-4, 1e-4 * np.ptp(usual), equal_nan=True)

    def assumptions(self) -> list[str]:
        sentences = []
        if self.form.change:
            sentences.append(
                f"The model does not take the plain table, and got {self.form.change}."
            )
        if self._given_rounding:
            sentences.append(f"Its outputs are off by at most {self._given_rounding:g}, as given.")
        elif self._learnt.batch_noise and self._learnt.batch_noise > 100 * _BATCH_ROUNDING:
            allowance = _SAFETY_FACTOR * self._learnt.batch_noise
            sentences.append(
                f"Its outputs are off by at most {allowance:.2g}, which is {_SAFETY_FACTOR} times "
                "the most that they were seen to vary with the batch."
            )
        return sentences

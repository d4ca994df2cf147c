"""The model that is audited, its predictions, and the base class of models that wrap another."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.core.traits import Traits
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats


class Prediction(NamedTuple):
    """A model's outputs for some queries, with a bound on their rounding error.

    Attributes:
        values: [..., queries, outputs]. One number, or a finite score for each class, of which the
            first highest wins. A query that the model could not predict has NaN.
        rounding: [..., queries]. How far each value may lie from the model's true one. It is 0 if
            the model is, by definition, whatever its code returns.
    """

    values: Floats
    rounding: Floats

    @classmethod
    def of(cls, values: Floats) -> "Prediction":
        """Return a prediction of these `values`, [..., queries, outputs], with no rounding."""
        return cls(values, np.zeros(values.shape[:-1]))

    @classmethod
    def none(cls, queries: int, context: Context) -> "Prediction":
        """Return an all-NaN prediction for a number of `queries`, with the `context`'s outputs."""
        return cls.of(np.full((queries, len(context.classes) or 1), np.nan))

    @classmethod
    def stack(cls, predictions: Sequence["Prediction"]) -> "Prediction":
        """Stack `predictions` of one shape along a new first axis."""
        return cls(*map(np.stack, zip(*predictions, strict=True)))

    @classmethod
    def joined(cls, predictions: Sequence["Prediction"]) -> "Prediction":
        """Concatenate `predictions` for different queries along their first axis."""
        return cls(*map(np.concatenate, zip(*predictions, strict=True)))


class Origin(NamedTuple):
    """How the user specified a model, so that it can be constructed again for deployment.

    Attributes:
        given: The model's name, or the user's own object.
        options: The settings that the user gave for the model, such as `penalty`.
    """

    given: Any
    options: Mapping[str, Any]


class RefitError(InputError):
    """The error of a model that failed on one context, and may still work on another."""


class StaleCacheError(InputError):
    """The error that voids an audit's work so far, because it used a cache that proved stale.

    The cache has been emptied by then, so a second attempt does not meet the error again.
    """


class Model(abc.ABC):
    """An in-context predictor, which maps a context and queries to predictions.

    Only `predict` is required. A subclass describes itself by setting `traits`, or any single
    trait as an attribute, and may define the optional methods in `iclaudit.audit.core.hooks`.

    Args:
        name: What the audit's output calls the model.

    Attributes:
        traits: What the model takes as input, what it gives, and what it costs.
        state: The state of the present audit. Keep any cache in `state.keep(...)`, and not on the
            model, so that nothing carries over to the next audit.
        origin: How the user specified the model. The audit sets it.

    Example:
        class Mean(Model):
            def predict(self, context, queries):
                return Prediction.of(np.full((len(queries), 1), context.y.mean()))
    """

    traits = Traits()
    origin: Origin

    def __init__(self, name: str) -> None:
        self.name = name
        self.state = AuditState()

    @abc.abstractmethod
    def predict(self, context: Context, queries: Floats) -> Prediction:
        """Fit the model afresh to a context, and predict the queries.

        Args:
            context: The rows to learn from, which may have been edited.
            queries: [queries, features], encoded as the context's features are.

        Raises:
            RefitError: If the model cannot be fitted to this context.
        """

    def attempt(self, context: Context, queries: Floats) -> Prediction:
        """Predict as `predict` does, but record a failed fit and return NaN in place of raising.

        Args:
            context: The rows to learn from.
            queries: [queries, features].
        """
        return nan_on_failure(self, lambda: self.predict(context, queries), context, len(queries))

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        """Predict the queries after each edit. A model overrides this if it knows a shortcut.

        Args:
            context: The clean rows.
            edits: The edits, each of which is applied to the clean rows by itself.
            queries: [queries, features].

        Returns:
            A prediction of the shape [edits, queries, outputs], with NaN where a fit failed.
        """
        return Prediction.stack([self.attempt(edit.apply(context), queries) for edit in edits])

    def on(self, context: Context) -> "Model":
        """Return the model prepared for a clean `context` and for any edit of it.

        A model fixes here whatever the attacker must not move, such as the scaling of features.
        """
        return self

    def for_one_call(self) -> Self:
        """Return a copy for one call of a deployed model, whose caches are dropped with it."""
        clone = copy.copy(self)
        clone.state = self.state.for_one_call()
        return clone


class Wrapper(Model):
    """A model that is built around another one, such as retrieval or an ensemble.

    It has its member's traits and shares its state. Every hook that it does not define itself is
    answered by the member, so that no assumption or doubt of the member's is lost.

    Args:
        name: What the audit's output calls the model.
        member: The model inside.
        **changed_traits: The traits in which the wrapper differs from its member.
    """

    def __init__(self, name: str, member: Model, **changed_traits: Any) -> None:
        super().__init__(name)
        self.member = member
        self.state = member.state
        self.traits = dataclasses.replace(member.traits, **changed_traits)

    @override
    def for_one_call(self) -> Self:
        clone = copy.copy(self)
        clone.member = self.member.for_one_call()
        clone.state = clone.member.state
        return clone


def nan_on_failure(
    model: Model, run: Callable[[], Prediction], context: Context, queries: int
) -> Prediction:
    """Return the prediction of `run()`, or record its `RefitError` and return NaN.

    Args:
        model: The model in whose audit state a failure is recorded.
        run: A function that runs the model.
        context: The context, which decides the number of outputs.
        queries: The number of queries that `run` predicts.
    """
    try:
        return run()
    except RefitError as error:
        model.state.failures.append(str(error))
        return Prediction.none(queries, context)


def with_declared_traits(model: Model) -> Model:
    """Return a copy of a user's `model` whose `traits` include those that it sets as attributes.

    A subclass may write `classifies = True` for `traits = Traits(classifies=True)`. One that
    defines the hook `runs_left` is metered.
    """
    declared: dict[str, Any] = {
        field.name: value
        for field in dataclasses.fields(Traits)
        if isinstance(value := getattr(model, field.name, None), int | float | str)
    }
    if hasattr(model, "runs_left") and not isinstance(model, Wrapper):
        declared["is_metered"] = True
    own = copy.copy(model)
    own.traits = dataclasses.replace(model.traits, **declared)
    return own

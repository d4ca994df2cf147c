"""The conversion of whatever the user gives as the model into a `Model` of the right family."""

import os
from collections.abc import Callable
from typing import Any

from iclaudit.audit.core.model import Model, Origin, with_declared_traits
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.families.estimators import function, served
from iclaudit.audit.families.estimators import model as estimators
from iclaudit.audit.families.language import adapter as language
from iclaudit.audit.families.linear import model as linear
from iclaudit.audit.families.neural import model as neural
from iclaudit.audit.families.retrieval import model as retrieval
from iclaudit.audit.settings import MODEL_OPTIONS, AuditSettings
from iclaudit.support import plugins
from iclaudit.support.errors import InputError
from iclaudit.support.table_models import model_name

NAMED: dict[str, type[Model]] = {}  # The models that users have registered, by name.
OUR_NAMES = ("ridge", "ols", "neighbours")


def _adapt_subclass(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Return a fresh copy of a user's own `Model`, given as an object or by its registered name.

    The result is None for any other kind of model.
    """
    if isinstance(model, str) and model.lower() in NAMED:
        model = NAMED[model.lower()](name)
    if not isinstance(model, Model):
        return None
    return with_declared_traits(model)


def _adapt_learner(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Wrap an in-context learner as a `Model`, or return None for any other kind of model.

    A ridge or OLS learner from a study becomes the audit's own linear model, which has proofs.
    """
    card = neural.card_of(model)
    if card is None or card.architecture.kind not in ("ols", "ridge"):
        return neural.adapt(model, name, settings)
    penalty = card.architecture.options.get("penalty", 0.0)
    if penalty and settings.gives("penalty"):
        penalty = settings.penalty
    return linear.LinearModel(name, penalty)


# Each adapter returns None for a model that is not of its family. The first that accepts it wins.
ADAPTERS: list[Callable[[Any, str, AuditSettings], Model | None]] = [
    language.adapt,
    _adapt_subclass,
    linear.adapt,
    retrieval.adapt,
    served.adapt,
    _adapt_learner,
    estimators.adapt,
    function.adapt,
]


def adapt(model: Any, settings: AuditSettings, state: AuditState, *, alone: bool = False) -> Model:
    """Return the `Model` for what the user gave, behind any retrieval that the settings ask for.

    Args:
        model: A name, a path, an estimator, a function, a learner or a `Model`.
        settings: The audit's settings.
        state: The audit's state, which the model keeps its caches in.
        alone: Whether to leave out the retrieval, because the caller adds its own.

    Raises:
        InputError: If no family takes the model, or a flag does not apply to it.
    """
    adapted = _adapt(model, settings, state)
    adapted.origin = Origin(model, settings.given(MODEL_OPTIONS))
    is_wrapped = alone or settings.retrieves or settings.vote
    if settings.ray_address and (is_wrapped or not isinstance(adapted, estimators.EstimatorModel)):
        raise InputError(
            "--ray_address applies only to one estimator with `fit` and `predict`, such as a "
            "forest. The built-in ridge and OLS, learners, language models, votes and retrieval "
            "run on this machine, so leave the flag out."
        )
    if alone or not settings.retrieves:
        return adapted
    if adapted.traits.takes_sources:
        raise InputError(
            "--retrieve cannot be applied to a model that already votes or retrieves. Retrieval "
            "goes innermost, as in Vote(Retrieve(model, k)). Leave out --retrieve."
        )
    return retrieval.RetrievalModel(adapted, settings)


def _adapt(
    model: Any, settings: AuditSettings, state: AuditState, name: str | None = None
) -> Model:
    """Return the `Model` from the first family that accepts what the user gave as the `model`.

    A string that no family accepts is imported as module:name, and the result is tried in turn.
    """
    is_text = isinstance(model, str | os.PathLike)
    if is_text:
        model = os.fspath(model)
        name = name or model
    name = name or model_name(getattr(model, "wrapped", model))
    if hasattr(model, "audited_as"):  # A `Vote` or a `Retrieve` supplies its own `Model`.
        own_model = model.audited_as(settings, state)
        if isinstance(own_model, Model):
            return own_model
    settings.check_model(model if is_text else None)
    for adapter in ADAPTERS:
        adapted = adapter(model, name, settings)
        if adapted is not None:
            adapted.state = state
            return adapted
    if is_text:
        return _adapt(plugins.resolve_model(model), settings, state, name)
    raise InputError(
        f"The model {name} is neither a function (x, y, queries) nor an estimator with `fit` and "
        "`predict`. Give one of those as --model."
    )

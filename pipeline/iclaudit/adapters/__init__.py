"""Turns whatever the user names as the model into a `Model`. Only here is its kind asked."""

import os
from collections.abc import Callable
from typing import Any

from iclaudit.adapters import estimator, function, language, learner, linear, references, served
from iclaudit.config.audit import AuditSettings
from iclaudit.core.model import Model
from iclaudit.learners.table_models import model_name
from iclaudit.support.errors import InputError

# Each gives None for a model that is not its own. The first to take one has it.
ADAPTERS: list[Callable[[Any, str, AuditSettings], Model | None]] = [
    language.adapt,  # First, since it refuses its flags for any other model.
    linear.adapt,
    served.adapt,
    learner.adapt,
    estimator.adapt,
    function.adapt,
]


def adapt(model: Any, settings: AuditSettings, name: str | None = None) -> Model:
    if isinstance(model, Model):
        return model
    is_text = isinstance(model, str | os.PathLike)
    model = os.fspath(model) if is_text else model
    name = name or (model if is_text else model_name(getattr(model, "wrapped", model)))
    if hasattr(model, "audited_as") and isinstance(own := model.audited_as(settings), Model):
        return own
    for adapter in ADAPTERS:
        if (adapted := adapter(model, name, settings)) is not None:
            return adapted
    if is_text:
        return adapt(references.resolve(model), settings, name)
    raise InputError(
        f"The model {name} is neither a function (x, y, queries) nor has it `fit` and `predict`."
    )

"""Turns what the user names as the model into something that can be audited."""

import dataclasses
import inspect
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from iclaudit.audit.case import Case, Floats
from iclaudit.audit.solver import Solver
from iclaudit.config.card import Card, read_card
from iclaudit.learners.table_models import TableModel, model_name, table_model
from iclaudit.support import plugins, quiet
from iclaudit.support.errors import InputError

_SERVED = re.compile(r"grpc://(?P<server>[^/]+)/(?P<name>[^/]+)")


@dataclasses.dataclass(frozen=True)
class Subject:
    """Exactly one of a penalty (ours to solve), a learner (a graph) and an outside model."""

    name: str
    penalty: float | None = None
    learner: Any = None
    outside: TableModel | None = None

    @property
    def max_rows(self) -> int | None:
        return getattr(self.learner, "max_rows", None)

    def on(self, case: Case) -> TableModel:
        if self.outside:
            return self.outside
        if self.penalty is not None:
            return Solver(case, self.penalty)
        from iclaudit.audit.scaled import ScaledLearner

        return ScaledLearner(case, self.learner)


def _served(server: str, name: str) -> Any:
    quiet.import_tensorflow()
    from iclaudit_serving import Client

    client = Client(server, name)

    def predict(x: Floats, y: Floats, queries: Floats) -> Floats:
        return client.predict(np.asarray(x)[None], np.asarray(y)[None], queries)

    predict.__qualname__ = f"{name} at {server}"
    return predict


def _from_reference(reference: str) -> Any:
    """The named object itself if it is a model already, or else what calling it returns."""
    named = plugins.resolve(reference)
    if not callable(named) or (hasattr(named, "fit") and not inspect.isclass(named)):
        return named
    try:
        inspect.signature(named).bind()
    except TypeError:
        return named
    try:
        return named()
    except Exception as error:
        raise InputError(f"The model {reference} raised {type(error).__name__}: {error}") from error


def _from_card(name: str, card: Card, load: Any) -> Subject:
    # These two have an exact answer, which needs the solver that fits an intercept.
    if card.architecture.kind in ("ols", "ridge"):
        return Subject(name, penalty=card.architecture.options.get("penalty", 0.0))
    return Subject(name, learner=load())


def _load(folder: Path) -> Any:
    quiet.import_tensorflow()
    from iclaudit.learners.storage import load

    return load(folder)


def subject_of(model: Any, penalty: float) -> Subject:
    name = model_name(model)
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        if name.lower() in ("ols", "ridge"):
            return Subject(name.lower(), penalty=penalty if name.lower() == "ridge" else 0.0)
        if Path(name).is_dir():
            return _from_card(name, read_card(Path(name)), lambda: _load(Path(name)))
        if served := _SERVED.fullmatch(name):
            model = _served(served["server"], served["name"])
        elif plugins.is_reference(name):
            quiet.prepare_environment()
            model = _from_reference(name)
        else:
            raise InputError(
                f"{name!r} is not a model. Give ols, ridge, a model's folder, module:factory or "
                "grpc://HOST:PORT/NAME."
            )
    if isinstance(card := getattr(model, "card", None), Card):
        return _from_card(name, card, lambda: model)
    return Subject(name, outside=table_model(model, name))

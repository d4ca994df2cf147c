"""Models that are named by a folder or as `module:factory`."""

import inspect
from pathlib import Path
from typing import Any

from iclaudit.config.card import Card, read_card
from iclaudit.support import plugins, quiet
from iclaudit.support.errors import InputError


def card_of(model: Any) -> Card | None:
    if isinstance(model, str):
        return read_card(Path(model)) if Path(model).is_dir() else None
    card = getattr(model, "card", None)
    return card if isinstance(card, Card) else None


def resolve(reference: str) -> Any:
    """The named object itself if it is a model already, or else what calling it returns."""
    if not plugins.is_reference(reference):
        raise InputError(
            f"{reference!r} is not a model. Give ols, ridge, a model's folder, module:factory, "
            "hf:NAME, openai:NAME or grpc://HOST:PORT/NAME."
        )
    quiet.prepare_environment()
    named = plugins.resolve(reference)
    is_model = hasattr(named, "fit") or hasattr(named, "forward")
    if not callable(named) or (is_model and not inspect.isclass(named)):
        return named
    try:
        inspect.signature(named).bind()
    except TypeError:
        return named
    try:
        return named()
    except Exception as error:
        raise InputError(f"The model {reference} raised {type(error).__name__}: {error}") from error

"""Models that are named as `module:factory`."""

import inspect
import re
from typing import Any

from iclaudit.support import plugins, quiet
from iclaudit.support.errors import InputError

ADDRESS = re.compile(r"grpc://(?P<server>[^/]+)/(?P<name>[^/]+)")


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

"""An option is one field of a settings class. Its flag and its documentation are made from that."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, WithJsonSchema

# Marks a list whose flag is given once for each value, and is not split at commas.
REPEATABLE = WithJsonSchema({"repeatable": True})


def group(heading: str) -> Callable[[Any, str], Any]:
    """Makes fields, from a default and a description, that --help lists under `heading`."""
    extra: dict[str, Any] = {"group": heading}
    return lambda default, meaning: Field(default, description=meaning, json_schema_extra=extra)


def with_default(description: str | None, default: Any) -> str:
    unset = default in (None, "", (), [], False)
    return f"{description}" if unset else f"{description} Default: {default}."


def list_options(function: Callable[..., Any], settings: type[BaseModel]) -> None:
    """Adds every option to the function's docstring, which must end with its arguments."""
    lines = [inspect.getdoc(function) or ""]
    for name, field in settings.model_fields.items():
        entry = f"{name}: {with_default(field.description, field.default)}"
        lines += textwrap.wrap(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    function.__doc__ = "\n".join(lines)

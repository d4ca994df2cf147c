"""Helpers to declare an option once, as a pydantic field, and derive its help and docs from it."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, WithJsonSchema

# This annotates a list whose flag is given once for each value, and is not split at commas.
REPEATABLE = WithJsonSchema({"repeatable": True})


def group(heading: str) -> Callable[[Any, str], Any]:
    """Return a factory of pydantic fields that `--help` lists under `heading`.

    The factory takes a field's default and its description.
    """
    extra: dict[str, Any] = {"group": heading}
    return lambda default, description: Field(
        default, description=description, json_schema_extra=extra
    )


def with_default(description: str | None, default: Any) -> str:
    """Return `description` followed by "Default: ...", unless `default` is None, False or empty."""
    if default is False or default in (None, "", (), []):
        return f"{description}"
    if isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    return f"{description} Default: {default}."


def list_options(function: Callable[..., Any], settings: type[BaseModel]) -> None:
    """Append an entry for each field of the class `settings` to the docstring of `function`.

    That docstring must end with its `Args:` section.
    """
    lines = [inspect.getdoc(function) or ""]
    for name, field in settings.model_fields.items():
        entry = f"{name}: {with_default(field.description, field.default)}"
        lines += textwrap.wrap(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    function.__doc__ = "\n".join(lines)

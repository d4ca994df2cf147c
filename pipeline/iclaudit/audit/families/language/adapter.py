"""The adapter that turns a name such as `hf:NAME` or `openai:NAME` into a language model.

A model's libraries are optional and slow to import, so they are imported only once it is named.
"""

import importlib.util
from typing import Any

from iclaudit.audit.core.model import Model
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError, missing_extra

_REQUIRED_PACKAGES = {"hf": ("torch", "transformers"), "openai": ("openai",)}


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Return the language model for a string `hf:NAME` or `openai:NAME`, and otherwise None.

    Args:
        model: Whatever the user gave as the model.
        name: What the audit's output calls the model.
        settings: The audit's settings, which describe the prompt and any server.

    Raises:
        InputError: If nothing follows the colon, or the model's libraries are not installed.
    """
    if not isinstance(model, str):
        return None
    kind, colon, source = model.partition(":")
    if not colon or kind not in _REQUIRED_PACKAGES:
        return None
    if not source:
        raise InputError(f"Name the model after the colon: --model={kind}:NAME.")
    if not all(map(importlib.util.find_spec, _REQUIRED_PACKAGES[kind])):
        raise missing_extra(f"An {kind}: model", "language")
    if kind == "hf":
        from iclaudit.audit.families.language.local import LocalLanguageModel

        return LocalLanguageModel(name, source, settings)
    from iclaudit.audit.families.language.remote import RemoteLanguageModel

    return RemoteLanguageModel(name, source, settings)

"""Recognises the names of language models, and imports their libraries only then."""

import importlib.util
from typing import Any

from iclaudit.audit.core.model import Model
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError, missing_extra

_PACKAGES = {"hf": ("torch", "transformers"), "openai": ("openai",)}


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    kind, colon, source = model.partition(":") if isinstance(model, str) else ("", "", "")
    if not colon or kind not in _PACKAGES:
        return None
    if not source:
        raise InputError(f"Name the model after the colon: --model={kind}:NAME.")
    if not all(map(importlib.util.find_spec, _PACKAGES[kind])):
        raise missing_extra(f"An {kind}: model", "language")
    if kind == "hf":
        from iclaudit.audit.families.language.local import LocalLanguageModel

        return LocalLanguageModel(name, source, settings)
    from iclaudit.audit.families.language.remote import RemoteLanguageModel

    return RemoteLanguageModel(name, source, settings)

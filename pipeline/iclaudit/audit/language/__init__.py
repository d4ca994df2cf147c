"""Language models, whose context is the examples of a few-shot prompt."""

import importlib.util
from typing import Any

from iclaudit.audit.core.model import Model
from iclaudit.audit.settings import PROMPT_SETTINGS, SERVER_SETTINGS, AuditSettings
from iclaudit.support.errors import InputError, missing_extra

_PACKAGES = {"hf": ("torch", "transformers"), "openai": ("openai",)}


def _refuse(settings: AuditSettings, names: tuple[str, ...], models: str) -> None:
    for name in names:
        if getattr(settings, name) != AuditSettings.model_fields[name].default:
            raise InputError(f"--{name} is only for {models}.")


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    kind, colon, source = model.partition(":") if isinstance(model, str) else ("", "", "")
    if kind != "openai" and not str(settings.embed).startswith("openai:"):
        _refuse(settings, SERVER_SETTINGS, "--model=openai:NAME")
    if not colon or kind not in _PACKAGES:
        _refuse(settings, PROMPT_SETTINGS, "--model=hf:NAME and --model=openai:NAME")
        return None
    if not source:
        raise InputError(f"Name the model after the colon: --model={kind}:NAME.")
    if not all(map(importlib.util.find_spec, _PACKAGES[kind])):
        raise missing_extra(f"An {kind}: model", "language")
    if kind == "hf":
        from iclaudit.audit.language.local import Local

        return Local(name, source, settings)
    from iclaudit.audit.language.remote import Remote

    return Remote(name, source, settings)

"""What an audit was run on, so that a colleague can tell whether a verdict is about their files."""

import datetime
import math
import os
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from iclaudit.audit.settings import AuditSettings
from iclaudit.support import plugins
from iclaudit.support.hashing import file_hash
from iclaudit.support.package import VERSION
from iclaudit.support.table_models import model_name


def _plain(name: str, value: Any) -> Any:
    """Returns an option as JSON can hold it. Of an address, which may hold a token, the host."""
    if name == "base_url":
        return urllib.parse.urlsplit(value).netloc
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(name, each) for each in value]
    if hasattr(value, "item"):  # One of NumPy's numbers.
        value = value.item()
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    return " ".join(repr(value).split()) if hasattr(value, "get_params") else model_name(value)


def provenance(
    tables: Mapping[str, Any], label: str, model: Any, settings: AuditSettings
) -> dict[str, Any]:
    """Returns iclaudit's version, today's date, the options, and the SHA-256 of each input file.

    Args:
        tables: The table, queries, pool and old table by name. A DataFrame is no file.
        model: The model, as the user gave it.
    """
    options = {"label": label, "model": model, **settings.given(AuditSettings.model_fields)}
    options.pop("ray_address", None)  # It changes no result, and may hold a token.
    files = {**tables, "template": settings.template}
    for name in ("model", "embed", "retriever"):
        if isinstance(reference := options.get(name), str):
            files[name] = plugins.own_file(reference)
    return {
        "version": VERSION,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "options": {name: _plain(name, value) for name, value in options.items()},
        "inputs": {
            name: {"file": os.fspath(file), "sha256": file_hash(Path(file))}
            for name, file in files.items()
            if isinstance(file, str | os.PathLike)
        },
    }

"""Records the version, options and file hashes of an audit, to tie its verdict to its inputs."""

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


def _as_json_value(name: str, value: Any) -> Any:
    """Return the `value` of the option `name` in a form that JSON can hold.

    Only the host of `base_url` is kept, since the rest of an address may hold a token.
    """
    if name == "base_url":
        return urllib.parse.urlsplit(value).netloc
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_as_json_value(name, each) for each in value]
    if hasattr(value, "item"):  # It is a NumPy scalar.
        value = value.item()
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    return " ".join(repr(value).split()) if hasattr(value, "get_params") else model_name(value)


def provenance(
    tables: Mapping[str, Any], label: str, model: Any, settings: AuditSettings
) -> dict[str, Any]:
    """Return iclaudit's version, today's date, the options, and the SHA-256 of each input file.

    Args:
        tables: The table, queries, pool and old table, by name. One that is a DataFrame has no
            file, and so gets no hash.
        label: The name of the column to predict.
        model: The model, as the user gave it.
        settings: The audit's settings, of which only those that the user set are recorded.
    """
    options = {"label": label, "model": model, **settings.given(AuditSettings.model_fields)}
    options.pop("ray_address", None)  # It changes no result, and may hold a token.
    files = {**tables, "template": settings.template}
    for name in ("model", "embed", "retriever"):
        reference = options.get(name)
        if isinstance(reference, str):
            files[name] = plugins.own_file(reference)
    return {
        "version": VERSION,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "options": {name: _as_json_value(name, value) for name, value in options.items()},
        "inputs": {
            name: {"file": os.fspath(file), "sha256": file_hash(Path(file))}
            for name, file in files.items()
            if isinstance(file, str | os.PathLike)
        },
    }

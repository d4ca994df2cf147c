"""Plug-ins: a user's own Python objects, named by a reference of the form `module:name`."""

import hashlib
import importlib.util
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from iclaudit.support.errors import InputError, missing_extra
from iclaudit.support.imports import is_installed, own_modules_imported_by
from iclaudit_serving import notices

# The address of a served model, grpc://HOST:PORT/NAME.
ADDRESS = re.compile(r"grpc://(?P<server>[^/]+)/(?P<name>[^/]+)")
# The extra of iclaudit that installs each of these packages.
_EXTRAS = {"tabicl": "tabular", "tabpfn": "tabular", "torch": "torch"}


def is_reference(text: str) -> bool:
    """Return whether `text` has the form `module:name`. Nothing is imported."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", text) is not None


def _search_working_directory() -> None:
    """Add the working directory to `sys.path`, as `python -m iclaudit` does by itself."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def resolve(reference: str) -> Any:
    """Import and return the object that `reference` names as `module:name`, or raise InputError."""
    _search_working_directory()
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
            raise missing_extra(reference, _EXTRAS[error.name]) from None
        raise InputError(f"Cannot load {reference}: {type(error).__name__}: {error}") from error


def resolve_model(reference: str) -> Any:
    """Return the model that `reference` names as `module:name`, or that a factory so named makes.

    A factory is a class, or any callable without `fit` or `forward`, that needs no arguments.

    Raises:
        InputError: If `reference` is malformed or cannot be imported, or the factory fails.
    """
    if not is_reference(reference):
        raise InputError(
            f"{reference!r} is not a model. Give ols, ridge, neighbours, a model's folder, "
            "zoo:NAME, module:factory, hf:NAME, openai:NAME or grpc://HOST:PORT/NAME."
        )
    notices.prepare_environment()
    named = resolve(reference)
    is_model = hasattr(named, "fit") or hasattr(named, "forward")
    if not callable(named) or (is_model and not inspect.isclass(named)):
        return named
    try:
        inspect.signature(named).bind()
    except TypeError:  # It needs arguments, so it is a prediction function and not a factory.
        return named
    try:
        return named()
    except Exception as error:
        raise InputError(f"The model {reference} raised {type(error).__name__}: {error}") from error


def build(reference: str, options: Mapping[str, Any], **offered: Any) -> Any:
    """Import the factory that a `module:name` reference names, call it, and return the result.

    Args:
        reference: The factory's name, as `module:name`.
        options: Keyword arguments that the factory must accept.
        **offered: Keyword arguments that are passed only if the factory has such a parameter.
    """
    return call(resolve(reference), reference, options, **offered)


def call(
    factory: Callable[..., Any], name: str, options: Mapping[str, Any], /, **offered: Any
) -> Any:
    """Call a user's factory with required and optional keyword arguments, and return the result.

    Args:
        factory: The function or class to call.
        name: What an error message calls the factory.
        options: Keyword arguments that the factory must accept. They override `offered`.
        **offered: Keyword arguments that are passed only if the factory has such a parameter.

    Raises:
        InputError: If the arguments do not fit the factory's signature.
    """
    try:
        signature = inspect.signature(factory)
        arguments = {key: offered[key] for key in offered if key in signature.parameters}
        arguments |= options
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot call {name}: {error}") from error
    return factory(**arguments)


def reference_to(thing: Any) -> str:
    """Return the `module:name` of `thing` if it is a function, and otherwise of its class.

    For something without a usable name, such as a lambda, the result is "unknown:unnamed".
    """
    code = thing if inspect.isroutine(thing) else type(thing)
    reference = f"{code.__module__}:{code.__name__}"
    return reference if is_reference(reference) else "unknown:unnamed"


def _source_file(reference: str) -> str | None:
    """Return the file of the module in a `module:name` reference, or None if none is found."""
    _search_working_directory()
    try:
        spec = importlib.util.find_spec(reference.split(":")[0])
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def own_file(reference: str) -> str | None:
    """Return the relative path of the user's own source file that `reference` points into.

    The result is None unless `reference` has the form `module:name`, and its module exists outside
    the installed libraries. The path is relative to the working directory.
    """
    if not is_reference(reference):
        return None
    file = _source_file(reference)
    if file is None or is_installed(file):
        return None
    return os.path.relpath(file)


def has_module(reference: str) -> bool:
    """Return whether the module in a `module:name` `reference` can be found."""
    return _source_file(reference) is not None


def source_hash(reference: str) -> str:
    """Return a SHA-256 of the source of the module in `reference`, and of its local imports.

    Installed libraries that the module imports are not hashed.

    Raises:
        InputError: If the module cannot be found.
    """
    file = _source_file(reference)
    if file is None:
        raise InputError(
            f"Cannot find the module of {reference}. Put it in the working directory or on "
            "PYTHONPATH."
        )
    imported = own_modules_imported_by(reference.split(":")[0])
    contents = [path.read_bytes() for path in (Path(file), *imported)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()

"""The trained learners that ship with the package. Each is a model folder beside this file."""

import os
from pathlib import Path

from iclaudit.support import plugins
from iclaudit.support.errors import InputError, suggest

PREFIX = "zoo:"
HOME = Path(__file__).parent


def names() -> list[str]:
    return sorted(card.parent.name for card in HOME.glob("*/card.json"))


def is_in_zoo(model: str) -> bool:
    """Whether it has the prefix, and does not name a function of a user's own module `zoo`."""
    has_prefix = model.lower().startswith(PREFIX)
    return has_prefix and not (plugins.is_reference(model) and plugins.has_module(model))


def model_folder(model: str | os.PathLike[str]) -> Path:
    """The folder of `zoo:NAME`. Any other path stays as it is."""
    text = os.fspath(model)
    if text in names() and not Path(text).exists():
        raise InputError(f"There is no folder {text}. Did you mean {PREFIX}{text}?")
    if not is_in_zoo(text):
        return Path(text)
    name = text[len(PREFIX) :].strip().lower()
    if name not in names():
        raise InputError(f"The zoo has no model {name!r}. {suggest(name, names())}")
    return HOME / name


def folder_to_write(folder: str | os.PathLike[str]) -> Path:
    if is_in_zoo(os.fspath(folder)):
        raise InputError(f"{folder} would name a model of the zoo. Write to a folder of your own.")
    return Path(folder)

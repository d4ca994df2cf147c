"""The model zoo: the trained learners that ship with the package, named as "zoo:NAME".

Each is a model folder beside this file.
"""

import os
from pathlib import Path

from iclaudit.support import plugins
from iclaudit.support.errors import InputError, suggest

PREFIX = "zoo:"
HOME = Path(__file__).parent


def names() -> list[str]:
    """Return the sorted names of the trained models that ship with the package."""
    return sorted(card.parent.name for card in HOME.glob("*/card.json"))


def is_in_zoo(model: str) -> bool:
    """Return whether the string `model` refers to the model zoo, as "zoo:NAME" does.

    The name need not exist. The result is False if the string names a function in a user's own
    module called `zoo`.
    """
    has_prefix = model.lower().startswith(PREFIX)
    return has_prefix and not (plugins.is_reference(model) and plugins.has_module(model))


def model_folder(model: str | os.PathLike[str]) -> Path:
    """Return the folder of the shipped model that "zoo:NAME" names, or any other path unchanged.

    Raises:
        InputError: If the zoo has no such model, or `model` is a zoo model's name without the
            prefix and is not an existing path.
    """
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
    """Return an output `folder` as a path, after checking that it is not of the form "zoo:NAME"."""
    if is_in_zoo(os.fspath(folder)):
        raise InputError(f"{folder} would name a model of the zoo. Write to a folder of your own.")
    return Path(folder)

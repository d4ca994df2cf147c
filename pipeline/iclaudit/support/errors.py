"""The error for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that points from a mistyped name to the valid ones."""
    choices = list(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."


def missing_extra(what: str, extra: str) -> InputError:
    command = f'pip install ".[{extra}]"'
    return InputError(f"{what} needs the `{extra}` extra. In a clone of iclaudit, run: {command}")

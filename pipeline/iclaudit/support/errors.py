"""The exception for bad input from a user, and helpers that keep its messages short and safe."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from iclaudit.support.package import is_audit_only

# A string in single or double quotes, as `repr` writes it. An apostrophe in a word opens none.
_QUOTED = re.compile(r"""(?<![\w\\])(['"])(?:\\.|(?!\1).)*+\1""")
_LONGEST_QUOTE = 240
_LONGEST_MESSAGE = 2000


def shorten(text: str, most: int = 60) -> str:
    """Return `text`, with its middle replaced by "..." if it has more than `most` characters."""
    if len(text) <= most:
        return text
    end = most // 3
    return f"{text[: most - end - 3]}...{text[-end:]}"


def escaped(text: str, but: str = "") -> str:
    """Return `text` with each unprintable character escaped, except those listed in `but`.

    This keeps control characters in a user's data from acting on the terminal.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in but else ascii(c)[1:-1] for c in text)


def shorten_message(message: str) -> str:
    """Return an error `message` with long quoted values shortened, and at most 2,000 characters."""
    message = _QUOTED.sub(lambda quote: shorten(quote[0], _LONGEST_QUOTE), message)
    return shorten(message, _LONGEST_MESSAGE)


class InputError(ValueError):
    """The error for bad input, whose message names the cause and, where there is one, the remedy.

    When the message is shown, it is shortened and its control characters are escaped.
    """

    def __str__(self) -> str:
        return escaped(shorten_message(super().__str__()), but="\n")


@contextlib.contextmanager
def model_errors_as_input_errors(name: str) -> Iterator[None]:
    """Turn an exception from the user's model `name` into an `InputError` that names the model.

    An `InputError` passes through unchanged, since it names its cause already.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model {name} raised {type(error).__name__}: {error}") from error


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that names the `known` name closest to a mistyped `name`, or lists all."""
    choices = list(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(escaped(shorten(choice)) for choice in choices[:30])
    if len(choices) > 30:
        listed += ", ..."
    return f"Choose from: {listed}."


def would_overwrite_error(path: Path, flag: str) -> InputError:
    """Return the error that refuses to overwrite a user's file at `path`, and points to `flag`."""
    return InputError(
        f"{path} is in the way: iclaudit did not write it, or it has changed since. Move it, or "
        f"choose another {flag}."
    )


def missing_extra(what: str, extra: str) -> InputError:
    """Return the error that says the feature `what` needs the optional dependencies `extra`."""
    folder = "./audit-only" if is_audit_only() else "."
    command = f'pip install "{folder}[{extra}]"'
    return InputError(f"{what} needs the `{extra}` extra. In a clone of iclaudit, run: {command}")


def require_tensorflow(what: str) -> None:
    """Raise an `InputError` about the feature `what` if this is an audit-only installation."""
    if is_audit_only():
        raise InputError(
            f"{what} needs TensorFlow and its companions, which the audit-only installation leaves "
            "out. In a clone of iclaudit, run: pip uninstall -y iclaudit-audit && pip install ."
        )

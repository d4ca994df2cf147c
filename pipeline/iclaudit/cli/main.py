"""The entry point of the `iclaudit` command, which parses flags and runs a subcommand.

Each subcommand is a module of this package. Its docstring is its usage text, and it has:

- `SETTINGS`, the settings classes whose fields are its flags;
- `main`, which takes the parsed flags and any positional arguments, and returns the exit code;
- optionally `ARGUMENTS`, the names of its positional arguments;
- optionally `on_bad_usage`, which is given the raw arguments if they cannot be parsed.
"""

import importlib
import logging
import re
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from iclaudit.cli import streams
from iclaudit.support import quiet
from iclaudit.support.errors import InputError, require_tensorflow, shorten_message, suggest
from iclaudit.support.package import VERSION

if TYPE_CHECKING:
    from absl import flags

COMMANDS = {
    "run": "Run the study that a config describes: train, attack, shift, export and report.",
    "audit": "Measure data poisoning: how many rows of a table must change to move a prediction.",
    "zoo": "List the trained learners that ship with iclaudit, or score your own beside them.",
    "convert": "Convert a checkpoint of Garg et al.'s in-context-learning code.",
    "serve": "Serve SavedModels over TF Serving's gRPC and REST APIs.",
    "query": "Ask a served model for a prediction, an attack, its robustness or its worst shift.",
}
# Exit codes. 0, 1 and 3 are the verdicts of `iclaudit audit`.
BAD_INPUT = 2
CRASH = 4
INTERRUPTED = 130  # This is 128 + SIGINT, as a shell reports it.
BROKEN_PIPE = 141  # This is 128 + SIGPIPE.


def _overview() -> str:
    """Return the text of `iclaudit --help`, which lists the subcommands."""
    commands = "\n".join(f"  {name:9}{purpose}" for name, purpose in COMMANDS.items())
    return (
        f"Usage: iclaudit COMMAND [FLAGS]\n\n{commands}\n\n`iclaudit COMMAND --help` lists a "
        "command's flags."
    )


def _parse(
    name: str, command: ModuleType, values: "flags.FlagValues", rest: Sequence[str]
) -> list[str]:
    """Parse a subcommand's flags into `values`, and return its positional arguments.

    Args:
        name: The subcommand's name.
        command: The subcommand's module.
        values: The subcommand's flags, as yet unparsed.
        rest: The command line after the subcommand's name.

    Raises:
        InputError: If a flag is unknown or invalid, or the number of arguments is wrong.
    """
    from absl import flags

    try:
        positional = values([name, *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        raise InputError(
            f"Unknown flag --{error.flagname}. {suggest(error.flagname, values)}"
        ) from None
    except (flags.Error, UnicodeError) as error:
        # Only absl's own prefix is removed. If its wording changes, the message is shown whole.
        raise InputError(re.sub(r"^(ERROR:: |flag )", "", str(error))) from None
    expected: Sequence[str] = getattr(command, "ARGUMENTS", ())
    usage = " ".join(["iclaudit", name, *expected, "[FLAGS]"])
    if len(positional) > len(expected):
        raise InputError(f"Unexpected {positional[-1]!r}. Usage: {usage}")
    if len(positional) < len(expected):
        raise InputError(f"Missing {expected[-1]}. Usage: {usage}")
    return positional


def _dispatch(arguments: Sequence[str]) -> int:
    """Run the subcommand that `arguments` name, or print help, and return the exit code."""
    # This is imported here, so that a broken installation ends with the exit code CRASH.
    from iclaudit.cli import settings_flags

    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0
    name, *rest = arguments
    if name == "--version":
        print(f"iclaudit {VERSION}")
        return 0
    if name not in COMMANDS:
        raise InputError(f"Unknown command {name!r}. {suggest(name, COMMANDS)}")
    if name != "audit":
        require_tensorflow(f"`iclaudit {name}`")
    command = importlib.import_module(f"iclaudit.cli.{name}")
    if "--help" in rest or "-h" in rest:
        print(command.__doc__, settings_flags.help_text(command.SETTINGS), sep="\n")
        return 0
    values = settings_flags.defined(command.SETTINGS)
    try:
        positional = _parse(name, command, values, rest)
    except InputError:
        if hasattr(command, "on_bad_usage"):
            command.on_bad_usage(rest)
        raise
    return int(command.main(values, *positional))


def run(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`, without the program's name, and return the exit code.

    No exception escapes. Bad input is reported in one message on standard error, and any other
    failure with its traceback.
    """
    try:
        code = _dispatch(arguments)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        print("iclaudit: Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        return BROKEN_PIPE  # The reader has gone, as with `| head`.
    except (InputError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"Cannot use {error.filename}: {error.strerror}."
        print(f"iclaudit: {shorten_message(message)}", file=sys.stderr)
        return BAD_INPUT
    except BaseException:
        # A crash must not look like a verdict. Python's own exit code would be 1, and a user's
        # model may call `sys.exit` with any code.
        print(
            *map(shorten_message, traceback.format_exc().splitlines()),
            "iclaudit: This is a crash, not a result. Please report it as a bug, with the "
            "command and the traceback above.",
            sep="\n",
            file=sys.stderr,
        )
        return CRASH


def main() -> None:
    """Set up this process's logging and output streams, run the command line, and exit."""
    quiet.collect_garbage_seldom()
    logging.getLogger("absl").setLevel(logging.ERROR)
    # joblib's resource tracker, a child process, would warn of all that it frees after a SIGTERM.
    sys.warnoptions.append("ignore:resource_tracker")
    with streams.separated():
        for package in ("iclaudit", "iclaudit_serving"):
            logger = logging.getLogger(package)
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(logging.INFO)
            logger.propagate = False
        sys.exit(run(sys.argv[1:]))

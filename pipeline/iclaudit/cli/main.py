"""The `iclaudit` command. Each subcommand is a module with `define_flags` and `main`.

Such a module may also have `ARGUMENTS`, the names of its positional arguments, `FLAG_GROUPS`,
from each heading of its help to the flags under it, and `on_bad_usage`, which is given the
arguments if they cannot be parsed.
"""

import importlib
import logging
import re
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING

from iclaudit.cli import streams
from iclaudit.support import quiet
from iclaudit.support.errors import InputError, readable, suggest

if TYPE_CHECKING:
    from absl import flags

COMMANDS = {
    "run": "Train, attack, shift, export and report, as a config says.",
    "audit": "Find how many rows of a table must change to move a prediction.",
    "convert": "Convert a checkpoint of Garg et al.'s in-context-learning code.",
    "serve": "Serve SavedModels over TF Serving's gRPC and REST APIs.",
    "query": "Ask a served model for a prediction, an attack, its robustness or its worst shift.",
}
# 0, 1 and 3 are the verdicts of `iclaudit audit`.
MISTAKE = 2
CRASH = 4
INTERRUPTED = 130


def _overview() -> str:
    commands = "\n".join(f"  {name:9}{purpose}" for name, purpose in COMMANDS.items())
    return (
        f"Usage: iclaudit COMMAND [FLAGS]\n\n{commands}\n\n`iclaudit COMMAND --help` lists a "
        "command's flags."
    )


def _help(command: ModuleType, values: "flags.FlagValues") -> str:
    from absl.flags import text_wrap

    def entry(name: str) -> str:
        flag = values[name]
        default = "" if flag.default in (None, "", [], False) else f" Default: {flag.default}."
        return text_wrap(f"--{name}: {flag.help}{default}", 100, "      ", "  ")

    groups: dict[str, tuple[str, ...]] = getattr(command, "FLAG_GROUPS", {})
    grouped = {name for names in groups.values() for name in names}
    lines = [str(command.__doc__).strip(), ""]
    for heading, names in groups.items():
        lines += [f"{heading}:", *map(entry, names), ""]
    lines += ["Other flags:"] if groups else []
    lines += [entry(name) for name in values if name not in grouped]
    return "\n".join([*lines, "  --flagfile: Read more flags from a file, one on each line."])


def _parse(
    name: str, command: ModuleType, values: "flags.FlagValues", rest: Sequence[str]
) -> list[str]:
    """Fills in `values`, and returns the positional arguments."""
    from absl import flags

    try:
        positional = values([name, *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        raise InputError(
            f"Unknown flag --{error.flagname}. {suggest(error.flagname, values)}"
        ) from None
    except (flags.Error, UnicodeError) as error:
        raise InputError(re.sub(r"^(ERROR:: |flag )", "", str(error))) from None
    expected: Sequence[str] = getattr(command, "ARGUMENTS", ())
    if len(positional) != len(expected):
        usage = " ".join(["iclaudit", name, *expected, "[FLAGS]"])
        problem = (
            f"Unexpected {positional[-1]!r}"
            if len(positional) > len(expected)
            else f"Missing {expected[-1]}"
        )
        raise InputError(f"{problem}. Usage: {usage}")
    return positional


def _dispatch(arguments: Sequence[str]) -> int:
    from absl import flags  # Here, so that even a broken installation ends with CRASH.

    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0
    name, *rest = arguments
    if name == "--version":
        print(f"iclaudit {metadata.version('iclaudit')}")
        return 0
    if name not in COMMANDS:
        raise InputError(f"Unknown command {name!r}. {suggest(name, COMMANDS)}")
    command = importlib.import_module(f"iclaudit.cli.{name}")
    values = flags.FlagValues()  # type: ignore[no-untyped-call]
    command.define_flags(values)
    if "--help" in rest or "-h" in rest:
        print(_help(command, values))
        return 0
    try:
        positional = _parse(name, command, values, rest)
    except InputError:
        if hasattr(command, "on_bad_usage"):
            command.on_bad_usage(rest)
        raise
    return int(command.main(values, *positional))


def run(arguments: Sequence[str]) -> int:
    """Runs a command and returns its exit code. A user's mistake gets one message."""
    try:
        code = _dispatch(arguments)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        print("iclaudit: Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        return 141  # The reader has gone, as with `| head`.
    except (InputError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"Cannot use {error.filename}: {error.strerror}." if named else error  # type: ignore[union-attr]
        print(f"iclaudit: {readable(str(message))}", file=sys.stderr)
        return MISTAKE
    except BaseException:
        # Python's own code would be 1, and a user's model may call `sys.exit` with any.
        print(
            *map(readable, traceback.format_exc().splitlines()),
            "iclaudit: This is a crash, not a result. Please report it as a bug, with the "
            "command and the traceback above.",
            sep="\n",
            file=sys.stderr,
        )
        return CRASH


def main() -> None:
    quiet.collect_garbage_seldom()
    # For joblib's helper process, which would list all that it frees after a SIGTERM.
    sys.warnoptions.append("ignore:resource_tracker")
    with streams.separated():
        for package in ("iclaudit", "iclaudit_serving"):
            logger = logging.getLogger(package)
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(logging.INFO)
            logger.propagate = False
        sys.exit(run(sys.argv[1:]))
